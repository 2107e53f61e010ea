"""What one task, or one cell of the user's, may spend with all that it spawns, if no cap is set.

It follows the work as a context variable: into a cell's calls to the host, and into children.
"""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar

import anyio

from rlm_subagents.errors import BudgetError

DOLLARS = 10.0
Confirm = Callable[[str], Awaitable[bool]]


class Allowance:
    """Gentler than a cap: it counts only settled spend, and never shortens a reply."""

    def __init__(self, confirm: Confirm | None = None) -> None:
        self.spent = 0.0
        self._limit = DOLLARS
        self._confirm = confirm
        self._asking = anyio.Lock()

    async def admit_call(self) -> None:
        if self.spent < self._limit:
            return
        async with self._asking:
            if self._confirm and self.spent >= self._limit:
                question = f"This task has spent ${self.spent:.2f}. Allow another ${DOLLARS:g}?"
                if await self._confirm(question):
                    self._limit = self.spent + DOLLARS
                else:
                    self._confirm = None
        if self.spent >= self._limit:
            raise BudgetError(
                f"this task has spent ${self.spent:.2f}, and with no cap set rlm stops at "
                f"${DOLLARS:g}. Carrying on allows another ${DOLLARS:g}; --max-cost (max_cost=) "
                "raises the stop, and --max-cost inf lifts it"
            )


current = ContextVar[Allowance | None]("allowance", default=None)


@contextlib.contextmanager
def granted(allowance: Allowance | None = None) -> Iterator[None]:
    """With none given, work within a task shares that task's, and other work gets its own."""
    token = current.set(allowance or current.get() or Allowance())
    try:
        yield
    finally:
        current.reset(token)
