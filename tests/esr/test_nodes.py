import subprocess
import sys
import threading
from pathlib import Path

import pytest

from rlm_esr import Graph
from tests.esr.support import FILE, refused


@pytest.fixture(autouse=True)
def task(graph):
    graph.create_entity("t", "Task")


def states(results):
    return [result.state for result in results.values()]


def test_three_independent_nodes_overlap(graph):
    together = threading.Barrier(3, timeout=20)
    for id in "abc":
        graph.add_node(id, "t", lambda: together.wait())
    assert sorted(result.output for result in graph.run().values()) == [0, 1, 2]


def test_changing_the_third_of_five_reruns_three_also_after_reopening():
    def run(third):
        with Graph("esr.db") as graph:
            if not graph.list_tasks():
                graph.create_entity("t", "Task")
            for n in range(5):
                step = third if n == 2 else lambda deps: sum(deps.values()) + 1
                graph.add_node(str(n), "t", step, depends_on=[str(n - 1)] * bool(n), cache=True)
            return graph.run()

    assert run(lambda deps: deps["1"] * 10)["4"].output == 22
    again = run(lambda deps: deps["1"] * 100)
    assert states(again) == ["cached"] * 2 + ["succeeded"] * 3 and again["4"].output == 202


def test_inputs_captured_constants_and_only_the_tasks_own_artifacts_invalidate(graph):
    def run(n, factor):
        graph.add_node("a", "t", lambda n: n * factor, {"n": n}, cache=True)
        return states(graph.run())[0]

    assert [
        run(1, 2),
        run(1, 2),
        run(2, 2),
        run(2, 3),
    ] == ["succeeded", "cached", "succeeded", "succeeded"]
    assert [run(2, (1,)), run(2, (1,)), run(2, (2,))] == ["succeeded", "cached", "succeeded"]
    graph.update_artifact(**FILE)
    assert run(2, 3) == "cached"
    graph.link_relation("t", "f", "produces")
    assert run(2, 3) == "succeeded"
    graph.update_artifact(**FILE)
    assert run(2, 3) == "succeeded"


def test_failure_blocks_only_descendants_and_retries_are_counted(graph):
    flaky = iter([0, 0, 1])

    async def free():
        return 1 / next(flaky)

    graph.add_node("bad", "t", lambda: 1 / 0, max_retries=1)
    graph.add_node("child", "t", lambda bad: 1, depends_on=["bad"])
    graph.add_node("grandchild", "t", lambda: 1, depends_on=["child"])
    graph.add_node("free", "t", free, max_retries=5)
    graph.add_node("set", "t", lambda: {1})
    graph.add_node("exit", "t", lambda: sys.exit(2))
    found = graph.run()
    assert states(found) == ["failed", "blocked", "blocked", "succeeded", "failed", "failed"]
    assert [one.attempts for one in found.values()] == [2, 0, 0, 3, 1, 1]
    assert "ZeroDivisionError" in found["bad"].error and "JSON" in found["set"].error


def test_a_run_stops_at_its_steps_and_the_next_carries_on(graph):
    for n in range(3):
        graph.add_node(str(n), "t", lambda: None, depends_on=[str(n - 1)] * bool(n))
    assert states(graph.run(1)) == ["succeeded", "ready", "pending"]
    assert states(graph.run(1)) == ["cached", "succeeded", "ready"]
    assert states(graph.run(1)) == ["cached", "cached", "succeeded"]
    assert states(graph.run()) == ["succeeded"] * 3


def test_a_failure_does_not_use_up_the_steps_of_every_call(graph):
    graph.add_node("bad", "t", lambda: 1 / 0)
    graph.add_node("good", "t", lambda: 1)
    assert [states(graph.run(1)) for _ in "12"] == [["failed", "ready"], ["failed", "succeeded"]]


def test_a_node_reads_its_file_again_unless_it_asks_for_the_cache(graph):
    graph.add_node("load", "t", lambda path: Path(path).read_text().split(), {"path": "a.csv"})
    graph.add_node("count", "t", lambda load: len(load), depends_on=["load"], cache=True)
    for text, state, count in [("a", "succeeded", 1), ("a b", "succeeded", 2), ("a", "cached", 1)]:
        Path("a.csv").write_text(text)
        found = graph.run()
        assert (states(found), found["count"].output) == (["succeeded", state], count)


CLOSING = "def make(v):\n    return lambda: str({})\nnode = make({{}})".format
CHANGES = [
    (CLOSING("v"), "date(2031, 1, 1)", "date(2031, 1, 2)"),
    (CLOSING("v"), "Decimal('1.0')", "Decimal('1.00')"),
    (CLOSING("v"), "[dict(a=1)]", "[dict(a=True)]"),
    (CLOSING("sorted(v)"), "set('abc')", "set('abd')"),
    (CLOSING("v(1, 2)"), "min", "max"),
    (CLOSING("v(1)"), "partial(max, 2)", "partial(max, 3)"),
    (CLOSING("v('b')"), "'a'.__add__", "'c'.__add__"),
    (CLOSING("v[0]()"), "[lambda: 1]", "[lambda: 2]"),
    (CLOSING("v.sqrt(4)"), "__import__('math')", "__import__('cmath')"),
    (CLOSING("v[5000]"), "numpy.arange(9999)", "numpy.where(numpy.arange(9999) == 5000, 0, 1)"),
    ("k = {}\nnode = lambda: eval('k')", "1", "2"),
    ("m = type(numpy)('mine'); m.k = {}\nnode = lambda: vars(m)['k']", "1", "2"),
    ("class M(type): k = {}\nclass A(metaclass=M): ...\nnode = lambda: A.k", "1", "2"),
    ("class A: __getstate__ = lambda _: 0\na = A(); a.k = {}\nnode = lambda: a.k", "1", "2"),
    ("RATE = {}\nnode = lambda: [RATE for _ in 'a']", "1", "2"),
    (
        "def b(n): return a(n - 1) if n else {}\ndef a(n): return b(n)\nnode = lambda: a(2)",
        "1",
        "2",
    ),
    ("@cache\ndef helper(n={}): return n\nnode = lambda: helper()", "1", "2"),
    ("@contextmanager\ndef c(): yield {}\ndef node():\n with c() as n: return n", "1", "2"),
    (
        "class A:\n @property\n def n(self): return {}\nclass B(A): ...\nnode = lambda: B().n",
        "1",
        "2",
    ),
    ("@dataclass\nclass A:\n n: int\n def f(self): return self.n\nnode = A({}).f", "1", "2"),
    ("class A(Enum):\n N = {}\na = A.N\nnode = lambda: a.value", "1", "2"),
]
IMPORTS = (
    "import numpy; from datetime import date; from decimal import Decimal; from enum import Enum\n"
    "from functools import *; from contextlib import contextmanager; from dataclasses import *\n"
)


@pytest.mark.parametrize(("source", "old", "new"), CHANGES)
def test_a_cached_node_runs_again_when_anything_that_it_reaches_changes(graph, source, old, new):
    def run(value):
        exec(IMPORTS + source.format(value), scope := {"__name__": "__main__"})
        graph.add_node("a", "t", scope["node"], cache=True)
        return graph.run()["a"]

    first, same, changed = run(old), run(old), run(new)
    assert (same.state, changed.state) == ("cached", "succeeded") and first.output != changed.output


def test_a_helper_that_is_redefined_after_the_node_was_added_counts(graph):
    exec("def helper(): return 1\nnode = lambda: helper()", scope := {})
    graph.add_node("a", "t", scope["node"], cache=True)
    assert graph.run()["a"].output == 1
    exec("def helper(): return 2", scope)
    assert graph.run()["a"].output == 2


@pytest.mark.parametrize("use", ["return mine.f()", "from mine import f; return f()"])
def test_the_cache_holds_in_another_process_until_the_users_module_changes(use):
    script = (
        f"import rlm_esr\n{'import mine' * ('from' not in use)}\ndef node(): {use}\n"
        "graph = rlm_esr.Graph('b.db'); graph.list_tasks() or graph.create_entity('t', 'Task')\n"
        "graph.add_node('a', 't', node, cache=True); a = graph.run()['a']; print(a.state, a.output)"
    )

    def run(words):
        Path("mine.py").write_text(f"WORDS = set({words!r})\ndef f(): return len(WORDS)")
        return subprocess.check_output([sys.executable, "-Bc", script], text=True).strip()

    assert [run("abcdef"), run("abcdef"), run("abc")] == ["succeeded 6", "cached 6", "succeeded 3"]


def test_a_node_that_holds_what_cannot_be_compared_is_never_cached(graph):
    numbers = (n for n in range(9))
    graph.add_node("a", "t", lambda: next(numbers), cache=True)
    with pytest.warns(UserWarning, match="'a' is not cached.*generator"):
        assert [graph.run()["a"].output for _ in "12"] == [0, 1]


def test_nodes_that_could_never_run_are_refused(graph):
    with refused("invalid_value", "'typo'"):
        graph.add_node("a", "t", lambda typo: 1, {"type": 1})
    with refused("invalid_value", "named parameters"):
        graph.add_node("a", "t", dict)
    graph.add_node("a", "t", lambda: 1, depends_on=["b"])
    with refused("cycle"):
        graph.add_node("b", "t", lambda: 1, depends_on=["a"])
    with refused("not_found", "'b'"):
        graph.run()


def test_nodes_go_with_their_task(graph):
    graph.add_node("old", "t", lambda: 1)
    graph.clear()
    graph.create_entity("u", "Task")
    graph.add_node("new", "u", lambda: 2)
    assert list(graph.run()) == ["new"]
