"""What every save in one process shares."""

import types
import weakref
from dataclasses import dataclass, field
from typing import Any

from rlm_namespace.blobs import Blobs
from rlm_namespace.guard import Guard
from rlm_namespace.losses import Losses
from rlm_namespace.reducers.singletons import Singletons


@dataclass
class PickleContext:
    globals: dict[str, Any]
    blobs: Blobs
    guard: Guard = field(default_factory=Guard)
    losses: Losses = field(default_factory=Losses)
    singletons: Singletons = field(default_factory=Singletons)
    unsaved_code: weakref.WeakValueDictionary[int, types.CodeType] = field(
        default_factory=weakref.WeakValueDictionary
    )
    """Of functions that cells made and no pickle holds. While one lives, a library has it."""

    def forget_code(self, keys: set[int]) -> None:
        for key in keys.intersection(self.unsaved_code):
            self.unsaved_code.pop(key, None)
