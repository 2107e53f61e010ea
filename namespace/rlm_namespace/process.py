"""State that cells change outside their variables. Only differences from a fresh start are kept."""

import decimal
import os
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlm_namespace.imports import Imports, after_import
from rlm_namespace.records import PROCESS_PREFIX, Delta, Records, pack, unpack


class ProcessState:
    def __init__(self) -> None:
        self.imports = Imports()
        self._home = Path.cwd()
        self._inherited_path = list(sys.path)
        self._inherited_environment = dict(os.environ)
        self._environment: tuple[Any, dict[str, str | None]] = None, {}
        # In the order of restoring. A capture that returns `None` has nothing new to say.
        self._aspects: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
            "cwd": (self._capture_cwd, lambda folder: os.chdir(self._home / folder)),
            "path": (self._capture_path, _restore_path),
            "environment": (self._capture_environment, self._restore_environment),
            "imports": (self.imports.capture, self.imports.restore),
            "random": (random.getstate, random.setstate),
            "numpy.random": (_capture_numpy_random, _restore_numpy_random),
            "decimal": (_capture_decimal, _restore_decimal),
            "recursion limit": (sys.getrecursionlimit, sys.setrecursionlimit),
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

    def _restore_environment(self, changes: dict[str, str | None]) -> None:
        self._environment = None, changes
        for name, value in changes.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _restore_path(state: Any) -> None:
    added, removed = state
    sys.path[:] = [entry for entry in sys.path if entry not in removed]
    for index, entry in added:
        sys.path.insert(index, entry)


def _capture_numpy_random() -> Any:
    get_state = getattr(sys.modules.get("numpy.random"), "get_state", None)
    state = get_state and get_state(legacy=False)
    if not state or state["bit_generator"] != "MT19937":
        return None
    inner = state["state"]
    return "MT19937", inner["key"].tolist(), inner["pos"], state["has_gauss"], state["gauss"]


def _restore_numpy_random(state: Any) -> None:
    after_import("numpy.random", lambda module: module.set_state(state))


def _capture_decimal() -> Any:
    context = decimal.getcontext()
    return context.prec, context.rounding


def _restore_decimal(state: Any) -> None:
    context = decimal.getcontext()
    context.prec, context.rounding = state
