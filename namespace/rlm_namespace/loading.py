"""Turns a stored group back into objects."""

import gc
import importlib
import pickle
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from rlm_namespace import rebuild
from rlm_namespace.blobs import Blobs
from rlm_namespace.errors import LostValueError, StoreError, describe
from rlm_namespace.reach import EVERYTHING
from rlm_namespace.records import PYTHON, Blob, Group


class _Unpickler(pickle.Unpickler):
    anchors: tuple[object, ...]

    def persistent_load(self, pid: int) -> object:
        return self.anchors[pid]


def load(
    group: Group,
    blobs: Blobs,
    namespace: dict[str, Any],
    import_module: Callable[[str], ModuleType] = importlib.import_module,
) -> dict[str, Any]:
    """The group's values by name. Its functions are bound to `namespace`."""
    if group.python not in ("", PYTHON):
        raise StoreError(f"it holds code for Python {group.python}, and this is Python {PYTHON}")

    def fill(blob: Blob, memory: Any) -> Any:
        blobs.open(blob).readinto(memory)
        return memory

    buffers = (fill(blob, bytearray(blob.size)) for blob in group.buffers)
    unpickler = _Unpickler(blobs.open(group.stream), buffers=buffers)
    unpickler.anchors = rebuild.anchors(namespace)
    token = rebuild.destination.set(
        rebuild.Destination(namespace, import_module, lambda i, into: fill(group.arrays[i], into))
    )
    collecting = gc.isenabled()
    gc.disable()  # Nothing that is being made is garbage, and looking costs half the time.
    try:
        values = [unpickler.load() for _ in range(group.slots)]
    finally:
        rebuild.destination.reset(token)
        if collecting:
            gc.enable()
    return {binding.name: values[binding.slot] for binding in group.bindings}


def load_alone(name: str, groups: Iterable[Group], blobs: Blobs) -> Any:
    """One value outside any kernel, with the globals that its functions need."""
    owners = {held: group for group in groups for held in group.names}
    namespace: dict[str, Any] = {"__name__": "__main__", rebuild.AWAITABLE: lambda call: call}
    wanted, seen = [name], set()
    for current in wanted:
        if (group := owners.get(current)) is None or group.key in seen:
            continue
        seen.add(group.key)
        try:
            namespace |= load(group, blobs, namespace)
        except Exception as error:
            if current == name:
                raise LostValueError(f"{name} cannot be loaded: {describe(error)}") from error
            namespace |= dict.fromkeys(group.names, rebuild.Lost(describe(error)))
        if group.python:
            wanted += owners if EVERYTHING in group.uses else group.uses
    if type(value := namespace[name]) is rebuild.Lost:
        raise LostValueError(f"{name} could not be saved: {value._rlm_lost}")
    return value
