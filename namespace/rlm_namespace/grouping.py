"""Pickles names apart, and then together wherever they turn out to share an object."""

import sys
import threading
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from rlm_namespace import collector, rebuild
from rlm_namespace.draft import SMALL, Draft, Slot, Workshop
from rlm_namespace.errors import StoreError, describe
from rlm_namespace.records import Binding, Group
from rlm_namespace.summary import type_name

_ATTEMPTS = 5
_SAFE_DEPTH = 1000


class Saved(NamedTuple):
    group: Group
    shared: set[int]
    holds: set[int]


class _Piece(NamedTuple):
    draft: Draft
    bindings: list[Binding]
    firm: set[int]
    loose: set[int]


def slots_of(values: Mapping[str, Any]) -> list[Slot]:
    """One slot for each object. Pickle's memo would not tell that two names hold one number."""
    slots: dict[object, Slot] = {}
    for name, value in values.items():
        universal = (
            value is None or type(value) is bool or (type(value) is int and -6 < value < 257)
        )
        slots.setdefault(name if universal else id(value), Slot([], value)).names.append(name)
    return sorted(slots.values(), key=_turn)


def _turn(slot: Slot) -> tuple[list[int], str]:
    """Classes go first, oldest first, so that `__subclasses__` lists them as it did."""
    cls, path = slot.value, []
    if not issubclass(type(cls), type):
        return [1], slot.names[0]
    while cls.__base__ is not None and cls.__base__.__module__ == "__main__":
        path.append(list(map(id, type.__subclasses__(cls.__base__))).index(id(cls)))
        cls = cls.__base__
    return [0, *reversed(path)], slot.names[0]


@contextmanager
def _pickling_conditions() -> Iterator[bool]:
    """Yields whether only the pickler for deep nesting is safe.

    Under a limit that the user has raised, deep nesting would overflow the C stack. But the limit
    is the whole process's, and lowering it would break a thread that is deep in the user's code.
    """
    limit = sys.getrecursionlimit()
    must_stay = limit > _SAFE_DEPTH and _a_thread_runs_cell_code()
    sys.setrecursionlimit(limit if must_stay else _SAFE_DEPTH)
    try:
        with collector.Paused():
            yield must_stay
    finally:
        sys.setrecursionlimit(limit)


def _a_thread_runs_cell_code() -> bool:
    cells, own = vars(sys.modules["__main__"]), threading.get_ident()
    others = (frame for thread, frame in sys._current_frames().items() if thread != own)
    return any(f.f_globals is cells for top in others for f, _ in traceback.walk_stack(top))


class Grouping:
    def __init__(self, shop: Workshop, cell: int) -> None:
        self._shop = shop
        self._cell = cell
        self._pieces: list[_Piece] = []
        self._drafts: list[Draft] = []
        self._deep = False

    @classmethod
    @contextmanager
    def start(cls, shop: Workshop, cell: int) -> Iterator["Grouping"]:
        grouping = cls(shop, cell)
        try:
            with _pickling_conditions() as grouping._deep:
                yield grouping
        finally:
            for draft in grouping._drafts:
                draft.close()

    def add(self, batches: Iterable[Sequence[Slot]]) -> list[set[int]]:
        """Pickle each batch apart, and return the ids of what each may share with others."""
        # All are pickled first: what one only refers to weakly, its memo then holds and so counts.
        drafts = list(map(self._draft, batches))
        pieces = [_Piece(draft, draft.bindings(), *draft.sharing()) for draft in drafts]
        self._pieces += pieces
        return [piece.firm for piece in pieces]

    def groups(self) -> Iterator[Saved]:
        for pieces in self._connected():
            # The largest pickle goes on, with its memo, so that it is not made twice.
            pieces.sort(
                key=lambda piece: (-(piece.draft.size // SMALL), _turn(piece.draft.slots[0]))
            )
            first, *others = (piece.draft for piece in pieces)
            draft = self._extend(first, [slot for other in others for slot in other.slots])
            for piece in pieces:
                draft.uses |= piece.draft.uses
            group = draft.finish([binding for piece in pieces for binding in piece.bindings])
            yield Saved(group, set().union(*(piece.firm for piece in pieces)), draft.holds)

    def _connected(self) -> Iterable[list[_Piece]]:
        leader = list(range(len(self._pieces)))

        def find(index: int) -> int:
            while leader[index] != index:
                leader[index] = leader[leader[index]]
                index = leader[index]
            return index

        # A slight value counts only where it has a name of its own.
        named = {id(slot.value) for piece in self._pieces for slot in piece.draft.slots}
        first_holder: dict[int, int] = {}
        for index, piece in enumerate(self._pieces):
            for key in piece.firm | (piece.loose & named):
                if (other := first_holder.setdefault(key, index)) != index:
                    leader[find(other)] = find(index)
        sets: dict[int, list[_Piece]] = {}
        for index, piece in enumerate(self._pieces):
            sets.setdefault(find(index), []).append(piece)
        return sets.values()

    def _extend(self, draft: Draft, slots: list[Slot]) -> Draft:
        everything = draft.slots + slots
        try:
            for slot in slots:
                draft.add(slot)
        except StoreError:
            raise
        except Exception:
            return self._draft(everything)
        return draft

    def _draft(self, slots: Sequence[Slot]) -> Draft:
        """Pickle the slots. One that cannot be pickled at all is replaced by a placeholder."""
        slots = list(slots)
        deep = self._deep
        races = 0
        while True:
            draft = Draft(self._shop, self._cell, deep=deep)
            self._drafts.append(draft)
            try:
                for slot in slots:
                    draft.add(slot)
            except StoreError:
                raise
            except Exception as error:
                index = len(draft.slots) - 1
                draft.close()
                if isinstance(error, RecursionError) and not deep:
                    deep = True
                elif type(error) is not RuntimeError or "during iteration" not in str(error):
                    slots[index] = self._placeholder(slots[index], error)
                elif (races := races + 1) == _ATTEMPTS:
                    names = ", ".join(slots[index].names)
                    raise StoreError(f"a running thread keeps changing {names}") from None
            else:
                return draft

    def _placeholder(self, slot: Slot, error: Exception) -> Slot:
        what = f"{type_name(type(slot.value))} ({describe(error)})"
        what = self._shop.losses.describe(slot.value, what, self._cell)
        return Slot(slot.names, rebuild.Lost(what))


def export(shop: Workshop, values: Mapping[str, Any], cell: int = 0) -> list[Group]:
    """Pickle values for another namespace. Functions take their globals along."""
    elsewhere = Workshop({}, shop.blobs, shop.guard, shop.losses, shop.singletons)
    with Grouping.start(elsewhere, cell) as grouping:
        grouping.add([slot] for slot in slots_of(values))
        return [saved.group for saved in grouping.groups()]
