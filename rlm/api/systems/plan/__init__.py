"""A workstream, in a live session."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, is_dataclass, replace
from functools import cached_property, partial
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, TypeVar

import anyio

from rlm.agent.prompt import lesson
from rlm.api.systems.base import System
from rlm.plan import grammar, planning, running
from rlm.plan.guest import Plans
from rlm.plan.records import Batch, PlanError, PlanInfo, Status
from rlm.plan.shelf import Shelf, id_of
from rlm.plan.store import is_leased
from rlm.plan.workstream import Workstream
from rlm.session.calls import Function
from rlm.session.threads import offload
from rlm_kernel.mounts import Mount
from rlm_namespace.errors import StoreError

if TYPE_CHECKING:
    from rlm.api.assembly import Live
    from rlm.api.systems.plan.driver import Driver

_T = TypeVar("_T")
_LESSON = (
    "Use plan only if the user asks for one. A plan is Markdown: a `# Title`, shared notes, and "
    "then a `## Heading` with `- [ ]` tasks for each batch."
)
_PLAN = Mount(
    "plan",
    guest=Plans,
    featured=("write",),
    summary="work that is planned and then run in batches, only if the user asks.",
    lesson=_LESSON,
)


class PlanSystem(System):
    name = "plan"
    mounts = (_PLAN,)

    def __init__(self, live: "Live") -> None:
        super().__init__(live)
        self.requested = ""
        """What a cell asked for, until its turn settles."""
        self.gave_up = False
        """Whether a cell stopped the run while no driver was there to say so."""
        self.driver: Driver | None = None
        self._changing = anyio.Lock()
        self._shown: tuple[object, str] = None, ""

    @cached_property
    def work(self) -> Workstream:
        if self._is_child:
            raise PlanError("wrong_phase", "a child agent has no workstream; that is its root's")
        return Workstream(self.live.store)

    @property
    def _is_child(self) -> bool:
        return self.live.seat.depth > 0

    async def do(self, step: Callable[..., _T], *args: Any) -> _T:
        """One step of the workstream at a time, as a cell's threads may all call."""
        async with self._changing:
            return await offload(step, self.work, *args)

    async def checkpoint(self) -> None:
        evaluator = self.live.evaluator

        async def take() -> None:
            await evaluator.settle(sweep=True)
            await self.do(planning.start)

        await evaluator.exclusively(take)

    async def report(self) -> Status:
        if self._is_child:
            return Status(session=self.live.store.name, phase="idle")
        return replace(await self.do(Workstream.status), requested=self.requested)

    def is_due(self, *, turn: bool) -> bool:
        """Whether what just ended, a turn or not, leaves a driver anything to do."""
        if self.driver or self._is_child or self.live.talking.locked():
            return False
        try:
            return bool(self.requested) or self.gave_up or (turn and self.work.phase == "review")
        except StoreError:  # It must not cost a turn its answer. The plan's own calls report it.
            return False

    async def briefing(self, told: Sequence[str]) -> list[str]:
        try:
            planning = not self._is_child and self.work.phase == "planning"
        except StoreError:  # The plan's own calls report it.
            return []
        return [note for note in [lesson(_PLAN)] if planning and note not in told]

    def interrupt(self) -> None:
        if self.driver:
            self.driver.interrupt()

    def status(self) -> str:
        try:
            if self._shown[0] != (now := (self.work.state, self.work.lease)):
                self._shown = now, _in_brief(self.work.status())
        except StoreError:
            return "plan unreadable"
        return self._shown[1]

    async def close(self) -> None:
        if "work" in vars(self):
            self.work.release()

    # What cells call

    def functions(self) -> dict[str, Function]:
        def as_data(function: Function) -> Function:
            async def call(*args: Any) -> Any:
                value: Any = await function(*args)
                return asdict(value) if is_dataclass(type(value)) else value

            return call

        async def validate(data: bytes) -> list[Any]:
            return list(map(asdict, (await offload(grammar.examine, data))[1]))

        offered: dict[str, Function] = {
            "start": self._request_start,
            "write": self._write,
            "edit": partial(self.do, planning.edit),
            "read": partial(self.do, planning.read),
            "validate": validate,
            "run": self._request_run,
            "current": self._current,
            "fail": self._fail,
            "status": self.report,
            "watching": self._watching,
            "divert": self._divert,
        }
        return {name: as_data(function) for name, function in offered.items()}

    async def _request_start(self) -> Status:
        self.work.require("begin planning", "idle", "planning", "complete")
        if self.work.phase != "planning":
            self.requested = "start"
        return await self.report()

    async def _write(self, data: bytes) -> PlanInfo:
        """A plan that is written before planning has begun begins it."""
        if self.work.phase in ("idle", "complete"):
            await offload(grammar.parse, data)
            await self.do(planning.start)
            self.requested = ""
        return await self.do(planning.write, data)

    async def _request_run(self) -> Status:
        if self.driver:
            raise PlanError("busy", "the plan is running already")
        self.work.require("run", "planning", "running", "review", "stopped")
        if self.work.state.executing or await self.do(planning.approve) is not None:
            self.live.options.choose()
            self.requested = "run"
        return await self.report()

    async def _current(self) -> Batch | None:
        if self._is_child or not self.work.state.executing:
            return None
        return await self.do(running.current)

    async def _fail(self, reason: str) -> Status:
        await self.do(running.fail, "failed", f"the agent gave up: {reason}")
        self.gave_up = not self.driver and bool(self.work.state.stop)
        return await self.report()

    @property
    def _shelf(self) -> PurePath:
        return Shelf(self.live.store).resolved

    async def _watching(self) -> tuple[bool, bytes]:
        """Whether any write may be a plan, and the folder in which one always may."""
        return not self._is_child and self.work.phase == "planning", bytes(self._shelf)

    async def _divert(self, path: bytes, data: bytes, editing: bool, exists: bool) -> str | None:
        file, written = PurePath(os.fsdecode(path)), None if editing else data
        if not self._is_child and await self.do(planning.claims, file, written, exists):
            return (await self.do(planning.write, data)).path
        if file.parent == self._shelf and is_leased(self.live.store.root, id_of(file.name)):
            raise PlanError("busy", "the plan cannot be written while it runs")
        return None


def _in_brief(status: Status) -> str:
    if not status.run_id:
        return "planning" if status.phase == "planning" else ""
    if not status.batch:
        return f"plan {status.phase}"
    return f"batch {status.batch}/{status.batches} {status.phase}".removesuffix(" running")
