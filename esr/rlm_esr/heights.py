"""Keeps the structural relations acyclic, at a cost that hardly grows with the graph.

Every entity has a height, and each such relation points downhill. A new one that does so already
cannot close a cycle. Otherwise two searches run in step: up from its source, lowest first, and down
from its target, highest first. If they meet, there is a cycle. Once they have passed each other,
all that they have read is put in order into the gap between them. Heights lie far apart, so
nothing beyond that gap has to move.
"""

import heapq
from collections.abc import Iterator

from rlm_esr.records import ACYCLIC
from rlm_esr.store import Store

_NEIGHBOURS = f"""
    SELECT id, height FROM relations JOIN entities ON id = {{}}
    WHERE {{}} = ? AND type IN {ACYCLIC} LIMIT ? OFFSET ?
"""
_DOWN, _UP = -1, 1
_NEXT = {_DOWN: _NEIGHBOURS.format("target", "source"), _UP: _NEIGHBOURS.format("source", "target")}
_FIRST_PAGE = 8
SPACING = 1 << 28
"""Between one height and the next, where there is room."""


class _Search:
    """Its heights are multiplied by `way`, so that both searches go from low to high."""

    def __init__(self, store: Store, start: str, height: int, way: int) -> None:
        self.way = way
        self.seen = {start}
        self.waiting = [(height * way, start)]
        self.passed: dict[str, int] = {}
        self._store = store
        self._rows = _neighbours(store, start, way)

    def step(self) -> str | None:
        """Read one row, and return the entity that it leads to."""
        if row := next(self._rows, None):
            other, height = row
            if other not in self.seen:
                self.seen.add(other)
                heapq.heappush(self.waiting, (height * self.way, other))
            return other
        height, done = heapq.heappop(self.waiting)
        self.passed[done] = height
        if self.waiting:
            self._rows = _neighbours(self._store, self.waiting[0][1], self.way)
        return None

    def move_past(self, floor: int, spacing: int) -> None:
        """Nothing moves back, since what lies behind it has not been read."""
        ranks = {old: rank for rank, old in enumerate(sorted(set(self.passed.values())), 1)}
        for id, old in self.passed.items():
            if (new := floor + ranks[old] * spacing) > old:
                self._store.query("UPDATE entities SET height = ? WHERE id = ?", new * self.way, id)


def put_above(store: Store, source: str, target: str, ends: dict[str, int]) -> bool:
    """False, with nothing changed, if `target` already leads to `source`. `ends` has heights."""
    if source == target:
        return False
    if ends[source] > ends[target]:
        return True
    up, down = (
        _Search(store, source, ends[source], _UP),
        _Search(store, target, ends[target], _DOWN),
    )
    while True:
        for search, other, far_end in (up, down, target), (down, up, source):
            if search.step() in other.seen:
                return False
            if not search.waiting:
                search.move_past(ends[far_end] * search.way, SPACING)
                return True
        top, bottom = up.waiting[0][0], -down.waiting[0][0]
        slots = len(up.passed) + len(down.passed) + 2
        # The more that move, the wider a gap they wait for, so a crowded stretch is seldom redone.
        if top - bottom > slots**2:
            spacing = (top - bottom) // slots
            middle = bottom + (len(down.passed) + 1) * spacing
            up.move_past(middle, spacing)
            down.move_past(-middle, spacing)
            return True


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
