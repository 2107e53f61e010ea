"""The rules, on the library."""

import graphlib
import itertools
import json
import random
import re
from xml.etree import ElementTree

import pytest

from rlm_esr import ESRError, Graph, Policy, heights
from rlm_esr.graph import backend_of
from rlm_esr.records import ACYCLIC
from tests.esr.support import (
    CONTEXTS,
    FILE,
    ORACLE,
    SAMPLE,
    VERDICT,
    check_against_oracle,
    exported,
    refused,
)


@pytest.mark.parametrize("case", ORACLE, ids=lambda case: case["name"])
def test_it_does_what_pi_esr_was_recorded_doing(case):
    outcomes = []
    with Graph(policy=Policy(**case.get("policy", {}))) as graph:
        for step in case["steps"]:
            before = backend_of(graph).dump(), graph.memory.journal()
            try:
                outcomes.append((None, getattr(graph, step["op"])(**step["args"])))
            except ESRError as error:
                outcomes.append((error.code, None))
                assert (backend_of(graph).dump(), graph.memory.journal()) == before
        check_against_oracle(case, outcomes, exported(graph))


def test_the_table_of_transitions():
    allowed = {
        "draft": "active stable blocked deprecated",
        "active": "stable blocked deprecated",
        "stable": "active blocked deprecated",
        "blocked": "draft active deprecated",
        "deprecated": "draft",
    }
    with Graph() as graph:
        for old, new in itertools.product(allowed, repeat=2):
            graph.create_entity(id := f"{old} {new}", "Task", state=old)
            if new in (old, *allowed[old].split()):
                assert graph.update_state(id, new).state == new
            else:
                with refused("invalid_transition"):
                    graph.update_state(id, new)


@pytest.mark.parametrize(
    "arguments",
    [
        *({"entity_id": id} for id in ("", " ", None, 7, "\ud800", "a\0b", "x" * 5000)),
        *({"confidence": c} for c in (float("nan"), True, "0.5", None, 10**400)),
        *({"metrics": m} for m in ({"a": float("inf")}, {"a": "1"}, {1: 1}, [1], {"a": None})),
        {"label": 3},
        {"role": ["Task"]},
    ],
    ids=lambda arguments: ascii(arguments)[:30],
)
def test_a_bad_value_is_refused(graph, arguments):
    with refused("invalid_value"):
        graph.create_entity(**{"entity_id": "a", "role": "Task"} | arguments)
    assert graph.changes(0) == []


def test_results_are_copies_that_read_as_dicts_and_as_objects(graph):
    entity = graph.create_entity("a", "Task", metrics=(metrics := {"n": 1}))
    entity.metrics["n"] = metrics["n"] = 2
    assert json.loads(json.dumps(graph.get_entity("a")))["metrics"] == {"n": 1}


def test_versions_and_revisions_rise_and_outlast_clearing(graph):
    graph.create_entity("a", "Task")
    assert graph.update_state("a", "active", expected_version=1).version == 2
    with refused("version_conflict", "at version 2"):
        graph.update_state("a", "stable", expected_version=1)
    with refused("invalid_value", "give a state"):
        graph.update_state("nobody")
    graph.clear()
    logged = [(c.revision, c.op, c.actor, c.session) for c in graph.changes(1)]
    assert logged == [(2, "update_state", "library", "s1"), (3, "clear", "library", "s1")]
    assert graph.get_context() == "[ESR_CONTEXT]\nentities:\nrelations:\nartifacts:\nrevision 3"


def test_a_transaction_keeps_all_or_nothing_and_survives_a_caught_refusal(graph):
    with pytest.raises(ZeroDivisionError), graph.transaction():
        graph.create_entity("lost", "Task")
        graph.update_state("lost", "active")
        raise ZeroDivisionError
    with graph.transaction():
        graph.create_entity("t", "Task")
        with refused("not_found", "evaluator"):
            graph.complete_task("t", [FILE], VERDICT)
    assert [one["entity_id"] for one in exported(graph)["entities"]] == ["t"]
    assert graph.memory.journal() == []


def test_repeated_evidence_is_tolerated_only_in_completing(graph):
    graph.create_entity("t", "Task")
    graph.create_entity("ci", "Actor")
    graph.evaluate("t", **VERDICT)
    graph.update_state("t", confidence=0.1)
    ref = {"provider": "p", "ref_id": "1", "kind": "note"}
    for _ in range(2):
        done = graph.complete_task("t", [FILE], VERDICT, ref)
        assert (done.promoted, done.confidence, done.memory_ref_ids) == (True, 0.9, ["1"])
    with refused("duplicate"):
        graph.attach_memory_ref("t", **ref)
    with refused("invalid_value", "'metric'"):
        graph.complete_task("t", [], VERDICT | {"metric": {}})


def test_strict_gates_every_route_to_a_stable_task():
    with Graph(policy=Policy(strict=True)) as graph:
        for route in (
            lambda: graph.import_state("lax.json"),
            lambda: graph.create_entity("u", "Task", state="stable"),
        ):
            with Graph() as lax:
                lax.create_entity("u", "Task", state="stable")
                lax.export_state("lax.json")
            with refused("invalid_transition", "strict"):
                route()
        graph.create_entity("t", "Task")
        graph.create_entity("ci", "Actor")
        draft = FILE | {"sections": [{"name": "a", "state": "draft"}]}
        done = graph.complete_task("t", [draft], VERDICT | {"confidence": 0.49})
        assert (done.promoted, done.missing) == (False, ["stable_artifact", "confidence"])
        with refused("invalid_transition", "stable_artifact"):
            graph.update_state("t", "stable", 1)
        assert graph.complete_task("t", [FILE], VERDICT | {"confidence": 0.5}).promoted


@pytest.mark.parametrize("seed", range(6))
def test_exactly_the_links_that_close_a_cycle_are_refused(graph, seed):
    chance, ids, links = random.Random(seed), [f"e{n}" for n in range(8 + 6 * seed)], set()
    for id in ids:
        graph.create_entity(id, "Concept")
    for step in range(500):
        link = chance.choice(ids), chance.choice(ids), chance.choice(ACYCLIC)
        if link in links:
            graph.remove_relation(*link)
            links.remove(link)
            continue
        sorter = graphlib.TopologicalSorter()
        for source, target, _ in (*links, link):
            sorter.add(source, target)
        try:
            sorter.prepare()
        except graphlib.CycleError:
            with refused("cycle"):
                graph.link_relation(*link)
        else:
            graph.link_relation(*link)
            links.add(link)
        if step % 100 == 20:
            graph.export_state("again.json")
            graph.import_state("again.json", replace=True)


def shuffled_dependencies(graph, tasks, reach):
    chance = random.Random(0)
    links = {(n, chance.randrange(max(n - reach, 0), n)) for n in [*range(1, tasks)] * 3}
    for n in range(tasks):
        graph.create_entity(str(n), "Task")
    return [(str(a), str(b), "depends_on") for a, b in chance.sample(sorted(links), len(links))]


@pytest.mark.parametrize("spacing", [1, 50, heights.SPACING])
def test_no_link_of_a_deep_graph_can_be_reversed_however_crowded_it_is(graph, spacing, monkeypatch):
    """The first release stored heights that lie 1 apart."""
    monkeypatch.setattr(heights, "SPACING", spacing)
    links = shuffled_dependencies(graph, 400, 12)
    for link in links:
        graph.link_relation(*link)
    for source, target, type in links:
        with refused("cycle"):
            graph.link_relation(target, source, type)


def test_ten_times_the_links_in_random_order_take_about_ten_times_the_statements():
    def statements_for_each(tasks):
        with Graph() as graph:
            links, statements = shuffled_dependencies(graph, tasks, 20), []
            backend_of(graph).store._connection.set_trace_callback(statements.append)
            for link in links:
                graph.link_relation(*link)
        return len(statements) / len(links)

    assert statements_for_each(3000) < 1.25 * statements_for_each(300)


@pytest.mark.parametrize("case", CONTEXTS, ids=lambda case: case["name"])
def test_the_context_is_short_and_whole_in_whatever_order_it_was_built(case):
    seen = set()
    for seed in range(3):
        steps = random.Random(seed).sample(case["ops"], len(case["ops"]))
        with Graph() as graph:
            for step in sorted(steps, key=lambda step: step["op"] != "create_entity"):
                getattr(graph, step["op"])(**step["args"])
            seen.add((graph.get_context(), graph.fingerprint()))
            state = exported(graph)
    ((text, fingerprint),) = seen
    assert len(text) <= 0.75 * case["upstream_chars"] and re.fullmatch("[0-9a-f]{8}", fingerprint)
    for e in state["entities"]:
        words = [e["entity_id"], e["role"], e["state"], str(e["confidence"])]
        words += [f'"{e["label"]}"'] if "label" in e else []
        words += [f"{name}={value}" for name, value in sorted(e["metrics"].items())]
        assert " ".join(words) in text.splitlines()
    assert {f"{r['from']} {r['type']} {r['to']}" for r in state["relations"]} < {*text.splitlines()}


def test_the_fingerprint_follows_content_alone(graph):
    graph.create_entity("a", "Task", metrics={"n": 1})
    first = graph.fingerprint()
    graph.update_state("a", metrics={"n": 2})
    assert graph.fingerprint() != first
    graph.update_state("a", metrics={"n": 1.0})
    assert graph.fingerprint() == first


def test_context_can_be_a_neighbourhood_or_a_notice(graph):
    graph.import_state(SAMPLE)
    assert graph.get_context(33) == "[ESR_CONTEXT]\nunchanged since revision 33"
    assert graph.get_context(32) == graph.get_context()
    near = graph.get_context(entity_id="dedupe")
    assert "task-main depends_on dedupe" in near and "dedupe depends_on parse-csv" in near
    assert "fx-rates" not in near and "fx-rates" in graph.get_context(entity_id="dedupe", depth=2)
    assert len(graph.get_relations_for("dedupe")) == len(graph.get_relations_by_type("produces"))


def test_text_stays_text_in_every_view(graph):
    nasty = 'a"]\nrelations:\u2028<script>&\x1b[2J`$x$`-->'
    graph.create_entity(nasty, "Task", nasty, metrics={nasty: 1})
    graph.link_relation(nasty, nasty, "blocks")
    assert len(graph.get_context().splitlines()) == 7
    drawing = graph.show()
    assert all(line.isprintable() for line in drawing.tree().split("\n"))
    assert not set("<&`$\x1b") & set(drawing.mermaid().replace("<br>", ""))
    tags = {one.tag.rpartition("}")[2] for one in ElementTree.fromstring(drawing.svg()).iter()}
    assert tags == {"svg", "marker", "path", "rect", "text", "g", "title"}


@pytest.mark.parametrize("seed", range(5))
def test_drawings_show_each_entity_once_and_no_box_covers_another(graph, seed):
    chance, ids = random.Random(seed), [f"e{n:02}" for n in range(30)]
    for id in ids:
        graph.create_entity(id, chance.choice(["Task", "Constraint", "Artifact"]))
    for source, target in chance.sample(list(itertools.product(ids, ids)), 45):
        kinds = ["validates", "produces", "blocks"] + ["part_of"] * (source < target)
        graph.link_relation(source, target, chance.choice(kinds))
    tree = graph.show().tree()
    assert sorted(re.findall(r"○ (e\d+)", tree)) == ids and tree.count("─ ") == 45
    found = re.findall(r'<rect x="(\d+)" y="(\d+)"', graph.show().svg())
    assert len(found) == 30
    for (x, y), (other_x, other_y) in itertools.combinations(found, 2):
        assert abs(int(x) - int(other_x)) >= 184 or abs(int(y) - int(other_y)) >= 66


def test_a_picture_tells_long_ids_apart_and_no_label_covers_another(graph):
    graph.import_state(SAMPLE)
    texts = list(
        ElementTree.fromstring(graph.show().svg()).iter("{http://www.w3.org/2000/svg}text")
    )
    assert len({text.text for text in texts if text.get("font-weight")}) == 14
    assert "Skip transactions already|in the ledger" in "|".join(text.text for text in texts)
    labels = [(int(text.get("x")), int(text.get("y"))) for text in texts if text.get("stroke")]
    assert len(labels) == 13
    for (x, y), (other_x, other_y) in itertools.combinations(labels, 2):
        assert abs(x - other_x) > 60 or abs(y - other_y) > 10
