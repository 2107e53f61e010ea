"""Files and processes."""

import json
import os
import subprocess
import sys

import pytest

from rlm_esr import Graph
from rlm_namespace.errors import StoreError
from tests.esr.support import SAMPLE, exported, refused


def start(code, *arguments):
    prelude = "import sys, rlm_esr; me = sys.argv[1]; print(flush=True); input()\n"
    command = [sys.executable, "-c", f"{prelude}g = rlm_esr.Graph('esr.db')\n{code}", *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def race(code, count):
    """What each process printed. They are let go together."""
    processes = [start(code, str(number)) for number in range(count)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    said = [process.communicate(timeout=100)[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * count
    return said


def test_eight_processes_that_make_the_file_together_lose_no_entity_and_no_note():
    code = """
for n in range(40):
    g.create_entity(f"{me}-{n}", "Task")
    g.memory.store("shared", f"{me}-{n}")
    g.update_state(f"{me}-0", metrics={str(n): n})
"""
    race(code, 8)
    everything = {f"{me}-{n}" for me in range(8) for n in range(40)}
    with Graph("esr.db") as graph:
        assert {task.task_id for task in graph.list_tasks()} == everything
        assert {note.content for note in graph.memory.recall("shared", limit=999)} == everything
        assert [change.revision for change in graph.changes(0, 999)] == list(range(1, 641))


def test_of_racing_opposite_edges_exactly_one_is_admitted():
    with Graph("esr.db") as graph:
        for n in range(200):
            graph.create_entity(str(n), "Concept")
    code = """
for n in range(0, 200, 2):
    try: g.link_relation(str(n + int(me)), str(n + 1 - int(me)), "depends_on"); print("ok")
    except rlm_esr.ESRError as error: print(error.code)
"""
    outcomes = zip(*map(str.split, race(code, 2)), strict=True)
    assert [sorted(pair) for pair in outcomes] == [["cycle", "ok"]] * 100


def test_a_killed_writer_leaves_no_lock_and_no_half():
    code = """
g.create_entity("kept", "Task")
with g.transaction():
    g.create_entity("half", "Task"); print(flush=True); input()
"""
    with start(code, "") as writer:
        print(file=writer.stdin, flush=True)
        writer.stdout.readline(), writer.stdout.readline()
        graph = Graph("esr.db")
        assert [task.task_id for task in graph.list_tasks()] == ["kept"]
        writer.kill()
    with graph:
        graph.create_entity("half", "Task")


@pytest.mark.parametrize("way", [1, -1])
def test_a_chain_of_ten_thousand_builds_and_reloads(way):
    with Graph("esr.db") as graph, graph.transaction():
        graph.create_entity("0", "Concept")
        for n in range(1, 10_000):
            graph.create_entity(str(n), "Concept")
            graph.link_relation(*(str(n), str(n - 1))[::way], "depends_on")
    with Graph("esr.db") as graph:
        if way == 1:
            graph.export_state("chain.json")
            graph.import_state("chain.json", replace=True)
        assert len(graph.get_relations_by_type("depends_on")) == 9_999
        with refused("cycle"):
            graph.link_relation(*("0", "9999")[::way], "part_of")


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: b"junk" * 999, lambda data: data[:5000]]
)
def test_corruption_is_an_error_and_never_an_empty_graph(project, damage):
    with Graph("esr.db") as graph:
        graph.import_state(SAMPLE)
    (project / "esr.db").write_bytes(left := damage((project / "esr.db").read_bytes()))
    with pytest.raises(StoreError, match="damaged"), Graph("esr.db") as graph:
        graph.get_context()
    assert (project / "esr.db").read_bytes() == left


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_sample_round_trips(graph, project, encoding):
    state = json.loads(SAMPLE.read_text())
    state["relations"][0]["metadata"] = state["memory_refs"][0]["metadata"] = {"why": ["é"]}
    (project / "in.json").write_text(json.dumps(state, ensure_ascii=False), encoding)
    assert graph.import_state("in.json")["entities"] == 14
    assert exported(graph) == state
    with refused("duplicate", "replace"):
        graph.import_state(SAMPLE)
    graph.import_state(SAMPLE, replace=True)
    assert exported(graph) == json.loads(SAMPLE.read_text()) | {"version": 34}


def link(source, type, target):
    return lambda state: state["relations"].append({"from": source, "type": type, "to": target})


@pytest.mark.parametrize(
    ("spoil", "code", "words"),
    [
        (lambda s: s["entities"][3].update(role="Epic"), "invalid_value", "entities[3]: role"),
        (lambda s: s["entities"][1].pop("state"), "invalid_value", "entities[1]: it lacks state"),
        (lambda s: s["entities"][0].update(updated_at="May"), "invalid_value", "[0]: updated_at"),
        (lambda s: s["entities"].append(s["entities"][0]), "duplicate", "entities[14]: 'ci'"),
        (lambda s: s["artifacts"][2].update(sections=3), "invalid_value", "artifacts[2]: sections"),
        (lambda s: s["memory_refs"][1].update(entity_id="x"), "not_found", "memory_refs[1]"),
        (lambda s: s.pop("relations"), "invalid_value", "lacks relations"),
        (link("ci", "blocks", "ghost"), "not_found", "relations[13]: its 'to' is 'ghost'"),
        (link("parse-csv", "part_of", "task-main"), "cycle", "'dedupe' → 'parse-csv'"),
        (link("ci", "triggers", "ci"), "cycle", "'ci' → 'ci'"),
        (
            lambda s: [link("ci", type, "dedupe")(s) for type in ("supports", "contradicts")],
            "contradiction",
            "relations[13]",
        ),
    ],
)
def test_a_malformed_file_is_refused_with_the_place_and_cause(graph, project, spoil, code, words):
    graph.create_entity("mine", "Task")
    before, state = exported(graph), json.loads(SAMPLE.read_text())
    spoil(state)
    (project / "bad.json").write_text(json.dumps(state))
    with refused(code, words):
        graph.import_state("bad.json", replace=True)
    assert exported(graph) == before


def test_a_file_that_is_cut_short_is_refused_with_the_line(graph, project):
    (project / "cut.json").write_text('{\n"entities": [\n{')
    with refused("invalid_value", "line 3"):
        graph.import_state("cut.json")


def test_an_export_keeps_a_files_mode_and_goes_through_a_pipe(graph, project):
    (project / "out.json").touch(0o600)
    graph.export_state("out.json")
    assert (project / "out.json").stat().st_mode & 0o777 == 0o600
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        graph.export_state("pipe")
        assert json.load(pipe)["entities"] == []
