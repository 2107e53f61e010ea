"""One pickle in the making, and what was learnt about the values on the way."""

import gc
import pickle
import sys
import types
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from xxhash import xxh3_64

from rlm_namespace import picklers, reach, rebuild, reducers
from rlm_namespace.blobs import Blobs, StreamWriter
from rlm_namespace.errors import StoreError, describe
from rlm_namespace.guard import Guard, HookFailure
from rlm_namespace.immutable import is_immutable
from rlm_namespace.losses import Losses, explore
from rlm_namespace.records import PYTHON, Binding, Blob, Group, pack
from rlm_namespace.reducers import instances
from rlm_namespace.reducers.protocol import Reducer
from rlm_namespace.reducers.singletons import SENTINELS, Singletons, is_library
from rlm_namespace.summary import preview, type_name

SMALL = 1 << 18
_SHORT = 1024
_FINDERS = (rebuild.imported, rebuild.module)


@dataclass
class Workshop:
    """What every draft in one process shares."""

    globals: dict[str, Any]
    blobs: Blobs
    guard: Guard = field(default_factory=Guard)
    losses: Losses = field(default_factory=Losses)
    singletons: Singletons = field(default_factory=Singletons)


class Slot(NamedTuple):
    """One object, and the names that are bound to it."""

    names: list[str]
    value: Any


class Draft:
    def __init__(self, shop: Workshop, cell: int, *, deep: bool = False) -> None:
        self._shop = shop
        self._cell = cell
        self.globals = shop.globals
        self.slots: list[Slot] = []
        self.uses: set[str] = set()
        self.holds: set[int] = set()
        """Objects that the unsaved parts, such as a generator's frame, refer to."""
        self.scratch: dict[Any, Any] = {}
        self.has_code = False
        self._plain = True
        self._lost: dict[int, str] = {}
        self._reducers: dict[int, Reducer] = {}
        self._quick: dict[int, Reducer] = {}
        """Those that run none of the user's code, and so cannot fail."""
        self._places = shop.singletons.places
        self._buffers: list[Blob] = []
        self._arrays: list[Blob] = []
        self._stream = StreamWriter(shop.blobs)

        anchors = rebuild.anchors(shop.globals)
        self._borrowed = {id(picklers.Fast), *map(id, anchors)}
        """Objects that are not the user's, and so tie no names together."""
        kind: Any = picklers.Deep if deep else picklers.Fast
        self._pickler: Any = kind(self._stream, 5, buffer_callback=self._store_buffer)
        self._pickler.reduce_with(self._reduce)
        self._pickler.memo = {id(anchor): (i, anchor) for i, anchor in enumerate(anchors)}
        remember = pickle.BINPERSID + pickle.MEMOIZE + pickle.POP
        for index in range(len(anchors)):
            self._stream.write(pickle.BININT1 + bytes([index]) + remember)

    @property
    def size(self) -> int:
        return self._stream.size + sum(blob.size for blob in (*self._buffers, *self._arrays))

    def add(self, slot: Slot) -> None:
        """Append a value. Whatever it shares with earlier ones is written as a reference."""
        self.slots.append(slot)
        self._pickler.dump(slot.value)
        if type(slot.value) is str and len(slot.value) < _SHORT:
            self.uses |= reach.names_in_text(slot.value)  # It may be a query or a formula.

    def bindings(self) -> list[Binding]:
        """Summaries of the names so far. Their slot numbers are settled by `finish`."""
        digest = xxh3_64(self._stream.hash.digest() + pack((self._buffers, self._arrays))).digest()
        lost_parts = "; ".join(list(dict.fromkeys(self._lost.values()))[:3])
        found = []
        for names, value in self.slots:
            whole = id(value) in self._lost
            about = type_name(type(value)), self.size, preview(value), digest, self._cell
            lost = self._lost[id(value)] if whole else lost_parts
            found += [Binding(name, 0, *about, lost, whole) for name in names]
        return found

    def sharing(self) -> tuple[set[int], set[int]]:
        """The ids of objects that another name may hold too: those that matter, and the rest.

        The rest are short strings and other small immutable values. Being shared by half the
        process, they would tie all names into one group.
        """
        firm, loose = set(), set()
        small = self.size < SMALL
        held = picklers.widely_held(self._pickler) + [slot.value for slot in self.slots]
        for value in held:
            if not _is_slight(value):
                firm.add(id(value))
            elif small:
                loose.add(id(value))
        if small and self._holds_globals():
            self.uses.add(reach.EVERYTHING)
        return firm - self._borrowed, loose - self._borrowed

    def finish(self, bindings: Sequence[Binding]) -> Group:
        slot_of = {name: index for index, slot in enumerate(self.slots) for name in slot.names}
        return Group(
            tuple(binding._replace(slot=slot_of[binding.name]) for binding in bindings),
            len(self.slots),
            self._stream.finish(),
            tuple(self._buffers),
            tuple(self._arrays),
            tuple(sorted(self.uses)),
            self._plain,
            PYTHON if self.has_code else "",
        )

    def close(self) -> None:
        """Let go of the user's objects now, so that a later `del` frees them at once."""
        self._pickler = None
        self.slots, self.scratch = [], {}

    def _holds_globals(self) -> bool:
        roots = [slot.value for slot in self.slots]
        memoised = picklers.memoised(self._pickler)
        containers = [c for c in memoised if type(c) in (dict, list)]
        containers = [c for c in containers if id(c) not in self._borrowed]
        return id(self.globals) in map(id, roots + gc.get_referents(*containers))

    # Called by the pickler and the reducers

    def _reduce(self, value: Any) -> Any:
        # This runs for every instance, so the common case comes first and does little.
        if (quick := self._quick.get(id(type(value)))) and id(value) not in self._places:
            return quick(value, self)
        reducer = self._reducers.get(id(type(value))) or self._choose(type(value))
        place = id(value) in self._places and self._shop.singletons.place_of(value)
        if place and (is_library(place[0]) or type(value) in SENTINELS):
            reduction: Any = rebuild.imported, place
        else:
            try:
                reduction = reducer(value, self)
            except (RecursionError, StoreError):
                raise
            except BaseException as error:
                why = str(error) if isinstance(error, HookFailure) else describe(error)
                return self.lose(value, f"{type_name(type(value))} ({why})")
            if place and self.globals is vars(sys.modules["__main__"]):
                reduction = instances.in_its_module(value, place, reduction)
        if type(reduction) is not tuple or reduction[0] in _FINDERS:
            self._borrowed.add(id(value))
        return reduction

    def _choose(self, cls: type) -> Reducer:
        self._plain = False
        self._shop.singletons.refresh()
        reducer = reducers.reducer_for(cls)
        if reducer is instances.own_reduction:
            owners = [base.__module__ for base in instances.hook_owners(cls)]
            if not all(map(is_library, owners)):
                reducer = self._shop.guard.reduce
        if is_library(str(cls.__module__)) and type(cls).__hash__ is not None:
            self._borrowed |= _class_constants(cls)
        self._reducers[id(cls)] = reducer
        if reducer.__name__ in instances.QUICK:
            self._quick[id(cls)] = reducer
        return reducer

    def _store_buffer(self, buffer: pickle.PickleBuffer) -> None:
        self._plain = False
        with buffer.raw() as memory:
            self._buffers.append(self._shop.blobs.put_buffer(memory))

    def store_array(self, memory: memoryview) -> int:
        self._arrays.append(self._shop.blobs.put_buffer(memory))
        return len(self._arrays) - 1

    def lose(self, value: object, what: str) -> Any:
        if type(value) is not rebuild.Lost:
            what = self._shop.losses.describe(value, what, self._cell)
            names, objects = explore(value, self.globals)
            self.uses |= names
            self.holds |= objects
        self._lost[id(value)] = what
        return rebuild.Lost, (what,)


@lru_cache(maxsize=1024)
def _class_constants(cls: type) -> frozenset[int]:
    """Every DataFrame's state includes one list from its class, for example."""
    members = (member for base in cls.__mro__ for member in vars(base).values())
    return frozenset(id(m) for m in members if type(m) in (list, dict, set, tuple))


def _is_constant(value: Any) -> bool:
    cls = type(value)
    return value is None or cls is int or cls is bool or (cls is str and len(value) < _SHORT)


def _is_slight(value: Any) -> bool:
    cls: Any = type(value)
    if cls is list or cls is dict:
        return False
    if cls is str or cls is bytes:
        return len(value) < _SHORT
    if cls is tuple or cls is frozenset:
        return len(value) <= 8 and all(map(_is_constant, value))
    if cls in (types.NoneType, types.MethodDescriptorType, types.WrapperDescriptorType):
        return True
    return is_immutable(cls)
