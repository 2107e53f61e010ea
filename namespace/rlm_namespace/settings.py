"""The settings of Python and of libraries that a resume brings back. To add one, add a row.

A library's come back when it is next imported, so that a resume imports nothing.
"""

import contextlib
import csv
import decimal
import enum
import logging
import os
import random
import socket
import sys
import warnings
from collections.abc import Callable
from typing import Any

from rlm_namespace.imports import after_import

_log = logging.getLogger(__name__)
Setting = tuple[Callable[[], Any], Callable[[Any], object]]
"""A function that captures it as plain data, or `None` for no news; and one that restores it."""
_DECIMAL_FIELDS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")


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


def _capture_decimal() -> Any:
    context = decimal.getcontext()
    traps = sorted(signal.__name__ for signal, is_on in context.traps.items() if is_on)
    return *(getattr(context, name) for name in _DECIMAL_FIELDS), traps


def _restore_decimal(state: Any) -> None:
    """Format 1 has only the first two fields."""
    context = decimal.getcontext()
    for name, value in zip(_DECIMAL_FIELDS, state, strict=False):
        setattr(context, name, value)
    for traps in state[len(_DECIMAL_FIELDS) :]:
        for signal in context.traps:
            context.traps[signal] = signal.__name__ in traps


def _capture_plot_style() -> Any:
    library = getattr(sys.modules.get("matplotlib"), "__dict__", {})
    if "rcParamsOrig" not in library:
        return None
    original = dict(dict.items(library["rcParamsOrig"]))
    return {
        name: _as_in_a_style_file(value)
        for name, value in dict.items(library["rcParams"])
        if value is not original.get(name) and name not in ("backend", "interactive")
    }


def _as_in_a_style_file(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_as_in_a_style_file, value))
    if isinstance(value, enum.Enum):
        return value.name
    return value if _simple({"": value}) else str(value)


def _restore_plot_style(state: Any) -> None:
    def apply(matplotlib: Any) -> None:
        for name, value in state.items():
            try:
                matplotlib.rcParams[name] = value
            except (KeyError, ValueError) as error:
                _log.warning("matplotlib's %s is not restored: %s", name, error)

    after_import("matplotlib", apply)


def _capture_torch_random() -> Any:
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    return generator and bytes(generator.get_state().tolist())


def _restore_torch_random(state: bytes) -> None:
    after_import(
        "torch", lambda torch: torch.set_rng_state(torch.tensor(list(state), dtype=torch.uint8))
    )


SETTINGS: dict[str, Setting] = {
    "random": (random.getstate, random.setstate),
    "numpy.random": (_capture_numpy_random, _restore_numpy_random),
    "numpy.printing": (_capture_numpy_printing, _restore_numpy_printing),
    "numpy.errors": (_capture_numpy_errors, _restore_numpy_errors),
    "torch.random": (_capture_torch_random, _restore_torch_random),
    "umask": (_capture_umask, os.umask),
    "pandas": (_capture_pandas_options, _restore_pandas_options),
    "matplotlib": (_capture_plot_style, _restore_plot_style),
    "decimal": (_capture_decimal, _restore_decimal),
    "recursion limit": (sys.getrecursionlimit, sys.setrecursionlimit),
    "int digits": (sys.get_int_max_str_digits, sys.set_int_max_str_digits),
    "socket timeout": (
        lambda: [socket.getdefaulttimeout()],
        lambda s: socket.setdefaulttimeout(*s),
    ),
    "csv limit": (csv.field_size_limit, csv.field_size_limit),
}
