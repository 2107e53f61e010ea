"""Objects that a library made and keeps: sentinels, `random`'s generator, `rcParams`.

The library compares them by identity or reads them itself, so a copy would be a different thing.
The same goes for those of the user's own modules, whose state is saved as well.
"""

import sys
import types

from rlm_namespace.rebuild import originals

SENTINELS = (object, types.MappingProxyType)
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_imported: dict[str, list[object]] = {}


def note_import(module: str) -> None:
    """Of a project's module. A sentinel that is put there later cannot be found by its name."""
    values = list(getattr(sys.modules.get(module), "__dict__", {}).values())
    _imported[module] = [value for value in values if type(value) in SENTINELS]


def _package(module_name: object) -> str:
    return str(module_name).partition(".")[0].lstrip("_")


class Singletons:
    def __init__(self) -> None:
        self.places: dict[int, tuple[str, str]] = {}
        self._scanned: set[str] = {"__main__", "__mp_main__", "builtins"}
        self._module_count = 0

    def refresh(self) -> None:
        if len(sys.modules) == self._module_count:
            return
        self._module_count = len(sys.modules)
        fresh = sys.modules.keys() - self._scanned
        self._scanned |= fresh
        # Shorter paths come last and win: they are the likeliest to outlast an upgrade.
        for name in sorted(fresh, key=lambda name: (-len(name), name)):
            if type(module := sys.modules.get(name)) is types.ModuleType:
                self._scan(name, module)

    def _scan(self, name: str, module: types.ModuleType) -> None:
        package = _package(name)
        for attribute, value in list(vars(module).items()):
            cls = type(value)
            if issubclass(cls, _NAMED):
                continue
            if cls in SENTINELS or _package(cls.__module__) == package:
                self.places[id(value)] = name, attribute

    def place_of(self, value: object) -> tuple[str, str] | None:
        module_name, attribute = self.places[id(value)]
        held = getattr(sys.modules.get(module_name), "__dict__", {}).get(attribute)
        # A new tuple each time: one that two pickles held would tie them together.
        is_a_cells = (module_name, attribute) in originals
        if type(value) in SENTINELS and module_name in _imported:
            is_a_cells |= id(value) not in map(id, _imported[module_name])
        return (module_name, attribute) if held is value and not is_a_cells else None
