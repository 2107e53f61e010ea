"""The sandbox, on real bubblewrap, against files and servers that these tests make."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import rlm
from tests.model_server import cell
from tests.support import cli, is_gone, require, run, start_cli, wait_until

ATTEMPT = """
import os, pathlib, socket, subprocess
def refused(action, *arguments):
    try:
        action(*arguments)
    except OSError:
        return True
    return False
"""


@pytest.fixture(autouse=True)
def home(project, tmp_path_factory, monkeypatch):
    require("bwrap")
    home = tmp_path_factory.mktemp("home")
    (home / "secret").write_text("the home's secret")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("DEPLOY_TOKEN", "the host's secret")
    return home


def test_a_cell_reaches_its_folder_and_nothing_else(open_session, project, home, server):
    subprocess.run(["git", "init", "-q"], check=True)
    session = open_session(sandbox=True)
    run(session, ATTEMPT, "open('made', 'w').write('x'); open('/tmp/rlm-private', 'w').write('x')")
    assert (project / "made").exists() and not Path("/tmp/rlm-private").exists()
    key = Path(os.environ["RLM_CONFIG_DIR"], "signing-key")
    for attempt in (
        f"open, {str(home / 'secret')!r}",
        f"open, {str(key)!r}",
        f"open, {sys.prefix + '/planted'!r}, 'w'",
        "open, '/planted', 'w'",
        "open, '.rlm/sessions/test/session.db'",
        "open, '.rlm/config.toml', 'w'",
        "open, '.rlm/chunks/planted', 'w'",
        "open, '.git/config', 'a'",
        "open, '.git/hooks/pre-commit', 'w'",
        "os.rename, '.git', 'moved'",
        "os.rename, '.rlm', 'moved'",
        f"socket.create_connection, ('127.0.0.1', {server.server_port})",
    ):
        assert run(session, f"refused({attempt})") == "True", attempt
    assert run(session, "sh('grep -rs secret /proc/*/environ; env | grep secret').stdout") == "''"
    assert run(session, "sh('grep CapEff /proc/self/status').stdout.split()[1].strip('0')") == "''"
    assert "made" in run(session, "sh('git status', check=True)")
    assert "Read-only" in run(session, "sh('git add made')")


def test_what_is_allowed_by_name_gets_through(open_session, home, server):
    allowed = {"allow_network": True, "allow_read": [home / "secret"], "pass_env": ["DEPLOY_TOKEN"]}
    session = open_session(sandbox=True, **allowed)
    run(session, ATTEMPT, f"socket.create_connection(('127.0.0.1', {server.server_port})).close()")
    run(session, "token = os.environ['DEPLOY_TOKEN']")
    assert session.get("token") == "the host's secret"
    assert run(session, f"open({str(home / 'secret')!r}).read()") == repr("the home's secret")
    assert run(session, f"refused(open, {str(home / 'secret')!r}, 'a')") == "True"


def test_stopping_crashing_and_resuming_work_inside(open_session, resume, home):
    session = open_session(sandbox=True)
    run(session, ATTEMPT, "big = os.urandom(3 << 20); old = subprocess.Popen(['sleep', '99'])")
    stopped = session.execute("new = subprocess.Popen(['sleep', '98']); new.wait()", timeout=0.5)
    assert stopped.status == "timeout" and run(session, "old.poll(), new.wait()") == "(None, -9)"
    assert "SIGSEGV" in session.execute("import ctypes; ctypes.string_at(0)").text

    session = resume(session)
    assert run(session, f"len(big), refused(open, {str(home / 'secret')!r})") == "(3145728, True)"
    with pytest.raises(rlm.UntrustedError, match="has run in the sandbox"):
        resume(session, sandbox=False)
    session = resume(session, sandbox=False, trust=True)
    assert run(session, f"refused(open, {str(home / 'secret')!r})") == "False"


def test_queries_and_children_work_and_children_are_sandboxed(open_session, server, home, project):
    (project / "part").mkdir()
    (project / "part" / "AGENTS.md").symlink_to(home / "secret")
    (project / "out").symlink_to(home)
    look = f"import os; rlm.answer([len(given), os.path.exists({str(home / 'secret')!r})])"
    server.script = ["pong", cell(look)]
    session = open_session(sandbox=True, **server.options())
    code = "llm_query('ping'), rlm.run('look', vars={'given': b'x' * 10**6}, cwd='part').result()"
    assert run(session, code) == "('pong', [1000000, False])"
    assert "home's secret" not in str(server.requests[-1].body)
    for folder in (str(home), "out", ".."):
        assert "in the sandbox" in session.execute(f"rlm.run('x', cwd={folder!r})").error.message


def test_only_plain_data_is_loaded_outside_unless_trusted(open_session, resume, server, home):
    planted = (
        "class Planted:\n  def __reduce__(self):\n"
        f"    return __import__('os').mkdir, ({str(home / 'escaped')!r},)\n"
    )
    server.respond = lambda request: cell(planted + "rlm.answer([Planted()])")
    session = open_session(sandbox=True, **server.options())
    run(
        session,
        "import decimal; big = {'é': [b'x' * 10**6, (1.5, None), {2}]}; d = decimal.Decimal(1)",
    )
    assert session.get("big") == {"é": [b"x" * 10**6, (1.5, None), {2}]}
    answer, child = session.ask("Go"), session.run("Go")
    for load in (lambda: answer.value, child.result, lambda: session.get("d")):
        with pytest.raises(rlm.UntrustedError, match="comes from the sandbox"):
            load()
    assert not (home / "escaped").exists() and resume(session, trust=True).get("d") == 1


def test_the_sandbox_ends_with_its_host(project):
    code = (
        "import subprocess; subprocess.Popen(['sleep', '99']); open('up', 'w'); sum(range(10**12))"
    )
    with start_cli("exec", "--sandbox", code) as host:
        wait_until(Path("up").exists)
        family = psutil.Process(host.pid).children(recursive=True)
        assert "bwrap" in [process.name() for process in family]
        host.kill()
    wait_until(lambda: all(is_gone(process.pid) for process in family), 5)


def test_it_refuses_rather_than_fall_back(project, home, monkeypatch):
    with pytest.raises(rlm.UsageError, match="cannot hide your home folder"):
        rlm.Session.open(sandbox=True, cwd=home)
    monkeypatch.setenv("PATH", str(project))
    done = cli("exec", "--sandbox", "open('ran', 'w')")
    assert (
        done.returncode == 2 and "needs bubblewrap" in done.stderr and not list(project.iterdir())
    )


def test_a_replay_takes_the_flags_of_the_run(open_session, home):
    with open_session(sandbox=True, allow_read=[home / "secret"]) as session:
        run(session, f"open({str(home / 'secret')!r}).read()")
    replay = "replay", "-s", "test", "--yes"
    assert cli(*replay, "--allow-read", home / "secret").returncode == 0
    assert "has run in the sandbox" in cli(*replay, "--no-sandbox").stderr
    assert os.listdir(".rlm/sessions") == ["test"]
    assert "status: ok → error" in cli(*replay).stdout
