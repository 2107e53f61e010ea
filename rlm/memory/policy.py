"""Keeps a conversation inside its model's window."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import anyio
from anyio.abc import TaskGroup

from rlm.agent.context_policy import Request
from rlm.agent.conversation import Conversation
from rlm.agent.events import OnEvent
from rlm.agent.models import Models
from rlm.agent.providers import Choice
from rlm.memory import limits, messages, tokens
from rlm.memory.log import Generation, Group, Log
from rlm.memory.passes import Passes
from rlm.memory.records import MemoryPassError
from rlm.memory.settings import MemorySettings
from rlm.memory.store import Store
from rlm.memory.view import View, as_message
from rlm.session.threads import offload
from rlm.session.transcript import Message
from rlm_namespace.errors import RLMError, UsageError
from rlm_subagents.errors import BudgetError, ModelError

_SHORTEST_REPLY = 256
_LONGEST_PAUSE = 16


@dataclass
class _Lane:
    """Lets one pass of a kind run at a time, and spaces out those that keep failing."""

    lock: anyio.Lock = field(default_factory=anyio.Lock)
    busy: bool = False
    failures: int = 0
    pause: int = 0
    """Requests to let by before the next try."""


class Memory:
    def __init__(
        self,
        conversation: Conversation,
        store: Store,
        settings: MemorySettings,
        models: Models,
        choose: Callable[[str], Choice],
        tasks: TaskGroup,
    ) -> None:
        self.store = store
        self.settings = settings
        self.model: Choice | None = None
        """The agent's, as of its latest request."""
        self.window: int | None = None
        self._conversation = conversation
        self._models = models
        self._passes = Passes(store, models, settings, lambda: self._pass_model(choose))
        self._tasks = tasks
        self._observer, self._reflector = _Lane(), _Lane()
        self._unreported: list[str] = []
        self._known: tuple[int, Log, list[Message]] | None = None

    def _pass_model(self, choose: Callable[[str], Choice]) -> Choice:
        assert self.model, "`use` comes first"
        return choose(self.settings.model) if self.settings.model else self.model

    async def use(self, model: Choice) -> None:
        self.model, self.window = model, await self._models.window(model)

    @property
    def enabled(self) -> bool:
        switched = self.store.enabled
        return self.settings.enabled if switched is None else switched

    def view(self) -> View:
        conversation = self._conversation
        conversation.refresh()
        if self._known is None or self._known[0] != conversation.moves:
            log = self.store.log()
            self._known = conversation.moves, log, as_message(log)
        return View(conversation.messages, *self._known[1:], self.settings, self.window)

    # What the agent calls

    def request(self) -> Request:
        view = self.view()
        stamp = {"estimate": view.size, "window": view.window}
        stamp |= view.remembered[0].data if view.remembered else {}
        return Request(view.context, round(view.size * view.shortfall), stamp)

    async def make_room(self, model: Choice, emit: OnEvent, *, refused: bool = False) -> None:
        await self.use(model)
        before, enabled, failure = self.view(), self.enabled, None
        try:
            if refused:
                await self._squeeze(overflowing=True)
            if enabled:
                await self._keep_up()
            if self.settings.compaction.enabled:
                await self._squeeze(overflowing=False)
        except MemoryPassError as error:
            failure = error
        after = self.view()
        stuck = refused and after.size >= before.size
        if stuck or after.size + _SHORTEST_REPLY > after.capacity:
            self._unreported.clear()
            raise failure or self._cannot_fit(after)
        for problem in (*self._unreported, *filter(None, [failure])):
            emit(
                {
                    "type": "memory",
                    "text": f"Memory: {problem}. It will be tried again.",
                    "failed": True,
                }
            )
        self._unreported.clear()
        if after.remembered != before.remembered:
            text = f"Memory: the context went from {before.size:,} to {after.size:,} tokens."
            emit({"type": "memory", "text": text, "failed": False})
        if enabled:
            self._work_ahead(after)

    def _cannot_fit(self, view: View) -> ModelError:
        cure = "Rewind, or use a model with a larger window"
        if not self.settings.compaction.enabled:
            cure = "Automatic compaction is off; run /compact"
        window = f"window of {view.window:,}" if view.window else "window"
        return ModelError(
            f"the request needs about {view.size * view.shortfall:,.0f} tokens, which is too long "
            f"for {self.model}'s {window}. {cure}."
        )

    async def _keep_up(self) -> None:
        if (view := self.view()).pending >= view.limits.threshold:
            sizes = [group.source_tokens for group in view.log.buffered]
            count = limits.chunks_to_activate(sizes, view.pending, view.limits.retain)
            await self._activate(*view.log.buffered[:count])
            now = self.view()
            if now.pending >= view.limits.block and not self._observer.pause:
                least = min(limits.LEAST_RAW, view.limits.threshold // 2)
                await self._observe(max(view.limits.retain, least))
        await self._reflect_if_due(patient=True)

    async def _squeeze(self, *, overflowing: bool) -> None:
        """Compact while less than the reserve remains. The last resort is to keep nothing raw."""
        for share in (1, 0):
            view = self.view()
            crowded = view.pending > view.limits.room
            urgent = overflowing or view.size + _SHORTEST_REPLY > view.capacity
            if urgent or (crowded and share and not self._observer.pause):
                await self._compact(share * min(view.limits.keep, max(view.limits.room / 2, 0)))
            overflowing = overflowing and self.view().size >= view.size

    # What the user calls

    async def observe(self) -> None:
        self._refuse_if_off()
        await self._observe(0)

    async def reflect(self, guidance: str | None) -> None:
        self._refuse_if_off()
        async with self._reflector.lock:
            view = self.view()
            if not view.log.groups:
                raise UsageError("there are no observations to condense yet")
            begins = self.settings.reflect_after * view.limits.observations
            await self._reflect(view, guidance, halve=tokens.count(view.log.text) >= begins)
            await self._activate_draft()

    async def compact(self) -> None:
        view = self.view()
        await self._compact(min(view.limits.keep, view.pending // 2))

    def _refuse_if_off(self) -> None:
        if not self.enabled:
            raise UsageError("observation is off in this session; enable it first, or compact")

    # Passes that someone waits for

    async def _compact(self, keep: float) -> None:
        await self._observe(keep)
        if self.enabled:
            await self._reflect_if_due(patient=False)

    async def _observe(self, keep: float) -> None:
        """Leave at most `keep` tokens of finished messages raw."""
        plain = not self.enabled
        async with self._observer.lock:
            while True:
                view = self.view()
                finished = sum(map(messages.total, messages.finished_units(view.raw)))
                if finished <= keep:
                    return
                if buffered := view.log.buffered:
                    sizes = [group.source_tokens for group in buffered]
                    await self._activate(*buffered[: limits.enough(sizes, finished - keep)])
                    continue
                sizes = list(map(messages.total, view.unbuffered))
                count = limits.enough(sizes, finished - keep)
                count = min(
                    count, limits.fitting(sizes, max(view.limits.messages, limits.LEAST_RAW))
                )
                work = self._passes.observe(view, view.unbuffered[:count], plain=plain)
                await self._run(self._observer, work)

    async def _reflect_if_due(self, *, patient: bool) -> None:
        if (view := self.view()).observed < view.limits.observations:
            return
        await self._activate_draft()
        view, lane = self.view(), self._reflector
        patience = self.settings.block_after if patient and view.limits.buffer else 1
        if view.observed < patience * view.limits.observations or (patient and lane.pause):
            return
        async with lane.lock:
            await self._activate_draft()
            if (view := self.view()).observed >= view.limits.observations and _can_shrink(view):
                await self._reflect(view, None, halve=True)
                await self._activate_draft()

    async def _reflect(self, view: View, guidance: str | None, *, halve: bool) -> None:
        await self._run(self._reflector, self._passes.reflect(view.log, guidance, halve=halve))

    async def _activate_draft(self) -> None:
        await self._activate(*filter(None, [self.view().log.draft]))

    async def _activate(self, *chosen: Group | Generation) -> None:
        if chosen:
            await offload(self.store.activate, *chosen)
            self._known = None

    async def _run(self, lane: _Lane, work: Awaitable[None]) -> None:
        try:
            await work
            lane.failures = lane.pause = 0
        except RLMError:
            lane.pause, lane.failures = min(2**lane.failures, _LONGEST_PAUSE), lane.failures + 1
            raise
        finally:
            self._known = None

    # Passes in the background

    def _work_ahead(self, view: View) -> None:
        for lane, due, work in (
            (self._observer, _next_chunk, self._buffer_chunk),
            (self._reflector, self._needs_draft, self._draft),
        ):
            lane.pause = max(lane.pause - 1, 0)
            if view.limits.buffer and not lane.busy and not lane.pause and due(view):
                lane.busy = True
                self._tasks.start_soon(self._in_background, lane, work)

    async def _in_background(self, lane: _Lane, work: Callable[[], Awaitable[bool]]) -> None:
        try:
            more = True
            while more and self.enabled:
                async with lane.lock:
                    more = await work()
        except BudgetError:
            pass  # The agent's own next request says so.
        except RLMError as error:
            self._unreported.append(str(error).rstrip("."))
        finally:
            lane.busy = False

    async def _buffer_chunk(self) -> bool:
        if units := _next_chunk(view := self.view()):
            await self._run(self._observer, self._passes.observe(view, units, plain=False))
            await offload(self.store.index_messages)
        return bool(units)

    def _needs_draft(self, view: View) -> bool:
        begins = self.settings.reflect_after * view.limits.observations
        return view.observed >= begins and not view.log.draft and _can_shrink(view)

    async def _draft(self) -> bool:
        if self._needs_draft(view := self.view()):
            await self._reflect(view, None, halve=True)
        return False


def _next_chunk(view: View) -> list[messages.Unit]:
    sizes = list(map(messages.total, view.unbuffered))
    wanted = view.limits.buffer or math.inf
    return view.unbuffered[: limits.enough(sizes, wanted)] if sum(sizes) >= wanted else []


def _can_shrink(view: View) -> bool:
    """Under a tiny limit, the words around the log may be what exceeds it."""
    return bool(view.log.groups) and 2 * tokens.count(view.log.text) >= view.observed
