"""A cell's code runs as it was written, and what models write all the time works."""

import ast
import random

import pytest

from tests.support import run

PIECES = [
    *(">>> ", "... ", "In [1]: ", "   ...: ", "    ", "\t", "\n", "\n", "\n", " \n", "\\\n"),
    *("!ls", "%time ", "%%bash", "x = !ls", "len?", "?", "# c", "```", "```python", ",f ", "/f"),
    *("\x0c", "\x1c", "\u2028", "\x85", "é", "{x}", "$x", "a", r"\"", r"\'", r"\\"),
]
SETTINGS = [
    "v = {}",
    "\n\nv = {}\n",
    "%pwd\nv = {}",
    "!true don\\'t\nv = {}\n!true",
    "if True:\n    !true\n    v = {}",
    "  v = {}\n  w = 1",
    "%%capture\nv = {}",
    "````python\nv = {}\n````",
]


def test_any_string_literal_reaches_a_cell_unchanged(session):
    rng = random.Random(1)
    for setting in SETTINGS * 25:
        quote = rng.choice(['"""', "'''"])
        literal = rng.choice(["", "r"]) + quote + "".join(rng.choices(PIECES, k=12)) + quote
        cell = setting.format(literal)
        assert run(session, cell, "v") == repr(ast.literal_eval(literal)), cell


def test_a_cell_magic_gets_its_body_as_written(session, project):
    body = "  indented\n>>> 1\n   \nIn [1]: x\n"
    run(session, f"%%writefile doc.txt\n{body}")
    assert (project / "doc.txt").read_text() == body


@pytest.mark.parametrize(
    "cell",
    [
        "```\nprint(42)\n```",
        "\n```py\nprint(42)```\n",
        "~~~repl\r\nprint(42)\r\n~~~",
        "```bash\necho $((6 * 7))\n```",
        ">>> n = 42\n>>> print(n)",
    ],
)
def test_a_fenced_or_pasted_cell_runs(session, cell):
    assert session.execute(cell).text == "42"


FIVE = "import asyncio, anyio\nasync def five():\n    await asyncio.sleep(0.01)\n    return 5\n"


def test_a_cell_runs_event_loops_as_a_script_does(session, project):
    (project / "library.py").write_text(FIVE + "def fetch():\n    return asyncio.run(five())")
    run(session, FIVE, "import library")
    for call in (
        "library.fetch()",
        "await asyncio.sleep(0); library.fetch()",
        "anyio.run(five)",
        "asyncio.new_event_loop().run_until_complete(five())",
        "asyncio.get_event_loop().run_until_complete(asyncio.gather(five(), five()))[1]",
        "with asyncio.Runner() as runner:\n    n = runner.run(five())\nn",
        "async def outer():\n    return library.fetch()\nasyncio.run(outer())",
        "task = asyncio.create_task(five()); asyncio.run(five()); await task",
    ):
        assert run(session, call) == "5", call


@pytest.mark.parametrize("runner", ["asyncio.run", "asyncio.get_event_loop().run_until_complete"])
def test_a_timeout_stops_such_a_loop_and_keeps_the_kernel(session, runner):
    run(session, "import asyncio")
    result = session.execute(f"kept = 1\n{runner}(asyncio.sleep(60))", timeout=0.5)
    assert result.status == "timeout" and run(session, "kept") == "1"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_pool_that_does_not_fork_gets_a_cells_definitions(session, resume, method):
    run(
        session,
        "import dataclasses, math, multiprocessing\n"
        "@dataclasses.dataclass\nclass Point:\n    x: float\n"
        "FACTOR, offset = 2, None\n"
        "def prepare(n):\n    global offset\n    offset = n\n"
        "def scaled(x): return math.floor(x) * FACTOR\n"
        "def move(point): return Point(scaled(point.x) + offset)",
    )
    mapped = run(
        resume(session),
        f"with multiprocessing.get_context({method!r}).Pool(2, prepare, [100]) as pool:\n"
        "    moved = pool.map(move, [Point(1.5), Point(2.5)])\n"
        "    lengths = pool.map(lambda word: len(word), ['ab'])\n"
        "moved == [Point(102), Point(104)], lengths",
    )
    assert mapped == "(True, [2])"


def test_a_forked_pool_still_uses_what_cannot_be_pickled(session):
    cell = (
        "import multiprocessing\nlock = multiprocessing.Lock()\n"
        "def guarded(n):\n    with lock:\n        return n\n"
        "with multiprocessing.get_context('fork').Pool(1) as pool:\n"
        "    got = pool.map(guarded, [1])"
    )
    assert run(session, cell, "got") == "[1]"


def test_importing_a_preloaded_name_works_and_hides_no_module(session, project):
    assert run(session, "import sh, tools\nfrom tools import ls\nls(), sh('echo a')") == "([], a)"
    (project / "tools.py").write_text("MINE = 1")
    assert run(session, "import tools; tools.MINE") == "1"


def test_every_way_to_run_a_command_uses_bash(session):
    cell = "print(sh('echo {a,b} &>/dev/null; echo {a,b}'))\n!echo {{a,b}}\nx = !echo {{a,b}}\nx[0]"
    assert session.execute(cell).text == "a b\na b\n'a b'"


def test_a_spawned_pool_runs_cached_functions(session):
    cached = "@functools.cache\ndef fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)"
    run(session, f"import functools, multiprocessing\n{cached}\ndef twice(n): return 2 * fib(n)")
    pool = "with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
    result = session.execute(f"{pool} print(pool.map(fib, [60]), pool.map(twice, [9]))", timeout=60)
    assert result.stdout == "[1548008755920] [68]\n"
