"""Finds whose memory a tensor or an Arrow buffer uses. Only its address tells."""

import bisect
import ctypes
import sys
from array import array as StandardArray
from collections.abc import Iterable
from typing import Any

from rlm_namespace.reducers.protocol import Context, Span


def borrowed(start: int, size: int, context: Context) -> tuple[Any, int, int] | None:
    """Its owner, offset and size, once `owners_of` has found that."""
    if (owner := context.links.owners.get((start, size))) is not None:
        return owner, start - _span(owner)[0], size
    if size:
        context.borrowers.append((start, size))
    return None


def owners_of(spans: list[Span], objects: Iterable[Any]) -> dict[Span, Any]:
    if not spans:
        return {}
    kinds = getattr(sys.modules.get("numpy"), "ndarray", bytearray), bytearray, StandardArray
    buffers = (one for one in objects if issubclass(type(one), kinds))
    owners = {_span(one): one for one in buffers if getattr(one, "base", None) is None}
    places, found = sorted(owners), {}
    for start, size in spans if places else ():
        place = places[bisect.bisect(places, (start, sys.maxsize)) - 1]
        if place[0] <= start <= sum(place) - size:
            found[start, size] = owners[place]
    return found


def _span(owner: Any) -> Span:
    if hasattr(owner, "__array_interface__"):
        return owner.__array_interface__["data"][0], owner.nbytes
    size = memoryview(owner).nbytes
    return size and ctypes.addressof(ctypes.c_char.from_buffer(owner)), size
