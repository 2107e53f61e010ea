"""Messages on the socket pair that the kernel is born with. No other process can reach it."""

import socket
from typing import Any

from rlm_namespace.records import pack, unpack


def frame(message: Any) -> bytes:
    body = pack(message)
    return len(body).to_bytes(8) + body


def receive(connection: socket.socket) -> Any:
    """Reads exactly one message, since descriptors follow on the same socket."""
    size = int.from_bytes(connection.recv(8, socket.MSG_WAITALL))
    return unpack(connection.recv(size, socket.MSG_WAITALL))
