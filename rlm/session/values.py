"""Passes objects between the caller's own process and a session's store."""

import difflib
import keyword
import unicodedata
from collections.abc import Mapping
from typing import Any

from rlm.session.reader import Reader
from rlm.session.writer import Writer
from rlm_namespace.blobs import Blobs
from rlm_namespace.errors import LostValueError, UsageError
from rlm_namespace.records import Group, groups_in


def variable_name(name: str) -> str:
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
        raise UsageError(f"{name!r} is not a variable name")
    if name == "rlm":
        raise UsageError("`rlm` is the session's handle; choose another name")
    return unicodedata.normalize("NFKC", name)  # As the compiler does.


def fetch(store: Reader, name: str, *, signed: bool) -> Any:
    from rlm_namespace.loading import load_alone

    name, state = variable_name(name), store.state(signed=signed)
    groups = list(groups_in(state.records))
    names = [held for group in groups for held in group.names]
    if name in names:
        return load_alone(name, groups, Blobs(store.root.chunks, store.folder))
    if any(name in held for held in state.damaged.values()):
        raise LostValueError(f"{name} cannot be loaded: its record is damaged")
    hint = "".join(
        f"; did you mean {close}?" for close in difflib.get_close_matches(name, names, 1)
    )
    raise KeyError(f"session {store.name!r} has no variable {name!r}{hint}")


def pickled(store: Writer, values: Mapping[str, Any]) -> list[Group]:
    from rlm_namespace.draft import Workshop
    from rlm_namespace.grouping import export

    named = {variable_name(name): value for name, value in values.items()}
    groups = export(Workshop({}, store.empty_outbox()), named)
    for binding in (binding for group in groups for binding in group.bindings):
        if binding.lost:
            raise UsageError(f"{binding.name} cannot be handed to a kernel: {binding.lost}")
    return groups
