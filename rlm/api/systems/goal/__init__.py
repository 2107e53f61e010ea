"""Goals, in a live session. The rest loads only when a goal is used."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING, Any

import anyio

from rlm.api.systems.base import System
from rlm.goal.guest import Goal
from rlm.goal.records import RUNS, Status
from rlm.session.calls import Function
from rlm_kernel.mounts import Mount, waits
from rlm_namespace.errors import RLMError, UsageError

if TYPE_CHECKING:
    from rlm.api.assembly import Live
    from rlm.api.systems.goal.control import Goals

_LESSON = "Set a goal only when the user asks for unattended work. It has a budget of its own."
_SUMMARY = "unattended work, only if the user asks."
_STATUS_SECONDS = 0.5


class GoalSystem(System):
    name = "goal"
    mounts = (Mount("goal", guest=Goal, summary=_SUMMARY, lesson=_LESSON, deferred=True),)

    def __init__(self, live: "Live") -> None:
        super().__init__(live)
        self._opened = time.time()
        self._words, self._looked = "", 0.0
        self._watched = ""
        self._hosted: dict[str, anyio.Event] = {}

    @cached_property
    def goals(self) -> "Goals":
        from rlm.api.systems.goal.control import Goals

        live = self.live
        if live.store.database.shared_disk:
            raise UsageError("a child on a cluster cannot use goals; its root session can")
        live.store.footing.folders.add(live.store.root.path / RUNS)
        return Goals(live.store.root, lambda: live.options, live.store.name, self._host)

    def _host(self, id: str) -> None:
        """A lender's models can be reached only from this process."""
        from rlm.api.systems.goal.host import serve

        async def host(ended: anyio.Event) -> None:
            with anyio.CancelScope(shield=True):  # `close` asks it to stop.
                try:
                    await serve(self.live.store.root, id, self.live.options)
                finally:
                    ended.set()

        self._hosted[id] = anyio.Event()
        self.live.tasks.start_soon(host, self._hosted[id])

    def functions(self) -> dict[str, Function]:
        def status_of(call: Callable[..., Awaitable[Status]]) -> Function:
            async def function(*args: Any) -> Any:
                return asdict(await call(*args))

            return waits(function)

        async def runs(limit: int) -> Any:
            return list(map(asdict, await self.goals.runs(limit)))

        # Each looks `goals` up as it is called, so that a session without goals never loads it.
        return {
            "set": status_of(lambda *args: self.goals.set(*args)),
            "status": status_of(lambda *args: self.goals.status(*args)),
            "wait": status_of(lambda *args: self.goals.wait(*args)),
            "clear": status_of(lambda: self.goals.clear()),
            "resume": status_of(lambda *args: self.goals.resume(*args)),
            "continue": status_of(lambda *args: self.goals.continue_(*args)),
            "runs": runs,
            "report": lambda *args: self.goals.report(*args),
            "events": lambda *args: self.goals.events(*args),
            "config": lambda *args: self.goals.config(*args),
        }

    def status(self) -> str:
        """Of the active run, or of one that has ended while this session was open."""
        if time.monotonic() - self._looked > _STATUS_SECONDS:
            self._looked = time.monotonic()
            self._words = self._progress()
        return self._words

    def _progress(self) -> str:
        try:
            found = (self.live.store.root.path / RUNS).exists() and self.goals.latest()
        except RLMError:
            return ""
        if not found:
            return ""
        if found.state == "running" or found.started > self._opened:
            self._watched = found.id
        return f"goal {found.progress}" if found.id == self._watched else ""

    async def close(self) -> None:
        for id, ended in self._hosted.items():
            if not ended.is_set():
                self.goals.ask_to_stop(id, "its host exited, and the run borrows that one's models")
                await ended.wait()
        if "goals" in vars(self):
            self.goals.close()
