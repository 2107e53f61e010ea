"""Entity memory."""

import asyncio
import importlib
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import aclosing

import pytest

from rlm.esr.connections import Connections
from rlm.options import Options
from rlm.session.root import StateRoot
from rlm_esr import Graph
from rlm_esr.graph import backend_of
from rlm_namespace.errors import UsageError
from tests.esr.support import FILE, VERDICT, pi_memory, refused
from tests.support import wait_until

PROVIDER = """
notes, entries = [], []

class Provider:
    def available(self): return %s
    def store(self, entity_id, content, tags):
        notes.append({"id": f"n{len(notes)}", "entity_id": entity_id, "content": content})
        return notes[-1]
    def recall(self, entity_id, query, limit): return notes[::-1]
    def timeline(self, entity_id, limit): return notes
    def journal(self, entity_id, transition, limit):
        entries.extend([{"entity_id": entity_id, "transition": transition}] * bool(transition))
        return entries[::-1]
"""


def contents(notes):
    return [note.content for note in notes]


def test_notes_are_found_by_entity_and_by_text(graph):
    memory = graph.memory
    note = memory.store("a", "Straße is 100% slow", ["perf"])
    assert (note.tags, note.session_id) == (["perf", "session:s1"], "s1")
    for content in ("second", "third"):
        memory.store("a", content)
    memory.store("b_c", "also SLOW")
    assert contents(memory.recall("a", limit=2)) == ["third", "second"]
    assert memory.timeline("a", 1) == memory.recall(query="STRASSE") == [note]
    assert memory.recall(query="%") == memory.recall("a", "slow") == [note]
    assert contents(memory.recall(query="b_c")) == ["also SLOW"] and not memory.recall(query="b_")
    for call in (memory.recall, lambda: memory.store("a", " "), lambda: memory.store("", "x")):
        with refused("invalid_value"):
            call()


def test_each_real_change_of_state_is_journalled_and_outlives_the_entity(graph):
    graph.create_entity("t", "Task")
    graph.create_entity("ci", "Actor")
    for _ in range(2):
        graph.update_state("t", "active")
    graph.complete_task("t", [FILE], VERDICT | {"metrics": {"tests": 31}})
    graph.memory.journal("t", "by hand")
    graph.remove_entity("t")
    journal = [entry.transition for entry in graph.memory.journal("t")]
    assert journal == ["by hand", "active → stable", "draft → active"]
    first, _, completed = graph.memory.timeline("t")
    assert first.tags == ["state-transition", "from:draft", "to:active", "session:s1"]
    assert "task-completed" in completed.tags and "tests=31" in completed.content


def test_the_digest_has_five_short_notes_and_three_transitions(graph):
    graph.create_entity("t", "Task")
    for n in range(7):
        graph.memory.store("t", str(n) * 300)
        graph.memory.journal("t", f"step {n}")
    digest = graph.get_context(include_memory=True).split("memory:\n")[1].splitlines()[:-1]
    notes = [f't note "{str(n) * 199}…"' for n in (6, 5, 4, 3, 2)]
    assert digest == notes + [f't went "step {n}"' for n in (6, 5, 4)]


def test_the_null_provider_keeps_nothing():
    with Graph("esr.db", provider="null") as graph:
        graph.create_entity("t", "Task")
        graph.update_state("t", "active")
        assert graph.memory.store("t", "x").id is None
    with Graph("esr.db") as graph:
        assert graph.memory.recall("t") == graph.memory.journal() == []


def test_auto_prefers_an_available_provider_and_keeps_only_refs(distribution):
    distribution("rlm.memory", "away", PROVIDER % False, ":Provider")
    with Graph(provider="auto") as graph:
        name, why, _ = backend_of(graph).writer.choice
        assert name == "sqlite" and "away: it is not available" in why
    with Graph(provider="sqlte") as graph, pytest.raises(UsageError, match="There are: sqlite"):
        graph.memory.recall("t")
    module = distribution("rlm.memory", "vault", PROVIDER % True, ":Provider")
    with Graph("esr.db", provider="auto") as graph:
        graph.create_entity("t", "Task")
        graph.memory.store("t", "secret")
        with pytest.raises(KeyError), graph.transaction():
            graph.update_state("t", "blocked")
            raise KeyError
        graph.update_state("t", "active")
        assert contents(graph.memory.timeline("t")) == ["secret", "draft → active"]
        assert [entry.transition for entry in graph.memory.journal()] == ["draft → active"]
        assert graph.get_closure_status("t").memory_ref_ids == ["n0"]
    assert len(importlib.import_module(module).notes) == 2
    with Graph("esr.db") as graph:
        assert graph.memory.recall("t") == []


def test_a_provider_gets_a_note_once_though_the_graph_is_locked(distribution, project):
    module = importlib.import_module(
        distribution("rlm.memory", "vault", PROVIDER % True, ":Provider")
    )
    service = Connections(
        root := StateRoot(project / ".rlm"),
        Options.of_a_command(root, project, {"memory": {"provider": "vault"}}, False),
        "s1",
    )

    async def store():
        async with aclosing(service):
            await service("call", "memory.store", {"entity_id": "t", "content": "x"}, None, "cell")

    with Graph(".rlm/esr.db") as other, ThreadPoolExecutor() as pool:
        other.create_entity("t", "Task")
        with other.transaction():
            storing = pool.submit(asyncio.run, store())
            wait_until(lambda: module.notes)
            assert not wait([storing], timeout=0.1).done  # Long enough for several tries.
        storing.result()
        assert len(module.notes) == 1
        assert other.get_closure_status("t").memory_ref_ids == ["n0"]


def test_pi_esrs_notes_import_whole_once_and_the_file_is_untouched(graph, project):
    graph.memory.store("t", "ours")
    with pi_memory("memory.db"):
        assert graph.memory.import_notes("memory.db") == {"notes": 3, "journal": 1}
    before = {path: path.read_bytes() for path in project.iterdir()}
    assert graph.memory.import_notes("memory.db") == {"notes": 0, "journal": 0}
    assert {path: path.read_bytes() for path in project.iterdir()} == before
    notes = graph.memory.timeline("t")
    assert contents(notes) == ["same", "same", "größe", "ours"]
    assert (notes[2].tags, notes[0].session_id) == (["a", "session:old"], "old")
    assert graph.memory.journal()[0].created_at == "2025-03-01T09:00:00.000Z"


def test_a_malformed_memory_db_is_refused_and_changes_nothing(graph, project):
    with pi_memory("memory.db", tags="a, b"), refused("invalid_value", "observations, row 3: tags"):
        graph.memory.import_notes("memory.db")
    (project / "text.db").write_text("hello" * 99)
    with refused("invalid_value", "not a database"):
        graph.memory.import_notes("text.db")
    assert graph.memory.recall("t") == []
