"""A model server in a process of its own, so that its work is not counted as the client's."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator

from tests.model_server import ModelServer, Reply, Request, cell


def _respond(request: Request) -> Reply | str:
    """`wait S` answers after S seconds. `cells N` runs N, and says how late the last began."""
    kind, number = request.task.split()[:2]
    if kind == "wait":
        time.sleep(float(number))
        return "ok"
    if request.step < int(number):
        return cell(f"sent = {time.time()}; __import__('time').time() - sent")
    return request.last


@contextlib.contextmanager
def serving() -> Iterator[str]:
    """Yields the base URL."""
    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        yield process.stdout.readline().decode().strip()


if __name__ == "__main__":
    with ModelServer(_respond, keep_requests=False) as server:
        print(server.options()["base_url"], flush=True)
        sys.stdin.read()
