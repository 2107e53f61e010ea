"""What cells have changed of the folder, `sys.path`, the environment and the warning filters."""

import os
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlm_namespace import rebuild
from rlm_namespace.settings import Setting, has_a_library_category

_IN_THE_PROJECT = "\0"


class Surroundings:
    def __init__(self, after_import: Callable[[str, Callable[[], object]], object]) -> None:
        self.home = rebuild.project.folder = Path.cwd()
        self._after_import = after_import
        self._inherited_path = list(sys.path)
        self._inherited_environment = dict(os.environ)
        self._environment: tuple[Any, dict[str, str | None]] = None, {}
        self._inherited_filters = list(warnings.filters)
        self._waiting_filters: list[Any] = []
        self.settings = {
            "cwd": Setting("os", self._capture_cwd, lambda _, path: os.chdir(self.home / path)),
            "path": Setting("sys", self._capture_path, self._restore_path),
            "environment": Setting("os", self._capture_environment, self._restore_environment),
            "removed warnings": Setting("warnings", self._removed_filters, self._remove_filters),
            "warnings": Setting("warnings", self._capture_warnings, self._restore_warnings),
        }

    def _capture_cwd(self, _: object) -> str | None:
        try:
            folder = os.getcwd()
        except FileNotFoundError:
            return None
        # Relative where possible, so that a project can be moved.
        return (folder + "/").removeprefix(f"{self.home}/")

    def _capture_path(self, _: object) -> Any:
        def portable(entry: str) -> str:
            is_inside = (entry + "/").startswith(f"{self.home}/")
            return _IN_THE_PROJECT + entry.removeprefix(str(self.home)) if is_inside else entry

        inherited = self._inherited_path
        added = [(i, portable(str(one))) for i, one in enumerate(sys.path) if one not in inherited]
        return added, [entry for entry in inherited if entry not in sys.path]

    def _restore_path(self, _: object, state: Any) -> None:
        added, removed = state
        sys.path[:] = [entry for entry in self._inherited_path if entry not in removed]
        for index, entry in added:
            sys.path.insert(index, entry.replace(_IN_THE_PROJECT, str(self.home)))

    def _capture_environment(self, _: object) -> dict[str, str | None]:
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

    def _restore_environment(self, _: object, changes: dict[str, str | None]) -> None:
        self._environment = None, changes
        wanted = self._inherited_environment | changes
        zone = os.environ.get("TZ")
        for name in {*os.environ, *wanted}:
            if (value := wanted.get(name)) is None:
                os.environ.pop(name, None)
            elif value != os.environ.get(name):
                os.environ[name] = value
        if zone != os.environ.get("TZ"):
            time.tzset()

    def _removed_filters(self, _: object) -> list[Any]:
        return [_packed(one) for one in self._inherited_filters if one not in warnings.filters]

    def _remove_filters(self, module: Any, removed: Any) -> None:
        module.filters[:] = [one for one in module.filters if _packed(one) not in removed]

    def _capture_warnings(self, _: object) -> Any:
        waiting = [one for _, one in self._waiting_filters]
        added = (one for one in warnings.filters if one not in self._inherited_filters)
        packed = (_packed(one) for one in added if has_a_library_category(one))
        # A library adds its own filters in front as it is imported. They go where they were.
        found = [one for one in packed if one not in waiting]
        for index, one in self._waiting_filters:
            found.insert(index, one)
        return found

    def _restore_warnings(self, _: object, state: Any) -> None:
        """A filter waits for its library, whose warnings cannot be raised before its import."""
        state = list(dict.fromkeys(state))
        before = {one[2] for _, one in self._waiting_filters}
        self._waiting_filters = [(n, one) for n, one in enumerate(state) if not _category(one[2])]
        for action, message, name, module, line in reversed(state):
            if category := _category(name):
                warnings.filterwarnings(action, message, category, module, line)
        for name in {one[2] for _, one in self._waiting_filters} - before:
            if (home := name.partition(":")[0]) not in sys.modules:
                self._after_import(home, self._restore_waiting_filters)

    def _restore_waiting_filters(self) -> None:
        self._restore_warnings(warnings, self._capture_warnings(warnings))


def _packed(warning_filter: Any) -> Any:
    action, message, category, module, line = warning_filter
    return action, _pattern(message), _name_of(category), _pattern(module), line


def _pattern(matcher: Any) -> str:
    return str(getattr(matcher, "pattern", matcher) or "")


def _name_of(category: Any) -> str:
    module, name = getattr(category, "__module__", ""), getattr(category, "__qualname__", "")
    return name if module == "builtins" else f"{module}:{name}"


def _category(name: str) -> Any:
    home, _, qualname = name.rpartition(":")
    found: Any = sys.modules.get(home or "builtins")
    for part in qualname.split("."):
        found = getattr(found, part, None)
    return found
