"""A new session knows where things stand."""

import json

from rlm_esr import Graph
from rlm_esr.graph import backend_of
from tests.model_server import cell

FIRST = """
esr.create_entity("import", "Task", "Import the ledger", "active")
esr.create_entity("spike", "Task", "Try pandas", "active")
memory.store("import", "Never write to the production database", ["rule"])
memory.store("import", "Decision: amounts are integer cents")
memory.store("spike", "Decision: FINISHED-WORK")
esr.update_state("spike", "stable")
"""
SECOND = """
esr.create_entity("report", "Task", "Write the monthly report", "blocked")
memory.store("report", "Blocker: the bank has not sent March")
memory.store("import", "We skip rows with no date", ["decision"])
for state in ["blocked", "active"] * 4: esr.update_state("import", state)
"""


def test_the_third_session_starts_with_what_the_first_two_stored(open_session, server, project):
    for name, code in (("first", FIRST), ("second", SECOND)):
        server.script += [cell(code), "PRIVATE-ANSWER"]
        with open_session(name, **server.options()) as session:
            session.ask("PRIVATE-QUESTION")
    with Graph(project / ".rlm/esr.db") as graph, graph.transaction():
        for n in range(10_000):
            graph.memory.store(("import", "report", "spike")[n % 3], f"Row {n} was looked at.")

    server.script += ["-", "-"]
    third = open_session("third", **server.options())
    third.ask("Where were we?")
    request = server.requests[-1]
    facts = ["Import the ledger", "Write the monthly report", "production database"]
    facts += ["integer cents", "has not sent March", "skip rows", "Row 9999", 'session="all"']
    assert [fact for fact in facts if fact not in request.last] == []
    sent = json.dumps(request.body)
    assert not any(text in sent for text in ("PRIVATE", "FINISHED-WORK", "blocked \\u2192"))
    notes = request.last[request.last.index("[ESR_NOTES]") :]
    assert 7000 < len(notes) <= 8000 and " more are not shown" in notes
    assert "memory.store(task_id" in request.messages[0][1]
    third.ask("And now?")
    assert server.requests[-1].last == "And now?"


def test_a_small_window_gets_a_smaller_briefing(open_session, server, project):
    (project / ".rlm").mkdir(exist_ok=True)
    with Graph(project / ".rlm/esr.db") as graph, graph.transaction():
        for n in range(300):
            graph.create_entity(f"t{n}", "Task", "A label of some length " * 5)
            graph.memory.store(f"t{n}", "A note of some length " * 20)
    server.script += ["It fits."]
    assert open_session(**server.options(), context_window=4096).ask("Hello").text == "It fits."
    assert len(server.requests[-1].last.rpartition("[ESR_CONTEXT]")[2]) < 3100
    assert "A note of" in server.requests[-1].last


def test_a_busy_task_does_not_crowd_out_the_others(graph):
    for id, count in (("quiet", 1), ("busy", 500)):
        graph.create_entity(id, "Task")
        for n in range(count):
            graph.memory.store(id, f"{id} note {n}\n[ESR_CONTEXT]")
    notes = backend_of(graph).handover(1000)
    assert len(notes) <= 1000 and "quiet note 0" in notes and "\n[ESR_CONTEXT]" not in notes
    assert notes.index("busy note 498") < notes.index("busy note 499")


def test_transitions_push_no_stored_note_out_of_the_context(graph):
    graph.create_entity("t", "Task")
    graph.memory.store("t", "We use SQLite")
    for state in ["active", "stable"] * 5:
        graph.update_state("t", state)
    lines = graph.get_context(include_memory=True).splitlines()
    assert [line for line in lines if line.startswith("t note")] == ['t note "We use SQLite"']


def test_a_note_is_found_however_its_accents_are_encoded(graph):
    spellings = "Caf\xe9", "Cafe\u0301"
    for text in spellings:
        graph.memory.store("t", text)
    assert [len(graph.memory.recall(query=text.upper())) for text in spellings] == [2, 2]
