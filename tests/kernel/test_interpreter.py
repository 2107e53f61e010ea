"""`python` and `memory_limit`."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import rlm
from rlm.session import reports
from tests.model_server import cell
from tests.support import run


def test_cells_run_on_the_users_interpreter_and_nothing_is_installed_there(
    open_session, server, monkeypatch
):
    monkeypatch.setattr(reports, "PYTHON", "3.0")  # As if the host's were another version.
    environment = Path("my env é").absolute()
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": environment}))
    (packages / "theirs.py").write_text("class Thing: size = 3")
    (packages / "libcst.py").write_text("whose = 'theirs'")
    for name in ("ipykernel", "rlm"):
        (packages / f"{name}.py").write_text("raise ImportError('another version')")
    before = set(environment.rglob("*.py"))

    server.script = [cell("import sys; rlm.answer((sys.prefix, thing.size))")]
    with open_session(python="my env é", **server.options()) as session:
        run(session, "import libcst, sys, theirs; thing = theirs.Thing(); f = lambda: 1")
        assert run(session, "libcst.whose") == "'theirs'"
        assert session.execute("import pandas").error.type == "ModuleNotFoundError"
        assert run(session, "sh('command -v python').stdout.strip() == sys.executable") == "True"
        child = run(session, "rlm.run('look', vars={'thing': thing}, returns=tuple).result()")
        assert eval(child) == (str(environment), 3)
    session = open_session(python=environment / "bin" / "python")
    assert run(session, "thing.size, memory.search('x'), len(tools.ls())") == "(3, [], 1)"
    assert (session.restore_report.lost, run(session, "f()")) == ({}, "1")
    assert set(environment.rglob("*.py")) == before


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"python": "missing/python"}, "there is no Python at"),
        ({"python": "true"}, "is not a working Python"),
        ({"memory_limit": 512}, "with its unit"),
        ({"memory_limit": "lots"}, "with its unit"),
    ],
)
def test_a_bad_setting_is_refused_before_a_session_is_made(project, settings, cause):
    with pytest.raises(rlm.UsageError, match=cause):
        rlm.Session.open(**settings)
    assert not list(project.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces it")
def test_a_runaway_allocation_is_a_memory_error(open_session, resume):
    session = open_session(memory_limit="600MB")
    run(session, "import numpy; kept = [1]")
    runaway = "def grow():\n  hog = []\n  while True: hog.append(bytes(1000) + b'x')\ngrow()"
    for code in ("bytearray(2 << 30)", "numpy.ones(1 << 28)", runaway):
        assert "MemoryError" in session.execute(code).error.type
    assert run(session, "kept.append(2); len(bytearray(100 << 20))") == str(100 << 20)
    assert run(resume(session, memory_limit="99999999999TB"), "kept") == "[1, 2]"
