"""A running namespace: loads what a cell can reach, and afterwards saves what it may have changed.

The globals stay a plain dict that nothing hooks. Objects are tracked by id alone, so that this
class never keeps a deleted value alive.
"""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import compress
from operator import ne
from typing import Any

from rlm_namespace import collector, rebuild
from rlm_namespace.draft import SMALL, Slot, Workshop
from rlm_namespace.errors import describe
from rlm_namespace.grouping import Grouping, Saved, slots_of
from rlm_namespace.loading import PartialLoadError, load, load_eager
from rlm_namespace.process import ProcessState
from rlm_namespace.reach import EVERYTHING
from rlm_namespace.records import Binding, Delta, Group, Records, groups_in, pack

_NEVER_SAVED = {
    *("__builtins__", "__doc__", "__warningregistry__", "rlm"),
    *("_exit_code", "__nonzero__"),  # Left by `!cmd` and `%run`.
}
_MANY_NAMES = 64


@dataclass(eq=False, slots=True)
class _Entry:
    group: Group
    loaded: bool = False
    shared: set[int] = field(default_factory=set)
    holds: set[int] = field(default_factory=set)


class Namespace:
    def __init__(
        self,
        shop: Workshop,
        loading: Callable[[Group], AbstractContextManager[object]] = lambda group: nullcontext(),
    ) -> None:
        self.shop = shop
        self.failures: dict[str, str] = {}
        """Names that could not be loaded, and why. Their bytes are kept."""
        self._globals = shop.globals
        self._loading = loading
        self._process = ProcessState()
        self._lock = threading.RLock()
        self._entries: dict[str, _Entry] = {}
        self._holders: dict[int, _Entry] = {}
        self._touched: set[_Entry] = set()
        self._ids = {name: id(value) for name, value in self._globals.items()}
        self._unsent: Delta = {}
        self._unconfirmed: Delta = {}

    def restore(self, records: Records) -> list[str]:
        """Take up a stored state. Only small plain data is loaded now. Returns notices."""
        notices = self._process.restore(records)
        with collector.Paused():
            for group in groups_in(records):
                entry = self._enter(group)
                if group.eager:
                    self._load_eagerly(entry)
        return notices

    def _load_eagerly(self, entry: _Entry) -> None:
        try:
            values = load_eager(entry.group, self._globals)
        except Exception:
            self._load(entry, set())  # It salvages, and says what is wrong.
            return
        entry.loaded = True
        for name, value in values.items():
            self._place(name, value)

    def bindings(self) -> Iterator[tuple[Binding, bool]]:
        """Each saved name, and whether it is loaded."""
        for entry in set(self._entries.values()):
            yield from ((binding, entry.loaded) for binding in entry.group.bindings)

    def unsaved(self) -> set[str]:
        """Names that were bound, rebound or deleted since the last save."""
        now = self._globals.copy()
        names = set(compress(now, map(ne, map(id, now.values()), map(self._ids.get, now))))
        if len(now) - len(names - self._ids.keys()) != len(self._ids):
            names |= self._ids.keys() - now.keys()
        return {name for name in names - _NEVER_SAVED if type(name) is str}

    def reach(self, names: Iterable[str]) -> None:
        """Load these names and all that their code can get at, and count them as changed."""
        with self._lock:
            wanted = set(names)
            entries = self._closure(wanted)
            failed = [e for e in entries if not e.loaded and not self._load(e, set())]
            # Where groups need each other, the first may have failed for want of the second.
            for entry in failed:
                self._load(entry, wanted)
            self._touched.update(entry for entry in entries if entry.loaded)

    def _closure(self, names: set[str]) -> list[_Entry]:
        """Adds to `names` all that they reach. What a group uses is listed before that group.

        Loading runs hooks such as `__setstate__`, and those need their globals.
        """
        order: list[_Entry] = []
        seen: set[_Entry] = set()

        def named(some: Collection[str]) -> list[_Entry]:
            return [self._entries[name] for name in sorted(some) if name in self._entries]

        def visit(roots: list[_Entry]) -> None:
            stack = [(entry, False) for entry in reversed(roots)]
            while stack:
                entry, ready = stack.pop()
                if ready:
                    order.append(entry)
                elif entry not in seen:
                    seen.add(entry)
                    names.update(entry.group.uses)
                    held = filter(None, map(self._holders.get, entry.holds))
                    stack.append((entry, True))
                    stack += [(other, False) for other in (*named(entry.group.uses), *held)]

        visit(named(names))
        if EVERYTHING in names:
            visit(list(self._entries.values()))
        return order

    def touch_all(self) -> None:
        """Count every loaded value as changed: a library may hold a callback that changed one."""
        self._touched.update(entry for entry in self._entries.values() if entry.loaded)

    def is_deferred(self, name: str) -> bool:
        entry = self._entries.get(name)
        return entry is not None and not entry.loaded and name not in self._globals

    def __contains__(self, name: str) -> bool:
        return name in self._globals or self.is_deferred(name)

    def forget(self, name: str) -> None:
        """Remove a name without loading it."""
        with self._lock:
            self._globals.pop(name, None)
            self._release(name)

    def bind(self, group: Group) -> None:
        """Take in values that were pickled elsewhere, and are already committed."""
        with self._lock:
            for name in group.names:
                self.forget(name)
            self._enter(group)
            self._unsent[group.key] = pack(group)

    def save(self, cell: int, *, retry: bool = False) -> Delta:
        """The records that changed. With `retry`, the last ones were not committed either."""
        with self._lock, self.shop.guard.watching():
            if retry:
                self.shop.blobs.distrust()
                self.touch_all()
                self._unsent = self._unconfirmed | self._unsent
            rebound = self.unsaved()
            for name in rebound:
                if (entry := self._entries.get(name)) and entry.loaded:
                    self._touched.add(entry)
                else:
                    self._release(name)
            if self._touched or rebound:
                self._save_values(cell, rebound)
            self._unconfirmed = self._unsent | self._process.changes()
            self._unsent = {}
            return self._unconfirmed

    def _save_values(self, cell: int, rebound: set[str]) -> None:
        now = self._globals.copy()
        names = rebound.union(*(entry.group.names for entry in self._touched))
        try:
            with Grouping.start(self.shop, cell) as grouping:
                while names:
                    values = {name: now[name] for name in sorted(names) if name in now}
                    shared = grouping.add(self._batches(slots_of(values), rebound))
                    # A library can hand a cell an object that belongs to a name it never reached.
                    others = {e for ids in shared for e in map(self._holders.get, ids) if e}
                    names = {name for e in others - self._touched for name in e.group.names}
                    self._touched |= others
                saved = list(grouping.groups())
        except BaseException:
            self.shop.blobs.settle(set(), ())
            raise
        self._replace_touched(saved)
        for name in rebound - now.keys():
            self._ids.pop(name, None)
        self._ids.update((name, id(now[name])) for one in saved for name in one.group.names)

    def _batches(self, slots: list[Slot], rebound: set[str]) -> Iterable[list[Slot]]:
        """Names are pickled apart, to learn if they still share, unless that would be slow."""
        batches: dict[object, list[Slot]] = {}
        large = {
            binding.name: entry
            for entry in self._touched
            for binding in entry.group.bindings
            if binding.size >= SMALL or len(entry.group.bindings) > _MANY_NAMES
            if binding.name not in rebound
        }
        for slot in slots:
            together = next(filter(None, map(large.get, slot.names)), slot.names[0])
            batches.setdefault(together, []).append(slot)
        return batches.values()

    def _replace_touched(self, saved: list[Saved]) -> None:
        old = {entry.group.key: entry.group for entry in self._touched}
        before = {binding.name: binding for group in old.values() for binding in group.bindings}
        for entry in self._touched:
            for key in entry.shared:
                self._holders.pop(key, None)
        for name in before:
            del self._entries[name]
        self._touched = set()

        removed = set(old)
        for group, shared, holds in saved:
            bindings = tuple(_dated(new, before.get(new.name)) for new in group.bindings)
            group = group._replace(bindings=bindings)
            entry = self._enter(group)
            entry.loaded, entry.shared, entry.holds = True, shared, holds
            self._holders.update(dict.fromkeys(shared, entry))
            removed.discard(group.key)
            if old.get(group.key) != group:
                self._unsent[group.key] = pack(group)
        self._unsent.update(dict.fromkeys(removed))
        self.shop.blobs.settle(
            kept={address for one in saved for address in one.group.chunks()},
            dropped=(address for group in old.values() for address in group.chunks()),
        )

    def _enter(self, group: Group) -> _Entry:
        entry = _Entry(group)
        self._entries.update(dict.fromkeys(group.names, entry))
        return entry

    def _release(self, name: str) -> None:
        """Take a name out of its group, whose stored bytes stay as they are."""
        self._ids.pop(name, None)
        self.failures.pop(name, None)
        if (entry := self._entries.pop(name, None)) is None:
            return
        self._unsent[entry.group.key] = None
        entry.group = entry.group.without({name})
        if entry.group.bindings:
            self._unsent[entry.group.key] = pack(entry.group)
            return
        self._touched.discard(entry)
        self.shop.blobs.settle(set(), entry.group.chunks())
        for key in entry.shared:
            self._holders.pop(key, None)

    def _load(self, entry: _Entry, wanted: set[str]) -> bool:
        """Returns whether any value came of it."""
        group = entry.group
        values: dict[str, Any] = {}
        reasons: dict[str, str] = {}
        try:
            with self._loading(group):
                importer = self._process.imports.import_module
                values = load(group, self.shop.blobs, self._globals, importer)
            entry.loaded = True
        except PartialLoadError as error:
            reasons = error.reasons
            # The sound values leave the group for good, so they wait until one is needed.
            if EVERYTHING in wanted or wanted & error.values.keys():
                values = error.values
        except (Exception, SystemExit) as error:
            reasons = dict.fromkeys(group.names, describe(error))
        for binding in group.bindings:
            name = binding.name
            if name in reasons:
                self.failures[name] = reasons[name]
                what = f"{name} from cell {binding.cell} cannot be loaded: {reasons[name]}"
                self._place(name, rebuild.Lost(what))
            elif name in values:
                self.failures.pop(name, None)
                self._place(name, values[name])
                if not entry.loaded:
                    self._release(name)
        return bool(values)

    def _place(self, name: str, value: Any) -> None:
        # What the running cell has already bound wins over what was stored.
        if name not in self._globals or id(self._globals[name]) == self._ids.get(name):
            self._globals[name] = value
            self._ids[name] = id(value)


def _dated(new: Binding, old: Binding | None) -> Binding:
    """A value that was only read keeps the number of the cell that last changed it."""
    return new._replace(cell=old.cell) if old and old.digest == new.digest else new
