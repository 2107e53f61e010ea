"""The types that are known never to change. Any other object may be shared, and then changed.

A hash of its own proves nothing: a tensor has one.
"""

import enum
import sys
from typing import Any

from rlm_namespace.reducers.singletons import is_library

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


def is_immutable(cls: Any) -> bool:
    module = str(cls.__module__)
    if cls.__hash__ is None or cls.__hash__ is object.__hash__ or not is_library(module):
        return False
    if f"{module}.".startswith(_PREFIXES) or issubclass(cls, enum.Enum):
        return True
    return any(
        issubclass(cls, getattr(sys.modules.get(home), name, ()))
        for home, names in _BASES.items()
        if home.partition(".")[0] == module.partition(".")[0]
        for name in names
    )
