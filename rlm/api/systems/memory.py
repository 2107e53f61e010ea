"""Observational memory and raw history, in a live session."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rlm.api.systems.base import System
from rlm.memory import recall, reports
from rlm.memory.guest import Recall
from rlm.memory.policy import Memory
from rlm.memory.records import MemoryStatus, Page
from rlm.memory.search import Search
from rlm.memory.settings import MemorySettings
from rlm.memory.store import Store
from rlm.session.calls import Function
from rlm.session.reader import Reader
from rlm.session.threads import offload
from rlm_kernel.mounts import Mount, waits
from rlm_namespace.errors import StoreError, UsageError

if TYPE_CHECKING:
    from rlm.api.assembly import Live

_SUMMARY = (
    'memory.search(words) finds earlier messages, and with session="all" earlier sessions. Store '
    "decisions and blockers with memory.store(task_id, text): new sessions see those on open Tasks."
)
_MAX_GUIDANCE = 20_000


class MemorySystem(System):
    name = "memory"
    mounts = (Mount("memory", guest=Recall, summary=_SUMMARY, deferred=True),)

    def __init__(self, live: "Live") -> None:
        super().__init__(live)
        self.settings = live.options.settings.memory.read(MemorySettings)
        self.store = Store(live.store)
        self.policy = Memory(
            live.conversation,
            self.store,
            self.settings,
            live.models,
            live.choose,
            live.tasks,
        )
        self.policy.window = live.options.settings.context_window  # Until a request settles it.

    async def report(self) -> MemoryStatus:
        return reports.status(self.store, self.policy.view(), await self.live.esr.provider())

    async def observe(self) -> MemoryStatus:
        return await self._on_request(self.policy.observe)

    async def reflect(self, guidance: str | None) -> MemoryStatus:
        if not isinstance(guidance, str | None) or len(guidance or "") > _MAX_GUIDANCE:
            raise UsageError(f"guidance is text of at most {_MAX_GUIDANCE:,} characters")
        return await self._on_request(lambda: self.policy.reflect(guidance))

    async def compact(self) -> MemoryStatus:
        return await self._on_request(self.policy.compact)

    async def switch(self, enabled: bool) -> None:
        await offload(self.store.switch, enabled)

    async def _on_request(self, work: Callable[[], Awaitable[None]]) -> MemoryStatus:
        if not self.policy.view().branch:
            return await self.report()
        # A child's model is not the default, and /model may have changed the root's.
        own = self.policy.model if self.live.seat.depth else None
        await self.policy.use(own or self.live.options.choose())
        await work()
        return await self.report()

    async def briefing(self, told: Sequence[str]) -> list[str]:
        notes = (f"Memory: {failure}" for failure in reports.failures(self.store))
        return [note for note in notes if note not in told]

    def functions(self) -> dict[str, Function]:
        def as_data(function: Function) -> Function:
            async def call(*args: Any) -> Any:
                return asdict(await function(*args))

            return call

        async def observations() -> Any:
            return self.policy.view().log.observations

        return {
            "raw": as_data(lambda *args: offload(self._raw, *args)),
            "search": lambda *args: offload(self._search, *args),
            "observations": as_data(observations),
            "status": as_data(self.report),
            "observe": waits(as_data(self.observe)),
            "reflect": waits(as_data(self.reflect)),
            "compact": waits(as_data(self.compact)),
            "switch": self.switch,
            "export": lambda: offload(reports.export, self.store),
        }

    def _raw(
        self, cursor: Any, page: int, limit: int, detail: str, role: str | None, session: str | None
    ) -> Page:
        with self._opened(session) as store:
            return recall.page(store.session.transcript, cursor, page, limit, detail, role, session)

    def _search(
        self, query: str, limit: int, regex: bool, session: str | None, before: Any, after: Any
    ) -> list[dict[str, Any]]:
        search = Search(query, limit, regex, before, after)
        with contextlib.suppress(StoreError):  # What is not indexed is read instead.
            self.store.index_messages()
        names = self._visible() if session == "all" else [session]
        return [asdict(hit) for hit in search.run(self._each(names))]

    def _visible(self) -> list[str]:
        names, live = self.live.store.root.names(), self.live
        return [name for name in names if not live.options.settings.sandbox or name in live.kin]

    def _each(self, names: Sequence[str | None]) -> Iterator[Store]:
        for name in names:
            with self._opened(name) as store:
                yield store

    @contextlib.contextmanager
    def _opened(self, name: str | None) -> Iterator[Store]:
        own = self.live.store
        if name in (None, own.name):
            yield self.store
        elif own.database.shared_disk:
            raise UsageError("a child on a cluster can read only its own session")
        else:
            if self.live.options.settings.sandbox:
                self.live.kin.check(str(name))
            with contextlib.closing(Reader.read(own.root, name)) as other:
                yield Store(other)
