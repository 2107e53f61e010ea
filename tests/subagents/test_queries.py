"""`llm_query`, its batches and its journal."""

import itertools
import threading

import pytest

from tests.model_server import Reply
from tests.support import cli, run, start_cli, wait_until


@pytest.fixture
def session(open_session, server):
    return open_session(**server.options())


@pytest.fixture
def counting(server):
    """Every answer is different."""
    numbers = itertools.count()
    server.respond = lambda request: f"{request.last}{next(numbers)}"


def test_a_query_is_a_bare_call_with_no_tool(session, server):
    assert run(session, "llm_query('hi', model='openai/other')") == "'HI'"
    (request,) = server.requests
    assert (request.messages, request.tools, request.body["model"]) == (
        [("user", "hi")],
        [],
        "other",
    )


def test_a_batch_runs_sixteen_at_a_time_and_answers_in_input_order(session, server):
    barrier, running, peak = threading.Barrier(16, timeout=60), set(), []

    def respond(request):
        running.add(request.last)
        barrier.wait()
        peak.append(len(running))
        barrier.wait()
        running.remove(request.last)
        return request.last

    server.respond = respond
    assert run(session, "p = [str(n) for n in range(48)]; llm_query_batched(p) == p") == "True"
    assert max(peak) == 16


def test_identical_prompts_get_separate_answers(session, counting):
    run(session, "a = llm_query_batched(['p'] * 3) + [llm_query('p')]", "a.append(llm_query('p'))")
    assert run(session, "len(set(a))") == "5"


def test_a_failed_cells_answers_are_served_again_each_once(session, server, counting):
    session.execute("first = llm_query_batched(['p', 'p', 'q']); 1 / 0")
    session.execute("second = llm_query_batched(['p', 'p', 'q']); 1 / 0")
    run(session, "third = llm_query_batched(['p'] * 3 + ['q'])")
    assert len(server.requests) == 4
    assert (
        run(session, "sorted(first) == sorted(second), set(first) < set(third)") == "(True, True)"
    )
    assert run(session, "llm_query('q') in first") == "False"


def test_fresh_asks_again_and_discards_what_the_journal_held(session, counting):
    session.execute("llm_query('p'); 1 / 0")
    assert run(session, "llm_query('p', fresh=True), llm_query('p')") == "('p1', 'p2')"


def test_a_failed_item_is_never_a_string_among_the_answers(session, server):
    server.respond = lambda request: Reply("no", status=400) if request.last == "b" else "fine"
    catch = "try: llm_query_batched(['a', 'b', 'c'])\nexcept rlm.BatchError as e: error = e"
    assert (
        run(session, catch, "error.answers, list(error.errors)") == "(['fine', None, 'fine'], [1])"
    )
    assert session.execute("llm_query('b')").error.type == "ModelError"
    server.respond, server.requests = lambda request: "mended", []
    assert run(session, "llm_query_batched(['a', 'b', 'c'])") == "['fine', 'mended', 'fine']"
    assert len(server.requests) == 1


def test_a_batch_gives_up_on_a_server_that_refuses_everything(session, server):
    server.respond = lambda request: Reply("bad key", status=401)
    assert "refused the key" in session.execute("llm_query_batched(['p'] * 500)").text
    assert len(server.requests) < 40


def test_an_answer_that_was_cut_off_is_no_answer(session, server):
    server.script = [Reply("The capital of", cut_off=True)]
    assert "cut off" in session.execute("llm_query('p')").error.message


def test_returns_is_validated_with_one_corrective_retry(session, server):
    run(session, "import pydantic, typing\nclass City(pydantic.BaseModel):\n    size: int")
    server.script = ['{"size": "big"}', 'Sorry:\n```json\n{"size": 3}\n```', "yes", "no", "never"]
    assert run(session, "city = llm_query('p', returns=City); city, type(city) is City") == (
        "(City(size=3), True)"
    )
    assert '"size"' in server.requests[0].last
    assert "size: Input should be a valid integer" in server.requests[1].last
    assert run(session, "llm_query('p', returns=typing.Literal['yes', 'no'])") == "'yes'"
    assert "wrongly twice" in session.execute("llm_query('n', returns=int)").text
    server.script = ["7"]
    assert run(session, "llm_query('n', returns=int)") == "7"


@pytest.mark.parametrize(
    "code, words",
    [
        ("llm_query_batched('one')", "a list of prompts"),
        ("llm_query_batched({'a.txt': 'text'})", "not a dict"),
        ("llm_query_batched(['a', None])", "prompt at 1 must be text"),
        ("llm_query(' ')", "is empty"),
        ("llm_query('p', model='gpt')", "provider/model"),
        ("llm_query('p', returns={'type': 'int'})", "takes a type"),
    ],
)
def test_a_bad_query_is_refused_before_it_spends(session, server, code, words):
    assert words in session.execute(code).error.message
    assert server.requests == []


def test_a_long_batch_shows_progress_and_its_wait_is_not_the_cells_time(session, server):
    seen = []

    def slow(request):
        threading.Event().wait(2.2)
        return "ok"

    server.respond = slow
    result = session.execute(
        "llm_query_batched('a b'.split())", timeout=1, on_output=lambda *e: seen.append(e)
    )
    assert (result.result, seen[0]) == ("['ok', 'ok']", ("progress", "1 of 2 queries"))


def test_killed_at_70_of_100_it_pays_only_for_the_rest(server):
    numbers, killed = itertools.count(1), threading.Event()

    def respond(request):
        if next(numbers) > 70:
            killed.wait(120)
        return request.last

    server.respond = respond
    code = "p = [str(n) for n in range(100)]; llm_query_batched(p) == p"
    with start_cli("exec", *server.flags(), code) as first:
        wait_until(lambda: len(server.requests) == 70 + 16, 100)
        first.kill()
    killed.set()
    server.requests = []
    assert cli("exec", *server.flags(), code).stdout == "True\n"
    assert len(server.requests) == 30
