"""Loads a value that hostile code may have stored. A pickle that can name nothing runs nothing."""

import pickle
from collections.abc import Iterable
from typing import Any, NoReturn

from rlm_namespace.blobs import Blobs
from rlm_namespace.errors import LostValueError, UntrustedError, describe
from rlm_namespace.records import Group


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise UntrustedError

    def persistent_load(self, pid: Any) -> None:
        """The anchors are this process's own dicts, which a pickle could write to."""


def load_inert(name: str, groups: Iterable[Group], blobs: Blobs) -> Any:
    group, binding = next((g, b) for g in groups for b in g.bindings if b.name == name)
    try:
        if not group.plain:
            raise UntrustedError
        unpickler = _Unpickler(blobs.open(group.stream))
        return [unpickler.load() for _ in range(binding.slot + 1)][-1]
    except UntrustedError:
        raise UntrustedError(
            f"{name} comes from the sandbox, and holds more than numbers, text, bytes, lists, "
            "tuples, dicts and sets. Loading it could run its code in this process. Convert it in "
            "a cell, or open the session with trust=True."
        ) from None
    except Exception as error:
        raise LostValueError(f"{name} cannot be loaded: {describe(error)}") from error
