"""State that cells change outside their variables. Only differences from a fresh start are kept."""

import builtins
import contextlib
import decimal
import os
import random
import sys
import time
import warnings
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
        self._inherited_filters = set(warnings.filters)
        # In the order of restoring. A capture that returns `None` has nothing new to say.
        self._aspects: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
            "cwd": (self._capture_cwd, lambda folder: os.chdir(self._home / folder)),
            "path": (self._capture_path, _restore_path),
            "environment": (self._capture_environment, self._restore_environment),
            "imports": (self.imports.capture, self.imports.restore),
            "random": (random.getstate, random.setstate),
            "numpy.random": (_capture_numpy_random, _restore_numpy_random),
            "numpy.printing": (_capture_numpy_printing, _restore_numpy_printing),
            "numpy.errors": (_capture_numpy_errors, _restore_numpy_errors),
            "umask": (_capture_umask, os.umask),
            "pandas": (_capture_pandas_options, _restore_pandas_options),
            "warnings": (self._capture_warnings, _restore_warnings),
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

    def _capture_warnings(self) -> Any:
        return [
            (action, _pattern(message), category.__name__, _pattern(module), line)
            for one in warnings.filters
            for action, message, category, module, line in [one]
            if isinstance(category, type) and category.__module__ == "builtins"
            if one not in self._inherited_filters
        ]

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


def _capture_numpy_random() -> Any:
    get_state = getattr(sys.modules.get("numpy.random"), "get_state", None)
    state = get_state and get_state(legacy=False)
    if not state or state["bit_generator"] != "MT19937":
        return None
    inner = state["state"]
    return "MT19937", inner["key"].tolist(), inner["pos"], state["has_gauss"], state["gauss"]


def _restore_numpy_random(state: Any) -> None:
    after_import("numpy.random", lambda module: module.set_state(state))


def _simple(settings: dict[str, Any]) -> dict[str, Any]:
    """Those that msgpack can hold."""
    return {
        name: value
        for name, value in settings.items()
        if value is None
        or type(value) in (bool, float, str)
        or (type(value) is int and abs(value) < 1 << 63)
    }


def _capture_numpy_printing() -> Any:
    get_options = getattr(sys.modules.get("numpy"), "get_printoptions", None)
    return get_options and _simple(get_options())


def _restore_numpy_printing(state: Any) -> None:
    options = {name: value for name, value in state.items() if value is not None}
    after_import("numpy", lambda numpy: numpy.set_printoptions(**options))


def _capture_numpy_errors() -> Any:
    return getattr(sys.modules.get("numpy"), "geterr", lambda: None)()


def _restore_numpy_errors(state: Any) -> None:
    after_import("numpy", lambda numpy: numpy.seterr(**state))


def _capture_umask() -> int:
    # It can only be read by setting it. A thread that makes a file just now errs on the safe side.
    os.umask(mask := os.umask(0o077))
    return mask


def _capture_pandas_options() -> Any:
    # The public `get_option` searches by regular expression, and warns of deprecated names.
    config = getattr(sys.modules.get("pandas._config.config"), "__dict__", {})
    if not hasattr(sys.modules.get("pandas"), "test") or "_global_config" not in config:
        return None
    changed = {}
    for name, option in config["_registered_options"].items():
        value = config["_global_config"]
        for part in name.split("."):
            value = value[part]
        if value is not option.defval:
            changed[name] = value
    return _simple(changed)


def _restore_pandas_options(state: Any) -> None:
    def apply(pandas: Any) -> None:
        for name, value in state.items():
            # Another version of pandas may not know it, which is no reason to fail the import.
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                pandas.set_option(name, value)

    after_import("pandas", apply)


def _pattern(matcher: Any) -> str:
    return str(getattr(matcher, "pattern", matcher) or "")


def _restore_warnings(state: Any) -> None:
    for action, message, category, module, line in reversed(state):
        warnings.filterwarnings(action, message, getattr(builtins, category), module, line)


def _capture_decimal() -> Any:
    context = decimal.getcontext()
    return context.prec, context.rounding


def _restore_decimal(state: Any) -> None:
    context = decimal.getcontext()
    context.prec, context.rounding = state
