"""`AsyncSession`."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Generator, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import anyio

from rlm.agent.answer import Answer
from rlm.agent.events import OnEvent, ignore
from rlm.api import asking, confinement
from rlm.api.assembly import Live
from rlm.api.handles import AsyncChild, ScriptPort
from rlm.api.mounts import user_mounts
from rlm.api.options import Options
from rlm.api.systems.esr.project import Project
from rlm.api.systems.plan_driver import settle_cell, settle_turn
from rlm.api.tree import Tree, grow
from rlm.session import display, reports, values
from rlm.session.cells import CellRecord
from rlm.session.reader import Reader
from rlm.session.root import SessionClosedError, StateRoot
from rlm.session.threads import offload
from rlm.session.writer import Writer
from rlm.settings import load_settings
from rlm_kernel.host.capture import OnOutput
from rlm_kernel.mounts import AnyFunction
from rlm_kernel.results import CellResult
from rlm_kernel.toolbox.records import Variable
from rlm_namespace.errors import UsageError
from rlm_subagents import handle
from rlm_subagents.errors import ModelError
from rlm_subagents.frames import ACTIVE
from rlm_subagents.handle import Child

_T = TypeVar("_T")
PathLike = str | os.PathLike[str]


class Opening:
    """Await it for the session, or use it in `async with`."""

    def __init__(self, make: Callable[[], Awaitable["AsyncSession"]]) -> None:
        self._make = make

    def __await__(self) -> Generator[Any, None, "AsyncSession"]:
        return self._make().__await__()

    async def __aenter__(self) -> "AsyncSession":
        self._session = await self
        return self._session

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()


def _prepare(
    root: StateRoot, name: str, options: Options, create: bool, trust: bool
) -> tuple[Writer, Options]:
    confinement.check(options)
    Project.of(root, options.cwd, options.settings)  # Later, a refusal would come out wrapped.
    with contextlib.ExitStack() as undo:
        store = Writer(root, name, create=create, trust=trust)
        undo.callback(store.close)
        options = confinement.remembered(options, store)
        undo.pop_all()
    return store, options


class AsyncSession:
    """`Session` for asyncio. The methods are the same, and are documented there."""

    def __init__(self, store: Reader, options: Callable[[], Options], *, trust: bool) -> None:
        self.name = store.name
        self._store = store
        self._options = options
        self._trust = trust
        self._live: Live | None = None
        self._tree: Tree
        self._port: ScriptPort
        self._owner: asyncio.Task[None] | None = None
        self._closing = anyio.Event()
        self._closed = False
        self._attended = False
        """Whether a host with a user does what a turn leaves for the workstream."""

    @classmethod
    def open(
        cls,
        name: str = "default",
        *,
        root: PathLike | None = None,
        cwd: PathLike | None = None,
        model: str | None = None,
        functions: Mapping[str, AnyFunction] | None = None,
        create: bool = True,
        trust: bool = False,
        read_only: bool = False,
        **settings: Any,
    ) -> Opening:
        folder = Path(cwd or ".").expanduser().resolve()
        state = StateRoot.locate(root, folder)

        def options() -> Options:
            if not folder.is_dir():
                raise UsageError(f"the working directory {folder} does not exist")
            chosen = load_settings(state.path, settings | {"model": model}, trust=trust)
            return Options(folder, chosen, user_mounts(functions or {}), trust)

        async def make() -> AsyncSession:
            if read_only:
                return cls(Reader.read(state, name), options, trust=trust)
            return await cls._start(state, name, options(), create=create, trust=trust)

        return Opening(make)

    @classmethod
    async def _start(
        cls, root: StateRoot, name: str, options: Options, *, create: bool, trust: bool
    ) -> Self:
        store, options = await offload(_prepare, root, name, options, create, trust)
        session = cls(store, lambda: options, trust=trust)
        ready = asyncio.get_running_loop().create_future()

        async def own() -> None:
            async with grow(store, options) as tree:
                session._tree, session._live, session._port = tree, tree.live, ScriptPort(tree)
                ready.set_result(None)
                await session._closing.wait()

        # A task of its own, so that the session can be opened in one task and closed in another.
        session._owner = asyncio.create_task(own())
        await asyncio.wait([ready, session._owner], return_when=asyncio.FIRST_COMPLETED)
        if session._owner.done():
            session._owner.result()
        return session

    @property
    def restore_report(self) -> reports.RestoreReport:
        if self._live:
            return self._live.evaluator.report._with_failures(self._live.evaluator.failures)
        return self._reader.restore_report(self._reader.state())

    async def execute(
        self, code: str, *, timeout: float | None = None, on_output: OnOutput | None = None
    ) -> CellResult:
        result = await self._writable.evaluator.execute(code, timeout, on_output)
        await settle_cell(self, lambda text: on_output and on_output("progress", text))
        return result

    async def ask(
        self,
        task: str | None = None,
        *,
        context: Any = None,
        returns: Any = None,
        max_steps: int | None = None,
        on_event: OnEvent | None = None,
    ) -> Answer:
        emit = on_event or ignore
        try:
            answer = await asking.ask(self._writable, task, context, returns, max_steps, emit)
        except ModelError as error:
            await settle_turn(self, error, emit)
            raise
        await settle_turn(self, answer, emit)
        return answer

    async def run(
        self,
        task: str,
        *,
        name: str | None = None,
        model: str | None = None,
        vars: Mapping[str, Any] | None = None,
        returns: Any = None,
        cwd: PathLike | None = None,
        max_cost: float | None = None,
    ) -> AsyncChild:
        options = {key: value for key, value in locals().items() if key != "self"}
        id = await offload(partial(handle.spawn, self._children, **options))
        return AsyncChild(Child(id, returns, self._port), self._port)

    async def children(self) -> list[AsyncChild]:
        port = self._children
        return [AsyncChild(Child(f["id"], None, port), port) for f in self._tree.member.children()]

    async def wait(
        self, handles: Iterable[AsyncChild] | None = None, *, timeout: float | None = None
    ) -> list[AsyncChild]:
        given = await self.children() if handles is None else list(handles)
        with anyio.move_on_after(timeout):
            await self._children.wait([child.id for child in given], None)
            if handles is None:
                await self._tree.registry.wait_for_all()
        return [child for child in given if child.status not in ACTIVE]

    def interrupt(self) -> None:
        if self._live:
            self._live.interrupt()
            self._live.plan.interrupt()

    async def flush(self) -> None:
        if not self._reader.database.read_only:
            await self._writable.evaluator.flush()

    async def variables(self, *, at: int | None = None) -> list[Variable]:
        failures = self._live.evaluator.failures if self._live and at is None else {}
        return await self._look(lambda store: reports.variables_in(store.state(at), failures))

    async def log(self) -> list[CellRecord]:
        return await self._look(Reader.log)

    async def get(self, name: str) -> Any:
        await self.flush()
        return await self._look(partial(values.fetch, name=name, signed=not self._trust))

    async def set(self, name: str, value: Any) -> None:
        await self._writable.bind({name: value})

    async def rewind(self, cell: int) -> None:
        live = self._writable
        async with live.talking:
            await live.evaluator.rewind(cell)

    def fork(self, name: str, *, at: int | None = None) -> Opening:
        async def make() -> AsyncSession:
            await self._copy(name, at)
            return await self._open_copy(name)

        return Opening(make)

    async def _copy(self, name: str, at: int | None, message: int | None = None) -> None:
        if self._live is None:
            if not self._trust:
                self._reader.state(at, signed=True)
            await offload(self._reader.fork, name, at, message)
            return
        evaluator = self._writable.evaluator

        async def copy() -> None:
            await evaluator.settle(sweep=True)
            await offload(evaluator.store.fork, name, at, message)

        await evaluator.exclusively(copy)

    async def _open_copy(self, name: str) -> "AsyncSession":
        root, options = self._store.root, self._live.options if self._live else self._options()
        copy = await self._start(root, name, options, create=False, trust=self._trust)
        copy._attended = self._attended
        return copy

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._live is None or self._owner is None:
            self._store.close()
            return
        self._live.plan.interrupt()
        with anyio.CancelScope(shield=True):
            try:
                await self._tree.close()
            finally:
                self._port.closed = True
                self._closing.set()
                await self._owner

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<rlm.AsyncSession {self.name!r}{', closed' * self._closed}>"

    def _repr_html_(self) -> str | None:
        return None if self._closed else display.session_html(self._store)

    @property
    def _reader(self) -> Reader:
        if self._closed:
            raise SessionClosedError(f"session {self.name!r} is closed")
        return self._store

    @property
    def _writable(self) -> Live:
        if self._reader.database.read_only or self._live is None:
            raise UsageError(f"session {self.name!r} was opened read-only")
        return self._live

    @property
    def _children(self) -> ScriptPort:
        self._writable  # noqa: B018 - it refuses a closed or read-only session
        return self._port

    async def _look(self, read: Callable[[Reader], _T]) -> _T:
        """Read the store once every finished cell is in it. A running cell is not waited for."""
        if self._live and not self._closed:
            await self._live.evaluator.caught_up()
        return await offload(read, self._reader)
