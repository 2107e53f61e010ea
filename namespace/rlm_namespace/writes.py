"""Sees the files that a module's top level writes, and spares them when it has to run again."""

import builtins
import functools
import io
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

_OPENERS = (builtins, "open"), (io, "open")
_REMOVERS = (os, "remove"), (os, "unlink"), (os, "rename"), (os, "replace"), (shutil, "rmtree")


@contextmanager
def watched(spared: Collection[str], is_its_own: Callable[[], bool]) -> Iterator[set[str]]:
    """Yields the paths that this thread changes while `is_its_own`, as opposed to a library's.

    An audit hook would see more, but could never be removed, and slows every call of `id`.
    """
    changed: set[str] = set()
    diverted: list[tuple[Any, str]] = []
    thread: int | None = threading.get_ident()

    def note(file: Any) -> str:
        if threading.get_ident() != thread or isinstance(file, int) or not is_its_own():
            return ""
        path = os.path.abspath(os.fsdecode(file))
        changed.update([path] if not path.startswith("/dev/") else ())
        return path

    def opening(original: Any, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        path = note(file) if mode.strip("rbt") else ""
        if path in spared and "r" not in mode and os.path.isfile(path):
            handle = original(file, mode, *args, **options | {"opener": _scratch_file})
            diverted.append((handle, path))
            return handle
        return original(file, mode, *args, **options)

    def removing(original: Any, *args: Any, **options: Any) -> Any:
        if args and options.get("dir_fd") is None and os.path.lexists(args[0]):
            note(args[-1] if original.__name__ in ("rename", "replace") else args[0])
        return original(*args, **options)

    wrappers = dict.fromkeys(_OPENERS, opening) | dict.fromkeys(_REMOVERS, removing)
    swaps = [(*place, getattr(*place), _bound(w, getattr(*place))) for place, w in wrappers.items()]
    for owner, name, _, wrapper in swaps:
        setattr(owner, name, wrapper)
    try:
        yield changed
    finally:
        thread = None  # The module may have kept a wrapper.
        for owner, name, original, wrapper in swaps:
            if getattr(owner, name) is wrapper:
                setattr(owner, name, original)
        for handle, path in diverted:
            _carry_on(handle, path)


def _bound(wrapper: Any, original: Any) -> Any:
    return functools.update_wrapper(functools.partial(wrapper, original), original)


def _scratch_file(path: str, flags: int) -> int:
    with tempfile.TemporaryFile() as scratch:
        return os.dup(scratch.fileno())


def _carry_on(handle: Any, path: str) -> None:
    """A file that the module keeps open goes on at the end of the real one."""
    if not handle.closed:
        handle.flush()
        real = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
        os.dup2(real, handle.fileno(), inheritable=False)
        os.close(real)
