"""State that cells keep outside their variables."""

import random

import numpy as np

from rlm_namespace.records import groups_in
from tests.support import run, tree_of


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


def test_the_umask_the_time_zone_and_numpys_error_handling_survive(session, resume):
    run(
        session,
        "import os, time, numpy as np\nos.umask(0o027); np.seterr(divide='raise')\n"
        "os.environ['TZ'] = 'JST-9'; time.tzset()",
    )
    check = "os.umask(0), time.localtime(0).tm_hour, np.geterr()['divide']"
    assert run(resume(session), check) == "(23, 9, 'raise')"


def test_an_object_from_the_users_own_module_stays_that_modules(session, resume, project):
    (project / "app.py").write_text(
        "class Settings:\n    level = 0\nsettings = Settings()\ndef level(): return settings.level"
    )
    run(session, "from app import settings, level\nsettings.level = 1")
    assert run(resume(session), "settings.level += 1; level()") == "2"


def test_limits_and_a_plot_style_outlast_resumes_that_never_import_their_library(session, resume):
    run(
        session,
        "import csv, socket, warnings, matplotlib.style, numpy as np\n"
        "csv.field_size_limit(99); socket.setdefaulttimeout(7); matplotlib.style.use('ggplot')\n"
        "warnings.simplefilter('error', np.exceptions.ComplexWarning)",
    )
    colours = run(session, cycle := "matplotlib.rcParams['axes.prop_cycle']")
    run(session := resume(session), "warnings.simplefilter('ignore', UserWarning)")
    session = resume(session)
    assert run(session, "csv.field_size_limit(), socket.getdefaulttimeout()") == "(99, 7.0)"
    assert run(session, cycle) == colours
    assert session.execute("np.array([1j]).astype(float)").error.type == "ComplexWarning"


def test_unrelated_library_values_are_still_saved_apart(session):
    make = "pd.DataFrame({'n': [1.5], 's': ['x'], 't': pd.to_datetime(['2020-01-01'], utc=True)})"
    run(session, f"import pandas as pd, numpy as np; a = {make}; b = {make}; c = np.ones(2)")
    session.flush()
    groups = groups_in(tree_of(session).store.current.records)
    assert {len(group.names) for group in groups} == {1}
