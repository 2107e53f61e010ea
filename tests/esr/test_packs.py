import os
from pathlib import Path

import pytest

from tests.esr.support import SAMPLE, exported, refused

PACK = """
name, version = %r, %r
def detect(prompt, cwd): return 0.99 * ("paper" in prompt)
def expand(goal, cwd):
    return {
        "entities": [{"entity_id": "paper", "role": "Task"}, {"entity_id": "ed", "role": "Actor"}],
        "relations": [{"from": "ed", "to": goal if goal == "ghost" else "paper", "type": "scores"}],
    }
def validate(context, cwd): return {"gaps": [cwd.name]}
"""


@pytest.mark.parametrize(
    ("prompt", "name", "score"),
    [
        ("Fix the bug in login", "software", 0.85),
        ("Refactor the parser", "refactor", 0.75),
        ("REFACTOR it and extract a class", "refactor", 0.92),
        ("Design a tool, a good tool", "agent-tool", 0.75),
        ("Design an MCP tool", "agent-tool", 0.92),
        ("Rename the tool", "agent-tool", 0.75),
        ("A toolbox of prefixes and extractors", "software", 0.2),
    ],
)
def test_detection_scores_whole_words_and_breaks_ties_by_name(graph, prompt, name, score):
    match = graph.detect_pack(prompt)
    assert (match.name, match.score) == (name, score)


@pytest.mark.parametrize(
    ("pack", "root", "parts", "artifacts", "constraints"),
    [
        ("software", "task-main", "", 0, 2),
        ("agent-tool", "task-tool-contract", "schema errors timeout idempotency tests", 4, 6),
        ("refactor", "task-refactor", "audit extract migrate remove verify document", 2, 5),
    ],
)
def test_the_built_in_packs_expand_once_for_each_goal(
    graph, pack, root, parts, artifacts, constraints
):
    assert graph.expand_with_pack("One", pack).root == root
    first, task = exported(graph), graph.get_entity(root)
    assert (task.state, task.confidence, task.label) == ("draft", 0.5, "One")
    own = [r["from"] for r in first["relations"] if (r["type"], r["to"]) == ("part_of", root)]
    assert [id.rpartition("-")[2] for id in own] == parts.split()
    assert all(graph.get_entity(id).confidence == 0.4 for id in own)
    chain = {(r.source, r.target) for r in graph.get_relations_by_type("depends_on")}
    assert chain == (set(zip(own[1:], own, strict=False)) if pack == "refactor" else set())
    assert len(first["artifacts"]) == artifacts
    assert len(graph.get_closure_status(root).unsatisfied_constraints) == constraints

    assert not graph.expand_with_pack("One", pack).created and exported(graph) == first
    assert graph.expand_with_pack("Two", pack).entities[0]["entity_id"] == f"{root}-2"
    assert len(exported(graph)["entities"]) == 2 * len(first["entities"])
    graph.remove_entity(root)
    assert graph.expand_with_pack("One", pack).created


def test_a_goal_that_pi_esr_expanded_is_not_expanded_again(graph):
    graph.import_state(SAMPLE)
    assert not graph.expand_with_pack("Add a dry-run flag to the import command").created


@pytest.mark.parametrize("pack", ["software", "agent-tool", "refactor"])
def test_a_packs_own_constraints_meet_its_baseline_and_nothing_does_not(graph, pack):
    constraints = graph.expand_with_pack("g", pack).constraints
    assert (
        graph.validate_with_pack(pack, "\n".join(c["description"] for c in constraints)).gaps == []
    )
    assert graph.validate_with_pack(pack, "").gaps


def test_findings_rank_sections_above_signals_above_weak_signals(graph):
    text = "Keep the public API. No import cycles. Add tests. Docs maybe later."
    review = graph.validate_with_pack("refactor", text)
    assert [(f["severity"], f["id"]) for f in review.review_findings] == [
        ("high", "missing_section:callers"),
        ("medium", "missing_signal:existing tests"),
        ("medium", "missing_signal:call sites"),
        ("low", "weak_signal:documentation"),
    ]
    assert [item["priority"] for item in review.remediation_items][::3] == ["high", "low"]
    assert review.baseline_diffs[0]["weak_signals"] == ["documentation"]


def test_packs_are_found_afresh_and_the_first_name_wins(graph, project, monkeypatch, distribution):
    def version():
        return {pack.name: pack.version for pack in graph.list_packs()}["software"]

    distribution("rlm.packs", "mine", PACK % ("software", "entry point"))
    assert version() == "entry point"
    (own := Path(os.environ["RLM_CONFIG_DIR"], "packs")).mkdir()
    (own / "mine.py").write_text(PACK % ("software", "config"))
    assert version() == "config"
    (package := project / "a/mine").mkdir(parents=True)
    (project / "b").mkdir()
    (project / "b/mine.py").write_text(PACK % ("software", "b"))
    monkeypatch.setenv("ESR_PACKS_PATH", "a::b")
    assert version() == "b"
    (package / "inner.py").write_text(PACK % ("software", "a"))
    (package / "__init__.py").write_text("from .inner import *")
    assert version() == "a"
    assert graph.validate_with_pack("software", "").gaps == [project.name]


def test_broken_packs_are_reported_and_expansion_is_atomic(graph, project, monkeypatch):
    monkeypatch.setenv("ESR_PACKS_PATH", str(project))
    (project / "good.py").write_text(PACK % ("papers", 1))
    with refused("not_found", "pack papers: there is no entity 'ghost'"):
        graph.expand_with_pack("ghost", "papers")
    assert graph.changes(0) == []
    for name, source in {
        "a": "def (",
        "b": "name = 'b'",
        "c": PACK % ("c", 1) + "detect = 1",
    }.items():
        (project / f"{name}.py").write_text(source)
    with pytest.warns(UserWarning) as said:
        assert graph.expand_with_pack("a paper").pack == "papers"
    for warning, words in zip(
        said, ("a.py: Syntax", "b.py: it lacks", "c.py: detect"), strict=True
    ):
        assert words in str(warning.message)
