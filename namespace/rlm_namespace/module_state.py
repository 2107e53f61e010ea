"""Finds what has changed inside imported modules and their classes.

In a library, that is the attributes which the code at hand sets, itself or through a setter. In a
project's own module it is any data that differs from what its import left. The rest is made again
by importing it, and must not be stored: it may be a connection, or a key from the environment.
"""

import inspect
import random
import re
import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from operator import is_
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from rlm_namespace import rebuild
from rlm_namespace.installed import is_library, is_ours, is_users_own
from rlm_namespace.reach import SETS, globals_set_by
from rlm_namespace.reducers.definitions import importable

Place = tuple[str, str]
"""A module, and an attribute of it or of one of its classes, such as `Model.count`."""
_CONTAINERS = (list, tuple, set, frozenset, deque)
_DEFINITIONS = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_STANDARD = {("sys", name) for name in ("stdin", "stdout", "stderr", "argv", "path", "modules")}
_SETTER = re.compile(r"set|enable|disable")
"""A library's function of such a name keeps a setting in the globals that it binds."""
_OPENED = 500
"""So many objects inside each value are looked into."""
_HASHED = 16 << 20


class Watch:
    """Notes the attributes that some code may set, on the modules and classes that it names."""

    def __init__(self, names: Collection[str], values: Iterable[Any] = ()) -> None:
        self._names = set(names)
        self._set = {name[1:] for name in names if name.startswith(SETS)}
        # Such as pandas' `register_dataframe_accessor`, which sets one on a class it does not name.
        self._registers = any(name.startswith("register_") for name in names)
        self._set = self._names if "" in self._set or self._registers else self._set
        self._is_needed = bool(self._set) or any(map(_SETTER.match, names))
        self._seen: set[int] = set()
        self._before: list[tuple[Any, Place, set[str], dict[str, Any]]] = []
        """Each owner with its place, the names to look at, and what those held."""
        if self._is_needed:
            self.add_modules()
            for value in values:
                self._add(value)

    def add_modules(self) -> None:
        """Call it again after an import."""
        for name in list(sys.modules) if self._is_needed else ():
            if name.rpartition(".")[2] in self._names:
                self._add(sys.modules.get(name))

    def _add(self, owner: Any) -> None:
        if type(owner) is types.FunctionType and _SETTER.match(owner.__name__):
            function = inspect.unwrap(owner)
            home = sys.modules.get(function.__module__)
            is_outside = is_library(function.__module__) and not is_ours(function.__module__)
            if home and type(function) is types.FunctionType and is_outside:
                self._note(home, (home.__name__, ""), set(globals_set_by(function.__code__)))
            return
        if issubclass(type(owner), type) and importable(owner):
            place = owner.__module__, owner.__qualname__ + "."
        elif type(owner) is types.ModuleType or _is_a_module(owner):
            place = vars(owner).get("__name__", ""), ""
        else:
            return
        if id(owner) not in self._seen and place[0] in sys.modules and not is_ours(place[0]):
            self._seen.add(id(owner))
            self._note(owner, place, self._set)
            for name, member in list(vars(owner).items()):
                if name in self._names or (self._registers and issubclass(type(member), type)):
                    self._add(member)

    def _note(self, owner: Any, place: Place, names: set[str]) -> None:
        members = vars(owner)
        self._before.append((owner, place, names, {n: members[n] for n in names & members.keys()}))

    def changes(self) -> Iterator[tuple[Place, Any]]:
        """Each with what it held before."""
        for owner, (module, prefix), names, before in self._before:
            members = vars(owner)
            for name in before.keys() | (names & members.keys()):
                old, new = before.get(name, rebuild.Absent), members.get(name, rebuild.Absent)
                is_an_import = old is rebuild.Absent and issubclass(type(new), types.ModuleType)
                if old is not new and not is_an_import and (module, name) not in _STANDARD:
                    yield (module, prefix + name), old


def _is_a_module(value: Any) -> bool:
    """Reading the dict of a lazy one would import it."""
    cls = type(value)
    return issubclass(cls, types.ModuleType) and "__getattribute__" not in vars(cls)


class _Outline(NamedTuple):
    objects: list[Any]
    contents: list[Any]

    def matches(self, other: "_Outline") -> bool:
        same_size = len(self.objects) == len(other.objects) and self.contents == other.contents
        return same_size and all(map(is_, self.objects, other.objects))


class ModuleState:
    def __init__(self) -> None:
        self._changed: dict[Place, None] = {}
        self._outlines: dict[str, dict[str, _Outline]] = {}
        """Of each project module's data that is still as its import left it."""

    def add(self, place: Place, original: Any) -> None:
        self._changed[place] = None
        if is_library(place[0]) or issubclass(type(original), _DEFINITIONS):
            rebuild.originals.setdefault(place, original)

    def note_import(self, module: str) -> None:
        """Take a project's module as it is now for what importing it gives."""
        self._outlines[module] = {name: _outline(value) for name, value in _data_of(module)}

    def forget(self, module: str) -> None:
        """Its code has run again, and so has put everything back."""
        for place in [place for place in self._changed if place[0] == module]:
            del self._changed[place]
            rebuild.originals.pop(place, None)

    def differences(self) -> Iterator[tuple[Place, list[Any]]]:
        """In the project's modules, each with the objects that are in it now."""
        for module, outlines in list(self._outlines.items()):
            data = dict(_data_of(module))
            for name in [*data, *(outlines.keys() - data.keys())] if module in sys.modules else ():
                if (module, name) not in self._changed:
                    now = _outline(data.get(name, rebuild.Absent))
                    if name not in outlines or not now.matches(outlines[name]):
                        yield (module, name), now.objects

    def add_differences(self, is_held: Callable[[int], bool] = lambda key: False) -> None:
        """What a variable holds counts too, or the two would come back as separate objects."""
        places = [place for place, _ in self.differences()]
        for module, outlines in self._outlines.items():
            mutable = ((name, one.objects[0]) for name, one in outlines.items() if one.contents)
            places += ((module, name) for name, value in mutable if is_held(id(value)))
        for module, name in places:
            self._changed[module, name] = None
            self._outlines[module].pop(name, None)

    def values(self) -> dict[Place, Any]:
        found = {place: _at(place) for place in self._changed if place[0] in sys.modules}
        for place, value in found.items():
            if rebuild.originals.get(place, place) is value:  # The change was undone.
                del self._changed[place], rebuild.originals[place]
        return {place: value for place, value in found.items() if place in self._changed}

    def restore(self, place: Place, value: Any) -> None:
        self.add(place, old := _at(place))
        owner, name = _owner(place)
        if value is not rebuild.Absent:
            setattr(owner, name, value)
        elif old is not rebuild.Absent:
            delattr(owner, name)
        if old is value:
            rebuild.originals.pop(place, None)


def _owner(place: Place) -> tuple[Any, str]:
    *path, name = place[1].split(".")
    owner: Any = sys.modules[place[0]]
    for part in path:
        owner = getattr(owner, part, rebuild.Absent)
    return owner, name


def _at(place: Place) -> Any:
    owner, name = _owner(place)
    return vars(owner).get(name, rebuild.Absent)


def _data_of(module: str) -> Iterator[tuple[str, Any]]:
    for name, value in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
        if type(name) is not str or name.startswith("__"):
            continue
        if not issubclass(type(value), _DEFINITIONS):
            yield name, value
        elif issubclass(type(value), type) and value.__module__ == module:
            for inner, member in list(vars(value).items()):
                if inner[:1] != "_" and not hasattr(type(member), "__get__"):
                    yield f"{name}.{inner}", member


def _outline(value: Any) -> _Outline:
    """The objects are kept, so that no new one can take an old one's address."""
    found, seen = _Outline([value], []), set()
    for index, one in enumerate(found.objects):
        if index == _OPENED:
            break
        if id(one) not in seen:
            seen.add(id(one))
            parts, content = _inside(one)
            found.objects.extend(parts)
            found.contents.extend([] if content is None else [content])
    return found


def _inside(value: Any) -> tuple[list[Any], Any]:
    """Its parts, and data that stands for the rest. That is `None` if it is not looked into."""
    cls: Any = type(value)
    if issubclass(cls, _DEFINITIONS):
        return [], None
    if issubclass(cls, dict):
        return [*dict.keys(value), *dict.values(value)], dict.__len__(value)
    if base := next((base for base in _CONTAINERS if issubclass(cls, base)), None):
        return (parts := list(base.__iter__(value))), len(parts)
    if cls is random.Random:
        return [], value.getstate()
    if cls is bytearray or (cls.__module__, cls.__name__) == ("numpy", "ndarray"):
        small = getattr(value, "nbytes", 0) <= _HASHED
        return [], small and xxh3_64_intdigest(value if cls is bytearray else value.tobytes())
    if cls.__name__ == "Generator" and str(cls.__module__).startswith("numpy."):
        return [], repr(value.bit_generator.state)
    if cls.__dictoffset__ and (cls is types.SimpleNamespace or is_users_own(cls.__module__)):
        return [object.__getattribute__(value, "__dict__")], 0
    return [], None
