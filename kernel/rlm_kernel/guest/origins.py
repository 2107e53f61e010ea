"""Knows which cell each thread, task and piece of pool work came from."""

import asyncio
import ctypes
import functools
import multiprocessing.pool
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

# Their threads run the user's code only as work that is tracked piece by piece, if at all.
_MACHINERY = (
    *("concurrent.futures.", "multiprocessing.pool", "multiprocessing.queues", "tqdm."),
    "rlm_kernel.toolbox.jobs",
)


@dataclass(eq=False)
class Origin:
    cell: int
    pipes: tuple[int, ...]
    reach: set[str] = field(default_factory=set)
    stopped: bool = False
    threads: weakref.WeakSet[threading.Thread] = field(default_factory=weakref.WeakSet)
    tasks: weakref.WeakSet[asyncio.Task[Any]] = field(default_factory=weakref.WeakSet)
    futures: weakref.WeakSet[Future[Any]] = field(default_factory=weakref.WeakSet)
    workers: set[int] = field(default_factory=set)
    """Pool threads that are doing this cell's work right now."""

    def active(self, loop: asyncio.AbstractEventLoop) -> bool:
        return (
            bool(self.workers or self._timers(loop))
            or any(thread.is_alive() for thread in list(self.threads))
            or not all(job.done() for job in self._jobs())
        )

    def cancel(self, loop: asyncio.AbstractEventLoop) -> None:
        for job in self._jobs() + self._timers(loop):
            job.cancel()
        self.cancel_threads()

    def cancel_threads(self) -> None:
        alive = [thread for thread in list(self.threads) if thread.is_alive()]
        for thread in alive:
            if isinstance(thread, threading.Timer):
                thread.cancel()
        for ident in (*self.workers, *(thread.ident for thread in alive)):
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(ident or 0), ctypes.py_object(SystemExit)
            )

    def _jobs(self) -> list[Any]:
        return [*self.tasks, *self.futures]

    def _timers(self, loop: Any) -> list[Any]:
        pending = (timer for timer in loop._scheduled if not timer.cancelled())
        return [timer for timer in pending if timer._context.get(origin) is self]


origin: ContextVar[Origin] = ContextVar("origin")


def whose() -> Origin | None:
    """The cell on whose behalf this code is running."""
    return origin.get(None) or getattr(threading.current_thread(), "_rlm_origin", None)


def track(loop: asyncio.AbstractEventLoop) -> None:
    """Make new threads, tasks and pool work inherit the origin of the code that starts them."""
    start_thread = threading.Thread.start
    submit: Callable[..., Future[Any]] = ThreadPoolExecutor.submit

    @functools.wraps(start_thread)
    def start(thread: Any) -> None:
        if owner := whose():
            thread._rlm_origin = owner
            runs = getattr(thread, "_target", None) or type(thread)
            if not str(getattr(runs, "__module__", "")).startswith(_MACHINERY):
                owner.threads.add(thread)
        start_thread(thread)

    @functools.wraps(submit)
    def submit_work(pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = submit(pool, _as_work(function), *args, **kwargs)
        if owner := whose():
            owner.futures.add(future)
        return future

    def create_task(loop: Any, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(coroutine, loop=loop, **options)
        if owner := whose():
            owner.tasks.add(task)
        return task

    threading.Thread.start = start  # type: ignore[method-assign,assignment]
    ThreadPoolExecutor.submit = submit_work  # type: ignore[method-assign]
    loop.set_task_factory(create_task)
    for name in ("apply_async", "_map_async", "imap", "imap_unordered"):
        method = getattr(multiprocessing.pool.ThreadPool, name)
        setattr(multiprocessing.pool.ThreadPool, name, _taking_work(method))


def _taking_work(method: Any) -> Any:
    @functools.wraps(method)
    def take(pool: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
        return method(pool, _as_work(func, stop=RuntimeError), *args, **kwargs)

    return take


def _as_work(function: Callable[..., Any], stop: type[BaseException] = SystemExit) -> Any:
    if (owner := whose()) is None:
        return function

    def work(*args: Any, **kwargs: Any) -> Any:
        token = origin.set(owner)
        try:
            owner.workers.add(threading.get_ident())
            if owner.stopped:
                raise SystemExit
            return function(*args, **kwargs)
        except SystemExit:
            if owner.stopped:  # `stop` is what this pool's threads survive.
                raise stop(f"cell {owner.cell} was stopped") from None
            raise
        finally:
            owner.workers.discard(threading.get_ident())
            origin.reset(token)

    return work
