"""A cell's allowance of time."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

DEFAULT_TIMEOUT = 300.0


class Clock:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.interrupted = False
        self._left = timeout
        self._pauses = 0
        self._scope = anyio.CancelScope()

    def running(self) -> anyio.CancelScope:
        """A scope that is cancelled when time is up or the cell is interrupted."""
        self._scope.deadline = anyio.current_time() + self._left
        return self._scope

    def interrupt(self) -> None:
        self.interrupted = True
        self._scope.cancel()

    @contextmanager
    def paused(self) -> Iterator[None]:
        if not self._pauses:
            self._left = self._scope.deadline - anyio.current_time()
            self._scope.deadline = math.inf
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses:
                self.running()
