"""Cells call the host's functions."""

import asyncio
import threading
from dataclasses import dataclass

import pytest

import rlm
from rlm_kernel.mounts import caller, waits
from tests.support import run


def search(query: str, limit: int = 3) -> list[str]:
    """Find things."""
    return [query] * limit


class QuotaError(LookupError):
    pass


def test_a_users_function_is_preloaded_with_its_help(open_session):
    session = open_session(functions={"search": search, "web.find": search})
    assert run(session, "search('a', limit=2), web.find('b', 1)") == "(['a', 'a'], ['b'])"
    assert (
        "search(query: str, limit: int = 3)\n    Find things."
        in session.execute("help(search)").text
    )


def test_data_crosses_whole_and_arguments_are_rebuilt_from_their_annotations(open_session):
    @dataclass
    class Point:
        x: int

    def move(point: Point) -> Point:
        return Point(point.x + 1)

    session = open_session(functions={"echo": lambda value: value, "move": move})
    run(session, "data = {1: [b'\\0', None, 1.5], (1, 2): 'é' * 5_000_000}")
    assert run(session, "echo(data) == data, move({'x': 1})") == "(True, {'x': 2})"
    assert "cannot cross" in session.execute("echo(object())").error.message


def test_what_cannot_cross_fails_only_its_own_call(open_session):
    class Unprintable(Exception):
        def __str__(self):
            raise NotImplementedError

    def fail(how):
        raise KeyError(1 << 70) if how == "large" else Unprintable

    session = open_session(functions={"take": lambda value: 1, "fail": fail})
    run(session, "deep = []\nfor _ in range(1022): deep = [deep]")
    for code, kind in [
        ("take({sh('true'): 1})", "ValueError"),
        ("take([deep])", "ValueError"),
        ("take(deep)", "ValueError"),
        ("fail('large')", "KeyError"),
        ("fail('unprintable')", "Unprintable"),
    ]:
        assert session.execute(code, timeout=20).error.type == kind
    assert run(session, "take(1)") == "1"


def test_calls_from_threads_and_tasks_run_at_once(open_session):
    barrier = threading.Barrier(9, timeout=30)
    session = open_session(functions={"meet": lambda: barrier.wait()})
    code = (
        "import asyncio\nfrom concurrent.futures import ThreadPoolExecutor\n"
        "threads = [ThreadPoolExecutor(1).submit(meet) for _ in range(5)]\n"
        "tasks = [asyncio.create_task(asyncio.to_thread(meet)) for _ in range(3)]\n"
        "await asyncio.sleep(0)\n"
        "sorted([meet(), *(t.result() for t in threads), *await asyncio.gather(*tasks)])"
    )
    assert run(session, code) == str(list(range(9)))


def test_a_call_carries_its_cell_and_is_cancelled_with_it(open_session):
    seen, cancelled = [], threading.Event()

    async def hang():
        seen.append(caller.get())
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    session = open_session(functions={"hang": hang})
    run(session, "kept = 1")
    stopped = session.execute("pass\nhang()", timeout=1)
    assert (stopped.status, stopped.text.count("File ")) == ("timeout", 1)
    assert cancelled.wait(30)
    assert seen == [(2, 2)]
    assert session.execute("kept").text == "1"


def test_waiting_on_a_model_or_child_does_not_count_against_the_timeout(open_session):
    @waits
    async def think():
        await asyncio.sleep(2)

    session = open_session(functions={"think": think})
    assert session.execute("think()", timeout=1).status == "ok"
    assert session.execute("think()\nwhile True: pass", timeout=1).status == "timeout"


@pytest.mark.parametrize(
    "error", [KeyError("k"), FileNotFoundError(2, "No such file", "f"), QuotaError("too many")]
)
def test_a_host_error_is_raised_with_its_type_and_message(open_session, error):
    def fail():
        raise error

    session = open_session(functions={"fail": fail})
    raised = session.execute("fail()").error
    assert (raised.type, raised.message) == (type(error).__name__, str(error))
    assert run(session, "try: fail()\nexcept (LookupError, OSError): pass\n1") == "1"


def test_mistakes_get_the_nearest_name_or_the_signature(open_session):
    session = open_session(functions={"search": search})
    for code, hint in {
        "serach('a')": "'search'",
        "tools.raed('a')": "Did you mean tools.read?",
        "rlm.forgt('a')": "Did you mean rlm.forget?",
        "search()": "search(query, limit=3)",
        "search('a', limit='many')": "search(query, limit=3)",
        "tools.edit('a', old_text='b')": "tools.edit(path, old, new, encoding=None)",
    }.items():
        assert hint in session.execute(code).text


def test_await_passes_a_mount_calls_result_through(open_session, resume):
    session = open_session(functions={"search": search})
    assert run(session, "await search('a', 1), (await sh('echo b')).stdout") == "(['a'], 'b\\n')"
    assert session.execute("await len('a')").error.type == "TypeError"
    run(session, "async def go():\n    return await search('c', 1)")
    assert run(resume(session, functions={"search": search}), "await go()") == "['c']"


def test_rlm_always_ends_up_as_the_live_handle(session):
    assert run(session, "import rlm; rlm.vars()") == "[]"
    assert run(session, "from rlm import Session, forget; Session.__name__") == "'Session'"
    assert "dropped" in session.execute("rlm = 5").text
    assert run(session, "callable(rlm.vars)") == "True"


def test_a_preloaded_name_may_be_shadowed_and_the_variable_is_saved(session, resume):
    run(session, "tools = ['saw']; sh = 2; read = rlm.tools.read")
    session = resume(session)
    assert run(session, "tools, sh, rlm.sh('exit 3').returncode") == "(['saw'], 2, 3)"
    assert run(session, "del tools; tools.read is read") == "True"


def test_a_host_function_that_calls_its_own_session_fails_rather_than_hangs(open_session):
    session = open_session(functions={"nested": lambda: session.execute("1").result})
    assert "cannot wait for that cell's session" in session.execute("nested()", timeout=20).text


@pytest.mark.parametrize("name", ["open", "rlm", "tools.x", "a b", "_hidden", "a.b.c", "class"])
def test_a_name_that_cannot_be_mounted_is_refused(name):
    with pytest.raises(rlm.UsageError):
        rlm.Session.open("test", functions={name: search})
