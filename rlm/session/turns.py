"""A session does one thing at a time, in the order asked."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Generic, TypeVar

import anyio
from anyio.abc import TaskGroup

from rlm.session.root import SessionClosedError
from rlm_namespace.errors import UsageError

_T = TypeVar("_T")
_serving: ContextVar["Turns | None"] = ContextVar("serving", default=None)
"""The queue on whose behalf a host function or an output callback is running."""


class Turn(Generic[_T]):
    """A place in the queue. Its caller may be answered before its work is over."""

    def __init__(self) -> None:
        self.answered = anyio.Event()
        self.abandoned = False
        self.value: _T
        self.error: Exception | None = None

    def answer(self, value: _T) -> None:
        self.value = value
        self.answered.set()

    def fail(self, error: Exception) -> None:
        self.error = error
        self.answered.set()


class Turns:
    def __init__(self, name: str, tasks: TaskGroup) -> None:
        self.closed = False
        self.lock = anyio.Lock(fast_acquire=True)
        self._name = name
        self._tasks = tasks

    async def take(self, work: Callable[[Turn[_T]], Awaitable[None]]) -> _T:
        """Work runs in a task of ours, so that a cancelled caller cannot tear it in half."""
        self.check_open()
        if _serving.get() is self:
            raise UsageError("a function that a cell calls cannot wait for that cell's session")
        turn = Turn[_T]()
        self._tasks.start_soon(self._run, work, turn)
        try:
            await turn.answered.wait()
        finally:
            turn.abandoned = True
        if turn.error:
            raise turn.error
        return turn.value

    async def exclusively(self, work: Callable[[], Awaitable[_T]]) -> _T:
        """Run after all that was submitted before, and before all that comes later."""

        async def answer(turn: Turn[_T]) -> None:
            turn.answer(await work())

        return await self.take(answer)

    def in_background(self, work: Callable[[], Awaitable[object]]) -> None:
        """Nobody hears of its result or its error."""

        async def unanswered(turn: Turn[None]) -> None:
            await work()

        self._tasks.start_soon(self._run, unanswered, Turn[None]())

    def check_open(self) -> None:
        if self.closed:
            raise SessionClosedError(f"session {self._name!r} is closed")

    async def _run(self, work: Callable[[Turn[_T]], Awaitable[None]], turn: Turn[_T]) -> None:
        _serving.set(self)
        try:
            async with self.lock:
                if not turn.abandoned:
                    self.check_open()
                    await work(turn)
        except Exception as error:
            if turn.answered.is_set():
                raise
            turn.fail(error)
        except anyio.get_cancelled_exc_class():
            # Another of the session's tasks failed. The caller is in none of them, and would hang.
            if not turn.answered.is_set():
                turn.fail(
                    SessionClosedError(f"session {self._name!r} broke down; close() says why")
                )
            raise
