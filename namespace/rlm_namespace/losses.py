"""Keeps track of live values that cannot be saved."""

import gc
import sys
import types
import weakref
from typing import Any

from rlm_namespace import reach
from rlm_namespace.errors import ignoring
from rlm_namespace.reducers import resources

_WALK_LIMIT = 5000


class Losses:
    def __init__(self) -> None:
        self._first_seen: dict[int, tuple[int, weakref.ref[Any]]] = {}
        self._unwatched: dict[tuple[int, str], int] = {}
        self._files: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def describe(self, value: object, what: str, cell: int) -> str:
        key = id(value)
        if key not in self._first_seen:
            with ignoring(TypeError):  # Not all things can be weakly referred to.
                watcher = weakref.ref(value, lambda _: self._first_seen.pop(key, None))
                self._first_seen[key] = cell, watcher
                if what == "file":
                    self._files[key] = value
        if key in self._first_seen:
            made = self._first_seen[key][0]
        else:  # Holding it would keep a connection open, so its address has to stand for it.
            made = self._unwatched.setdefault((key, what), cell)
        return f"{what} from cell {made}" if made else what

    def note_resources(self, value: object, namespace: dict[str, Any], cell: int) -> set[int]:
        """For a value that only a fork will pickle. Returns the ids of the objects in it."""
        objects = _reachable(value, namespace)
        for one in objects:
            if kind := resources.kind_of(type(one)):
                self.describe(one, kind, cell)
        return set(map(id, objects))

    def close_files(self) -> None:
        """What a cell wrote to a file that it left open must not die in a buffer."""
        for file in list(self._files.values()):
            with ignoring(Exception):
                if type(file).__module__ == "tempfile":
                    file.flush()  # Closing would delete it.
                else:
                    file.close()


def explore(value: object, namespace: dict[str, Any]) -> tuple[set[str], set[int]]:
    """The global names and the objects that a live generator, thread or the like can change."""
    objects = _reachable(value, namespace)
    codes = (one for one in objects if type(one) is types.CodeType)
    names = (reach.names_in_code(code) for code in codes if code.co_filename.startswith("<"))
    return set[str]().union(*names), set(map(id, objects))


def _reachable(value: object, namespace: dict[str, Any]) -> list[Any]:
    seen, queue = {id(value)}, [value]
    for current in queue:
        if not issubclass(type(current), types.ModuleType) and not _is_shared(current, namespace):
            for held in gc.get_referents(current)[: max(0, _WALK_LIMIT - len(queue))]:
                if id(held) not in seen:
                    seen.add(id(held))
                    queue.append(held)
    return queue


def _is_shared(value: Any, namespace: dict[str, Any]) -> bool:
    """Whether it is a module's globals or an imported class, which lead to everything."""
    if type(value) is dict:
        name = value.get("__name__")
        return value is namespace or (type(name) is str and name in sys.modules)
    return issubclass(type(value), type) and value.__module__ != "__main__"
