"""Reading the past, and going back to it."""

import threading

import pytest

import rlm
from tests.model_server import cell
from tests.session.store import all_chunks, big, database
from tests.support import cli, run


def names(session, at=None):
    return [variable.name for variable in session.variables(at=at)]


def test_get_returns_a_copy_with_the_globals_that_its_functions_need(session):
    run(session, "factor = [3]\ndef scale(x): return factor[0] * x")
    session.get("factor").append("mine")
    assert run(session, "factor") == "[3]"
    assert session.get("scale")(2) == 6
    with pytest.raises(KeyError, match="did you mean factor"):
        session.get("facter")


def test_set_is_durable_and_reaches_a_kernel_whether_or_not_it_runs(session, resume):
    session.set("early", {"k": 1})
    run(session, "a = b = [early['k']]")
    session.set("a", "replaced")
    assert run(session, "a, b") == "('replaced', [1])"
    session.set("b", "too")
    assert run(resume(session), "a, b, early") == "('replaced', 'too', {'k': 1})"


def test_set_refuses_what_a_kernel_could_not_use(session):
    for name, value in [("not a name", 1), ("class", 1), ("rlm", 1), ("g", (i for i in [1]))]:
        with pytest.raises(rlm.UsageError):
            session.set(name, value)
    assert names(session) == []


def test_variables_and_log_describe_every_cell(session):
    run(session, "a = [1]", "a.append(2); b = 2")
    session.execute("del a; c = 3; 1 / 0")
    assert [names(session, at) for at in range(4)] == [[], ["a"], ["a", "b"], ["b", "c"]]
    assert [(v.preview, v.cell) for v in session.variables(at=1)] == [("[1]", 1)]
    assert [(r.status, r.bound, r.changed, r.removed, r.saved) for r in session.log()] == [
        ("ok", ["a"], [], [], True),
        ("ok", ["b"], ["a"], [], True),
        ("error", ["c"], [], ["a"], True),
    ]


@pytest.mark.parametrize("number", [2, -1, 10**30, "1", 1.0, True, False])
def test_a_cell_that_never_ran_is_refused(session, number):
    run(session, "x = 1")
    for attempt in (
        lambda: session.variables(at=number),
        lambda: session.rewind(number),
        lambda: session.fork("copy", at=number),
    ):
        with pytest.raises(rlm.UsageError, match="there is no cell"):
            attempt()
    assert not database("copy").parent.exists()
    assert run(session, "x") == "1"


def test_rewind_copies_no_value_destroys_no_history_and_reuses_no_number(session, resume):
    run(session, f"x = {big(1)}", f"x = {big(2)}; y = 1")
    session.flush()
    before = all_chunks()
    session.rewind(1)
    result = session.execute(f"x == {big(1)}, 'y' in globals()")
    assert (result.cell, result.result) == (3, "(True, False)")
    session.rewind(0)
    session = resume(session)
    assert (names(session), session.execute("0").cell) == ([], 4)
    session.rewind(2)
    assert run(session, f"x == {big(2)}, y") == "(True, 1)"
    assert [record.parent for record in session.log()] == [0, 1, 1, 0, 2]
    assert all_chunks() == before


def test_rewind_takes_back_the_process_state_too(session):
    run(session, "import os, random; random.seed(1)")
    first = run(session, "os.environ['LATER'] = '1'; os.chdir('/'); random.random()")
    session.rewind(1)
    assert run(session, "random.random()") == first
    assert run(session, "'LATER' in os.environ, os.getcwd() == '/'") == "(False, False)"


def test_a_crashed_cell_stands_for_the_state_before_it(session):
    run(session, "x = 1")
    assert session.execute("x = 2; import os; os._exit(1)").status == "crashed"
    run(session, "x = 3")
    session.rewind(2)
    assert (session.get("x"), session.restore_report.missing_cells) == (1, [2])


def test_the_conversation_goes_back_with_the_variables(open_session, server):
    session = open_session(**server.options())
    server.script += [cell("x = 1"), "one", cell("x = 2"), "two", "forked", "rewound", "again"]
    session.ask("first task")
    session.ask("second task")
    with session.fork("copy", at=1) as fork:
        fork.ask("next")
    session.rewind(1)
    session.ask("next")
    for request in server.requests[-2:]:
        said = str(request.messages)
        assert "first task" in said and "second task" not in said
    session.rewind(2)
    session.ask("next")
    assert "second task" in str(server.requests[-1].messages)


def test_forks_share_values_and_are_independent(session, resume):
    run(session, f"x = {big(1)}; items = [1]", "items.append(2)")
    session.flush()
    before = all_chunks()
    with session.fork("now") as now, session.fork("then", at=1) as then:
        run(session, "items.append('origin')")
        assert run(now, "items.append('now'); items, len(x)") == "([1, 2, 'now'], 1500000)"
        assert run(then, "items.append('then'); items") == "[1, 'then']"
        now.rewind(1)
        assert now.get("items") == [1]
        assert [len(one.log()) for one in (session, now, then)] == [3, 3, 2]
    assert resume(session).get("items") == [1, 2, "origin"]
    assert all_chunks() == before


def test_a_fork_can_start_from_a_cell_that_a_rewind_left_behind(session):
    run(session, "x = 1", "x = 2")
    session.rewind(1)
    run(session, "y = 3")
    with session.fork("old", at=2) as old, session.fork("empty", at=0) as empty:
        assert (names(old), old.get("x"), names(empty)) == (["x"], 2, [])


def test_a_fork_holds_a_change_that_only_a_sweep_can_find(session):
    hide = "import re; rows = [[n] for n in range(99_999)]; re._cache[0] = rows[7]"
    run(session, hide, "re._cache[0].append('unseen')")
    assert session.get("rows")[7] == [7]
    with session.fork("copy") as fork:
        assert fork.get("rows")[7] == [7, "unseen"]


def test_a_reader_forks_the_last_commit_of_a_session_that_is_busy(open_session):
    running, forked = threading.Event(), threading.Event()

    def pause():
        running.set()
        forked.wait(60)

    session = open_session(functions={"pause": pause})
    run(session, "x = 1")
    worker = threading.Thread(target=session.execute, args=["x = 2; pause()"])
    worker.start()
    assert running.wait(60)
    with open_session(read_only=True).fork("copy") as fork:
        forked.set()
        worker.join()
        assert fork.restore_report.missing_cells == [2]
        assert run(fork, "x += 10; x") == "11"
    assert session.get("x") == 2


def test_a_fork_never_replaces_a_session(session, open_session):
    with open_session("taken") as taken:
        taken.set("x", 1)
    for name, words in [("taken", "already"), ("test", "already"), ("../up", "not a session")]:
        with pytest.raises(rlm.UsageError, match=words):
            session.fork(name)
    assert open_session("taken").get("x") == 1


def test_a_fork_keeps_long_output_when_its_origin_is_gone(session):
    run(session, "print('line\\n' * 200_000)")
    session.fork("copy").close()
    session.close()
    assert cli("rm", "test").returncode == 0
    assert cli("log", "-s", "copy", 1).stdout.count("line\n") == 200_000
