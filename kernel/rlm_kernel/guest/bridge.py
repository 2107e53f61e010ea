"""Calls functions in the host, from any thread, while a cell runs."""

import os
import sys
from collections import defaultdict
from typing import Any

import zmq

from rlm_kernel import wire
from rlm_kernel.guest.origins import whose


class _Line:
    """One socket, which carries one call at a time."""

    def __init__(self, address: str) -> None:
        self.identity = os.urandom(8).hex().encode()
        self.count = 0
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.set(zmq.ROUTING_ID, self.identity)
        self.socket.set(zmq.LINGER, 0)
        self.socket.connect(address)


class Bridge:
    def __init__(self, address: str, key: bytes) -> None:
        self._address = address
        self._key = key
        # By process, because a forked one cannot use its parent's sockets.
        self._idle: defaultdict[int, list[_Line]] = defaultdict(list)

    def call(self, path: str, /, *args: Any, **kwargs: Any) -> Any:
        origin, idle = whose(), self._idle[os.getpid()]
        try:
            line = idle.pop()
        except IndexError:
            line = _Line(self._address)
        line.count += 1
        try:
            cell = origin.cell if origin else 0
            request = wire.Call(line.count, cell, _cell_line(), path, wire.encode((args, kwargs)))
            line.socket.send_multipart(wire.seal(self._key, b"call" + line.identity, request))
            label = b"reply%b%d" % (line.identity, line.count)
            reply = None
            while reply is None:
                reply = wire.unseal(self._key, label, line.socket.recv_multipart())
        except BaseException:
            line.socket.close()
            raise
        idle.append(line)
        if "error" in reply:
            raise wire.decode_error(reply["error"])
        return reply["value"]


def _cell_line() -> int:
    """The line of the outermost cell code on this stack."""
    frame: Any = sys._getframe()
    line = 0
    while frame := frame.f_back:
        if frame.f_code.co_filename.startswith("<cell "):
            line = frame.f_lineno or 0
    return line
