"""Modules and their settings are part of the process, and come back before a cell can need them."""

import shutil
import textwrap

import pytest

from tests.support import run

IMPORTED = "__import__('os').path.exists('imported')"
MARK = "import os; os.makedirs('imported', exist_ok=True)\n"


@pytest.fixture
def write(project):
    def write_(**modules):
        for name, source in modules.items():
            (project / f"{name}.py").write_text(textwrap.dedent(source))

    return write_


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            "import textwrap, functools; old = textwrap.fill\n"
            "textwrap.fill = functools.wraps(old)(lambda text: old(text).upper())",
            "textwrap.fill('a'), old('a'), textwrap.fill.__wrapped__ is old",
        ),
        (
            "from time import time as now\n---\nimport time; time.time = lambda: 1 if now() else 0",
            "time.time(), now() > 1",
        ),
        ("import string; del string.capwords", "hasattr(string, 'capwords')"),
        ("import string as s\n---\nsetattr(s, 'mine', []); held = s.mine", "held is s.mine"),
        ("import string\ndef go(): string.digits = 'x'\n---\ngo()", "string.digits"),
        (
            "from unittest import mock; mock.patch('shlex.join', len).start();",
            "__import__('shlex').join('ab')",
        ),
        (
            "from fractions import Fraction; Fraction.twice = lambda s: 2 * s",
            "Fraction(1, 4).twice()",
        ),
        (
            "from scipy.cluster import hierarchy; hierarchy.set_link_color_palette(['c'])",
            "hierarchy.dendrogram(hierarchy.ward([[0], [1], [9]]), no_plot=True)['color_list']",
        ),
        ("import mpmath; one = mpmath.eye(2)", "one * mpmath.eye(2)"),
        (
            "import os; from unittest import mock; it = mock.patch('os.getlogin'); it.start();",
            "it.stop(); type(os.getlogin)",
        ),
        (
            "import urllib.parse as u; u.uses_relative.append('s3'); u.uses_netloc.append('s3')",
            "u.urljoin('s3://a/b/', 'c')",
        ),
        ("import reprlib; reprlib.aRepr.maxlist = 2", "reprlib.repr([1, 2, 3])"),
        (
            "import csv; csv.register_dialect('bars', delimiter='|')",
            "[*csv.reader(['a|b'], 'bars')]",
        ),
        (
            "import matplotlib.pyplot as plt; plt.switch_backend('svg'); plt.plot([1]);",
            "plt.get_backend(), plt.get_fignums(), len(plt.gca().lines)",
        ),
        (
            "import weakref\nclass A: pass\na, log = A(), []\n"
            "last = weakref.finalize(a, log.append, 1)",
            "del a; log",
        ),
        ("import sys; sys.argv = ['tool', '-v']", "sys.argv"),
        ("import gc; gc.set_threshold(5000)", "gc.get_threshold()"),
        (
            "import decimal; held = decimal.getcontext()",
            "held.__setattr__('prec', 3), decimal.Decimal(1) / 3",
        ),
        (
            "import numpy as np; np.set_printoptions(2, formatter={'int': hex})",
            "np.arange(2), np.ones(1) / 3",
        ),
        (
            "import sklearn; sklearn.set_config(assume_finite=True)",
            "sklearn.get_config()['assume_finite']",
        ),
        ("import warnings; warnings.resetwarnings()", "len(warnings.filters)"),
        (
            "import warnings\nclass Mine(UserWarning): pass\n"
            "warnings.simplefilter('ignore'); warnings.simplefilter('error', Mine)",
            "[one[0] for one in warnings.filters[:2]], warnings.filters[0][2] is Mine",
        ),
        (
            "import warnings, numpy; warnings.simplefilter('ignore'); del numpy",
            "__import__('numpy') and (warnings.filters[0][0], warnings.filters[0][2])",
        ),
        (
            "import logging, sys; logging.addLevelName(5, 'FINE')\n"
            "logging.basicConfig(level=5, stream=sys.stdout, format='%(levelname)s %(message)s')",
            "logging.getLogger('a.b').log(5, 'shown')",
        ),
        (
            "import signal; heard = []; signal.signal(signal.SIGUSR1, lambda *_: heard.append(1));",
            "signal.raise_signal(signal.SIGUSR1), heard[-1:]",
        ),
        (
            "from IPython.core.magic import register_line_magic as magic\n"
            "@magic\ndef shout(line): return line.upper()\ndel shout",
            "%shout a",
        ),
        ("%load_ext autoreload\n%autoreload 2", "%aimport"),
        (
            "table = {1: 1, 2: 2, 3: 3}; it = iter(table.values()); next(it)",
            "table.update({2: 5}), next(it)",
        ),
    ],
)
def test_a_change_to_the_process_outlasts_two_resumes(before, after, open_session, resume):
    session = open_session()
    run(session, *before.split("\n---\n"))
    session.flush()
    session.fork("copy").close()
    expected = session.execute(after)
    assert expected.status == "ok", expected.text
    run(copy := open_session("copy"), "import math")
    assert resume(copy).execute(after).text == expected.text


def test_a_librarys_counters_go_on_but_not_its_count_of_what_is_open(project, session, resume):
    (folder := project / "site-packages").mkdir()
    (folder / "tickets.py").write_text(
        textwrap.dedent("""
        import itertools
        _ids, _open_count = itertools.count(1), 0
        class Ticket:
            __count = 0
            def __init__(self):
                global _open_count
                Ticket.__count += 1; _open_count += 1
                self.numbers = next(_ids), Ticket.__count, _open_count
            def close(self):
                global _open_count
                _open_count -= 1
        """)
    )
    run(session, "import sys; sys.path.append('site-packages'); import tickets", "tickets.Ticket()")
    run(session := resume(session), "import math")
    assert run(resume(session), "tickets.Ticket().numbers") == "(2, 2, 1)"


def test_a_sentinel_that_a_cell_put_in_a_module_is_not_taken_for_the_modules(
    session, resume, write
):
    write(app="ITEMS, MISSING = [], object()")
    run(session, "import app; app.ITEMS = mine = object(); theirs = app.MISSING")
    seen = "type(mine), app.ITEMS is mine, theirs is app.MISSING"
    assert run(resume(session), seen) == "(object, True, True)"


def test_a_patch_that_was_undone_is_not_stored(session, resume):
    run(session, "import shlex; old = shlex.join; shlex.join = len", "shlex.join = old")
    assert run(resume(session), "shlex.join('ab'), shlex.join is old") == "('a b', True)"


def test_the_data_of_a_projects_module_comes_back(session, resume, write):
    write(
        app="""
        import random
        calls, SEEN, LIMITS, dice = 0, {}, [1], random.Random(1)
        class Model: made = 0
        def call():
            global calls
            calls += 1; Model.made += 1; SEEN[calls] = dice.random()
            return calls, Model.made, len(set(SEEN.values())), LIMITS
        """
    )
    run(session, "from app import call, LIMITS", "call()")
    session = resume(session)
    assert run(session, "LIMITS.append(2)", "call()") == "(2, 2, 2, [1, 2])"
    assert run(resume(session), "call()") == "(3, 3, 3, [1, 2])"


@pytest.mark.parametrize(
    ("source", "change", "read"),
    [
        ("import pandas; df = pandas.DataFrame({'a': [1]})", "app.df['b'] = 2", "list(app.df)"),
        ("rows = [{'v': 0} for _ in range(30_000)]", "app.rows[-1]['v'] = 1", "app.rows[-1]"),
        ("import itertools; ids = itertools.count()", "next(app.ids)", "app.ids"),
        ("import queue; jobs = queue.Queue()", "app.jobs.put(1)", "app.jobs.qsize()"),
        ("def f(seen=[]): seen.append(1)", "app.f(); app.f.n = 2", "app.f.__defaults__, app.f.n"),
        (
            "import os; MODE = os.getenv('MODE')",
            "os.environ['MODE'] = 'b'",
            "app.MODE, os.getenv('MODE')",
        ),
    ],
)
def test_a_modules_value_reads_as_it_did(source, change, read, session, resume, write):
    write(app=source)
    expected = run(session, "import os; os.environ['MODE'] = 'a'; import app", change, read)
    assert run(resume(resume(session)), read) == expected


def test_the_rows_of_a_modules_model_stay_related(session, resume, write):
    write(
        models="""
        from sqlalchemy import ForeignKey
        from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship
        class Base(DeclarativeBase): pass
        class User(Base):
            __tablename__ = "users"
            id: Mapped[int] = mapped_column(primary_key=True)
            posts: Mapped[list["Post"]] = relationship(back_populates="user")
        class Post(Base):
            __tablename__ = "posts"
            id: Mapped[int] = mapped_column(ForeignKey("users.id"), primary_key=True)
            user: Mapped[User] = relationship(back_populates="posts")
        """
    )
    run(session, "from models import *; user, post = User(), Post(); user.posts.append(post)")
    more = "user.posts.append(Post()); [one.user is user for one in user.posts], post in user.posts"
    assert run(resume(session), more) == "([True, True], True)"


def test_a_repeated_import_removes_no_folder_and_drops_no_table(session, resume, write, project):
    write(
        setup="""
        import os, shutil, sqlite3
        shutil.rmtree("out", ignore_errors=True); os.makedirs("out/parts"); os.system("true")
        db = sqlite3.connect("x.db"); db.executescript("drop table if exists t; create table t(n)")
        """
    )
    run(session, "import setup; open('out/result', 'w').close()")
    run(session, "setup.db.execute('insert into t values (1)'); setup.db.commit()")
    session = resume(session)
    told = session.execute("1").text
    assert "wrote or removed out, x.db on import" in told and "ran a command" in told
    assert run(session, "setup.db.execute('select n from t').fetchall()") == "[(1,)]"
    assert (project / "out/result").exists()


def test_what_an_import_made_is_made_again_and_not_stored(
    open_session, resume, write, project, monkeypatch
):
    write(app="import os, sqlite3\nPLACE = os.environ['PLACE']\ndb = sqlite3.connect(':memory:')")
    monkeypatch.setenv("PLACE", "first-marker")
    run(session := open_session(), "import app", "len(app.PLACE)")
    monkeypatch.setenv("PLACE", "second")
    session = resume(session)
    assert run(session, "app.PLACE, app.db.execute('select 1').fetchone()") == "('second', (1,))"
    assert session.restore_report.lost == {}
    stored = (path for path in (project / ".rlm").rglob("*") if path.is_file())
    assert not any(b"first-marker" in path.read_bytes() for path in stored)


def test_a_module_is_imported_again_only_when_a_cell_can_reach_it(session, resume, write, project):
    write(app=MARK + "level = 0")
    run(session, "import app; app.level = 1; x = 1")
    (project / "imported").rmdir()
    session = resume(session)
    assert run(session, "import json; json.dumps(x)", IMPORTED) == "False"
    used = session.execute("app.level")
    assert used.result == "1" and "Imported again" in used.text and ": app." in used.text


@pytest.mark.parametrize(
    ("plugin", "use", "expected"),
    [
        ("from table import add\n@add\ndef one(): pass", "import table; len(table.ALL)", "1"),
        (
            "import textwrap\ntextwrap.fill = str.upper",
            "import textwrap; textwrap.fill('a')",
            "'A'",
        ),
        ("import colorsys\ncolorsys.ONE_THIRD = 3", "import colorsys; colorsys.ONE_THIRD", "3"),
    ],
)
def test_a_module_comes_back_with_one_that_it_changed(
    plugin, use, expected, session, resume, write, project
):
    write(table="ALL = []\nadd = ALL.append", plugin=MARK + plugin)
    run(session, "import plugin; del plugin")
    (project / "imported").rmdir()
    session = resume(session)
    assert run(session, IMPORTED) == "False"
    assert run(session, use) == expected
    assert run(resume(session), use) == expected


def test_a_library_comes_back_with_one_whose_classes_it_extended(session, resume, project):
    (project / "site-packages").mkdir()
    (project / "site-packages/frames.py").write_text("class Frame: pass")
    (project / "site-packages/plots.py").write_text("import frames; frames.Frame.plot = 1")
    run(session, "import os, sys; sys.path.append(os.path.abspath('site-packages'))")
    run(session, "import frames; frame = frames.Frame()", "import plots")
    assert run(resume(session), "frame.plot") == "1"


def test_a_callback_that_no_library_will_hold_is_named(session, resume):
    run(
        session,
        "import atexit\ndef bye(): pass\natexit.register(bye); sorted([1], key=lambda n: n)",
    )
    session = resume(session)
    assert "holds bye from cell 1 any more" in session.execute("bye()").text
    assert resume(session).restore_report.lost == {}


def test_a_repeated_import_disturbs_nothing(session, resume, write):
    write(
        setup="""
        import logging, os, sys, warnings, numpy as np
        os.environ["MODE"] = "import"; os.environ["GONE"] = "1"; sys.path.append("/extra")
        np.random.seed(0); warnings.simplefilter("error"); NAME = open("name").read()
        logging.getLogger("app").addHandler(logging.StreamHandler(sys.stdout))
        """
    )
    run(
        session,
        "open('name', 'w').write('n'); import setup, os, sys, warnings, logging, numpy.random as r",
        "os.environ['MODE'] = 'cell'; del os.environ['GONE']; warnings.simplefilter('ignore')",
        "first = r.rand(); os.mkdir('sub'); os.chdir('sub')",
    )
    session = resume(session)
    assert run(session, "setup.NAME") == "'n'"
    state = "os.getenv('MODE'), os.getenv('GONE'), sys.path.count('/extra'), warnings.filters[0][0]"
    assert run(session, state) == "('cell', None, 1, 'ignore')"
    assert run(session, "r.rand() == first, os.getcwd()[-3:]") == "(False, 'sub')"
    assert session.execute("logging.getLogger('app').error('once')").text == "once"


def test_a_module_that_wrote_files_is_named_at_the_resume_and_spares_them(
    session, resume, write, project
):
    write(setup="import pathlib\npathlib.Path('a').write_text('0')\nlog = open('b', 'w', 1)")
    run(session, "import setup; open('a', 'a').write('1'); print(1, file=setup.log)")
    session = resume(session)
    assert "The module setup wrote or removed a, b on" in session.execute("1").text
    run(session, "print(2, file=setup.log)")
    assert [(project / name).read_text() for name in "ab"] == ["01", "1\n2\n"]


def test_an_edited_module_is_named_and_keeps_its_new_data(session, resume, write):
    write(config="SIZES = [1]")
    run(session, "import config; held = config.SIZES")
    session.close()
    write(config="SIZES = [1, 2]")
    used = resume(session).execute("config.SIZES")
    assert used.result == "[1, 2]" and "config has changed" in used.text


def test_a_project_can_be_moved(open_session, project):
    (project / "old/lib").mkdir(parents=True)
    for name in ("first", "second"):
        (project / f"old/lib/{name}.py").write_text("")
    with open_session(cwd=project / "old") as session:
        run(session, "import os, sys; sys.path.insert(0, os.path.abspath('lib')); import first")
        run(session, "import logging; logging.basicConfig(filename='log', format='%(msg)s')")
    shutil.copytree(project / "old", project / "new")
    session = open_session(cwd=project / "new")
    run(session, "logging.error('moved')")
    assert (project / "new/log").read_text() == "moved\n"
    files = session.execute("import second; print(first.__file__, second.__file__)").stdout
    assert files.split() == [f"{project}/new/lib/{name}.py" for name in ("first", "second")]


@pytest.mark.parametrize(
    "scan",
    [
        "import doctest; doctest.testmod(verbose=False).attempted",
        "import inspect, importlib\nmain = importlib.import_module('__ma' + 'in__')\n"
        "len(inspect.getmembers(main, inspect.isfunction))",
    ],
)
def test_code_that_scans_main_sees_every_name(scan, session, resume):
    run(session, 'def one():\n    """\n    >>> 1\n    1\n    """')
    assert run(resume(session), scan) == "1"
