"""Loads a cell's class in a fork as soon as it is saved, if a library has had a hand in making it.

Such a library may keep state of its own about the class, as an ORM does, and the pickle may then
never load. A resume can say so at once only if that is already known.
"""

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

from rlm_namespace.errors import describe
from rlm_namespace.installed import is_library
from rlm_namespace.loading import PartialLoadError, load
from rlm_namespace.pickle_context import PickleContext
from rlm_namespace.records import Group

_LARGEST = 4 << 20


class Trials:
    def __init__(self, pickling: PickleContext) -> None:
        self._pickling = pickling
        self._reasons: dict[tuple[tuple[str, bytes], ...], dict[str, str]] = {}

    def with_failures_named(self, group: Group, values: Mapping[str, Any]) -> Group:
        if not group.python or any(binding.size > _LARGEST for binding in group.bindings):
            return group
        doubtful = (one for one in group.bindings if _has_a_library_base(values.get(one.name)))
        if not (key := tuple((one.name, one.digest) for one in doubtful)):
            return group
        if key not in self._reasons:
            found = self._pickling.guard.apart(partial(self._try, group), self._pickling.blobs)
            self._reasons[key] = found or {}
        reasons = {name: f"it fails to load: {why}" for name, why in self._reasons[key].items()}
        bindings = (
            one._replace(lost=reasons[one.name], whole=True) if one.name in reasons else one
            for one in group.bindings
        )
        return group._replace(bindings=tuple(bindings))

    def _try(self, group: Group) -> dict[str, str]:
        try:
            load(group, self._pickling.blobs, self._pickling.globals, {})
        except PartialLoadError as error:
            reasons = error.reasons
        except Exception as error:
            reasons = dict.fromkeys(group.names, describe(error))
        else:
            return {}
        # The fork may write nothing, which proves nothing.
        return {} if any("PermissionError" in why for why in reasons.values()) else reasons


def _has_a_library_base(value: Any) -> bool:
    if not issubclass(type(value), type) or value.__module__ != "__main__":
        return False
    homes = {str(base.__module__) for base in (*value.__mro__, type(value))}
    return any(is_library(h) and h.partition(".")[0] not in sys.stdlib_module_names for h in homes)
