"""What benchmarks share. Bytes written and peak memory come from Linux's /proc."""

import ast
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from jupyter_client.manager import KernelManager

from tests.support import PROVIDER_VARIABLE

KIB, MIB = 1 << 10, 1 << 20
_PATIENCE = 900
_ENOUGH_SECONDS, _FEWEST_SAMPLES = 15, 5


@dataclass(frozen=True)
class Sample:
    seconds: float
    written: float = 0
    memory: float = 0


@contextlib.contextmanager
def scratch_project() -> Iterator[None]:
    """An empty working directory, and an environment that can reach no real provider."""
    for name in filter(PROVIDER_VARIABLE.match, list(os.environ)):
        del os.environ[name]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["RLM_CONFIG_DIR"] = folder
        yield


def interleaved(count: int, *takers: Callable[[], Sample]) -> list[Sample]:
    """Each taker's medians. They take turns, so that noise hits all alike, after one warm-up."""
    for take in takers:
        take()
    rounds: list[list[tuple[float, ...]]] = []
    deadline = time.monotonic() + _ENOUGH_SECONDS
    while len(rounds) < count and (len(rounds) < _FEWEST_SAMPLES or time.monotonic() < deadline):
        rounds.append([astuple(take()) for take in takers])
    return [
        Sample(*map(statistics.median, zip(*samples, strict=True)))
        for samples in zip(*rounds, strict=True)
    ]


def timed(work: Callable[[], object], pids: Sequence[int] = ()) -> Sample:
    """The time that `work` takes, and what these processes write meanwhile."""
    before, start = bytes_written(pids), time.perf_counter()
    work()
    return Sample(time.perf_counter() - start, bytes_written(pids) - before)


def _counter(pid: int, file: str, name: str) -> int:
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


def bytes_written(pids: Iterable[int]) -> int:
    """All that went to `write`. A folder's growth would miss a journal that is written over."""
    return sum(_counter(pid, "io", "wchar") for pid in pids)


def memory(pids: Iterable[int]) -> int:
    return sum(_counter(pid, "status", "VmRSS") for pid in pids) * KIB


def peak_memory(pids: Iterable[int]) -> int:
    return sum(_counter(pid, "status", "VmHWM") for pid in pids) * KIB


def reset_peak_memory(pids: Iterable[int]) -> None:
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def size(count: float) -> str:
    return f"{count / MIB:,.1f} MiB" if count >= MIB else f"{count / KIB:.0f} KiB"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """As Markdown."""
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    lines.insert(1, "|-" * len(header) + "|")
    return "\n".join(lines)


class _Manager(KernelManager):
    python = sys.executable

    def format_kernel_cmd(self, extra_arguments: list[str] | None = None) -> list[str]:
        """An installed kernel spec could name any interpreter."""
        return [self.python, "-m", "ipykernel_launcher", "-f", self.connection_file]


class BareKernel:
    """A stock ipykernel through jupyter_client, which has given its first result."""

    def __init__(
        self, folder: Path, python: str = sys.executable, env: Mapping[str, str] | None = None
    ) -> None:
        self._manager = _Manager(connection_file=str(folder / f"kernel-{os.urandom(4).hex()}.json"))
        self._manager.python = python
        environment = {**os.environ, "IPYTHONDIR": str(folder / "ipython"), **(env or {})}
        self._manager.start_kernel(cwd=folder, env=environment, stderr=subprocess.DEVNULL)
        self._client: Any = self._manager.client()
        self._client.start_channels()
        try:
            # `wait_for_ready` sleeps for 0.2 s, which would flatter whatever is compared with it.
            self.pid: int = self.value("__import__('os').getpid()", timeout=60)
        except BaseException:
            self.close()
            raise

    def value(self, expression: str, timeout: float = _PATIENCE) -> Any:
        request = {"user_expressions": {"value": expression}, "timeout": timeout}
        reply = self._client.execute("", silent=True, reply=True, **request)
        found = reply["content"]["user_expressions"]["value"]
        if found["status"] != "ok":
            raise RuntimeError(f"{expression}: {found['ename']}: {found['evalue']}")
        return ast.literal_eval(found["data"]["text/plain"])

    def run(self, code: str, *, silent: bool = False) -> None:
        """Raises for an error in a hook too, which the reply's status leaves out."""
        messages: list[Any] = []
        self._client.execute_interactive(
            code, silent, output_hook=messages.append, allow_stdin=False, timeout=_PATIENCE
        )
        for error in (m["content"] for m in messages if m["msg_type"] == "error"):
            raise RuntimeError(f"{code}: {error['ename']}: {error['evalue']}")

    def close(self) -> None:
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)
