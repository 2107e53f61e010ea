"""The types that are known never to change. Any other object may be shared, and then changed.

A hash of its own proves nothing: a tensor has one.
"""

import enum
import sys
import types
from typing import Any

from rlm_namespace.installed import is_library

SHORT = 1024
_MODULES = (
    *("builtins", "datetime", "decimal", "fractions", "ipaddress", "pathlib", "re", "types"),
    *("typing", "uuid", "weakref", "zoneinfo", "dateutil.tz", "pytz", "annotated_types"),
    *("numpy.dtypes", "pandas._libs", "polars.datatypes", "sympy"),
)
_BASES = {
    "numpy": ("dtype", "number", "bool_", "character", "datetime64"),
    "pandas.api.extensions": ("ExtensionDtype",),
    "pandas": ("Timestamp", "Timedelta", "Period", "Interval"),
    "pyarrow": ("DataType",),
    "torch": ("dtype", "device", "Size"),
}
_PREFIXES = tuple(f"{module}." for module in _MODULES)


def member(cls: type, name: str) -> Any:
    """As `getattr`, or `None`, without running a descriptor: a mock's would make another mock."""
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)


def is_immutable(cls: Any) -> bool:
    module, hashing = str(cls.__module__), member(cls, "__hash__")
    if hashing is None or hashing is object.__hash__ or not is_library(module):
        return False
    if f"{module}.".startswith(_PREFIXES) or issubclass(cls, enum.Enum):
        return True
    return any(
        issubclass(cls, getattr(sys.modules.get(home), name, ()))
        for home, names in _BASES.items()
        if home.partition(".")[0] == module.partition(".")[0]
        for name in names
    )


def significant(values: list[Any]) -> list[Any]:
    """Those whose identity is worth keeping wherever they are held.

    The rest are short strings and other small immutable values. Being shared by half the process,
    they would tie all names into one group.
    """
    # Strings are the bulk, and are set aside without a call for each.
    return [v for v in values if (type(v) is not str or len(v) >= SHORT) and not is_slight(v)]


def is_slight(value: Any) -> bool:
    cls: Any = type(value)
    if cls is list or cls is dict:
        return False
    if cls is str or cls is bytes:
        return len(value) < SHORT
    if cls is tuple or cls is frozenset:
        return len(value) <= 8 and all(map(_is_constant, value))
    if cls in (types.NoneType, types.MethodDescriptorType, types.WrapperDescriptorType):
        return True
    return is_immutable(cls)


def _is_constant(value: Any) -> bool:
    cls = type(value)
    return value is None or cls is int or cls is bool or (cls is str and len(value) < SHORT)
