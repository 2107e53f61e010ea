"""`esr` and `memory` in cells, in the agent's context, and in children."""

import asyncio
import json
import os
import shutil
from pathlib import Path

import pytest

import rlm
from rlm.plan import planning
from rlm.plan.driver import Driver
from rlm.plan.service import PlanState
from rlm.runtime.hosting import EventUI, SessionHost
from rlm.session.evaluator import Evaluator
from rlm_esr import Graph
from rlm_esr.graph import backend_of
from rlm_namespace.errors import RLMError
from tests.esr.support import ORACLE, SAMPLE, check_against_oracle, exported, pi_memory, printed
from tests.esr.test_packs import PACK
from tests.model_server import cell
from tests.subagents.conftest import obey
from tests.support import cli, require, run, tree_of

STEPS = """
def outcome(step):
    try: return None, getattr(esr, step["op"])(**step["args"])
    except esr.ESRError as error: return error.code, None
def attempt(case):
    esr.clear()
    outcomes = [outcome(step) for step in case["steps"]]
    esr.export_state("state.json")
    return outcomes, __import__("json").load(open("state.json"))
"""


@pytest.fixture
def no_early_kernel(monkeypatch):
    monkeypatch.setattr(Evaluator, "warm", lambda self: None)


def tasks():
    with Graph(".rlm/esr.db") as graph:
        return [task.task_id for task in graph.list_tasks()]


def configure(text):
    Path(".rlm").mkdir(exist_ok=True)
    Path(".rlm/config.toml").write_text(text)


def test_the_recorded_cases_hold_in_a_cell(open_session):
    for policy in {json.dumps(case.get("policy", {})) for case in ORACLE}:
        cases = [case for case in ORACLE if case.get("policy", {}) == json.loads(policy)]
        configure(
            "[esr]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in json.loads(policy).items())
        )
        with open_session(trust=True) as session:
            session.set("cases", cases)
            run(session, STEPS, "found = list(map(attempt, cases))")
            for case, (outcomes, state) in zip(cases, session.get("found"), strict=True):
                check_against_oracle(case, outcomes, state)


def test_cells_have_notes_packs_nodes_and_a_tree(session):
    with pi_memory("memory.db"):
        assert run(session, "memory.import_notes('memory.db')['notes']") == "3"
    assert (
        run(session, "memory.store('t', 'new'); memory.recall('t')[0].tags") == "['session:test']"
    )
    nodes = """
root = esr.expand_with_pack('Fix a bug').root
def double(n): return [2 * n, esr.get_entity(root).state]
esr.add_node('a', root, double, {'n': 2}, cache=True)
esr.run()['a'].output, esr.run()['a'].state"""
    assert run(session, nodes) == "([4, 'draft'], 'cached')"
    assert run(session, "esr").startswith('○ task-main  Task draft 0.5  "Fix a bug"')
    assert run(session, "c = esr.changes(0)[0]; c.actor, c.session") == "('cell', 'test')"
    assert "The signature is esr.evaluate(" in session.execute("esr.evaluate('a')").text


def test_however_a_cell_ends_its_transaction_is_undone_and_no_lock_stays(session):
    endings = {
        "1 / 0": "error",
        "time.sleep(99)": "timeout",
        "os.kill(os.getpid(), 9)": "crashed",
    }
    run(session, "import os, time")
    for ending, status in endings.items():
        code = f"with esr.transaction():\n    esr.create_entity('half', 'Task')\n    {ending}"
        assert session.execute(code, timeout=0.5 if status == "timeout" else 60).status == status
        with Graph(".rlm/esr.db") as other:
            backend_of(other).store.wait_at_most(0)
            other.create_entity("half", "Task")
            other.clear()
    nested = """
with esr.transaction():
    esr.create_entity('outer', 'Task')
    try:
        with esr.transaction():
            esr.create_entity('inner', 'Task')
            raise KeyError
    except KeyError: pass"""
    run(session, nested)
    assert tasks() == ["outer"]
    with Graph(".rlm/esr.db") as other, other.transaction():
        assert run(session, "len(esr.list_tasks())") == "1"
        waited = session.execute("esr.create_entity('late', 'Task')", timeout=0.3)
        assert waited.status == "timeout"
        run(session, "time.sleep(0.2)")
    assert run(session, "len(esr.list_tasks())") == "1"


@pytest.mark.parametrize("where", ["local", "cluster"], indirect=True)
def test_children_share_the_graph(where, server, open_session):
    server.respond, session = obey, open_session()
    run(session, "esr.create_entity('t', 'Task')")
    steps = [
        "with esr.transaction(): esr.update_state('t', 'active'); memory.store('t', 'mine')",
        "with esr.transaction(): esr.clear(); __import__('os')._exit(1)",
        "try: esr.update_state('t', 'draft')\nexcept esr.ESRError as error: print(error.code)",
    ]
    child = session.run("do " + " ;; ".join(steps))
    assert child.result() == "invalid_transition"
    seen = "esr.get_entity('t').state, memory.recall('t', 'mine')[0].session_id"
    assert run(session, seen) == repr(("active", child.id))


def test_the_model_is_briefed_in_messages_and_only_when_the_graph_has_changed(open_session, server):
    session = open_session(**server.options())
    server.script += ["-", cell("esr.create_entity('t', 'Task')"), "-", "-", "-"]
    server.script += [cell("esr.clear()"), "-", "-", "-"]
    briefings = []
    for turn in range(7):
        first = len(server.requests)
        session.ask(f"turn {turn}")
        briefings.append(server.requests[first].last.partition("[ESR_CONTEXT]\n")[2])
    assert [n for n, said in enumerate(briefings) if said] == [2, 5]
    assert "t Task draft 0" in briefings[2] and "now empty" in briefings[5]
    assert server.requests[-1].extends(server.requests[0])
    taught = ["esr.complete_task(" in text for _, text in server.requests[-1].messages]
    assert taught.count(True) == 1 and not taught[0]


def test_a_large_graph_is_cut_down_to_its_open_tasks_first(graph):
    graph.create_entity("zz", "Task", "long " * 9999)
    for n in range(400):
        graph.create_entity(f"e{n}", "Concept", "label " * 30)
    briefing = backend_of(graph).briefing(include_memory=False)
    assert len(briefing) <= 16_000 and "\nzz Task" in briefing and " more: see" in briefing


@pytest.mark.usefixtures("no_early_kernel")
def test_a_first_prompt_expands_if_the_settings_ask(open_session, server):
    configure("[esr]\nauto_expand = true")
    server.respond = lambda request: "ok"
    server.script = ["2"]
    open_session("chat", **server.options()).ask("How many moons has Mars?", returns=int)
    session = open_session(**server.options())
    session.ask("Refactor the parser")
    assert "task-refactor Task draft" in server.requests[-1].last
    session.ask("Fix the bug")
    assert len(tasks()) == 7


@pytest.mark.usefixtures("no_early_kernel")
def test_a_plans_batch_is_not_expanded_as_a_first_prompt(server):
    async def run_a_plan():
        stage = SessionHost(
            tree_of(await rlm.AsyncSession.open("job", **server.options())), EventUI()
        )
        await Driver(stage).start()
        await stage.service(PlanState).do(planning.write, b"# T\n## Refactor\n- [ ] A tool")
        await Driver(stage, auto=True).run()
        await stage.tree.close()

    configure("[esr]\nauto_expand = true")
    server.respond = lambda request: "ok"
    asyncio.run(run_a_plan())
    assert "## Refactor" in server.requests[0].last and tasks() == []


def test_a_new_graph_starts_from_pi_esrs_file_unless_it_is_a_link_or_malformed(session, project):
    (file := project / ".pi-esr-memory/esr-state.json").parent.mkdir()
    file.symlink_to(SAMPLE)
    assert "does not start from a link" in session.execute("esr.list_tasks()").text
    file.unlink()
    file.write_text("{")
    assert "esr-state.json: it is not JSON" in session.execute("esr.list_tasks()").text
    assert not (project / ".rlm/esr.db").exists()
    shutil.copy(SAMPLE, file)
    assert run(session, "len(esr.list_tasks())") == "5"


def test_a_lost_graph_is_made_again_from_sessions_and_a_replay_changes_nothing(session, project):
    run(
        session,
        f"esr.import_state({str(SAMPLE)!r}); esr.expand_with_pack('Refactor it')",
        "esr.evaluate('dedupe', 'ci', 0.7); esr.remove_entity('fx-rates')",
        "try:\n with esr.transaction(): esr.clear(); 1 / 0\nexcept ZeroDivisionError: pass",
    )
    session.fork("copy").close()
    fingerprint = run(session, "esr.fingerprint()")
    (project / ".rlm/esr.db").unlink()
    assert (
        run(session, "esr.create_entity('x', 'Task'); esr.remove_entity('x'); esr.fingerprint()")
        == fingerprint
    )
    session.close()
    with Graph(".rlm/esr.db") as graph:
        before = exported(graph)
        assert cli("replay", "-s", "test", "--yes").returncode == 0
        assert exported(graph) == before
    (project / ".rlm/esr.db").unlink()
    assert "task-refactor" in printed("esr")
    with Graph(".rlm/esr.db") as graph:
        assert repr(graph.fingerprint()) == fingerprint
        assert exported(graph)["version"] == before["version"]


def test_settings_are_checked_and_the_null_provider_says_so(open_session):
    configure("[esr]\nstrickt = true")
    with pytest.raises(RLMError, match="Did you mean strict"):
        open_session()
    configure("[memory]\nprovider = 'null'")
    session = open_session(trust=True)
    assert "Nothing was stored" in session.execute("memory.store('t', 'x');").stderr
    assert "null" in run(session, "memory.status()")


def test_a_sandboxed_cell_has_the_graph_and_the_users_packs_but_not_their_files(
    open_session, server, monkeypatch, tmp_path_factory
):
    require("bwrap")
    Path("linked").symlink_to(outside := tmp_path_factory.mktemp("outside"))
    monkeypatch.setenv("ESR_PACKS_PATH", "linked:planted")
    configure("[esr]\nauto_expand = true")
    (folder := Path(os.environ["RLM_CONFIG_DIR"], "packs")).mkdir()
    (folder / "mine.py").write_text(PACK % ("papers", 1))
    session = open_session(sandbox=True, **server.options())
    assert run(session, "esr.expand_with_pack('a paper').root") == "'paper'"
    assert tasks() == ["paper"]
    assert (
        run(session, f"import os; any(map(os.path.exists, ['.rlm/esr.db', '{outside}']))")
        == "False"
    )
    assert "Read-only" in session.execute(f"open({str(folder / 'mine.py')!r}, 'w')").text

    pack = f"open({str(outside / 'ran')!r}, 'w')"
    run(session, f"os.mkdir('planted'); tools.write('planted/pack.py', {pack!r})")
    server.script += ["ok"]
    with pytest.warns(UserWarning, match="a sandboxed cell could have written it"):
        session.ask("Write another paper")
    assert tasks() == ["paper", "paper-2"] and not (outside / "ran").exists()
