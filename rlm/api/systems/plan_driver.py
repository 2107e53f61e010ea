"""Takes a workstream from one batch to the next. Every host lends it a `Stage`."""

import contextlib
import math
import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import anyio

from rlm.agent.answer import Answer
from rlm.agent.events import OnEvent, ignore
from rlm.api import asking
from rlm.api.assembly import Live
from rlm.api.core import core_of
from rlm.api.systems.plan import PlanSystem
from rlm.memory import messages, replies
from rlm.plan import workstream
from rlm.plan.records import PlanError
from rlm.plan.workstream import Approval, Workstream
from rlm.session.threads import offload
from rlm.session.transcript import Message
from rlm.wording import listing
from rlm_namespace.errors import RLMError
from rlm_subagents.errors import BudgetError

if TYPE_CHECKING:
    from rlm.api.asynchronous import AsyncSession

Editor = Callable[[str, str], Awaitable[str]]
"""Takes a title and a draft. Gives what was saved, which is nothing if it was cancelled."""
_SHARE_OF_WINDOW = 0.6


class Failure(NamedTuple):
    """Why a turn did not end with an answer."""

    code: str
    reason: str

    @classmethod
    def of(cls, ending: Answer | RLMError | None) -> "Failure | None":
        if isinstance(ending, Answer):
            return None if ending.status == "completed" else cls(ending.status, ending.reason)
        return cls(_code(ending), str(ending)) if ending else None


_INTERRUPTED = Failure("cancelled", "it was interrupted")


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
        await offload(workstream.fork, self.live.store.root, approval, name)
        self.session = type(origin)(await core_of(origin).open_copy(name))
        await self.leave(origin)
        return True

    async def leave(self, origin: "AsyncSession") -> None:
        core_of(origin).live.plan.driver = None  # Or closing it would interrupt the run.
        await origin.close()

    async def turn(self, message: str) -> Failure | None:
        return Failure.of(await asking.ask(self.live, message, None, None, None, self.emit))

    async def branch(self) -> None:
        """Leave the batch's own message, and then the summary, at the end of the conversation."""
        live = self.live
        async with live.talking:
            await live.plan.do(Workstream.branch)
        live.evaluator.outside_changes += 1  # The cells that made the variables are out of view.


class Driver:
    """Lasts for one command, or for what follows one turn."""

    def __init__(self, stage: Stage, *, auto: bool = False) -> None:
        self._stage = stage
        self._auto = auto
        self._interrupted = False
        self._drafting = anyio.CancelScope()

    @property
    def _plan(self) -> PlanSystem:
        return self._stage.live.plan

    def interrupt(self) -> None:
        self._interrupted = True
        self._drafting.cancel()
        if live := core_of(self._stage.session).running:
            live.interrupt()

    @contextlib.contextmanager
    def _in_charge(self) -> Iterator[None]:
        plan = self._plan
        if plan.driver or self._stage.busy:
            raise PlanError("busy", "the session is at work; wait for it, or interrupt it")
        plan.driver = self
        try:
            yield
        finally:
            plan.driver = None

    # What hosts call

    async def start(self) -> str:
        with self._in_charge():
            if self._plan.work.phase == "planning":
                return "Already planning. The first checkpoint stands."
            await self._plan.checkpoint()
        return "Planning. The run will inherit only what came before this point."

    async def reset(self) -> str:
        with self._in_charge():
            await self._plan.do(Workstream.reset)
        return "The workstream is reset. The plan's file is kept."

    async def run(self) -> None:
        """Fork if this is the planning session, and go on until the run ends or needs someone."""
        with self._in_charge():
            if self._plan.work.phase == "complete":
                return self._stage.say("The plan is complete.")
            if self._plan.work.state.executing:
                return await self._drive()
            if await self._fork():
                with self._in_charge():
                    await self._drive()
        return None

    async def settled(self, failure: Failure | None = None, *, turn: bool = True) -> None:
        """After a turn that was not the run's own, or after a cell: do what has become due."""
        plan = self._plan
        if not plan.is_due(turn=turn) or self._stage.busy:
            return
        requested, plan.requested = plan.requested, ""
        gave_up, plan.gave_up = plan.gave_up, False
        try:
            if requested == "start":
                self._stage.say(await self.start())
            elif gave_up:
                await self._say_stopped()
            elif failure:
                await self._fail(failure)
            elif not requested or await self._stage.confirm("The agent asks to run the plan. Go?"):
                await self.run()
            else:
                self._stage.say("The plan was not run. /workstream run starts it.")
        except RLMError as error:
            self._stage.say(f"Workstream: {error}.")

    # The run

    async def _fork(self) -> bool:
        stage, origin = self._stage, self._stage.session
        if core_of(origin).tree.registry.active:
            raise PlanError("busy", "children are still at work; wait for them, or cancel them")
        if not (approval := await self._plan.do(Workstream.approve)):
            stage.say("Every box is ticked, so there is nothing to run.")
            return False
        self._stage.live.options.choose()  # A run that cannot begin should leave no fork behind.
        if entered := await stage.enter(approval):
            said = f"Now in {stage.session.name}, a fork of {origin.name} at its checkpoint."
            stage.say(f"{said} {unrestored(stage.session)}".strip())
        return entered

    async def _drive(self) -> None:
        plan, work = self._plan, self._plan.work
        await plan.do(Workstream.resume)
        try:
            while work.state.executing and not work.state.stop:
                if not work.state.intent and not await self._work_and_review():
                    return
                await self._complete()
        except RLMError as error:
            await plan.do(Workstream.stop, _code(error), str(error))
            await self._say_stopped()
        else:
            self._stage.say("The plan is complete.")

    async def _work_and_review(self) -> bool:
        plan, stage = self._plan, self._stage
        batch = await plan.do(Workstream.current)
        title = f"Batch {batch.index} of {batch.total}"
        if message := await plan.do(Workstream.next_message):
            await plan.do(Workstream.begin_turn)
            stage.say(f"{title}: {await plan.do(Workstream.heading)}")
            failure = _INTERRUPTED if self._interrupted else await stage.turn(message)
            plan.requested = ""
            if failure or plan.work.state.stop:
                await self._fail(failure or _INTERRUPTED)
                return False
        work = await plan.do(Workstream.begin_review)
        if not (self._auto or stage.editor):
            stage.say(f"{title} waits for its review, in the session {stage.session.name}.")
            return False
        summary = plan.work.summary or await self._draft(work)
        if stage.editor and not self._auto:
            title = f"{title}: review its summary"
            summary = "" if self._interrupted else await stage.editor(title, summary)
        if not summary.strip():
            stage.say("Paused; nothing is ticked. Steer the agent, or /workstream run to review.")
            return False
        await plan.do(Workstream.intend, summary.strip())
        return True

    async def _draft(self, work: Sequence[Message]) -> str:
        try:
            with (
                self._stage.waiting("Drafting the summary."),
                anyio.CancelScope() as self._drafting,
            ):
                if not self._interrupted:
                    return await _summarise(self._stage.live, work)
        except (RLMError, replies.Unusable) as error:
            reason = f"the summary could not be drafted: {error}"
            if self._auto:
                raise PlanError(_code(error), reason) from error
            self._stage.say(f"Workstream: {reason}.")
        if self._auto:
            raise PlanError(*_INTERRUPTED)
        return ""

    async def _complete(self) -> None:
        plan = self._plan
        if await plan.do(Workstream.needs_branch):
            await self._stage.branch()
        summary = plan.work.summary
        await plan.do(Workstream.advance)
        self._stage.emit({"type": "plan_summary", "text": summary})

    async def _fail(self, failure: Failure) -> None:
        if self._plan.work.state.executing:
            await self._plan.do(Workstream.fail, *failure)
            await self._say_stopped()

    async def _say_stopped(self) -> None:
        status = await self._plan.report()
        cure = "Once it is restored, " * status.code.startswith("plan_") + "/workstream run resumes"
        self._stage.say(f"The run stopped: {status.reason.rstrip('.')}. {cure}.")


def unrestored(fork: "AsyncSession") -> str:
    lost = list(fork.restore_report.lost)
    return f"Not restored: {listing(lost)}." if lost else ""


class _Unattended(Stage):
    """The caller keeps its session, and the fork is closed when the run pauses."""

    async def leave(self, origin: "AsyncSession") -> None:
        pass


async def settle_cell(session: "AsyncSession", say: Callable[[str], object]) -> None:
    await settle_turn(session, None, lambda event: event["type"] == "plan" and say(event["text"]))


async def settle_turn(
    session: "AsyncSession", ending: Answer | RLMError | None, emit: OnEvent
) -> None:
    """Do what has become due, unless a host sees to that."""
    turn, core = ending is not None, core_of(session)
    if core.attended or core.closed or not core.live.plan.is_due(turn=turn):
        return
    stage = _Unattended(session, emit)
    try:
        await Driver(stage).settled(Failure.of(ending), turn=turn)
    finally:
        if stage.session is not session:
            await stage.session.close()


async def _summarise(live: Live, work: Sequence[Message]) -> str:
    """What memory has observed of a long batch stands for it here too."""
    model, log = live.options.choose(), live.memory.policy.view().log
    observed = [replies.tagged("earlier", g.text) for g in log.groups if g.last > work[0].id]
    raw = [work[0], *(message for message in work[1:] if message.id > log.cursor)]
    room = (await live.models.window(model) or math.inf) * _SHARE_OF_WINDOW
    asked = [
        Message(0, "system", workstream.instructions("summary"), {}),
        Message(0, "user", "\n\n".join([*observed, replies.transcript(raw, room)]), {}),
    ]
    return replies.whole_text(await live.models.request(model, asked, size=messages.total(asked)))


def _code(error: Exception) -> str:
    if isinstance(error, PlanError):
        return error.code
    return "out_of_budget" if isinstance(error, BudgetError) else "failed"
