"""Generated programs give the same values and identities with resumes as without."""

import contextlib
import itertools
import os
import random
import re
import sys

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from rlm_namespace import long_lists, rebuild
from rlm_namespace.blobs import Blobs
from rlm_namespace.chunks import ChunkStore, read_chunk
from rlm_namespace.live import Namespace
from rlm_namespace.pickle_context import PickleContext
from rlm_namespace.reach import EVERYTHING
from tests.support import run

RESUME = "# resume"
PRELUDE = """
import enum, numpy as np, own, library
class Hue(enum.Enum):
    RED = 1
class Hooked:
    def __init__(self, item): self.item = item
    def __getstate__(self):
        state, self.__dict__ = vars(self), {}
        return state
    def __setstate__(self, state): self.__dict__ = state
    def append(self, item): self.item = item
    def __getitem__(self, index): return self.item
class Box:
    made = []
    def __init__(self, item): self.item = item
    def append(self, item): self.item = item
    def __getitem__(self, index): return self.item
class Slim:
    __slots__ = ("item",)
    def append(self, item): self.item = item
    def __getitem__(self, index): return self.item
def closure(held):
    def swap(new=None):
        nonlocal held
        old, held = held, new
        return old
    return swap
a, b, c, d, arr = [], [[1]], Box([2]), [3], np.arange(12.0)
view = arr[::2]
def f(new=None): return a
g = closure(b)
p, q, r = [[1], "big" * 100_000, [2]], [[3]], [[4], [5]]
"""
MODULES = {
    "own.py": """
ITEMS, count = [], 0
class Settings:
    item = None
    def append(self, item): self.item = item
settings = Settings()
def push(item):
    global count
    count += 1
    ITEMS.append(item)
""",
    "site-packages/library.py": """
class Param:
    def __init__(self, item): self.item = item
    def __hash__(self): return id(self)
    def __reduce__(self): return Param, (None,), vars(self)
    def append(self, item): self.item = item
    def __getitem__(self, index): return self.item
""",
}
# X, Y and Z stand for variables, F for a function, V and W for arrays, and N for a number.
# P and Q begin as built-in data, for which saving has shortcuts.
STATEMENTS = [
    *("X = [N]", "X = Y", "X = [Y, Z]", "X = [{'k': Y}, (Z, N)]", "X = Y[-1]", "X, Y = Y, X"),
    *("X = ['big' * 100_000, Y]", "X = [bytes(5000), Y]", "X = [V, F]", "X = Box(Y)"),
    *("X = Slim(); X.item = Y", "X.append(Y)", "X.append([N])", "X[-1].append(N)", "X.pop()"),
    *("X = vars(Y)", "X['item'] = [N]", "Box.made.append(X)", "X = Box.made.pop()", "del X"),
    *("F = closure(X)", "F = X.append", "F = lambda new=None, old=X: old", "X = F(Y)", "F([N])"),
    "def F(new=None):\n    X.append(new)\n    return Y",
    "def F(new=None):\n    global X\n    X = new",
    "class Box(Box):\n    def append(self, item): super().append([item, X])",
    *("V = np.arange(N + 4.0)", "V = np.zeros(40_000)", "V = W[1:]", "V = W[::-1]"),
    *("V = W.copy()", "V[0] = N", "V += 1", "del V", "1 / 0", "globals()[chr(97)].append(N)"),
    *("X = Hooked(Y)", "X = [Hue.RED, Box]", "Hue.RED.item = X", "X = type(Y)", "del Slim"),
    *("X = library.Param(Y)", "X = [Y[-1], {library.Param(N): Z}]", "X.note = Y", "X = Y.note"),
    *("own.push(X)", "X = own.ITEMS", "own.ITEMS = X", "X = own.settings", "own.Settings.item = X"),
    *("own.settings.append(X)", "library.held = X", "X = library.held", "del library.held"),
    *("len(P)", "P[0]", "[one for one in P]", "P = Q", "P = Q[0]", "P = Q[-1:]", "P = [Q[0], [N]]"),
    *("P = [len(Q), [N]]", "P += [[N]]", "P = Q; P += [[N]]", "P += Q[:1]", "P = Q.copy()"),
    *("for P in Q: pass", "P = [[N], 'big' * 100_000, [N]]", "P = {'k': Q[0], 0: [N]}"),
    *("P = [[n] for n in range(4200)] + ['big' * 100_000, [N]]", "P = max(Q, key=lambda one: N)"),
    *("P[0].append(N)", "P[0] = list(P[0])", "P[0] = Q[-1]", "P.append(P[0])", "X = P[0]"),
    *("list(map(P.append, [[N]]))", "[0 for P[0] in [[N]]]", "len = P.append", "del len"),
]
CHOICES = {"X": "abcd", "Y": "abcd", "Z": "abcd", "F": "fg", "N": "12345"}
CHOICES |= dict.fromkeys("VW", ("arr", "view")) | dict.fromkeys("PQ", "pqr")

# Numbers every mutable object in the order that it is met, so that equal output means equal shape.
DESCRIBE = """
def describe(namespace):
    import enum, numpy, types, zlib, library, own
    from builtins import len  # A program may have rebound it.
    numbers, kept = {}, []
    def walk(it):
        if isinstance(it, (str, bytes)): return zlib.crc32(repr(it).encode())
        if it is None or isinstance(it, (int, float)): return repr(it)
        if isinstance(it, tuple): return tuple(map(walk, it))
        if id(it) in numbers: return f"#{numbers[id(it)]}"
        numbers[id(it)] = len(kept)
        kept.append(it)
        if isinstance(it, list): return [*map(walk, it)]
        if isinstance(it, dict): return [(walk(key), walk(item)) for key, item in it.items()]
        if isinstance(it, enum.Enum): return it.name, walk(getattr(it, "item", None))
        if isinstance(it, numpy.ndarray): return zlib.crc32(it.tobytes()), walk(it.base)
        if isinstance(it, types.FunctionType):
            cells = tuple(cell.cell_contents for cell in it.__closure__ or ())
            return it.__name__, it.__globals__ is namespace, walk(it.__defaults__), walk(cells)
        if hasattr(it, "__self__"): return it.__name__, walk(it.__self__)
        if isinstance(it, type):
            return it.__name__, walk(vars(it).get("made")), it is object or walk(it.__base__)
        return walk(type(it)), walk(getattr(it, "__dict__", None)), walk(getattr(it, "item", None))
    names = "a b c d f g p q r arr view Box".split()
    found = {name: walk(namespace[name]) for name in names if name in namespace}
    held = own.ITEMS, own.count, own.settings, own.Settings.item, getattr(library, "held", None)
    return repr((found, walk(held)))
"""


@st.composite
def statements(draw):
    text = draw(st.sampled_from(STATEMENTS))
    letters = re.compile(r"\b[A-Z]\b")
    chosen = {
        one: draw(st.sampled_from(CHOICES[one])) for one in sorted(set(letters.findall(text)))
    }
    return letters.sub(lambda match: chosen[match[0]], text)


cells = st.lists(statements(), min_size=1, max_size=3).map("\n".join)


def programs(resumes):
    stretches = st.lists(st.lists(cells, min_size=2, max_size=8), min_size=2, max_size=resumes + 1)
    return stretches.map(lambda parts: [PRELUDE, *(c for part in parts for c in (*part, RESUME))])


def generated(examples, check, strategy, *, fresh=False, **options):
    """A long run takes a fresh seed, and TEST_SEED repeats it."""
    number = int(os.environ.get("TEST_SEED") or (random.randrange(10**9) if fresh else 0))
    print(f"TEST_SEED={number}")
    quiet = {"deadline": None, "suppress_health_check": list(HealthCheck), "database": None}
    seed(number)(settings(max_examples=examples, **quiet, **options)(given(strategy)(check)))()


@pytest.fixture(autouse=True)
def modules(project, monkeypatch):
    (project / "site-packages").mkdir()
    for name, source in MODULES.items():
        (project / name).write_text(source)
    monkeypatch.syspath_prepend(project)
    monkeypatch.syspath_prepend(project / "site-packages")
    monkeypatch.setenv("PYTHONPATH", str(project / "site-packages"))
    yield
    forget_modules()


def forget_modules():
    rebuild.originals.clear()
    for name in ("own", "library"):
        sys.modules.pop(name, None)


def attempt(code, namespace):
    try:
        exec(code, namespace)
    except Exception as error:
        return type(error).__name__
    return None


def describe(namespace):
    exec(DESCRIBE, scope := {})
    return scope["describe"](namespace)


def uninterrupted(program):
    forget_modules()
    namespace = {"__name__": "__main__"}
    errors = [attempt(code, namespace) for code in program if code != RESUME]
    return errors, describe(namespace)


def in_process(program, folder):
    """The kernel's steps around each cell, without a kernel."""
    records, errors = {}, []

    def start():
        process.close()
        forget_modules()
        store = ChunkStore(folder / "chunks")
        store.read = lambda address: read_chunk(folder / address.hex(), address)
        fresh = Namespace(PickleContext({"__name__": "__main__"}, Blobs(store, folder)))
        process.enter_context(fresh.process.imports.watching())
        fresh.restore({key: body for key, body in records.items() if body is not None})
        return fresh

    with contextlib.ExitStack() as process:
        live = start()
        for number, code in enumerate(program, 1):
            if code == RESUME:
                live = start()
                continue
            live.begin_cell(code)
            errors.append(attempt(code, live.pickling.globals))
            records |= live.save(number)
        live.reach([EVERYTHING])
        return errors, describe(live.pickling.globals)


def in_kernels(program, session, resume):
    errors = []
    for code in program:
        if code == RESUME:
            session = resume(session)
        else:
            error = session.execute(code).error
            errors.append(error and error.type)
    run(session, DESCRIBE)
    described = session.execute("print(describe(globals()))").stdout.strip()
    session.close()
    return errors, described


@pytest.mark.parametrize("examples", [60, pytest.param(1500, marks=pytest.mark.long)])
@pytest.mark.timeout(1800)
def test_resumes_change_nothing_in_a_namespace(examples, tmp_path, monkeypatch):
    monkeypatch.setattr(long_lists, "LONG", 2)  # So that short lists take the shortcut too.
    monkeypatch.setattr(long_lists, "_ITEMS", 2)

    def check(program):
        assert in_process(program, tmp_path) == uninterrupted(program)

    generated(examples, check, programs(resumes=4), fresh=examples > 60)


@pytest.mark.parametrize("examples", [3, pytest.param(100, marks=pytest.mark.long)])
@pytest.mark.timeout(1800)
def test_resumes_change_nothing_in_a_kernel(examples, open_session, resume):
    names = (f"program-{number}" for number in itertools.count())

    def check(program):
        assert in_kernels(program, open_session(next(names)), resume) == uninterrupted(program)

    # Shrinking would take hundreds of kernels.
    generated(examples, check, programs(resumes=2), fresh=examples > 3, phases=[Phase.generate])


def test_an_object_that_a_cell_gave_a_library_can_be_changed_and_then_replaced(tmp_path):
    first = ["library.held = c", "a = library.held\na.note = a"]
    program = [PRELUDE, *first, RESUME, "a = [1]", "library.held = a", RESUME]
    assert in_process(program, tmp_path) == uninterrupted(program)
