"""What a run needs of its host: a conversation, and perhaps someone to ask."""

import contextlib
import os
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from rlm.agent.answer import Answer
from rlm.agent.events import OnEvent, ignore
from rlm.api import asking
from rlm.api.assembly import Live
from rlm.api.core import core_of
from rlm.plan import planning, running
from rlm.plan.planning import Approval
from rlm.plan.records import PlanError
from rlm.session.threads import offload
from rlm.wording import listing
from rlm_namespace.errors import RLMError
from rlm_subagents.errors import BudgetError

if TYPE_CHECKING:
    from rlm.api.asynchronous import AsyncSession

Editor = Callable[[str, str], Awaitable[str]]
"""Takes a title and a draft. Gives what was saved, which is nothing if it was cancelled."""


class TurnFailure(NamedTuple):
    """Why a turn did not end with an answer."""

    code: str
    reason: str

    @classmethod
    def of(cls, ending: Answer | RLMError | None) -> "TurnFailure | None":
        if isinstance(ending, Answer):
            return None if ending.status == "completed" else cls(ending.status, ending.reason)
        return cls(code_of(ending), str(ending)) if ending else None


def code_of(error: Exception) -> str:
    if isinstance(error, PlanError):
        return error.code
    return "out_of_budget" if isinstance(error, BudgetError) else "failed"


class Stage:
    """Where a run takes place. As it stands: in our own conversation, with nobody to ask."""

    def __init__(
        self, session: "AsyncSession", emit: OnEvent = ignore, editor: Editor | None = None
    ) -> None:
        self.session = session
        self.emit = emit
        self.editor = editor

    @property
    def live(self) -> Live:
        return core_of(self.session).live

    @property
    def busy(self) -> bool:
        """Whether a turn or a cell is under way, or waits."""
        return False

    def say(self, text: str) -> None:
        self.emit({"type": "plan", "text": text})

    @contextlib.contextmanager
    def waiting(self, text: str) -> Iterator[None]:
        self.say(text)
        yield

    async def confirm(self, question: str) -> bool:
        return True

    async def enter(self, approval: Approval) -> bool:
        """Go on in a fork. False if the host will come back to it with a driver of its own."""
        origin, name = self.session, f"{approval.origin:.40}-run-{os.urandom(2).hex()}"
        await offload(planning.fork, self.live.store.root, approval, name)
        self.session = type(origin)(await core_of(origin).open_copy(name))
        await self.leave(origin)
        return True

    async def leave(self, origin: "AsyncSession") -> None:
        core_of(origin).live.plan.driver = None  # Or closing it would interrupt the run.
        await origin.close()

    async def turn(self, message: str) -> TurnFailure | None:
        return TurnFailure.of(await asking.ask(self.live, message, None, None, None, self.emit))

    async def branch(self) -> None:
        """Leave the batch's own message, and then the summary, at the end of the conversation."""
        live = self.live
        async with live.talking:
            await live.plan.do(running.branch)
        live.evaluator.outside_changes += 1  # The cells that made the variables are out of view.


def unrestored(fork: "AsyncSession") -> str:
    lost = list(fork.restore_report.lost)
    return f"Not restored: {listing(lost)}." if lost else ""
