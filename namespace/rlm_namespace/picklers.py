"""The two picklers: C's, and one for nesting too deep for a stack."""

import gc
import io
import pickle
import sys
import threading
import types
from collections.abc import Callable
from contextvars import copy_context
from itertools import compress, repeat
from operator import lt
from typing import Any, ClassVar

_LEVELS_PER_THREAD = 120
_MAX_LEVELS = 500_000
_ATOMS = {id(cls) for cls in (type(None), bool, int, float, str, bytes)}
_NATIVE = _ATOMS | {id(cls) for cls in (list, tuple, dict, set, frozenset, bytearray)}
_NATIVE.add(id(pickle.PickleBuffer))
_PYTHON: Any = pickle._Pickler


class Fast(pickle.Pickler):
    def reduce_with(self, reduce: Callable[[Any], Any]) -> None:
        vars(self)["reducer_override"] = reduce


class Deep(pickle._Pickler):
    """Moves to a new thread, and so a new stack, before it would overflow the one it is on.

    Raising the recursion limit is no cure: it crashes Python 3.11 and is ignored by 3.12's C code.
    """

    memo: dict[int, Any]
    _level = 0
    # Importing dill puts its own savers into the table that this class would inherit.
    dispatch: ClassVar[Any] = _PYTHON.dispatch | {
        dict: _PYTHON.save_dict,
        type: _PYTHON.save_type,
        types.FunctionType: _PYTHON.save_global,
    }

    def reduce_with(self, reduce: Callable[[Any], Any]) -> None:
        # Unlike C's pickler, this one would ask about lists and strings too.
        vars(self)["reducer_override"] = lambda value: (
            NotImplemented if id(type(value)) in _NATIVE else reduce(value)
        )

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        self._level += 1
        try:
            if self._level > _MAX_LEVELS:
                raise pickle.PicklingError(f"it is nested more than {_MAX_LEVELS:,} levels deep")
            if self._level % _LEVELS_PER_THREAD or id(type(obj)) in _ATOMS or id(obj) in self.memo:
                _PYTHON.save(self, obj)
            else:
                _on_new_stack(lambda: _PYTHON.save(self, obj))
        finally:
            self._level -= 1


def _on_new_stack(work: Callable[[], None]) -> None:
    errors = []

    def run() -> None:
        try:
            work()
        except BaseException as error:
            errors.append(error.with_traceback(None))

    thread = threading.Thread(target=copy_context().run, args=(run,))
    thread.start()
    thread.join()
    if errors:
        raise errors.pop()


def memoised(pickler: Any) -> list[Any]:
    if isinstance(pickler, Fast) and _MEMO_IS_TRAVERSED:
        return gc.get_referents(pickler)  # Fifteen times as fast as copying the memo.
    return [entry[1] for entry in pickler.memo.copy().values()]


def widely_held(pickler: Any) -> list[Any]:
    """The pickled objects that more than one thing refers to. Only those can be shared."""
    objects = memoised(pickler)
    # Counted beforehand, because `compress` holds each item while it asks about it.
    counts = list(map(sys.getrefcount, objects))
    return list(compress(objects, map(lt, repeat(_HELD_ONCE), counts)))


def _calibrate() -> tuple[bool, int]:
    """Whether this Python shows gc the memo (3.11.2 does not), and a once-held object's count."""
    pickler, holder = Fast(io.BytesIO()), [[0]]
    pickler.dump(holder)
    traversed = id(holder) in map(id, gc.get_referents(pickler))
    objects = [holder[0]]
    return traversed, next(map(sys.getrefcount, objects))


_MEMO_IS_TRAVERSED, _HELD_ONCE = _calibrate()
