"""A cell's way to the host."""

from collections.abc import Mapping
from typing import Any, Protocol

from rlm_namespace.live import Namespace
from rlm_subagents.bundle import Packer

OUTBOX = "parcels"


class Runtime(Protocol):
    namespace: Namespace

    def call(self, path: str, /, *args: Any) -> Any: ...


class CellPort:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        blobs = runtime.namespace.pickling.blobs
        self._packer = Packer(
            blobs.store, blobs.outbox.with_name(OUTBOX), reach=runtime.namespace.reach
        )
        self.load = self._packer.load

    def call(self, method: str, /, *args: Any) -> Any:
        return self._runtime.call(f"rlm._{method}", *args)

    def hand_over(self, values: Mapping[str, Any], method: str, /, *args: Any) -> Any:
        return self._packer.send(values, lambda records: self.call(method, *args, records))
