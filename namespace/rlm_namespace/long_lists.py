"""Pickles a long list or dict of built-in data a batch at a time, each with a memo of its own.

A memo of a million objects misses the processor's cache at every step, so this is four times as
fast. It is right only if no batch shares a mutable object with anything, which each one checks.
"""

import io
import pickle
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NoReturn

from rlm_namespace import picklers
from rlm_namespace.immutable import significant

LONG = 4096
_ITEMS = 1000
# Protocol 3 numbers its memo's entries itself, so each batch can use the same numbers again.
_PROTOCOL = 3
_START = {cls: pickle.dumps(cls(), _PROTOCOL)[:-1] for cls in (list, dict)}
_DATA = (list, dict, tuple, str, bytes)
"""All that a batch can hold. A pickler has parts of its own too."""


class _NotBuiltIn(Exception):
    pass


def _refuse(value: object) -> NoReturn:
    raise _NotBuiltIn


def suits(value: Any) -> bool:
    return (type(value) is list or type(value) is dict) and len(value) >= LONG


def dump(value: Any, write: Callable[[bytes], object]) -> bool:
    """Write one ordinary pickle. Returns false, with a part written, if `value` is not a tree."""
    cls, size = type(value), len(value)
    write(_START[cls])
    for batch in _batches(value):
        pickler = picklers.Fast(stream := io.BytesIO(), _PROTOCOL)
        pickler.reduce_with(_refuse)
        try:
            pickler.dump(batch)
        except (_NotBuiltIn, RecursionError):
            return False
        batch.clear()  # Its references would count as another holder's.
        held = significant(picklers.widely_held(pickler))
        if any(type(one) in _DATA and one is not batch for one in held):
            return False
        write(stream.getvalue()[len(_START[cls]) : -len(pickle.STOP)])
    write(pickle.STOP)
    return len(value) == size  # Or a thread has moved its items between two batches.


def _batches(value: Any) -> Iterator[Any]:
    if type(value) is list:
        return (value[start : start + _ITEMS] for start in range(0, len(value), _ITEMS))
    items = iter(value.items())
    return iter(lambda: dict(islice(items, _ITEMS)), {})
