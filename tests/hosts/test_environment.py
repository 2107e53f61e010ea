"""Which Python a host's cells run on, and which `.rlm` a command finds."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.goal.harness import git
from tests.model_server import cell
from tests.support import cli, require, run

PREFIX = "import sys; print(sys.prefix)"


@pytest.fixture(autouse=True)
def nothing_active(monkeypatch, tmp_path_factory):
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    # The kernel's own dependencies are then fetched once.
    monkeypatch.setenv("RLM_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "shared-cache"))


def make_venv(folder=".venv", **files):
    folder = Path(folder).absolute()
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for name, text in files.items():
        (packages / name).write_text(text)
    return folder


def prefix(*flags, **options):
    done = cli("exec", *flags, PREFIX, **options)
    assert done.returncode == 0, done.stderr
    return Path(done.stdout.strip())


def test_a_new_session_takes_the_projects_venv_for_cells_and_commands(open_session):
    venv = make_venv(**{"theirs.py": "print('imported')"})
    done = cli("exec", "import theirs\nprint(sh('python -c \"import theirs\"; pip --version'))")
    assert done.stdout.startswith("imported\nimported\n") and "exit code" not in done.stdout
    assert f"Cells run on the environment {venv}" in done.stderr
    assert str(venv) in cli("doctor").stdout
    assert prefix("-s", "off", "--no-project-python") == Path(sys.prefix)
    assert run(open_session("script"), "import sys; sys.prefix") == repr(sys.prefix)


def test_the_active_environment_serves_where_there_is_no_venv(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("VIRTUAL_ENV", str(venv := make_venv(tmp_path_factory.mktemp("active"))))
    assert prefix() == venv


def test_a_session_keeps_its_interpreter_and_refuses_by_name_if_it_is_gone():
    assert prefix("-s", "early") == Path(sys.prefix)
    other, _ = make_venv("other"), make_venv()
    assert prefix("-s", "early") == Path(sys.prefix)
    assert prefix("--python", "other") == prefix() == other
    shutil.rmtree(other)
    refused = cli("exec", PREFIX)
    assert refused.returncode == 2 and f"{other}/bin/python, which is gone" in refused.stderr


def test_a_venv_that_git_tracks_needs_trust():
    venv = make_venv()
    git("init", "-q")
    git("add", "-f", ".venv")
    done = cli("exec", PREFIX)
    assert done.stdout.strip() == sys.prefix and "--trust" in done.stderr
    assert prefix("-s", "trusted", "--trust") == venv


def marking_venv(mark):
    """Its Python leaves the mark whenever it starts, if it may write there."""
    write = f"import os; os.access({str(mark.parent)!r}, os.W_OK) and open({str(mark)!r}, 'a')"
    return make_venv(**{"mark.pth": write})


def test_a_venv_is_not_started_before_a_cell_is_due(server, project):
    marking_venv(mark := project / "mark")
    server.script = ["No cell is needed.", cell("1"), "Done."]
    assert cli("run", *server.flags(), "Greet me.").returncode == 0 and not mark.exists()
    assert cli("run", "-c", *server.flags(), "Count.").returncode == 0 and mark.exists()


def test_a_sandboxed_sessions_venv_never_starts_outside_the_sandbox(tmp_path_factory):
    require("bwrap")
    venv = marking_venv(mark := tmp_path_factory.mktemp("outside") / "mark")
    assert prefix("--sandbox") == prefix() == venv
    assert not mark.exists()


def test_from_a_subfolder_commands_look_upward_unless_they_delete(project):
    git("init", "-q")
    cli("exec", "-s", "top", "x = 42; esr.create_entity('t', 'Task')")
    (inner := project / "src" / "inner").mkdir(parents=True)
    done = cli("exec", "-c", "x", cwd=inner)
    assert done.stdout == "42\n" and f"using {project / '.rlm'}" in done.stderr
    assert len(json.loads(cli("log", "--json", cwd=inner).stdout)) == 2

    for command in ("rm top", "gc -c --keep 0", "esr clear --yes"):
        assert "using" not in cli(*command.split(), cwd=inner).stderr
    assert cli("exec", "-s", "top", "x, len(esr.list_tasks())").stdout == "(42, 1)\n"


def test_the_search_stops_at_the_repositorys_top(project):
    cli("exec", "x = 1")
    git("init", "-q", "inner")
    assert cli("exec", "-c", "x", cwd=project / "inner").returncode == 2
