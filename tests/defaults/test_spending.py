"""Spending stops."""

import asyncio
import json
import math
import threading
from pathlib import Path

import pytest

import rlm
from tests import pi
from tests.model_server import cell
from tests.support import cli, run, start_cli, wait_until

UNTIL_GO = "import os, time; open('began', 'w')\nwhile not os.path.exists('go'): time.sleep(0.01)"


def dear(reply):
    """Each request is billed as some dollars' worth."""

    def respond(request):
        request.tokens = 900_000
        return reply(request) if callable(reply) else reply

    return respond


def spent(session):
    return eval(run(session, "rlm.budget().spent.cost"))


def test_a_task_stops_at_ten_dollars_and_carrying_on_grants_ten_more(open_session, server):
    server.respond = dear(lambda request: cell(str(request.step)))
    session = open_session(**server.options("anthropic"), context_window=10**8)
    for task in ("Spin.", None):
        answer = session.ask(task)
        each = answer.usage.cost / answer.usage.requests
        assert answer.status == "out_of_budget" and 10 <= answer.usage.cost < 10 + each
        assert "--max-cost inf" in answer.reason
    assert len({request.body["max_tokens"] for request in server.requests}) == 1


def test_a_cell_stops_with_all_that_it_spawned(where, open_session, server):
    server.respond = dear("ok")
    session = open_session(**server.options("anthropic"), concurrency=1, query_concurrency=2)
    for batch in ("rlm_query_batched", "llm_query_batched"):
        before = spent(session)
        result = session.execute(f"{batch}([str(n) for n in range(30)])")
        assert result.error.type == "BatchError" and 10 <= spent(session) - before < 20


@pytest.mark.parametrize(
    ("wire", "flags", "config", "code"),
    [
        ("anthropic", [], "", 4),
        ("anthropic", [], "max_cost = 5000", 4),
        ("anthropic", ["--max-cost", "inf"], "", 0),
        ("openai", [], "", 0),
    ],
)
def test_only_the_user_or_a_missing_price_lifts_the_stop(server, wire, flags, config, code):
    Path(".rlm").mkdir()
    Path(".rlm/config.toml").write_text(config)
    server.respond = dear("ok")
    done = cli("exec", *server.flags(wire), *flags, "[llm_query(str(n)) for n in range(12)]")
    assert done.returncode == code and ("stops at $10" in done.stderr) == bool(code)


def test_the_terminal_asks_whether_to_go_on(server, start):
    server.respond = dear("ok")
    terminal = start(*server.flags("anthropic"), columns=100)
    terminal.enter(">>> [llm_query(str(n)) for n in range(99)]")
    terminal.sees("Allow another $10? [y/N]")
    asked = len(server.requests)
    terminal.enter("y")
    wait_until(lambda: terminal.text().count("Allow another") == 2)
    terminal.enter("n")
    terminal.sees("BudgetError")
    assert len(server.requests) == 2 * asked


def test_pis_own_turns_are_inside_the_users_cap(server, agent_folder, monkeypatch):
    monkeypatch.setenv("RLM_MAX_TOKENS", "12000")
    server.respond = lambda request: cell(str(request.step))
    done = pi.pi("--rlm", "-p", "Spin.")
    assert "the budget ran out" in done.stderr and 2000 < server.tokens <= 12_000
    limits = [r.body.get("max_tokens") or r.body["max_completion_tokens"] for r in server.requests]
    assert max(limits) < 12_000


@pytest.mark.parametrize("flags", [[], ["--max-tokens", "100000"]])
def test_calls_in_flight_at_a_kill_count(server, open_session, flags):
    killed = threading.Event()
    server.respond = lambda request: killed.wait(60) and "late"
    code = "h = rlm.run('t'); llm_query_batched(['word ' * 800] * 3)"
    with start_cli("exec", *server.flags("anthropic"), *flags, code) as process:
        wait_until(lambda: len(server.requests) == 4, 60)
        process.kill()
    killed.set()
    session = open_session("default")
    requests, tokens = eval(run(session, "s = rlm.budget().spent; s.requests, s.total_tokens"))
    assert requests == 4 and tokens >= 3000 and spent(session) > 0
    assert session.children()[0].usage.requests == 1


def test_a_model_with_no_price_is_not_shown_as_free(open_session, server):
    server.script = ["ok"]
    (session := open_session(**server.options())).ask("Go.")
    assert "$0" not in session._repr_html_() and "no known price" in session._repr_html_()


def team(request):
    if request.task.startswith("Wait"):
        return "Waited." if Path("go").exists() else cell(UNTIL_GO)
    return "Done." if request.step else cell(f"mine = rlm.run('Wait.')\n{UNTIL_GO}")


@pytest.mark.parametrize("carry_on", [True, False])
def test_an_interrupted_task_stops_its_own_children(where, open_session, server, carry_on):
    server.respond = team
    session = open_session()
    earlier = session.run("Wait.")
    asking = threading.Thread(target=session.ask, args=["Go."])
    asking.start()
    wait_until(lambda: len(server.requests) == 3, 60)
    session.interrupt()
    asking.join()
    assert [child.status for child in session.children()] == ["running", "cancelled"]
    Path("go").touch()
    if carry_on:
        session.ask()
        assert len(session.wait()) == 2 and session.children()[1].status == "completed"
    assert session.children()[1].result() == earlier.result() == "Waited."


@pytest.mark.anyio
async def test_a_cancelled_ask_stops_its_children_too(server):
    server.respond = team
    async with rlm.AsyncSession.open(**server.options(), max_cost=math.inf) as session:
        asking = asyncio.create_task(session.ask("Go."))
        await asyncio.to_thread(wait_until, lambda: len(server.requests) == 2, 60)
        asking.cancel()
        with pytest.raises(asyncio.CancelledError):
            await asking
        assert [child.status for child in await session.children()] == ["cancelled"]


def test_pi_asks_whether_to_go_on_and_counts_none_of_its_own_turns(server, agent_folder):
    config = json.loads((agent_folder / "models.json").read_text())
    for model in config["providers"]["lab"]["models"]:
        model["cost"] = {"input": 7, "output": 7, "cacheRead": 0, "cacheWrite": 0}
        model["contextWindow"] = 10**8
    pi.write(agent_folder / "models.json", **config)
    spin = cell("[llm_query(str(n)) for n in range(99)]")
    server.respond = dear(lambda request: spin if request.tools and not request.step else "ok")
    with pi.rpc() as client:
        client.send("prompt", message="Spin.")
        for confirmed in (True, False):
            asked = client.until("extension_ui_request", "Allow another")
            client.send("extension_ui_response", id=asked["id"], confirmed=confirmed)
        client.until("agent_settled")
    assert sum(not request.tools for request in server.requests) == 4
    assert "stops at $10" in server.requests[-1].last


def test_escape_in_pi_stops_the_tasks_children(server, agent_folder):
    server.respond = team
    with pi.rpc() as client:
        client.send("prompt", message="Go.")
        wait_until(lambda: len(server.requests) == 2, 60)
        client.send("abort")
        client.until("agent_settled")
        wait_until(lambda: "cancelled" in client.command("/stack"))
