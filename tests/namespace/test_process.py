"""State that cells keep outside their variables."""

import random

import numpy as np

from tests.support import run


def test_folder_path_and_random_state_come_back(session, resume, project):
    run(
        session,
        """
import os, random, sys, numpy as np
os.mkdir("sub"); os.chdir("sub"); sys.path.append("/extra")
random.seed(1); random.random(); np.random.seed(2); np.random.rand()
""",
    )
    ours, numpys = random.Random(1), np.random.RandomState(2)
    ours.random(), numpys.rand()
    expected = str(project / "sub"), "/extra", ours.random(), numpys.rand()
    code = "print((os.getcwd(), sys.path[-1], random.random(), np.random.rand()))"
    assert resume(session).execute(code).stdout.strip() == repr(expected)


def test_environment_changes_are_stored_and_inherited_values_are_not(
    open_session, resume, monkeypatch, project
):
    monkeypatch.setenv("INHERITED", "inherited-marker")
    monkeypatch.setenv("REMOVED", "1")
    session = open_session()
    run(session, "import os\nenv = os.environ\nenv['MINE'] = 'own-marker'\ndel env['REMOVED']")
    session.close()
    stored = b"".join(path.read_bytes() for path in project.rglob("*") if path.is_file())
    assert b"own-marker" in stored
    assert b"inherited-marker" not in stored

    monkeypatch.setenv("INHERITED", "new")
    assert run(resume(session), "env['MINE'], env['INHERITED'], 'REMOVED' in env") == (
        "('own-marker', 'new', False)"
    )
