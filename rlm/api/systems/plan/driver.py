"""Takes a workstream from one batch to the next. Every host lends it a `Stage`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import anyio

from rlm.agent.answer import Answer
from rlm.agent.events import OnEvent
from rlm.api.core import core_of
from rlm.api.systems.plan import PlanSystem
from rlm.api.systems.plan.stage import Stage, TurnFailure, code_of, unrestored
from rlm.api.systems.plan.summary import summarise
from rlm.memory import replies
from rlm.plan import planning, running
from rlm.plan.records import PlanError
from rlm.plan.workstream import Workstream
from rlm.session.transcript import Message
from rlm_namespace.errors import RLMError

if TYPE_CHECKING:
    from rlm.api.asynchronous import AsyncSession

_INTERRUPTED = TurnFailure("cancelled", "it was interrupted")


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
                self._stage.say("The plan is complete.")
            elif self._plan.work.state.executing:
                await self._drive()
            elif await self._fork():
                with self._in_charge():  # Of the fork, too.
                    await self._drive()

    async def settled(self, failure: TurnFailure | None = None, *, turn: bool = True) -> None:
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
        if not (approval := await self._plan.do(planning.approve)):
            stage.say("Every box is ticked, so there is nothing to run.")
            return False
        self._stage.live.options.choose()  # A run that cannot begin should leave no fork behind.
        if entered := await stage.enter(approval):
            said = f"Now in {stage.session.name}, a fork of {origin.name} at its checkpoint."
            stage.say(f"{said} {unrestored(stage.session)}".strip())
        return entered

    async def _drive(self) -> None:
        plan, work = self._plan, self._plan.work
        await plan.do(running.resume)
        try:
            while work.state.executing and not work.state.stop:
                if not work.state.intent and not await self._work_and_review():
                    return
                await self._complete()
        except RLMError as error:
            await plan.do(running.stop, code_of(error), str(error))
            await self._say_stopped()
        else:
            self._stage.say("The plan is complete.")

    async def _work_and_review(self) -> bool:
        """This and its two halves return whether the run can go on."""
        batch = await self._plan.do(running.current)
        title = f"Batch {batch.index} of {batch.total}"
        return await self._work(title) and await self._review(title)

    async def _work(self, title: str) -> bool:
        plan, stage = self._plan, self._stage
        if message := await plan.do(running.next_message):
            await plan.do(running.begin_turn)
            stage.say(f"{title}: {await plan.do(running.heading)}")
            failure = _INTERRUPTED if self._interrupted else await stage.turn(message)
            plan.requested = ""
            if failure or plan.work.state.stop:
                await self._fail(failure or _INTERRUPTED)
                return False
        return True

    async def _review(self, title: str) -> bool:
        plan, stage = self._plan, self._stage
        work = await plan.do(running.begin_review)
        if not (self._auto or stage.editor):
            stage.say(f"{title} waits for its review, in the session {stage.session.name}.")
            return False
        summary = running.summary(plan.work) or await self._draft(work)
        if stage.editor and not self._auto:
            title = f"{title}: review its summary"
            summary = "" if self._interrupted else await stage.editor(title, summary)
        if not summary.strip():
            stage.say("Paused; nothing is ticked. Steer the agent, or /workstream run to review.")
            return False
        await plan.do(running.intend, summary.strip())
        return True

    async def _draft(self, work: Sequence[Message]) -> str:
        try:
            with (
                self._stage.waiting("Drafting the summary."),
                anyio.CancelScope() as self._drafting,
            ):
                if not self._interrupted:
                    return await summarise(self._stage.live, work)
        except (RLMError, replies.Unusable) as error:
            reason = f"the summary could not be drafted: {error}"
            if self._auto:
                raise PlanError(code_of(error), reason) from error
            self._stage.say(f"Workstream: {reason}.")
        if self._auto:
            raise PlanError(*_INTERRUPTED)
        return ""

    async def _complete(self) -> None:
        plan = self._plan
        if await plan.do(running.needs_branch):
            await self._stage.branch()
        summary = running.summary(plan.work)
        await plan.do(running.advance)
        self._stage.emit({"type": "plan_summary", "text": summary})

    async def _fail(self, failure: TurnFailure) -> None:
        if self._plan.work.state.executing:
            await self._plan.do(running.fail, *failure)
            await self._say_stopped()

    async def _say_stopped(self) -> None:
        status = await self._plan.report()
        cure = "/workstream run resumes"
        if status.code.startswith("plan_"):
            cure = f"Once it is restored, {cure}"
        self._stage.say(f"The run stopped: {status.reason.rstrip('.')}. {cure}.")


class _Unattended(Stage):
    """The caller keeps its session, and the fork is closed when the run pauses."""

    async def leave(self, origin: "AsyncSession") -> None:
        pass


async def settle_cell(session: "AsyncSession", say: Callable[[str], object]) -> None:
    def emit(event: dict[str, Any]) -> None:
        if event["type"] == "plan":
            say(event["text"])

    await settle_turn(session, None, emit)


async def settle_turn(
    session: "AsyncSession", ending: Answer | RLMError | None, emit: OnEvent
) -> None:
    """Do what has become due, unless a host sees to that."""
    turn, core = ending is not None, core_of(session)
    if core.attended or core.closed or not core.live.plan.is_due(turn=turn):
        return
    stage = _Unattended(session, emit)
    try:
        await Driver(stage).settled(TurnFailure.of(ending), turn=turn)
    finally:
        if stage.session is not session:
            await stage.session.close()
