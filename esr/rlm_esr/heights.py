"""Keeps the structural relations acyclic, at a cost that does not grow with the graph.

Every entity has a height, and each such relation points downhill. A new one that does so already
cannot close a cycle. Otherwise its target must sink, with all below that is in the way, or its
source must rise. Both are worked out in step and the first to finish is applied, so the cost is
that of the smaller side. A side that would have to move the other end has found a cycle.
"""

import heapq
from collections.abc import Generator, Iterator

from rlm_esr.records import ACYCLIC
from rlm_esr.store import Store

_NEIGHBOURS = f"""
    SELECT id, height FROM relations JOIN entities ON id = {{}}
    WHERE {{}} = ? AND type IN {ACYCLIC} LIMIT ? OFFSET ?
"""
_DOWN, _UP = -1, 1
_NEXT = {_DOWN: _NEIGHBOURS.format("target", "source"), _UP: _NEIGHBOURS.format("source", "target")}
_FIRST_PAGE = 8


def put_above(store: Store, source: str, target: str, ends: dict[str, int]) -> bool:
    """False, with nothing changed, if `target` already leads to `source`. `ends` has heights."""
    if source == target:
        return False
    if ends[source] > ends[target]:
        return True
    rising = _shift(store, source, target, ends, _UP)
    sinking = _shift(store, target, source, ends, _DOWN)
    try:
        while True:
            next(rising)
            next(sinking)
    except StopIteration as finished:
        moves = finished.value
    if moves is None:
        return False
    for entity_id, height in moves.items():
        store.query("UPDATE entities SET height = ? WHERE id = ?", height, entity_id)
    return True


def _shift(
    store: Store, start: str, fixed: str, ends: dict[str, int], way: int
) -> Generator[None, None, dict[str, int] | None]:
    """The new heights that take `start` past `fixed`. It yields once for each row that it reads."""
    moves = {start: ends[fixed] + way}
    # In the order of their old heights, each entity comes after all that can push it.
    waiting = [(ends[start] * way, start)]
    while waiting:
        _, pusher = heapq.heappop(waiting)
        needed = moves[pusher] + way
        for other, height in _neighbours(store, pusher, way):
            if other == fixed:
                return None
            if moves.get(other, height) * way < needed * way:
                if other not in moves:
                    heapq.heappush(waiting, (height * way, other))
                moves[other] = needed
            yield
    return moves


def _neighbours(store: Store, entity_id: str, way: int) -> Iterator[tuple[str, int]]:
    """In pages that double, so that a hub costs little if the other side finishes first."""
    read, size = 0, _FIRST_PAGE
    while True:
        page = store.query(_NEXT[way], entity_id, size, read)
        yield from page
        if len(page) < size:
            return
        read += size
        size *= 2
