"""Finds what has changed inside imported modules and their classes.

In a library, that is the attributes which the code at hand sets, itself or through a setter. In a
project's own module it is any data that differs from what its import left. The rest is made again
by importing it, and must not be stored: it may be a connection, or a key from the environment.
"""

import inspect
import logging
import re
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from rlm_namespace import rebuild
from rlm_namespace.installed import is_library, is_ours
from rlm_namespace.outlines import DEFINITIONS, Outline, outline
from rlm_namespace.reach import SETS, globals_set_by
from rlm_namespace.reducers import singletons
from rlm_namespace.reducers.definitions import importable

Place = tuple[str, str]
"""A module, and an attribute of it or of one of its classes, such as `Model.count`."""
_log = logging.getLogger(__name__)
_STANDARD = {("sys", name) for name in ("stdin", "stdout", "stderr", "argv", "path", "modules")}
_SETTER = re.compile(r"set|enable|disable")
"""A library's function of such a name keeps a setting in the globals that it binds."""
_TABLES = (list, dict, set)
_OF_FUNCTIONS = ("__defaults__", "__kwdefaults__")
_HAVE_SETTINGS = ("sys", "warnings", "copyreg", "logging", "posix")
"""Their tables are stored as settings, or belong to the process."""


class Watch:
    """Notes what some code may change in the modules that it names, and in their members."""

    def __init__(self, names: Collection[str], values: Iterable[Any] = ()) -> None:
        self.names = set(names)
        self._set = {name[1:] for name in names if name.startswith(SETS)}
        # Such as pandas' `register_dataframe_accessor`, which sets one on a class it does not name.
        self._registers = any(name.startswith("register_") for name in names)
        self._set = self.names if "" in self._set or self._registers else self._set
        self._seen: set[int] = set()
        self._before: list[tuple[Any, Place, set[str], dict[str, Any]]] = []
        """Each owner with its place, the names to look at, and what those held."""
        self._tables: dict[Place, Outline] = {}
        self.add_modules()
        for value in values:
            self._add(value)

    def add_modules(self) -> None:
        """Call it again after an import."""
        for name in list(sys.modules) if self.names else ():
            if name.rpartition(".")[2] in self.names:
                self._add(sys.modules.get(name))

    def _add(self, owner: Any) -> None:
        if id(owner) in self._seen:
            return
        try:
            if type(owner) is types.FunctionType and _SETTER.match(owner.__name__):
                self._add_setter(inspect.unwrap(owner))
            elif issubclass(type(owner), type) and self._set and importable(owner):
                self._add_owner(owner, owner.__module__, owner.__qualname__ + ".")
            elif _is_a_module(owner):
                self._add_owner(owner, vars(owner).get("__name__", ""), "")
            elif self._set and type(owner).__dictoffset__:
                self._add_singleton(owner)
        except Exception as error:  # It must not fail the user's cell.
            _log.debug("cannot watch a %s: %r", type(owner).__name__, error)

    def _add_setter(self, function: types.FunctionType) -> None:
        if is_library(home := function.__module__) and not is_ours(home):
            self._note(sys.modules[home], (home, ""), set(globals_set_by(function.__code__)))

    def _add_singleton(self, value: Any) -> None:
        """One that was imported by name, such as sympy's `Q`."""
        if is_library(home := type(value).__module__) and not is_ours(home):
            for name in [name for name, one in vars(sys.modules[home]).items() if one is value]:
                self._add_data(value, home, name)

    def _add_owner(self, owner: Any, module: str, prefix: str) -> None:
        if module not in sys.modules or is_ours(module):
            return
        self._seen.add(id(owner))
        self._note(owner, (module, prefix), self._set)
        members = dict(vars(owner))
        for name in members.keys() if self._registers else self.names & members.keys():
            if name in self.names or issubclass(type(members[name]), type):
                self._add(members[name])
            is_public = name in self.names and name[0] != "_" and module not in _HAVE_SETTINGS
            if is_public and not prefix and is_library(module):
                self._add_data(members[name], module, name)

    def _add_data(self, value: Any, module: str, name: str) -> None:
        """Such as `urllib.parse.uses_netloc`, or `reprlib.aRepr`."""
        if type(value) in _TABLES:
            self._tables[module, name] = outline(value)
        elif type(value).__dictoffset__ and not issubclass(type(value), DEFINITIONS):
            self._note(value, (module, name + "."), self._set)

    def _note(self, owner: Any, place: Place, names: set[str]) -> None:
        members = vars(owner)
        self._before.append((owner, place, names, {n: members[n] for n in names & members.keys()}))

    def changes(self) -> Iterator[tuple[Place, Any]]:
        """Each with what it held before, unless that itself has changed."""
        for owner, (module, prefix), names, before in self._before:
            members = vars(owner)
            for name in before.keys() | (names & members.keys()):
                old, new = before.get(name, rebuild.Absent), members.get(name, rebuild.Absent)
                is_an_import = old is rebuild.Absent and issubclass(type(new), types.ModuleType)
                if old is not new and not is_an_import and (module, name) not in _STANDARD:
                    yield (module, prefix + name), old
        for place, table in self._tables.items():
            if not table.matches(outline(table.objects[0])):
                yield place, rebuild.Absent


def _is_a_module(value: Any) -> bool:
    """Reading the dict of a lazy one would import it."""
    cls = type(value)
    is_lazy = cls is not types.ModuleType and "__getattribute__" in vars(cls)
    return issubclass(cls, types.ModuleType) and not is_lazy


class ModuleState:
    def __init__(self) -> None:
        self._changed: dict[Place, None] = {}
        self._outlines: dict[str, dict[str, Outline]] = {}
        """Of each project module's data that is still as its import left it."""

    def add(self, place: Place, original: Any) -> None:
        self._changed[place] = None
        if is_library(place[0]) or issubclass(type(original), DEFINITIONS):
            rebuild.originals.setdefault(place, original)

    def note_import(self, module: str) -> None:
        """Take a project's module as it is now for what importing it gives."""
        singletons.note_import(module)
        self._outlines[module] = {name: outline(value) for name, value in _data_of(module)}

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
                    now = outline(data.get(name, rebuild.Absent))
                    if name not in outlines or not now.matches(outlines[name]):
                        yield (module, name), now.objects

    def add_differences(
        self, is_held: Callable[[int], bool] = lambda key: False, named: Collection[str] = ()
    ) -> None:
        """Two more kinds of value count as changed.

        One that a variable holds would come back as two objects. Of one that is too large to look
        through, all that is known is that the code has `named` it.
        """
        places = [place for place, _ in self.differences()]
        for module, outlines in self._outlines.items():
            for name, one in outlines.items():
                is_doubtful = not one.is_whole and name.rpartition(".")[2] in named
                if is_doubtful or (one.contents and is_held(id(one.objects[0]))):
                    places.append((module, name))
        for module, name in places:
            self._changed[module, name] = None
            self._outlines[module].pop(name, None)

    def values(self) -> dict[Place, Any]:
        for module, name in list(self._changed):
            if (module, name.rpartition(".")[0]) in self._changed:  # Its owner is stored whole.
                del self._changed[module, name]
                rebuild.originals.pop((module, name), None)
        found = {place: _at(place) for place in self._changed if place[0] in sys.modules}
        for place, value in found.items():
            if rebuild.originals.get(place, place) is value:  # The change was undone.
                del self._changed[place], rebuild.originals[place]
        return {place: value for place, value in found.items() if place in self._changed}

    def restore(self, place: Place, value: Any) -> None:
        self.add(place, old := _at(place))
        owner, name = owner_of(place)
        if is_library(place[0]) and type(old) is type(value) and type(old) in _TABLES:
            _refill(old, value)  # Other modules may have imported it by name.
        if value is not rebuild.Absent:
            setattr(owner, name, value)
        elif old is not rebuild.Absent:
            delattr(owner, name)
        if old is value:
            rebuild.originals.pop(place, None)


def _refill(table: Any, contents: Any) -> None:
    contents = contents.copy()
    table.clear()
    (table.extend if type(table) is list else table.update)(contents)


def owner_of(place: Place) -> tuple[Any, str]:
    *path, name = place[1].split(".")
    owner: Any = sys.modules[place[0]]
    for part in path:
        owner = getattr(owner, part, rebuild.Absent)
    return owner, name


def _at(place: Place) -> Any:
    owner, name = owner_of(place)
    if name in _OF_FUNCTIONS:
        return getattr(owner, name, rebuild.Absent)
    return getattr(owner, "__dict__", {}).get(name, rebuild.Absent)


def _data_of(module: str) -> Iterator[tuple[str, Any]]:
    for name, value in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
        if type(name) is not str or name.startswith("__"):
            continue
        if not issubclass(type(value), DEFINITIONS):
            yield name, value
        elif type(value) is types.FunctionType and value.__module__ == module:
            defaults = ((inner, getattr(value, inner)) for inner in _OF_FUNCTIONS)
            yield from ((f"{name}.{inner}", one) for inner, one in defaults if one)
            for inner, member in list(vars(value).items()):
                if inner[:1] != "_" and not callable(member):
                    yield f"{name}.{inner}", member
        elif issubclass(type(value), type) and vars(value).get("__module__") == module:
            for inner, member in list(vars(value).items()):
                if inner[:1] != "_" and not hasattr(type(member), "__get__"):
                    yield f"{name}.{inner}", member
