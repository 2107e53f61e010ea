"""Gives every cell its own pair of pipes, so that the host knows whose each byte is.

Descriptors 1 and 2 point at the newest cell's pipes. A subprocess keeps the pipes that it was
started with, and `sys.stdout` picks them by the origin of the thread or task that writes.
"""

import io
import logging
import os
import socket
import sys
from typing import Any

from rlm_kernel.guest.origins import Origin, whose

_log = logging.getLogger(__name__)


class Streams:
    def __init__(self, handoff: socket.socket) -> None:
        self._handoff = handoff
        self.newest: Origin | None = None
        self.spare = os.dup(1), os.dup(2)
        """For the rare writer whose cell's pipes are closed."""
        sys.stdout, sys.stderr = self._writer(1), self._writer(2)

    def mend(self) -> None:
        """A cell that leaves `sys.stdout` closed or detached must not silence the ones after it."""
        for number, name in enumerate(("stdout", "stderr"), 1):
            try:
                getattr(sys, name).flush()
            except Exception as error:
                _log.debug("a cell has left a stream unusable: %r", error)
                setattr(sys, name, self._writer(number))

    def _writer(self, number: int) -> io.TextIOWrapper:
        raw: Any = _Router(self, number)
        return io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)

    def begin(self, cell: int) -> Origin:
        _, pipes, _, _ = socket.recv_fds(self._handoff, 1, 2)
        for number, pipe in enumerate(pipes, 1):
            os.set_inheritable(pipe, False)
            os.dup2(pipe, number)
        self.newest = Origin(cell, tuple(pipes))
        return self.newest

    def retire(self, origin: Origin) -> None:
        pipes, origin.pipes = origin.pipes, self.spare
        for pipe in pipes:
            os.close(pipe)


class _Router(io.RawIOBase):
    mode = "wb"

    def __init__(self, streams: Streams, number: int) -> None:
        self._streams = streams
        self._number = number
        self.name = ("<stdout>", "<stderr>")[number - 1]

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        """Logging handlers and the like still hold it."""

    def fileno(self) -> int:
        origin = whose()
        if origin is None or origin is self._streams.newest:
            return self._number
        return origin.pipes[self._number - 1]

    def write(self, data: Any) -> int:
        pipe, rest = self.fileno(), memoryview(data).cast("B")
        size = len(rest)
        while rest:
            rest = rest[os.write(pipe, rest) :]
        return size
