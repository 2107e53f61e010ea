import json
from pathlib import Path

import pytest

from tests.model_server import Reply, cell
from tests.support import cli, run


def replay(*flags):
    return cli("replay", "-s", "test", "--yes", *flags)


@pytest.fixture
def recorded(open_session, server):
    Path("prices.txt").write_text("3\n4\n")
    server.script = ["first", "second", Reply("no", status=400), cell("rlm.answer({n})")]
    with open_session(**server.options()) as session:
        run(session, "class Thing: pass\nprint(Thing(), set('a b c d e f'.split()))")
        run(session, "abandoned = 1")
        session.rewind(1)
        session.set("limit", 10)
        run(session, "words = [llm_query('p'), llm_query('p')]; words, limit")
        assert session.execute("llm_query('refused')").status == "error"
        run(
            session, "child = rlm.run('go', vars={'n': 1})\nwhile child.status != 'completed': pass"
        )
        assert session.execute("spins = 0\nwhile True: spins += 1", timeout=0.2).status == "timeout"
        run(session, "prices = open('prices.txt').read().split()")
        run(session, "print(sum(map(int, prices)), child.result(), spins)")
    server.requests.clear()


def test_a_replay_makes_no_model_call_and_leaves_nothing_behind(recorded, server):
    sessions, log = cli("sessions", "--all").stdout, cli("log", "-s", "test").stdout
    done = replay()
    assert (done.returncode, done.stdout) == (0, "No difference in 7 cells.\n")
    assert server.requests == []
    assert (cli("sessions", "--all").stdout, cli("log", "-s", "test").stdout) == (sessions, log)


def test_it_names_the_first_cell_that_differs_once_an_input_has_changed(recorded):
    Path("prices.txt").write_text("3\n5\n")
    done = replay("--json")
    found = json.loads(done.stdout)["divergence"]
    assert (done.returncode, found["cell"]) == (1, 7)
    assert found["differences"] == ["prices: ['3', '4'] (list) → ['3', '5'] (list)"]
    assert json.loads(cli("sessions", "--json").stdout)[0]["name"] == "test"
    assert cli("exec", "-s", found["fork"], "prices").stdout == "['3', '5']\n"
    assert [replay(*flags).returncode for flags in (["--to", 4], ["--from", 8])] == [0, 0]


def test_a_call_that_was_not_recorded_is_a_difference_and_is_not_made(open_session, server):
    Path("prompt.txt").write_text("old")
    server.respond = lambda request: "answer"
    with open_session(**server.options()) as session:
        run(session, "llm_query(open('prompt.txt').read())")
    Path("prompt.txt").write_text("new")
    shown = replay().stdout
    assert "status: ok → error" in shown
    assert "made no such call" in shown
    assert len(server.requests) == 1


def test_it_asks_before_repeating_side_effects(session):
    run(session, "open('marks', 'a').write('x')")
    done = cli("replay", "-s", "test")
    assert (done.returncode, "--yes" in done.stderr) == (2, True)
    assert Path("marks").read_text() == "x"


def test_a_value_that_a_restart_lost_is_no_difference(session, resume):
    run(session, "stream = (n for n in [1])")
    run(resume(session), "stream;", "1")
    assert replay().returncode == 0
