"""The ways to open a session, and to leave one."""

import asyncio
import subprocess
import sys

import pytest

import rlm
from tests.session.store import big
from tests.support import is_gone, run, tree_of, wait_until


def test_the_blocking_session_works_inside_a_running_event_loop():
    async def notebook_cell():
        with rlm.Session.open("test") as session:
            run(session, "x = 41")
            with session.fork("copy") as fork:
                return run(fork, "x + 1"), session.get("x")

    assert asyncio.run(notebook_cell()) == ("42", 41)


@pytest.mark.parametrize(
    "ending, code",
    [("", 0), ("raise SystemExit(3)", 3), ("1 / 0", 1), ("del session; gc.collect()", 0)],
)
def test_a_script_that_never_closes_still_saves_its_last_cell(open_session, ending, code):
    cell = f"import os; x = {big(1, 20_000_000)}; os.getpid()"
    script = (
        "import gc, rlm\nsession = rlm.Session.open('test')\n"
        f"print(session.execute({cell!r}).result)\n{ending}"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60
    )
    assert done.returncode == code
    assert done.stderr.count("Traceback") == (code == 1), done.stderr
    wait_until(lambda: is_gone(int(done.stdout)))
    session = open_session()
    assert session.restore_report.missing_cells == []
    assert len(session.get("x")) == 20_000_000


def test_an_async_script_that_never_closes_still_saves_its_last_cell(open_session):
    script = (
        "import asyncio, rlm\nasync def main():\n"
        "    session = await rlm.AsyncSession.open('test')\n"
        f"    await session.execute({'x = ' + big(1, 20_000_000)!r})\n"
        "asyncio.run(main())"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert len(open_session().get("x")) == 20_000_000


def test_an_async_session_opens_by_await_and_by_async_with():
    async def main():
        session = await rlm.AsyncSession.open("test")
        await session.set("x", 1)
        await session.execute("x += 1")
        await asyncio.create_task(session.close())
        with pytest.raises(rlm.SessionClosedError):
            await session.execute("x")

        async with rlm.AsyncSession.open("test") as session:
            results = await asyncio.gather(*(session.execute("x *= 2; x") for _ in range(2)))
            assert [result.result for result in results] == ["4", "8"]
            async with session.fork("copy", at=1) as fork:
                assert await fork.get("x") == 2
            async with await session.fork("other") as fork:
                await fork.rewind(2)
                assert [v.preview for v in await fork.variables()] == ["4"]
        async with rlm.AsyncSession.open("test", read_only=True) as reader:
            assert len(await reader.log()) == 3

    asyncio.run(main())


def test_an_error_inside_async_with_saves_and_frees_the_session(open_session):
    async def main():
        async with rlm.AsyncSession.open("test") as session:
            await session.execute("x = 1")
            raise LookupError

    with pytest.raises(LookupError):
        asyncio.run(main())
    assert open_session().get("x") == 1


def test_a_fault_in_one_of_the_sessions_tasks_fails_the_caller_and_loses_nothing(open_session):
    async def fault():
        raise ZeroDivisionError

    session = open_session()
    run(session, "kept = 1")
    tasks = tree_of(session).session.tasks
    with pytest.raises(rlm.SessionClosedError, match="broke down"):
        session.execute("print(1)\nwhile True: pass", on_output=lambda *_: tasks.start_soon(fault))
    with pytest.raises(ZeroDivisionError):
        session.close()
    assert open_session().get("kept") == 1
