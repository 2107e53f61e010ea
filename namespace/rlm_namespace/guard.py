"""Keeps a `__reduce__` or `__getstate__` that hangs or crashes from costing more than its value."""

import os
import select
import signal
import sys
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from rlm_namespace.reducers.instances import own_reduction

STALL_SECONDS = 5.0
_REHEARSALS_PER_CLASS = 3
_HUNG = f"its pickling hook did not finish in {STALL_SECONDS:g} s"


class HookFailure(BaseException):
    """Not an `Exception`, so that the hook's own handlers let it through."""


class Guard:
    def __init__(self, heartbeat: Callable[[], object] = lambda: None) -> None:
        self._heartbeat = heartbeat
        self._verdicts: dict[tuple[int, int], str] = {}
        self._failures: Counter[int] = Counter()
        self._rehearsed: dict[int, set[int]] = {}
        self._seen: tuple[FrameType, float] | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Interrupt any hook that is stuck in Python, and show signs of life meanwhile."""
        self._rehearsed.clear()
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        handler = signal.signal(signal.SIGALRM, self._tick)
        timer = signal.setitimer(signal.ITIMER_REAL, 0.5, 0.5)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, *timer)
            self._seen = None

    def _tick(self, signum: int, frame: FrameType | None) -> None:
        self._heartbeat()
        while frame and frame.f_code is not own_reduction.__code__:
            frame = frame.f_back
        if frame is None:
            return
        if self._seen is None or self._seen[0] is not frame:
            self._seen = frame, time.monotonic()
        elif time.monotonic() - self._seen[1] > STALL_SECONDS:
            raise HookFailure(_HUNG)

    def reduce(self, value: Any, context: Any) -> Any:
        """Run a hook of the user's own. The first few of each class are tried in a fork first."""
        kind = id(type(value))
        if verdict := self._verdicts.get((kind, id(value))):
            raise HookFailure(verdict)
        if self._failures[kind] >= _REHEARSALS_PER_CLASS:
            raise HookFailure("its class's pickling hook keeps hanging or crashing")
        rehearsed = self._rehearsed.setdefault(kind, set())
        try:
            if id(value) not in rehearsed and len(rehearsed) < _REHEARSALS_PER_CLASS:
                _rehearse(value)
                rehearsed.add(id(value))
            return own_reduction(value, context)
        except HookFailure as failure:
            self._verdicts[kind, id(value)] = str(failure)
            self._failures[kind] += 1
            raise


def _rehearse(value: Any) -> None:
    import psutil

    survived, report = os.pipe()
    with warnings.catch_warnings(action="ignore"):  # About forking while threads run.
        pid = os.fork()
    if pid == 0:
        try:
            sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
            cls: Any = type(value)
            cls.__reduce_ex__(value, 5)
        finally:
            os.write(report, b".")
            os._exit(0)
    os.close(report)
    try:
        poll, spent = select.poll(), -1.0
        poll.register(survived)
        while not poll.poll(250):
            before, spent = spent, sum(psutil.Process(pid).cpu_times()[:2])
            if spent > STALL_SECONDS:
                raise HookFailure(_HUNG)
            if spent == before:
                return  # Perhaps it waits for a thread that the fork lacks, which proves nothing.
        if not os.read(survived, 1):
            raise HookFailure("its pickling hook crashes the process")
    finally:
        os.close(survived)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
