"""Tells whether a module's value has changed, without pickling it or running any of its code."""

import gc
import io
import itertools
import logging
import random
import types
from collections import deque
from operator import is_, length_hint
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from rlm_namespace.installed import is_users_own

DEFINITIONS = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_log = logging.getLogger(__name__)
_ATOMS = frozenset(map(id, (str, int, float, bool, bytes, types.NoneType)))
_CONTAINERS = (list, tuple, set, frozenset, deque)
_OF_DATA = {
    *("builtins", "itertools", "queue", "threading", "types", "argparse", "collections"),
    *("pandas", "scipy", "sklearn", "torch", "networkx", "xarray"),
}
"""The packages whose objects are looked into. A framework's would differ by their caches alone."""
_MOST_OBJECTS, _MOST_BYTES = 20_000, 64 << 20


class Outline(NamedTuple):
    objects: list[Any]
    """They are kept, so that no new one can take an old one's address."""
    contents: list[Any]
    """It is empty for a value that cannot change, or is not looked into."""
    is_whole: bool

    def matches(self, other: "Outline") -> bool:
        same_size = len(self.objects) == len(other.objects) and self.contents == other.contents
        return same_size and all(map(is_, self.objects, other.objects))


def outline(value: Any) -> Outline:
    objects, contents, seen = [value], list[Any](), set[int]()
    for one in objects:
        if id(type(one)) in _ATOMS or id(one) in seen:
            continue
        if len(seen) == _MOST_OBJECTS:
            return Outline(objects, contents, is_whole=False)
        seen.add(id(one))
        try:
            parts, content = _inside(one)
        except Exception as error:  # It must fail neither the user's import nor a save.
            _log.debug("cannot look into a %s: %r", type(one).__name__, error)
            continue
        objects += parts
        contents += [] if content is None else [content]
    return Outline(objects, contents, is_whole=not any(one is ... for one in contents))


def _inside(value: Any) -> tuple[list[Any], Any]:
    """Its parts, and data for the rest: `...` if that is too large, and `None` if it is unknown."""
    cls: Any = type(value)
    package = str(cls.__module__).partition(".")[0]
    if issubclass(cls, DEFINITIONS):
        return [], None
    if issubclass(cls, dict):
        return [*dict.keys(value), *dict.values(value)], dict.__len__(value)
    if base := next((base for base in _CONTAINERS if issubclass(cls, base)), None):
        return (parts := list(base.__iter__(value))), len(parts)
    if (content := _content(value, package, cls.__name__)) is not None:
        return [], content
    if package in _OF_DATA or is_users_own(cls.__module__):
        if cls.__dictoffset__:  # The collector's view of an instance changes when this is read.
            object.__getattribute__(value, "__dict__")
        return gc.get_referents(value), length_hint(value) if package == "builtins" else 0
    return [], None


def _content(value: Any, package: str, name: str) -> Any:
    match package, name:
        case "numpy", "ndarray":
            return xxh3_64_intdigest(value.tobytes()) if value.nbytes <= _MOST_BYTES else ...
        case "numpy", "Generator":
            return repr(value.bit_generator.state)
        case "torch", "Tensor" | "Parameter":
            return value._version, value.data_ptr(), value.grad is None
        case "builtins", "generator":
            frame = value.gi_frame
            return frame is not None and (frame.f_lasti, [*map(id, gc.get_referents(value))])
    if type(value) is bytearray:
        return xxh3_64_intdigest(value)
    if type(value) in (io.StringIO, io.BytesIO):
        return value.tell(), hash(value.getvalue())
    if type(value) is itertools.count:
        return repr(value)
    return value.getstate() if type(value) is random.Random else None
