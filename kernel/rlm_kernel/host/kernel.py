"""One kernel process, from its start to its death."""

import asyncio
import contextlib
import inspect
import json
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import anyio
from anyio.abc import TaskGroup

from rlm_kernel import handoff
from rlm_kernel.host.capture import Capture
from rlm_kernel.host.channel import Channel, connection_info
from rlm_kernel.host.clock import Clock
from rlm_kernel.host.output import Output
from rlm_kernel.host.process import (
    KernelDied,
    KernelError,
    Launcher,
    Process,
    kernel_environment,
    launch_plain,
)
from rlm_kernel.mounts import Mount, caller
from rlm_kernel.results import CellError, Image, Status
from rlm_namespace.errors import StoreError
from rlm_namespace.records import Delta, Records, unpack

GRACE_SECONDS = 2.0
_START_SECONDS = 120.0
_SILENCE_SECONDS = 60.0


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    """What each of a session's kernels is started from."""

    cwd: Path
    chunks: Path
    outbox: Path
    hash_seed: int
    mounts: Sequence[Mount]
    package: Sequence[str] = ()
    exports: Mapping[str, str] = field(default_factory=dict)
    """The library's public names and their modules, for the `rlm` handle."""
    pass_env: Collection[str] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    launch: Launcher = launch_plain
    python_version: str = ""
    """Such as `3.13`, if `launch` starts another interpreter than ours."""
    quarantine: set[str] = field(default_factory=set)
    """Names whose loading killed an earlier kernel."""


@dataclass
class Outcome:
    status: Status
    result: str | None = None
    error: CellError | None = None
    failures: Mapping[str, str] = field(default_factory=dict)
    death: str = ""
    """How the kernel died, if it did. Then the cell's effects on variables are lost."""
    restart: bool = False
    """Whether something of the stopped cell's still runs, so that the kernel must go."""


class Kernel:
    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        environment = kernel_environment(blueprint.pass_env) | dict(blueprint.environment)
        # The seed keeps the order of sets the same across restarts. Subprocesses need not know.
        self._unset = [] if "PYTHONHASHSEED" in environment else ["PYTHONHASHSEED"]
        environment["PYTHONHASHSEED"] = str(blueprint.hash_seed)
        self._process = Process(blueprint.launch, blueprint.cwd, environment)
        self._output = Output(self._process.output, self._process.handoff)
        self._resources = contextlib.AsyncExitStack()
        self._loading: Sequence[str] = ()
        self._spawned = False
        self._notices: list[str] = []

    @classmethod
    async def start(
        cls,
        blueprint: Blueprint,
        records: Records,
        tasks: TaskGroup,
        meanwhile: Callable[[], object],
    ) -> Self:
        """`meanwhile` is called while the new process does its imports."""
        kernel = cls(blueprint)
        try:
            meanwhile()
            with anyio.fail_after(_START_SECONDS):
                await kernel._process.unless_dead(partial(kernel._connect, records, tasks))
        except BaseException as error:
            await kernel.close()
            if not isinstance(error, KernelDied | TimeoutError):
                raise
            said = (kernel._output.stray.take_late() or "").partition("\n")[2]
            how = str(error) or f"no answer in {_START_SECONDS:g} s"
            raise KernelError(f"the kernel could not start ({how}):\n{said}".strip()) from None
        return kernel

    async def _connect(self, records: Records, tasks: TaskGroup) -> None:
        import zmq.asyncio

        from rlm_kernel.host.bridge import Bridge

        blueprint, process = self._blueprint, self._process
        context = zmq.asyncio.Context()
        self._resources.callback(context.destroy, linger=0)
        functions = {m.path(name): f for m in blueprint.mounts for name, f in m.host.items()}
        functions |= {"_show": self._show, "_loading": self._note_loading}
        try:
            self._bridge = Bridge(functions, process.folder, context)
        except zmq.ZMQError:
            await process.ended.wait()  # Its folder goes when it dies.
            raise ConnectionError from None
        self._bridge.start(tasks)
        self._resources.push_async_callback(self._bridge.close)
        info = connection_info(process.folder)
        settings = {
            **_describe(blueprint.mounts),
            "connection": info,
            "bridge": self._bridge.address,
            "bridge_key": self._bridge.key,
            "folder": str(process.folder),
            "chunks": str(blueprint.chunks),
            "outbox": str(blueprint.outbox),
            "package": list(blueprint.package),
            "exports": dict(blueprint.exports),
            "unset": self._unset,
            "records": dict(records),
        }
        self._channel = Channel(info, context)
        self._resources.callback(self._channel.close)
        loop, answer = asyncio.get_running_loop(), b""
        await loop.sock_sendall(process.handoff, handoff.frame(settings))
        while len(answer) < 8 + int.from_bytes(answer[:8]):
            if not (data := await loop.sock_recv(process.handoff, 1 << 16)):
                raise ConnectionError
            answer += data
        self._notices += unpack(answer[8:])["notices"]
        self._channel.connect()

    @property
    def alive(self) -> bool:
        return self._process.alive

    @property
    def death(self) -> str:
        return self._process.how_it_ended()

    async def execute(self, code: str, capture: Capture, clock: Clock) -> Outcome:
        self._bridge.clocks = {capture.cell: clock}
        try:
            outcome = await self._process.unless_dead(partial(self._run, code, capture, clock))
        except KernelDied as death:
            outcome = Outcome("crashed", death=str(death))
            if self._loading:
                self._blueprint.quarantine.update(self._loading)
                outcome.death += f", while loading {', '.join(self._loading)}"
        self._output.drain(ending=capture)
        capture.notices += [*self._notices, *self._output.take_late()]
        self._notices = []
        return outcome

    async def _run(self, code: str, capture: Capture, clock: Clock) -> Outcome:
        self._output.begin(capture)
        request = await self._channel.send_cell(capture.cell, code, rich=bool(capture.on_display))
        reply = None
        with clock.running():
            reply = await self._channel.reply(request)
        stopped: Status = "cancelled" if clock.interrupted else "timeout"
        if reply is None and (reply := await self._stop(capture.cell, request)) is None:
            return Outcome(stopped, death=f"it did not stop within {GRACE_SECONDS:g} s")

        self._spawned |= reply["spawned"]
        capture.notices += reply["notices"]
        error = CellError(*reply["error"]) if reply["error"] else None
        outcome = Outcome("error" if error else "ok", reply["result"], error, reply["failures"])
        if reply["stopped"]:
            outcome.status = stopped
            with anyio.move_on_after(GRACE_SECONDS) as waiting:
                outcome.restart = not await self._channel.request("settle")
            if waiting.cancelled_caught:
                return Outcome(stopped, death="one of its tasks would not stop")
            self._process.kill_newcomers()
        return outcome

    async def _stop(self, cell: int, request: str) -> Any:
        with anyio.move_on_after(GRACE_SECONDS):
            # The interrupt goes first, or the cell would run on when its subprocess died.
            await self._channel.request("stop", on="control", cell=cell)
            with anyio.move_on_after(0.02):
                if not (reply := await self._channel.reply(request))["stopped"]:
                    return reply  # It had just finished.
                self._bridge.cancel(cell)
                return reply
            self._bridge.cancel(cell)
            self._process.kill_newcomers()
            return await self._channel.reply(request)
        return None

    async def save(self, cell: int, *, sweep: bool = False, retry: bool = False) -> Delta:
        """What changed since the last save. `sweep` looks at every loaded value."""
        if self._spawned:
            self._spawned = False
            self._process.note_bystanders()
        delta: Delta = await self._request("save", cell=cell, sweep=sweep, retry=retry)
        return delta

    async def bind(self, groups: Sequence[bytes]) -> None:
        await self._request("bind", groups=groups)

    async def assist(self, action: str, **arguments: Any) -> Any:
        """Jupyter's reply to `complete` or `inspect`."""
        return await self._request(action, **arguments)

    async def _request(self, action: str, **arguments: Any) -> Any:
        """No deadline, since a save may be large. The kernel must only show signs of life."""

        async def ask() -> Any:
            return await self._channel.request(action, **arguments)

        started, loop = time.time(), asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            with contextlib.suppress(FileNotFoundError):
                last_sign = max(started, self._process.folder.stat().st_mtime)
                if time.time() - last_sign > _SILENCE_SECONDS:
                    scope.cancel()
                timer = loop.call_later(1, check)

        with anyio.CancelScope() as scope:
            timer = loop.call_later(1, check)
            try:
                return await self._process.unless_dead(ask)
            finally:
                timer.cancel()
        raise KernelDied(f"it was stuck for {_SILENCE_SECONDS:g} s")

    async def close(self, *, gently: bool = False) -> None:
        """Kill it. `gently` first writes out the files that cells left open."""
        with anyio.CancelScope(shield=True):
            if gently:
                with (
                    anyio.move_on_after(GRACE_SECONDS),
                    contextlib.suppress(KernelDied, StoreError),
                ):
                    await self._request("close")
            await self._process.close()
            self._output.close()
            await self._resources.aclose()

    async def _show(self, text: str, images: list[tuple[str, bytes]], message: str) -> None:
        self._output.drain()  # What the cell printed before comes first.
        capture = self._output.capture_of(caller.get().cell)
        if message and capture.on_display and not capture.finished:
            capture.on_display(*json.loads(message))
        if text:
            capture.write("stdout", text, shown=bool(message))
        for mime_type, data in images:
            capture.show(Image(mime_type, data))

    async def _note_loading(self, names: list[str]) -> None:
        if self._blueprint.quarantine.intersection(names):
            raise StoreError("loading it crashed the kernel")
        self._loading = names


def _describe(mounts: Sequence[Mount]) -> dict[str, Any]:
    def text(value: Any, render: Any) -> str | None:
        return None if value is inspect.Parameter.empty else render(value)

    halves = [
        (mount.path(""), f"{mount.guest.__module__}:{mount.guest.__qualname__}")
        for mount in mounts
        if mount.guest
    ]
    functions = [
        (
            path,
            [
                (
                    p.name,
                    p.kind,
                    text(p.default, repr),
                    text(p.annotation, inspect.formatannotation),
                )
                for p in signature.parameters.values()
            ],
            doc,
        )
        for mount in mounts
        for path, signature, doc in Mount(mount.name, mount.host).signatures()
    ]
    return {"guest_halves": halves, "host_functions": functions}
