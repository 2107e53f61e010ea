"""What holds a task back, under the default policy."""

import pytest

from tests.esr.support import FILE, VERDICT, refused

INVALID = FILE | {"sections": [{"name": "body", "state": "invalid"}]}


@pytest.fixture(autouse=True)
def task(graph):
    graph.create_entity("t", "Task", state="active")
    graph.create_entity("ci", "Actor")


def gate(graph, state, role="Constraint"):
    graph.create_entity("k", role, "Lint is clean", state)
    graph.link_relation("k", "t", "validates")


@pytest.mark.parametrize("state", ["draft", "active", "blocked"])
@pytest.mark.parametrize("name", ["k", "Lint is clean", " lint  is clean."])
def test_an_unmet_constraint_is_named_and_is_settled_by_id_or_text(graph, state, name):
    gate(graph, state)
    held = graph.complete_task("t", [FILE], VERDICT, constraints=["Types check"])
    assert (held.promoted, held.task_state, held.missing) == (False, "active", ["constraint"])
    assert f'k "Lint is clean" is {state}' in held.left[0]
    done = graph.complete_task("t", [], VERDICT, constraints=[name, "Types check"])
    assert (done.promoted, done.left, len(done.satisfied_constraints)) == (True, [], 2)


@pytest.mark.parametrize(("state", "role"), [("deprecated", "Constraint"), ("draft", "Actor")])
def test_neither_a_withdrawn_constraint_nor_an_actor_is_a_gate(graph, state, role):
    gate(graph, state, role)
    assert graph.complete_task("t", [FILE], VERDICT).promoted


def test_another_tasks_constraint_is_not_settled(graph):
    graph.create_entity("k", "Constraint")
    with refused("not_found", "does not gate 't'"):
        graph.complete_task("t", [FILE], VERDICT, constraints=["k"])


def test_a_packs_constraints_gate_its_task_and_are_settled_by_their_text(graph):
    pack = graph.expand_with_pack("Fix the parser", "software")
    assert len(graph.complete_task(pack.root, [FILE], VERDICT).left) == 2
    met = [one["description"] for one in pack.constraints]
    assert graph.complete_task(pack.root, [], VERDICT, constraints=met).promoted


def test_an_invalid_artifact_holds_the_task_back_until_it_is_mended(graph):
    assert graph.complete_task("t", [INVALID], VERDICT).left == ["The artifact f is invalid."]
    graph.update_state("f", "active")
    assert not graph.complete_task("t", [FILE | {"id": "other"}], VERDICT).promoted
    assert graph.complete_task("t", [FILE], VERDICT).promoted


def test_only_its_own_evaluator_takes_back_a_failing_verdict(graph):
    assert graph.complete_task("t", [FILE], VERDICT | {"confidence": 0}).missing == ["confidence"]
    graph.create_entity("me", "Actor")
    held = graph.complete_task("t", [], VERDICT | {"evaluator": "me"})
    assert held.left == ["The latest verdict of ci has confidence 0."]
    assert graph.complete_task("t", [], VERDICT).promoted


def test_a_stable_task_stays_so(graph):
    graph.update_state("t", "stable")
    gate(graph, "blocked")
    assert [one.task_state for one in graph.list_tasks()] == ["stable"]


def test_the_example_in_the_help_of_link_relation_does_what_it_says(graph):
    arguments = eval(graph.link_relation.__doc__.partition(": ")[2].partition(" says")[0])
    graph.create_entity("a", "Task"), graph.create_entity("b", "Task")
    assert graph.link_relation(*arguments) == {"source": "a", "type": "depends_on", "target": "b"}


@pytest.mark.parametrize("link", ["k t blocks", "t k depends_on", "t k validates"])
def test_a_constraint_gates_however_it_was_linked(graph, link):
    graph.create_entity("k", "Constraint", state="blocked")
    graph.link_relation(*link.split())
    assert graph.complete_task("t", [FILE], VERDICT).unsatisfied_constraints == ["k"]
    assert graph.complete_task("t", [], VERDICT, constraints=["k"]).promoted
