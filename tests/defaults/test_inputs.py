"""No input vanishes, and no file of the user's."""

from pathlib import Path

import pytest

import rlm
from tests.goal.harness import git, write
from tests.model_server import cell
from tests.support import cli, run


@pytest.fixture
def repository(project):
    git("init", "-q")
    files = {".gitignore": "*.log\n.env\nnode_modules\nlocal.toml\nold/\n", "app.py": "ERROR = 1"}
    files |= {"logs/.gitkeep": "", "logs/a.log": "ERROR one", "logs/old/b.log": "ERROR two"}
    files |= {"logs/.env": "ERROR=secret", ".env": "ERROR=secret", "node_modules/x/i.js": "ERROR"}
    files |= {"src/a.py": "a = 1", "src/b.py": "b = 2", "src/local.toml": "c=3"}
    write(project, files)


@pytest.mark.parametrize(
    ("folder", "keys", "left_out"),
    [
        ("logs/", ["logs/.gitkeep", "logs/a.log", "logs/old/b.log"], "1 file that git ignores"),
        ("src", ["src/a.py", "src/b.py"], "1 file that git ignores (src/local.toml)"),
        (".", [".gitignore", "app.py", "logs/.gitkeep", "src/a.py", "src/b.py"], "4 files and 2"),
    ],
)
def test_a_named_folder_yields_what_it_was_named_for(repository, server, folder, keys, left_out):
    server.script = [cell("print(*context)"), lambda request: request.last]
    done = cli("run", *server.flags(), "--context", folder, "Why did the deploy fail?")
    assert done.stdout.split() == keys
    assert left_out in done.stderr and left_out in server.requests[0].last


def test_a_lone_log_among_tracked_files_is_found(repository, project, session):
    write(project, {"ops/rotate.conf": "daily " * 50, "ops/run.sh": "", "ops/deploy.log": "ERROR"})
    assert run(session, "tools.grep('ERROR', 'ops')") == "ops/deploy.log:1: ERROR"


def test_a_folder_with_nothing_to_read_is_refused(project, server):
    write(project, {"logs/.gitkeep": ""})
    done = cli("run", *server.flags(), "--context", "logs", "Why?")
    assert done.returncode == 2 and "holds no text" in done.stderr


def test_grep_find_and_ls_do_the_same(repository, session):
    logs = "['logs/a.log', 'logs/old/b.log']"
    for call in ("grep('ERROR', 'logs')", "find('*.log', 'logs')", "find('*.log')"):
        assert run(session, f"[found.path for found in tools.{call}]") == logs
    assert "logs/a.log" in run(session, "tools.ls('logs')")
    whole = session.execute("tools.grep('ERROR')")
    assert whole.result == "app.py:1: ERROR = 1" and "git ignores (.env, " in whole.text


def test_a_file_is_searched_or_named(project, session):
    Path("wide.log").write_text("ERROR one\n" * 9, "utf-16")
    Path("torn.log").write_bytes(b"ERROR two\n\0\0\0\x01\x02\xff")
    assert run(session, "len(tools.grep('ERROR', 'wide.log'))") == "9"
    assert "torn.log is binary" in session.execute("tools.grep('ERROR', 'torn.log')").error.message
    assert (
        "Not searched, as binary or unreadable: torn.log"
        in session.execute("tools.grep('two')").text
    )


def test_no_answer_is_taken_for_a_request_that_ollama_would_cut(open_session, server):
    server.ollama, server.respond = {"scripted:latest": 4096}, lambda request: "ok"
    session = open_session(**server.options("ollama"), context_window=32_000)
    assert "OLLAMA_CONTEXT_LENGTH" in session.execute("llm_query('word ' * 5000)").text
    with pytest.raises(rlm.ModelError, match="window"):
        session.ask("word " * 5000)
    assert not server.requests

    def cut(request):
        request.tokens = 4096
        return "About the first half."

    server.script = [cut]
    assert "would cut it" in session.execute("llm_query('7 8 9')").text
    assert run(session, "llm_query('short')") == "'ok'"


def test_a_conversation_is_fitted_into_ollamas_window(open_session, server):
    from tests.memory.cast import Cast

    server.ollama, server.respond = {"scripted:latest": 8192}, Cast(rows=100)
    assert open_session(**server.options("ollama")).ask("work 25").text == "Reached turn 25."
    assert max(request.tokens for request in server.requests) < 8192


@pytest.mark.parametrize(
    "command",
    ["export -o out.py", "export -o out.html", "export -o out.ipynb"]
    + [f"{system} export out.json" for system in ("memory", "esr")],
)
def test_an_export_replaces_only_an_earlier_export(command):
    cli("exec", "x = 1")
    (file := Path(command.split()[-1])).write_text('{"mine": true}')
    refused = cli(*command.split())
    assert refused.returncode and "--force" in refused.stderr and "mine" in file.read_text()
    assert cli(*command.split(), "--force").returncode == cli(*command.split()).returncode == 0
    assert "mine" not in file.read_text()
    if file.suffix != ".json":
        file.write_text(file.read_text().replace("x = 1", "x = 2") + "\n")
        assert cli(*command.split()).returncode == 2


def test_what_the_user_ignores_everywhere_is_left_out(repository, monkeypatch, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    write(home, {"config": f"[core]\nexcludesFile = {home}/ignore", "ignore": "app.py"})
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(home / "config"))
    assert cli("exec", "--context", ".", "'app.py' in context").stdout == "False\n"


def test_a_forks_export_has_the_children_of_the_cells_that_it_took(open_session, server):
    server.respond = lambda request: f"Did {request.task}"
    run(session := open_session(**server.options()), "rlm_query('early')", "rlm_query('late')")
    with session.fork("copy", at=1) as fork:
        run(fork, "1")
    assert cli("export", "-s", "copy", "-o", "run.html").returncode == 0
    page = Path("run.html").read_text()
    assert page.count("Did early") == 2 and "Did late" not in page
