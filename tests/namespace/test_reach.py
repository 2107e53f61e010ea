"""A cell loads what it can reach and nothing else, and every change that it causes is saved."""

import pytest

from tests.support import run, wait_until

LOADED = "sorted(v.name for v in rlm.vars() if v.state == 'loaded')"


def test_unrelated_values_stay_unloaded(session, resume):
    run(
        session,
        """
import dataclasses, enum, functools, numpy as np
@dataclasses.dataclass
class Wanted:
    n: int = 0
@dataclasses.dataclass
class Other:
    n: int = 0
class Hue(enum.IntFlag):
    RED = 1
@functools.cache
def cached(): pass
wanted, other, array, big = Wanted(), Other(), np.ones(3), "x" * 10**6
""",
    )
    session = resume(session)
    assert run(session, "wanted") == "Wanted(n=0)"
    loaded = run(session, LOADED)
    assert "'wanted'" in loaded
    assert not [name for name in ("other", "Hue", "cached", "array", "big") if repr(name) in loaded]


def test_changes_made_after_their_cell_are_saved(session, resume, project):
    run(
        session,
        """
import asyncio, os, threading, time
by_thread, by_task = [], []
def work():
    while not os.path.exists("go"): time.sleep(0.01)
    by_thread.append(1); open("thread", "w").close()
async def later():
    while not os.path.exists("go"): await asyncio.sleep(0.01)
    by_task.append(2); open("task", "w").close()
threading.Thread(target=work).start(); asyncio.ensure_future(later());
""",
        "1",
    )
    session.flush()
    (project / "go").touch()
    wait_until(lambda: (project / "thread").exists() and (project / "task").exists())
    run(session, "2")
    session.execute("import os; os._exit(1)")  # No sweep on closing comes to the rescue.
    assert run(session, "by_thread, by_task") == "([1], [2])"


def test_a_change_through_a_generator_or_a_holder_is_saved(session):
    run(
        session,
        "seen, inner = [], [[0]]\nsource = (seen.append(n) for n in range(9))",
        "def feed(target):\n    while True: yield target.append(1)\nfeeder = feed(inner[0])",
        "import functools, types\nspace = types.SimpleNamespace(part=[])",
        "push = functools.partial(space.part.append, 3)",
        "next(source); next(feeder); push()",
    )
    session.execute("import os; os._exit(1)")
    assert run(session, "seen, inner, space.part") == "([0], [[0, 1]], [3])"


def test_a_change_by_a_callback_that_a_library_holds_is_saved_on_closing(session, resume):
    run(
        session,
        "import logging\nheard = []",
        "logging.getLogger('x').addFilter(lambda r: heard.append(r.msg))",
        "logging.getLogger('x').error('hello')",
    )
    assert run(resume(session), "heard") == "['hello']"


@pytest.mark.parametrize(
    "lend",
    [
        "atexit.register(lambda: heard.append(1));",
        "def note(): heard.append(1)\natexit.register(note);",
        "atexit.register(heard.append, 1);",
        "heard = [[]]; atexit.register(heard[0].append, 1);",
        "heard = bytearray(1); atexit.register(memoryview(heard).__setitem__, 0, 1);",
    ],
)
def test_a_change_through_what_a_library_holds_belongs_to_its_cell(lend, session):
    run(session, "import atexit; heard = []; atexit._clear()", lend, "atexit._run_exitfuncs()")
    run(session, "heard.append(2) if type(heard) is list else None")
    session.rewind(3)
    assert run(session, "list(heard)") in ("[1]", "[[1]]")


def test_names_that_no_longer_share_are_stored_apart(session, resume):
    run(session, "import array\npart = array.array('i')\nwhole = [part, array.array('i')]")
    run(session, "del whole[0]")
    session = resume(session)
    run(session, "part")
    assert "'whole'" not in run(session, LOADED)
