"""Gives scripts the handles that cells have."""

import threading
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import anyio
from anyio.lowlevel import current_token

from rlm.api.delegation import SCRIPTS_OUTBOX
from rlm.api.tree import Tree
from rlm.session.root import SessionClosedError
from rlm_subagents import frames
from rlm_subagents.handle import Child
from rlm_subagents.usage import Usage


class ScriptPort:
    """Blocks the calling thread while the session's event loop does the work."""

    def __init__(self, tree: Tree) -> None:
        store = tree.live.store
        outbox = store.folder / SCRIPTS_OUTBOX
        self.closed = False
        self._root = store.root
        self._member = tree.member
        self._functions: dict[str, Any] = tree.live.delegation.functions(outbox)
        self._packer = tree.live.packer(outbox)
        self._put_files_back = tree.live.evaluator.put_files_back
        self._loop, self._loop_thread = current_token(), threading.get_ident()
        self.load = self._packer.load

    def call(self, method: str, /, *args: Any) -> Any:
        if method == "folder":
            return self._root.folder(*args)
        if self.closed:
            # What a child left on disk can still be read.
            if method == "frame" and (frame := frames.read(self._root.folder(*args))):
                return frame.data()
            raise SessionClosedError("the session of this child is closed")
        if method == "frame" and threading.get_ident() == self._loop_thread:
            return self._member.frame(*args)
        result: Any = anyio.from_thread.run(self._functions[method], *args, token=self._loop)
        return result

    def hand_over(self, values: Mapping[str, Any], method: str, /, *args: Any) -> Any:
        if not self.closed:
            anyio.from_thread.run(self._put_files_back, token=self._loop)
        return self._packer.send(values, lambda records: self.call(method, *args, records))

    async def wait(self, ids: Sequence[str], timeout: float | None) -> None:
        """On the event loop, where it can be cancelled."""
        await self._member.wait(ids, timeout)


class AsyncChild:
    """`Child` for asyncio: the same, with its methods awaited."""

    def __init__(self, child: Child, port: ScriptPort) -> None:
        self.id = child.id
        self._child = child
        self._port = port

    @property
    def name(self) -> str:
        return self._child.name

    @property
    def model(self) -> str:
        return self._child.model

    @property
    def status(self) -> frames.Status:
        return self._child.status

    @property
    def usage(self) -> Usage:
        return self._child.usage

    @property
    def session_dir(self) -> Path:
        return self._child.session_dir

    @property
    def output_file(self) -> Path:
        return self._child.output_file

    async def result(self, timeout: float | None = None) -> Any:
        with anyio.move_on_after(timeout) as scope:
            await self._port.wait([self.id], None)
        left = None if timeout is None else max(0, scope.deadline - anyio.current_time())
        return await anyio.to_thread.run_sync(
            partial(self._child.result, left), abandon_on_cancel=True
        )

    async def send(self, message: str) -> None:
        await anyio.to_thread.run_sync(self._child.send, message)

    async def cancel(self) -> None:
        await anyio.to_thread.run_sync(self._child.cancel)

    async def resume(self, *, max_cost: float | None = None) -> "AsyncChild":
        await anyio.to_thread.run_sync(partial(self._child.resume, max_cost=max_cost))
        return self

    def __repr__(self) -> str:
        return repr(self._child)

    def _repr_html_(self) -> str | None:
        return self._child._repr_html_()
