import sys
import threading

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
                graph.add_node(str(n), "t", step, depends_on=[str(n - 1)] * bool(n))
            return graph.run()

    assert run(lambda deps: deps["1"] * 10)["4"].output == 22
    again = run(lambda deps: deps["1"] * 100)
    assert states(again) == ["cached"] * 2 + ["succeeded"] * 3 and again["4"].output == 202


def test_inputs_captured_constants_and_only_the_tasks_own_artifacts_invalidate(graph):
    def run(n, factor):
        graph.add_node("a", "t", lambda n: n * factor, {"n": n})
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
