"""Places a graph's entities in columns, from left to right, and routes its arrows."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean

WIDTH, HEIGHT = 184, 66
"""Of an entity's box, in pixels."""
GAP = 120
"""Between columns."""
MARGIN = 20
_SPACING = 14
_SWEEPS = 4
_LONERS_IN_A_ROW = 4
# An entity, or the place where one relation crosses a column.
Stop = str | tuple[int, int]
Point = tuple[int, float]
# Relations between the same two entities, in the same direction, share an arrow.
Arrows = Mapping[tuple[str, str], list[str]]


def lay_out(
    ids: list[str], arrows: Arrows
) -> tuple[dict[Stop, Point], dict[tuple[str, str], list[Stop]]]:
    """Each stop's place, and each arrow's stops. Unconnected parts go one below another."""
    places: dict[Stop, Point] = {}
    routes: dict[tuple[str, str], list[Stop]] = {}
    top = float(MARGIN)
    parts = _parts(arrows)
    for part in parts:
        own = {ends: types for ends, types in arrows.items() if ends[0] in part}
        columns: dict[Stop, int] = dict(_columns(sorted(part), own).items())
        for ends in own:
            left, right = sorted(ends, key=lambda end: columns[end])
            crossings = {(len(routes), c): c for c in range(columns[left] + 1, columns[right])}
            columns.update(crossings.items())
            routes[ends] = [left, *crossings, right]
        rows = _rows(columns, [routes[ends] for ends in own])
        places |= {s: (MARGIN + c * (WIDTH + GAP), top + rows[s]) for s, c in columns.items()}
        top += max(rows.values()) + HEIGHT / 2 + 2 * _SPACING
    for index, id in enumerate(sorted(set(ids).difference(*parts))):
        row, column = divmod(index, _LONERS_IN_A_ROW)
        y = top + HEIGHT / 2 + row * (HEIGHT + _SPACING)
        places[id] = MARGIN + column * (WIDTH + _SPACING), y
    return places, routes


def _parts(arrows: Arrows) -> list[set[str]]:
    """The sets of entities that arrows connect, largest first."""
    parts: list[set[str]] = []
    for ends in arrows:
        touched = [part for part in parts if not part.isdisjoint(ends)]
        parts = [part for part in parts if part.isdisjoint(ends)] + [set(ends).union(*touched)]
    return sorted(parts, key=lambda part: (-len(part), min(part)))


def _columns(ids: list[str], arrows: Arrows) -> dict[str, int]:
    """Arrows point right, except one in each loop."""
    before: dict[str, set[str]] = {id: set() for id in ids}
    after: dict[str, set[str]] = {id: set() for id in ids}
    for source, target in arrows:
        if source != target:
            before[target].add(source)
            after[source].add(target)
    columns: dict[str, int] = {}
    while waiting := [id for id in ids if id not in columns]:
        id = min(waiting, key=lambda id: len(before[id] - columns.keys()))
        placed = (before[id] | after[id]) & columns.keys()
        columns[id] = 1 + max((columns[other] for other in placed), default=-1)
    for id in reversed(columns):  # What has room moves up to what it points at.
        later = [columns[other] for other in before[id] | after[id] if columns[other] > columns[id]]
        if later and len(later) >= len(before[id]):
            columns[id] = min(later) - 1
    return columns


def _rows(columns: Mapping[Stop, int], routes: list[list[Stop]]) -> dict[Stop, float]:
    """Each stop's centre, as near as there is room to the mean of its neighbours'."""
    stacks = defaultdict(list)
    neighbours = defaultdict(list)
    for stop, column in columns.items():
        stacks[column].append(stop)
    for one, other in itertools.chain.from_iterable(map(itertools.pairwise, routes)):
        neighbours[one].append(other)
        neighbours[other].append(one)
    rows = dict.fromkeys(columns, 0.0)
    order = sorted(stacks)
    for column in (order + order[::-1]) * _SWEEPS:
        wish = {s: fmean([rows[n] for n in neighbours[s]]) for s in stacks[column]}
        bottom = -math.inf
        for stop in sorted(wish, key=wish.__getitem__):
            height = HEIGHT if isinstance(stop, str) else 0
            half = (height + _SPACING) / 2
            rows[stop] = max(wish[stop], bottom + half)
            bottom = rows[stop] + half
        drift = fmean([rows[stop] - wish[stop] for stop in wish])
        rows.update({stop: rows[stop] - drift for stop in wish})
    top = min(rows.values(), default=0) - HEIGHT / 2
    return {stop: row - top for stop, row in rows.items()}
