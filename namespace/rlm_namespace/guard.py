"""Keeps a value whose saving hangs, crashes or has side effects from costing more than itself.

A library's hooks run in the process, under a deadline. The user's own run only in a fork that can
change no file, and what that fork pickled is what gets stored.
"""

import logging
import mmap
import os
import pickle
import select
import signal
import tempfile
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType, FrameType
from typing import Any, Literal, NoReturn, TypeVar

from rlm_namespace.blobs import Blobs
from rlm_namespace.errors import StoreError
from rlm_namespace.reducers.instances import reducer_without_hooks
from rlm_namespace.reducers.protocol import Reducer

STALL_SECONDS = 5.0
_TICK_SECONDS, _IDLE_SECONDS = 0.5, 0.3
_FAILURES_PER_CLASS = _WAITS_PER_CLASS = 3
_HUNG = f"saving it did not finish in {STALL_SECONDS:g} s"
_log = logging.getLogger(__name__)
_T = TypeVar("_T")
_timed: set[CodeType] = set()
_Trouble = Literal["crashed", "hung", "waits"]


class HookFailure(BaseException):
    """Not an `Exception`, so that the hook's own handlers let it through."""


class NeedsFork(BaseException):
    """A hook of the user's own was met outside a fork."""


def timed(step: _T) -> _T:
    """Marks a function that gets a `HookFailure` if it makes no progress."""
    _timed.add(step.__code__)  # type: ignore[attr-defined]
    return step


class Guard:
    def __init__(
        self,
        heartbeat: Callable[[], object] = lambda: None,
        blame: Callable[[list[str]], object] = lambda names: None,
    ) -> None:
        self.blame = blame
        """Is told whose library code is about to run, in case that takes the process along."""
        self.verdicts: dict[tuple[int, int], str] = {}
        """Why a value is not tried again, by its class's `id` and its own."""
        self._heartbeat = heartbeat
        self._failures: Counter[int] = Counter()
        self._waits: Counter[int] = Counter()
        self._own_threads = threading.active_count()
        self._stalled: tuple[FrameType | None, int, int] = None, 0, 0
        self._hooks: Literal["refused", "run", "skipped"] = "refused"
        self._running = memoryview(bytearray(24)).cast("q")
        """A count of hooks, and the class and `id` of the value whose hook runs now."""
        self._reductions: dict[int, tuple[Any, Any]] = {}

    @contextmanager
    def watching(self, blobs: Blobs) -> Iterator[None]:
        """Interrupt any step that is stuck in Python, and show signs of life meanwhile."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        handler = signal.signal(signal.SIGALRM, lambda _, frame: self._tick(frame, blobs.progress))
        timer = signal.setitimer(signal.ITIMER_REAL, _TICK_SECONDS, _TICK_SECONDS)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, *timer)
            self._stalled = None, 0, 0

    def _tick(self, frame: FrameType | None, progress: int) -> None:
        """Counts ticks and not time, so that one long call into C is not taken for a loop."""
        self._heartbeat()
        while frame and frame.f_code not in _timed:
            frame = frame.f_back
        ticks = self._stalled[2] + 1 if frame and self._stalled[:2] == (frame, progress) else 0
        self._stalled = frame, progress, ticks
        if ticks * _TICK_SECONDS >= STALL_SECONDS and not self._running[2]:
            raise HookFailure(_HUNG)

    def condemn(self, kind: int, key: int, why: str) -> None:
        if (kind, key) not in self.verdicts:
            self.verdicts[kind, key] = why
            self._failures[kind] += 1

    def check(self, value: object) -> None:
        kind = id(type(value))
        if verdict := self.verdicts.get((kind, id(value))):
            raise HookFailure(verdict)
        if self._failures[kind] >= _FAILURES_PER_CLASS:
            raise HookFailure("saving its class keeps hanging or crashing")

    def confine(self, hook: Reducer, cls: type) -> Reducer:
        """For a reducer that runs the user's code. Where that cannot run, attributes are saved."""
        if self._hooks == "refused":
            raise NeedsFork
        without_hook = reducer_without_hooks(cls)
        if self._hooks == "skipped" or self._waits[id(cls)] >= _WAITS_PER_CLASS:
            return without_hook

        def reduce(value: Any, context: Any) -> Any:
            # A hook that takes its object apart would fail the second time.
            if id(value) not in self._reductions:
                try:
                    reduction = self._run(hook, value, context)
                except OSError as error:
                    _log.debug("the hook of %s may not write: %r", cls.__name__, error)
                    reduction = without_hook(value, context)
                self._reductions[id(value)] = value, reduction
            return _with_iterators(self._reductions[id(value)][1])

        return reduce

    def _run(self, hook: Reducer, value: Any, context: Any) -> Any:
        self._running[0] += 1
        self._running[1], self._running[2] = id(type(value)), id(value)
        try:
            return _with_iterators(hook(value, context), list)  # They run the user's code too.
        finally:
            self._running[2] = 0

    def with_hooks(self, work: Callable[[], _T], blobs: Blobs) -> _T:
        """Do `work` in a fork, again without each hook that goes wrong, and return its result."""
        self._waits.clear()
        while True:
            try:
                result, trouble, (kind, key) = self._in_a_fork(work, blobs)
            except OSError as error:
                _log.warning("cannot fork to run pickling hooks: %r", error)
                break
            if trouble is None:
                return result  # type: ignore[no-any-return]
            if not key:
                _log.info("a fork %s outside a hook, so no hook of the user's is run", trouble)
                break
            if trouble == "waits":  # For a lock that a thread held just then, or for that thread.
                self._waits[kind] += 1
            else:
                crashed = "its pickling hook crashes the process"
                self.condemn(kind, key, _HUNG if trouble == "hung" else crashed)
        self._hooks = "skipped"
        try:
            return work()
        finally:
            self._hooks = "refused"

    def vouch(self, others_are_unchanged: bool) -> None:
        """A hook that has changed another variable would get that stored, so its fork gives up."""
        if self._hooks == "run" and not others_are_unchanged:
            os._exit(0)

    def apart(self, work: Callable[[], _T], blobs: Blobs) -> _T | None:
        """The result of `work` in a fork, or `None` if it came to none."""
        try:
            return self._in_a_fork(partial(self._run, lambda *_: work(), work, None), blobs)[0]  # type: ignore[no-any-return]
        except OSError as error:
            _log.info("cannot fork: %r", error)
            return None

    def _in_a_fork(self, work: Callable[[], Any], blobs: Blobs) -> tuple[Any, _Trouble | None, Any]:
        with mmap.mmap(-1, 24) as board, tempfile.TemporaryDirectory() as scratch:
            reader, writer = os.pipe()
            with open(reader, "rb", buffering=0) as answers:
                with open(writer, "wb") as answer:
                    with warnings.catch_warnings(action="ignore"):  # About forking beside threads.
                        pid = os.fork()
                    if pid == 0:
                        self._serve(work, blobs, scratch, answer, board)
                try:
                    data, trouble = self._await(pid, answers, board)
                finally:
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
            running = memoryview(board[8:]).cast("q").tolist()
        if trouble:
            return None, trouble, running
        result, stored = pickle.loads(data)
        if isinstance(result, StoreError):
            raise result
        blobs.count_on(stored)
        return result, None, running

    def _serve(
        self, work: Callable[[], Any], blobs: Blobs, scratch: str, answer: Any, board: mmap.mmap
    ) -> NoReturn:
        try:
            from rlm_namespace.isolation import isolate

            isolate(scratch, blobs.outbox, answer.fileno(), board)
            self._hooks, self._running = "run", memoryview(board).cast("q")
            self._heartbeat, self.blame = lambda: None, lambda names: None
            try:
                with self.watching(blobs):
                    result = work()
            except StoreError as error:
                result = error
            data = pickle.dumps((result, blobs.fresh()))
            answer.write(len(data).to_bytes(8) + data)
            answer.flush()
        finally:
            os._exit(0)

    def _await(self, pid: int, answers: Any, board: mmap.mmap) -> tuple[bytes, _Trouble | None]:
        poll, data = select.poll(), bytearray()
        poll.register(answers)
        step, began, spent = b"", 0.0, -1.0
        while len(data) < 8 + int.from_bytes(data[:8]):
            if poll.poll(_IDLE_SECONDS * 1000):
                if not (more := answers.read(1 << 20)):
                    return b"", "crashed"
                data += more
                continue
            import psutil

            fork, in_a_hook = psutil.Process(pid), any(board[16:])
            before, spent = spent, sum(fork.cpu_times()[:2])
            is_idle = spent == before and fork.status() == psutil.STATUS_SLEEPING
            if board[:] != step:
                step, began = board[:], time.monotonic()
            elif is_idle and (not in_a_hook or threading.active_count() > self._own_threads):
                return b"", "waits"
            if in_a_hook and time.monotonic() - began > STALL_SECONDS:
                return b"", "hung"
        return bytes(data[8:]), None


def _with_iterators(reduction: Any, convert: Callable[[Any], Any] = iter) -> Any:
    """A reduction's fourth and fifth parts yield a container's items."""
    if type(reduction) is not tuple:
        return reduction
    items = (None if part is None else convert(part) for part in reduction[3:5])
    return *reduction[:3], *items, *reduction[5:]
