"""State that cells change outside their variables. Only differences from a fresh start are kept."""

import os
import sys
import time
import warnings
from pathlib import Path
from typing import Any

from rlm_namespace.imports import Imports, after_import
from rlm_namespace.records import PROCESS_PREFIX, Delta, Records, pack, unpack
from rlm_namespace.reducers.definitions import importable
from rlm_namespace.reducers.singletons import is_library
from rlm_namespace.settings import SETTINGS, Setting


class ProcessState:
    def __init__(self) -> None:
        self.imports = Imports()
        self._home = Path.cwd()
        self._inherited_path = list(sys.path)
        self._inherited_environment = dict(os.environ)
        self._environment: tuple[Any, dict[str, str | None]] = None, {}
        self._inherited_filters = set(warnings.filters)
        self._waiting_filters: list[Any] = []
        # In the order of restoring. A capture that returns `None` has nothing new to say.
        self._aspects: dict[str, Setting] = {
            "cwd": (self._capture_cwd, lambda folder: os.chdir(self._home / folder)),
            "path": (self._capture_path, _restore_path),
            "environment": (self._capture_environment, self._restore_environment),
            "imports": (self.imports.capture, self.imports.restore),
            "warnings": (self._capture_warnings, self._restore_warnings),
            **SETTINGS,
        }
        self._last = {name: capture() for name, (capture, _) in self._aspects.items()}

    def restore(self, records: Records) -> list[str]:
        """Apply what was stored, and return a notice for each thing that could not be."""
        notices = []
        for name, (_, restore) in self._aspects.items():
            if (body := records.get(PROCESS_PREFIX + name)) is not None:
                try:
                    restore(unpack(body))
                except OSError as error:
                    notices.append(
                        f"The working directory {error.filename} is gone, so cells run in "
                        f"{self._home}."
                    )
        self.changes()
        return notices

    def changes(self) -> Delta:
        delta: Delta = {}
        for name, (capture, _) in self._aspects.items():
            if (state := capture()) is not None and state != self._last[name]:
                self._last[name] = state
                delta[PROCESS_PREFIX + name] = pack(state)
        return delta

    def _capture_cwd(self) -> str | None:
        try:
            folder = os.getcwd()
        except FileNotFoundError:
            return None
        # Relative where possible, so that a project can be moved.
        return (folder + "/").removeprefix(f"{self._home}/")

    def _capture_path(self) -> Any:
        added = [(i, str(p)) for i, p in enumerate(sys.path) if p not in self._inherited_path]
        return added, [entry for entry in self._inherited_path if entry not in sys.path]

    def _capture_environment(self) -> dict[str, str | None]:
        # Comparing the raw table is a hundred times as fast as decoding it.
        raw = os.environ._data  # type: ignore[attr-defined]
        if raw != self._environment[0]:
            inherited, before = self._inherited_environment, self._environment[1]
            changed = {
                name: value
                for name in sorted({*os.environ, *inherited, *before})
                # A value that a cell set stays its own if a later host happens to have it too.
                if (value := os.environ.get(name)) != inherited.get(name)
                or (name in before and before[name] == value)
            }
            self._environment = dict(raw), changed
        return self._environment[1]

    def _capture_warnings(self) -> Any:
        return [
            (action, _pattern(message), _name_of(category), _pattern(module), line)
            for one in warnings.filters
            for action, message, category, module, line in [one]
            if isinstance(category, type)
            and is_library(category.__module__)
            and importable(category)
            if one not in self._inherited_filters
        ] + self._waiting_filters

    def _restore_warnings(self, state: Any) -> None:
        """A filter waits for its library, whose warnings cannot be raised before its import."""

        def apply(*imported: object) -> None:
            self._waiting_filters = [one for one in state if not _category(one[2])]
            for action, message, name, module, line in reversed(state):
                if category := _category(name):
                    warnings.filterwarnings(action, message, category, module, line)

        apply()
        for home in {one[2].partition(":")[0] for one in self._waiting_filters}:
            after_import(home, apply)

    def _restore_environment(self, changes: dict[str, str | None]) -> None:
        self._environment = None, changes
        for name, value in changes.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        if "TZ" in changes:
            time.tzset()


def _restore_path(state: Any) -> None:
    added, removed = state
    sys.path[:] = [entry for entry in sys.path if entry not in removed]
    for index, entry in added:
        sys.path.insert(index, entry)


def _pattern(matcher: Any) -> str:
    return str(getattr(matcher, "pattern", matcher) or "")


def _name_of(category: type) -> str:
    module = category.__module__
    return category.__name__ if module == "builtins" else f"{module}:{category.__qualname__}"


def _category(name: str) -> Any:
    home, _, qualname = name.rpartition(":")
    found: Any = sys.modules.get(home or "builtins")
    for part in qualname.split("."):
        found = getattr(found, part, None)
    return found
