"""A process that has done a kernel's imports, and forks a new kernel for each request."""

import os
import signal
import socket
import sys
from importlib import import_module
from typing import Any, NoReturn

from rlm_kernel import handoff
from rlm_kernel.guest.supervisor import supervise


def serve(connection: socket.socket, modules: list[str]) -> None:
    for module in ("rlm_kernel.guest.app", *modules):
        import_module(module)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(connection, 1, 3)[1]:
        request = handoff.receive(connection)
        if os.fork() == 0:
            connection.close()
            _become_kernel(descriptors, request)
        for descriptor in descriptors:
            os.close(descriptor)


def _become_kernel(descriptors: list[int], request: dict[str, Any]) -> NoReturn:
    lifeline, handoff_end, output = descriptors
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["environment"])
    supervise(lifeline, handoff_end, request["folder"])


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
