"""Remembers what cells imported and from where, and imports it again only when it is needed."""

import contextlib
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rlm_namespace.reducers.singletons import is_library

_callbacks: dict[str, list[Callable[[ModuleType], object]]] = {}


class Imports:
    """Also the last finder on `sys.meta_path`, for modules that `sys.path` no longer leads to."""

    def __init__(self) -> None:
        self._known = set(sys.modules)
        self._submodules: set[str] = set()
        self._files: dict[str, str] = {}
        self._count = len(sys.modules)
        sys.meta_path.append(self)

    def capture(self) -> Any:
        """The state to store, or `None` if nothing was imported since the last call."""
        if len(sys.modules) == self._count:
            return None
        self._count = len(sys.modules)
        fresh = sys.modules.keys() - self._known
        self._known |= fresh
        for name in fresh:
            if name.startswith(("rlm.", "rlm_")):
                continue  # Our own come with the kernel.
            if "." in name and "._" not in name:
                self._submodules.add(name)
            elif "." not in name and not is_library(name):
                file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
                if isinstance(file, str):
                    self._files[name] = file
        return sorted(self._submodules), dict(sorted(self._files.items()))

    def restore(self, state: Any) -> None:
        self._submodules, self._files = set(state[0]), dict(state[1])

    def import_module(self, name: str) -> ModuleType:
        """`import xml.dom` binds only `xml`, so a package comes back with its submodules."""
        module = importlib.import_module(name)
        for submodule in sorted(self._submodules - sys.modules.keys()):
            if submodule.startswith(name + "."):
                # The cell may never have used it, so its absence is no reason to fail now.
                with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                    importlib.import_module(submodule)
        return module

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        file = self._files.get(name)
        if file is None or not os.path.exists(file):
            return None
        return importlib.util.spec_from_file_location(name, file)


def after_import(name: str, callback: Callable[[ModuleType], object]) -> None:
    """Call back once the module is imported, without importing it."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    if waiting := _callbacks.get(name):  # A second finder would hide the first.
        waiting.append(callback)
        return
    _callbacks[name] = [callback]

    class Finder:
        def find_spec(self, wanted: str, path: Any = None, target: object = None) -> Any:
            if wanted != name:
                return None
            spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
            if spec is None:
                return None
            execute = spec.loader.exec_module

            def execute_and_call_back(module: ModuleType) -> None:
                execute(module)
                sys.meta_path.remove(self)
                for waiting in _callbacks.pop(name):
                    waiting(module)

            spec.loader.exec_module = execute_and_call_back
            return spec

    sys.meta_path.insert(0, Finder())
