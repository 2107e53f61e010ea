"""Gives a value that comes back from another session the classes that this one already has.

A class that cannot be imported travels as a copy. A copy that has the name and the definition of
one of ours stands for that one.
"""

import enum
import io
import logging
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rlm_namespace.errors import describe

Reach = Callable[[list[str]], object]
"""Loads the variables that have these names."""
_log = logging.getLogger(__name__)
_ATOMS = (str, bytes, int, float, bool, type(None), slice)
_SHARED = (type, types.FunctionType, types.ModuleType, types.CodeType, property, weakref.ref)
_copies = weakref.WeakSet[type]()


def with_own_classes(value: Any, copies: Sequence[type], reach: Reach | None) -> Any:
    """`copies` are the classes that were made while `value` was loaded."""
    if not copies or not (originals := _originals_of(copies, reach)):
        return value
    for copy in copies:
        if issubclass(copy, enum.Enum) and (own := originals.get(id(copy))):
            members = copy._value2member_map_.values()  # Combined flags too.
            originals |= {id(member): own(member.value) for member in members}
    try:
        return _substituted(value, originals)
    except Exception as error:
        _log.warning("a value keeps its copies of classes: %s", describe(error))
        return value


def _substituted(value: Any, replacements: dict[int, Any]) -> Any:
    """A copy, by pickle: from Python 3.14, `deepcopy` does not look a class up in its memo."""

    class Writer(pickle.Pickler):
        def persistent_id(self, one: Any) -> str | None:
            if issubclass(type(one), _SHARED):
                replacements.setdefault(id(one), one)
            return str(id(one)) if id(one) in replacements else None

        def reducer_override(self, one: Any) -> Any:
            try:
                return one.__reduce_ex__(5)
            except Exception as error:  # As a lock does, which costs the rest of the value nothing.
                _log.debug("a %s is kept as it is: %s", type(one).__name__, describe(error))
                return (lambda: one), ()

    class Reader(pickle.Unpickler):
        def persistent_load(self, key: str) -> Any:
            return replacements[int(key)]

    Writer(data := io.BytesIO(), protocol=5).dump(value)
    data.seek(0)
    return Reader(data).load()


def _originals_of(copies: Sequence[type], reach: Reach | None) -> dict[int, Any]:
    """By the copy's `id`."""
    names = {copy.__qualname__ for copy in copies}
    if reach:
        reach([name.partition(".")[0] for name in names])
    namesakes = [c for c in _all_classes() if c.__qualname__ in names and c not in copies]
    # A cell that is run again leaves an equal class behind, and so does an earlier answer.
    namesakes.sort(key=lambda cls: (not _is_bound(cls), cls in _copies))
    _copies.update(copies)
    found = {}
    for copy in copies:
        outline = _outline(copy)
        if own := next((cls for cls in namesakes if _outline(cls) == outline), None):
            found[id(copy)] = own
    return found


def _all_classes() -> Iterator[type]:
    seen, waiting = set(), list[type]([object])
    while waiting:
        subclasses: list[type] = type.__subclasses__(waiting.pop())
        for cls in subclasses:
            if id(cls) not in seen:
                seen.add(id(cls))
                waiting.append(cls)
                yield cls


def _is_bound(cls: type) -> bool:
    holder: Any = sys.modules["__main__"]
    for part in cls.__qualname__.split("."):
        holder = getattr(holder, part, None)
    return holder is cls


def _outline(cls: type) -> object:
    """Private data is left out, since libraries keep their caches there."""
    members = {
        name: _meaning(member)
        for name, member in vars(cls).items()
        if name[0] != "_" or isinstance(member, types.FunctionType)
    }
    fields = [(name, repr(kind)) for name, kind in vars(cls).get("__annotations__", {}).items()]
    choices = [(one.name, repr(one.value)) for one in cls] if issubclass(cls, enum.Enum) else []
    return [base.__qualname__ for base in cls.__mro__], members, fields, choices


def _meaning(member: Any) -> object:
    if isinstance(member, classmethod | staticmethod):
        return _meaning(member.__func__)
    if isinstance(member, property):
        return _meaning(member.fget)
    if isinstance(member, types.FunctionType):
        return _meaning(member.__code__)
    if isinstance(member, types.CodeType):
        return member.co_code, member.co_names, list(map(_meaning, member.co_consts))
    return repr(member) if type(member) in _ATOMS else type(member).__name__
