"""Lets a cell run an event loop as a script would, although the kernel's own is running."""

import asyncio
import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from rlm_namespace.imports import Imports


class Nesting:
    def __init__(self, loop: asyncio.AbstractEventLoop, imports: Imports) -> None:
        self.active = False
        """Whether the kernel's loop is waiting for such a call."""
        self._loop: Any = loop
        self._thread = threading.current_thread()
        runner, base = asyncio.Runner, asyncio.BaseEventLoop
        for owner, name in (
            *((asyncio, "run"), (asyncio.runners, "run"), (runner, "run"), (runner, "close")),
            *((base, "run_until_complete"), (base, "run_forever")),
        ):
            self._allow(owner, name)
        for name in ("anyio", "uvloop"):
            imports.after(name, functools.partial(self._allow_run_of, name))
        vars(loop)["run_until_complete"] = self._turn_own_loop

    def _allow_run_of(self, module: str) -> None:
        self._allow(sys.modules[module], "run")

    def _allow(self, owner: object, name: str) -> None:
        function: Callable[..., Any] = getattr(owner, name)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            outer = asyncio._get_running_loop()
            if outer is None or threading.current_thread() is not self._thread:
                return function(*args, **kwargs)
            with self._outside_its_task(outer):
                asyncio._set_running_loop(None)
                try:
                    return function(*args, **kwargs)
                finally:
                    asyncio._set_running_loop(outer)
                    asyncio.set_event_loop(outer)

        setattr(owner, name, call)

    @contextlib.contextmanager
    def _outside_its_task(self, loop: asyncio.AbstractEventLoop) -> Iterator[None]:
        task, was_active, self.active = asyncio.current_task(loop), self.active, True
        if task:
            asyncio._leave_task(loop, task)
        try:
            yield
        finally:
            self.active = was_active
            if task:
                asyncio._enter_task(loop, task)

    def _turn_own_loop(self, awaitable: Any) -> Any:
        """For `get_event_loop().run_until_complete(...)`, whose futures belong to our loop."""
        loop = self._loop
        if threading.current_thread() is not self._thread:
            raise RuntimeError("the kernel's event loop is already running; use asyncio.run")
        future, promised = asyncio.ensure_future(awaitable, loop=loop), len(loop._ready)
        try:
            with self._outside_its_task(loop):
                while not future.done():
                    loop._run_once()
        finally:
            future.cancel()
            # The turn that we interrupted has counted the callbacks that it will take.
            for _ in range(promised):
                loop.call_soon(int)
        return future.result()
