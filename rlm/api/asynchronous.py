"""`AsyncSession`."""

import os
from collections.abc import Awaitable, Callable, Generator, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import anyio

from rlm.agent.answer import Answer
from rlm.agent.events import OnEvent, ignore
from rlm.api import asking
from rlm.api.callbacks import awaited
from rlm.api.core import Core
from rlm.api.handles import AsyncChild
from rlm.api.mounts import user_mounts
from rlm.api.options import Options
from rlm.api.systems.plan.driver import settle_cell, settle_turn
from rlm.session import display, reports, values
from rlm.session.cells import CellRecord
from rlm.session.reader import Reader
from rlm.session.root import StateRoot
from rlm.session.threads import offload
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


class AsyncSession:
    """`Session` for asyncio. The methods are the same, and are documented there."""

    def __init__(self, core: Core) -> None:
        self.name = core.store.name
        self._core = core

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
        mounts, given = functions or {}, settings | {"model": model}
        return _opening(name, root, cwd, mounts, given, create, trust, read_only, in_host=False)

    @property
    def restore_report(self) -> reports.RestoreReport:
        if live := self._core.running:
            return live.evaluator.report._with_failures(live.evaluator.failures)
        return self._core.reader.restore_report(self._core.reader.state())

    async def execute(
        self, code: str, *, timeout: float | None = None, on_output: OnOutput | None = None
    ) -> CellResult:
        async with awaited(on_output or _ignore_output) as show:
            result = await self._core.live.evaluator.execute(code, timeout, on_output and show)
            await settle_cell(self, partial(show, "progress"))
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
        async with awaited(on_event or ignore) as emit:
            try:
                answer = await asking.ask(self._core.live, task, context, returns, max_steps, emit)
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
        port = self._core.port
        id = await offload(partial(handle.spawn, port, **options))
        return AsyncChild(Child(id, returns, port), port)

    async def children(self) -> list[AsyncChild]:
        port = self._core.port
        return [
            AsyncChild(Child(f["id"], None, port), port) for f in self._core.tree.member.children()
        ]

    async def wait(
        self, handles: Iterable[AsyncChild] | None = None, *, timeout: float | None = None
    ) -> list[AsyncChild]:
        given = await self.children() if handles is None else list(handles)
        with anyio.move_on_after(timeout):
            await self._core.port.wait([child.id for child in given], None)
            if handles is None:
                await self._core.tree.registry.wait_for_all()
        found = [self._core.tree.member.frame(child.id) for child in given]
        await offload(handle.check_answers, [child._child for child in given], found, timeout)
        return [child for child in given if child.status not in ACTIVE]

    def interrupt(self) -> None:
        if live := self._core.running:
            live.interrupt()
            live.plan.interrupt()

    async def flush(self) -> None:
        if not self._core.reader.database.read_only:
            await self._core.live.evaluator.flush()

    async def variables(self, *, at: int | None = None) -> list[Variable]:
        live = self._core.running
        failures = live.evaluator.failures if live and at is None else {}
        return await self._core.look(lambda store: reports.variables_in(store.state(at), failures))

    async def log(self) -> list[CellRecord]:
        return await self._core.look(Reader.log)

    async def get(self, name: str) -> Any:
        await self.flush()
        return await self._core.look(partial(values.fetch, name=name, trust=self._core.trust))

    async def set(self, name: str, value: Any) -> None:
        await self._core.live.bind({name: value})

    async def rewind(self, cell: int) -> None:
        live = self._core.live
        async with live.talking:
            await live.evaluator.rewind(cell)

    def fork(self, name: str, *, at: int | None = None) -> Opening:
        async def make() -> AsyncSession:
            await self._core.copy(name, at)
            return AsyncSession(await self._core.open_copy(name))

        return Opening(make)

    async def close(self) -> None:
        await self._core.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<rlm.AsyncSession {self.name!r}{', closed' if self._core.closed else ''}>"

    def _repr_html_(self) -> str | None:
        return None if self._core.closed else display.session_html(self._core.store)


def _ignore_output(stream: str, text: str) -> None:
    pass


def open_in_host(
    name: str, *, cwd: Path | None = None, create: bool = True, trust: bool = False, **given: Any
) -> Opening:
    """As `AsyncSession.open`, but a new session looks for the project's own Python."""
    return _opening(name, None, cwd, {}, given, create, trust, read_only=False, in_host=True)


def _opening(
    name: str,
    root: PathLike | None,
    cwd: PathLike | None,
    functions: Mapping[str, AnyFunction],
    given: Mapping[str, Any],
    create: bool,
    trust: bool,
    read_only: bool,
    in_host: bool,
) -> Opening:
    folder = Path(cwd or ".").expanduser().resolve()
    state = StateRoot.locate(root, folder)

    def options() -> Options:
        if not folder.is_dir():
            raise UsageError(f"the working directory {folder} does not exist")
        settings = load_settings(state.path, given, trust=trust, cwd=folder)
        mounts = user_mounts(functions)
        return Options(folder, settings, mounts, trust, given=given, in_host=in_host)

    async def make() -> AsyncSession:
        if read_only:
            return AsyncSession(Core(Reader.read(state, name), options, trust=trust))
        return AsyncSession(await Core.start(state, name, options(), create=create))

    return Opening(make)
