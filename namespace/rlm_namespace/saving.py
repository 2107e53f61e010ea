"""One save: which names are pickled, beginning with those that the cells may have changed."""

import sys
from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from rlm_namespace.blobs import SMALL
from rlm_namespace.classes import ClassRecords
from rlm_namespace.draft import Slot
from rlm_namespace.entries import Entries, Entry
from rlm_namespace.grouping import Batch, Grouping, Piece, slots_of
from rlm_namespace.pickle_context import PickleContext
from rlm_namespace.trials import Trials

_MANY_NAMES = 64


def other_holders(variables: dict[str, Any], names: Iterable[str]) -> dict[int, int]:
    """By each value's `id`, how many references it has besides these names."""
    counts = {n: (id(variables.get(n)), sys.getrefcount(variables.get(n)) - 1) for n in names}
    aliases = Counter(key for key, _ in counts.values())
    return {key: count - aliases[key] for key, count in counts.values()}


class Save:
    def __init__(
        self,
        entries: Entries,
        touched: set[Entry],
        read: set[Entry],
        variables: dict[str, Any],
        internal: dict[str, Any],
        rebound: set[str],
    ) -> None:
        self.names: set[str] = set()
        """All that it has pickled."""
        self._entries, self._touched, self._read = entries, touched, read
        self._values = ChainMap(variables, internal)
        self._rebound = rebound

    def run(
        self,
        pickling: PickleContext,
        cell: int,
        classes: ClassRecords,
        trials: Trials,
        holders: Mapping[int, int],
    ) -> None:
        grouping = Grouping(pickling, cell, classes, partial(self._related, holders))
        try:
            saved = grouping.save(self._batches(self._rebound), holders)
        except BaseException:
            pickling.blobs.settle(set(), ())
            raise
        named = partial(trials.with_failures_named, values=self._values)
        saved = [one._replace(group=named(one.group)) for one in saved]
        self.names = {name for one in saved for name in one.group.names}
        # A fork may have taken in more.
        self._touched.update(filter(None, map(self._entries.get, self.names)))
        self._entries.replace(self._touched, saved)

    def _related(self, holders: Mapping[int, int], pieces: list[Piece]) -> list[Batch]:
        """A library can hand a cell an object that belongs to a name which it never reached."""
        classes = {name for piece in pieces for name in piece.needs}
        others = [self._entries.holders.get(key) for piece in pieces for key in piece.firm]
        others += map(self._entries.get, classes)
        if self._read and any(_may_hold_anothers_part(piece, holders) for piece in pieces):
            others += self._read
        before = len(self._touched)
        self._touched.update(filter(None, others))
        return self._batches(classes) if classes or len(self._touched) > before else []

    def _batches(self, more: set[str]) -> list[Batch]:
        """Names are pickled apart, to learn if they still share, unless that would be slow."""
        names = more.union(*(entry.group.names for entry in self._touched)) - self.names
        self.names |= names
        values = {name: self._values[name] for name in sorted(names) if name in self._values}
        large = {
            binding.name: entry
            for entry in self._touched
            for binding in entry.group.bindings
            if binding.size >= SMALL or len(entry.group.bindings) > _MANY_NAMES
            if binding.name not in self._rebound
        }
        batches: dict[object, list[Slot]] = {}
        for slot in slots_of(values):
            together = next(filter(None, map(large.get, slot.names)), None)
            is_a_class = issubclass(type(slot.value), type)
            batches.setdefault(
                slot.names[0] if is_a_class else together or slot.names[0], []
            ).append(slot)
        return [Batch(slots, self._was_alone(slots[0].names[0])) for slots in batches.values()]

    def _was_alone(self, name: str) -> bool:
        entry = self._entries.get(name)
        return not entry or (entry.group.plain and entry.group.slots == 1 and len(entry.shared) < 2)


def _may_hold_anothers_part(piece: Piece, holders: Mapping[int, int]) -> bool:
    """Whatever is in two places has two references."""
    own = {
        key for key in map(id, (slot.value for slot in piece.draft.slots)) if holders.get(key) == 0
    }
    return not piece.draft.plain or bool(piece.firm - own)
