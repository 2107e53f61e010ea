"""What lies behind a session's public methods. Hosts use it; users' programs must not."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Self, TypeVar

import anyio

from rlm.api import confinement, stored_settings
from rlm.api.assembly import Live
from rlm.api.handles import ScriptPort
from rlm.api.options import Options
from rlm.api.systems.esr.project import Project
from rlm.api.tree import Tree, grow
from rlm.session.reader import Reader
from rlm.session.root import SessionClosedError, StateRoot
from rlm.session.threads import offload
from rlm.session.writer import Writer
from rlm_namespace.errors import UsageError

if TYPE_CHECKING:
    from rlm.api.asynchronous import AsyncSession
    from rlm.api.blocking import Session

_T = TypeVar("_T")


def core_of(session: "AsyncSession | Session") -> "Core":
    return session._core


class Core:
    """A session from its opening to its closing."""

    def __init__(self, store: Reader, options: Callable[[], Options], *, trust: bool) -> None:
        self.store = store
        self.trust = trust
        self.closed = False
        self.attended = False
        """Whether a host with a user does what a turn leaves for the workstream."""
        self.running: Live | None = None
        """None if it was opened read-only, and then it has no `tree` either."""
        self.tree: Tree
        self._options = options
        self._port: ScriptPort
        self._owner: asyncio.Task[None]
        self._closing = anyio.Event()

    @classmethod
    async def start(cls, root: StateRoot, name: str, options: Options, *, create: bool) -> Self:
        """Open it for writing."""
        store, options = await offload(_prepare, root, name, options, create)
        core = cls(store, lambda: options, trust=options.trust)
        ready = asyncio.get_running_loop().create_future()

        async def own() -> None:
            async with grow(store, options) as tree:
                core.tree, core.running, core._port = tree, tree.live, ScriptPort(tree)
                ready.set_result(None)
                await core._closing.wait()

        # A task of its own, so that the session can be opened in one task and closed in another.
        core._owner = asyncio.create_task(own())
        await asyncio.wait([ready, core._owner], return_when=asyncio.FIRST_COMPLETED)
        if core._owner.done():
            core._owner.result()
        return core

    @property
    def reader(self) -> Reader:
        """Refuses a closed session."""
        if self.closed:
            raise SessionClosedError(f"session {self.store.name!r} is closed")
        return self.store

    @property
    def live(self) -> Live:
        """Refuses a closed or read-only session."""
        if self.reader.database.read_only or self.running is None:
            raise UsageError(f"session {self.store.name!r} was opened read-only")
        return self.running

    @property
    def port(self) -> ScriptPort:
        """The way to its children. Refuses as `live` does."""
        _ = self.live
        return self._port

    async def look(self, read: Callable[[Reader], _T]) -> _T:
        """Read the store once every finished cell is in it. A running cell is not waited for."""
        if self.running and not self.closed:
            await self.running.evaluator.caught_up()
            await self.running.evaluator.write_out_if_idle()
        return await offload(read, self.reader)

    async def copy(self, name: str, at: int | None) -> None:
        if self.running is None:
            if not self.trust:
                self.reader.state(at, signed=True)
            await offload(self.reader.fork, name, at)
            return
        evaluator = self.live.evaluator

        async def copy() -> None:
            await evaluator.settle(sweep=True)
            await offload(evaluator.store.fork, name, at)

        await evaluator.exclusively(copy)

    async def open_copy(self, name: str) -> Self:
        options = self.running.options if self.running else self._options()
        copy = await self.start(self.store.root, name, options, create=False)
        copy.attended = self.attended
        return copy

    async def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        if self.running is None:
            self.store.close()
            return
        self.running.plan.interrupt()
        with anyio.CancelScope(shield=True):
            try:
                await self.tree.close()
            finally:
                self._port.closed = True
                self._closing.set()
                await self._owner


def _prepare(root: StateRoot, name: str, options: Options, create: bool) -> tuple[Writer, Options]:
    confinement.check(options)
    if options.settings.python and not root.has(name):  # A refusal should leave no session.
        confinement.prepared(options)
    Project.of(root, options.cwd, options.settings)  # Later, a refusal would come out wrapped.
    with contextlib.ExitStack() as undo:
        store = Writer(root, name, create=create, trust=options.trust)
        undo.callback(store.close)
        options = confinement.remembered(confinement.for_a_root(options, store), store)
        stored_settings.keep_flags(options, store)
        undo.pop_all()
    return store, options
