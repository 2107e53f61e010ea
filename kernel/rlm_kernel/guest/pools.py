"""Gives a cell's functions and classes to processes that were spawned and not forked.

Such a process would import them from the main script, and a kernel has none.
"""

import functools
import importlib
import io
import multiprocessing.context
import multiprocessing.process
import operator
import sys
import types
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle

_CACHED: Any = type(functools.cache(len))
# It runs in the other process, which may be unable to import any module of ours. What that process
# has bound already stays, as it would after a fork: a pool's initializer may have set it.
_DEFINE = """
import functools, pickle, sys, types
definitions = type, types.FunctionType, type(functools.cache(len))
main = vars(sys.modules["__main__"])
kept = {k: v for k, v in main.items() if not isinstance(v, definitions)}
defined = pickle.loads(data)
main.update(kept)
main[defined.__qualname__] = defined
"""


class _Call:
    """Is unpickled as the result of a call."""

    def __init__(self, function: object, *args: object) -> None:
        self._call = function, args

    def __reduce__(self) -> Any:
        return self._call


class _Sender(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """A cached function would go by name."""
        if isinstance(value, _CACHED) and value.__module__ == "__main__":
            sizes = value.cache_parameters()
            decorator = _Call(functools.lru_cache, sizes["maxsize"], sizes["typed"])
            return operator.call, (decorator, value.__wrapped__)
        return super().reducer_override(value)


def serve_spawned_processes() -> None:
    ForkingPickler.reducer_override = _by_value  # type: ignore[method-assign,assignment]


def _by_value(pickler: ForkingPickler, value: Any) -> Any:
    is_definition = isinstance(value, type | types.FunctionType | _CACHED)
    if not (is_definition and value.__module__ == "__main__" and _any_spawned()):
        return NotImplemented
    data = io.BytesIO()
    sender = _Sender(data)
    # Functions then share that process's globals, as they share the kernel's.
    main = _Call(vars, _Call(importlib.import_module, "__main__"))
    sender.globals_ref[id(vars(sys.modules["__main__"]))] = main
    sender.dump(value)
    run = "exec(source, scope) or scope['defined']"
    return eval, (run, {"source": _DEFINE, "scope": {"data": data.getvalue()}})


def _any_spawned() -> bool:
    """Forked processes have it all already, also what cannot be pickled."""
    children = list(multiprocessing.process._children)  # type: ignore[attr-defined]
    return multiprocessing.context.get_spawning_popen() is not None or any(
        getattr(child._popen, "method", "fork") != "fork" for child in children
    )
