"""What the C pickler refuses and dill can do, without dill's habit of reopening files."""

from tests.support import run


def test_locks_keep_their_state_and_their_holders(session, resume):
    run(
        session,
        "import threading",
        "free, held, again = threading.Lock(), threading.Lock(), threading.RLock()",
        "held.acquire(); holder = {'lock': held}; condition = threading.Condition(free)",
    )
    assert run(
        resume(session),
        "with condition: inside = free.locked()",
        "inside, free.locked(), held.locked(), holder['lock'] is held, again.acquire(False)",
    ) == ("(True, False, True, True, True)")


def test_a_weak_reference_points_at_the_live_object_and_stays_weak(session, resume):
    run(
        session,
        "import weakref, numpy as np, argparse\nowner = [np.ones(2), argparse.Namespace()]",
        "reference, dead = weakref.ref(owner[0]), weakref.ref(np.ones(1))",
        "table = weakref.WeakValueDictionary(k=owner[1])",
    )
    session = resume(session)
    assert run(session, "reference() is owner[0], table['k'] is owner[1], dead()") == (
        "(True, True, None)"
    )
    assert run(session, "owner.clear()", "reference(), len(table)") == "(None, 0)"


def test_a_file_behind_what_dill_saves_is_never_reopened(session, resume, project):
    run(
        session,
        """
import threading, weakref
class Base:
    def name(self): return "base"
class Log(Base):
    def __init__(self): self.lock, self.deep = threading.Lock(), [{"file": open("log", "w")}]
log = Log()
weak, parent = weakref.ref(log.deep[0]["file"]), super(Log, log)
print("kept", file=weak(), flush=True)
""",
    )
    session = resume(session)
    assert run(session, "parent.name(), log.lock.locked()") == "('base', False)"
    assert run(session, "weak()") == "<lost: file from cell 1>"
    assert (project / "log").read_text() == "kept\n"
