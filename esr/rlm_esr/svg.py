"""Draws a graph in columns, from left to right. The picture needs no script, font or network."""

import itertools
import math
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from statistics import fmean

from rlm_esr.records import ACYCLIC, ARTIFACT_TYPES, Entity, Relation

INK = "#1f2328"
COLOURS = {
    "draft": ("#f6f8fa", "#818b98"),
    "active": ("#ddf4ff", "#0969da"),
    "stable": ("#dafbe1", "#1a7f37"),
    "blocked": ("#ffebe9", "#cf222e"),
    "deprecated": ("#ffffff", "#c8d1da"),
}
_FAINT = "#59636e"
_WIDTH, _HEIGHT, _GAP, _SPACING, _MARGIN = 184, 66, 120, 14, 20
_CORNERS = {"Task": 6, "Constraint": 0, "Concept": 14, "Actor": 22, "Artifact": 2}
_ID_ROOM, _LABEL_ROOM, _LINE = 23, 27, 13
_SWEEPS = 4
_MAX_RELATIONS = 600
_LONERS_IN_A_ROW = 4
# An entity, or the place where one relation crosses a column.
Stop = str | tuple[int, int]
Point = tuple[int, float]
# Relations between the same two entities, in the same direction, share an arrow.
Arrows = Mapping[tuple[str, str], list[str]]


def draw(entities: Mapping[str, Entity], relations: Sequence[Relation], caption: str) -> str:
    if len(relations) > _MAX_RELATIONS:
        relations, caption = relations[:_MAX_RELATIONS], f"{caption} {_MAX_RELATIONS} are drawn."
    arrows = defaultdict(list)
    for relation in relations:
        arrows[relation.source, relation.target].append(relation.type)
    places, routes = _layout(list(entities), arrows)
    width = max([x + _WIDTH + _GAP * 2 // 3 for x, _ in places.values()] + [7 * len(caption)])
    height = max([y + _HEIGHT / 2 for _, y in places.values()] + [0]) + 2 * _MARGIN
    lines, labels, taken = [], list[str](), defaultdict[int, list[float]](list)
    for (source, target), route in routes.items():
        backward, types = route[0] != source, arrows[source, target]
        # Opposite arrows run side by side.
        shift = (8 if backward else -8) * (source != target and (target, source) in arrows)
        points = [(x, y + shift) for x, y in map(places.__getitem__, route)]
        lines.append(_arrow(points, types, backward))
        labels += (_label(type, points, taken) for type in types)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height:.0f}" '
            f'viewBox="0 0 {width} {height:.0f}" font-family="sans-serif" font-size="11" '
            'class="tex2jax_ignore mathjax_ignore">',
            '<marker id="esr-arrow" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="7" '
            f'markerHeight="7" orient="auto-start-reverse"><path d="M0 0L8 4L0 8z" '
            f'fill="{_FAINT}"/></marker>',
            '<rect width="100%" height="100%" fill="#fff"/>',
            *lines,
            *labels,
            *(_box(entity, *places[id]) for id, entity in entities.items()),
            f'<text x="{_MARGIN}" y="{height - 12:.0f}" fill="{_FAINT}">{escape(caption)}</text>',
            "</svg>",
        ]
    )


def _layout(
    ids: list[str], arrows: Arrows
) -> tuple[dict[Stop, Point], dict[tuple[str, str], list[Stop]]]:
    """Each stop's place, and each arrow's stops. Unconnected parts go one below another."""
    places, routes, top = dict[Stop, Point](), dict[tuple[str, str], list[Stop]](), float(_MARGIN)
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
        places |= {s: (_MARGIN + c * (_WIDTH + _GAP), top + rows[s]) for s, c in columns.items()}
        top += max(rows.values()) + _HEIGHT / 2 + 2 * _SPACING
    for index, id in enumerate(sorted(set(ids).difference(*parts))):
        row, column = divmod(index, _LONERS_IN_A_ROW)
        y = top + _HEIGHT / 2 + row * (_HEIGHT + _SPACING)
        places[id] = _MARGIN + column * (_WIDTH + _SPACING), y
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
    stacks, neighbours = defaultdict(list), defaultdict(list)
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
            half = (_HEIGHT * isinstance(stop, str) + _SPACING) / 2
            rows[stop] = max(wish[stop], bottom + half)
            bottom = rows[stop] + half
        drift = fmean([rows[stop] - wish[stop] for stop in wish])
        rows.update({stop: rows[stop] - drift for stop in wish})
    top = min(rows.values(), default=0) - _HEIGHT / 2
    return {stop: row - top for stop, row in rows.items()}


def _arrow(points: list[Point], types: list[str], backward: bool) -> str:
    x, y = points[0]
    if points[0] == points[-1]:
        path = f"M{x + _WIDTH} {y - 26:.0f}c24 -8 24 20 0 12"
    else:
        path = f"M{x + _WIDTH} {y:.0f}" + "".join(_curves(points))
    dashes = "" if set(types) & set(ACYCLIC) else ' stroke-dasharray="4 3"'
    return (
        f'<path d="{path}" fill="none" stroke="{_FAINT}"{dashes} '
        f'marker-{"start" if backward else "end"}="url(#esr-arrow)"/>'
    )


def _curves(points: list[Point]) -> Iterator[str]:
    for (_, before), (x, y) in itertools.pairwise(points):
        middle = x - _GAP // 2
        yield f"H{x - _GAP}C{middle} {before:.0f} {middle} {y:.0f} {x} {y:.0f}"


def _label(type: str, points: list[Point], taken: dict[int, list[float]]) -> str:
    """On its arrow, clear of earlier labels if it can be. `taken` has their heights, by lane."""
    (left, first), (right, second) = points[:2]
    lane = left + _WIDTH
    if len(points) > 2:  # Where it runs level across a column, nothing else does.
        lane, spots = right, [(right + _WIDTH / 2, second)]
    elif left == right:
        spots = [(lane + 46, first - 24)]
    else:  # Points of the Bézier curve.
        spots = [
            (
                lane + _GAP * (1.5 * t * (1 - t) + t**3),
                first + (second - first) * t * t * (3 - 2 * t),
            )
            for t in (0.5, 0.35, 0.65, 0.25, 0.75)
        ]
    spots = [(x, y + step * _LINE) for step in (0, -1, 1, -2, 2) for x, y in spots]
    free = (spot for spot in spots if all(abs(spot[1] - y) >= _LINE - 1 for y in taken[lane]))
    x, y = next(free, spots[0])
    taken[lane].append(y)
    return (
        f'<text x="{x:.0f}" y="{y + 3:.0f}" text-anchor="middle" font-size="10" fill="{_FAINT}" '
        f'stroke="#fff" stroke-width="5" stroke-linejoin="round" paint-order="stroke">{type}</text>'
    )


def _box(entity: Entity, x: int, y: float) -> str:
    fill, stroke = COLOURS[entity.state]
    id, label = _printable(entity.entity_id), _printable(short_label(entity)[:500])
    facts = f"{entity.role} · {entity.state} · {entity.confidence:.2g}"
    lines = [
        (_without_its_middle(id), f'font-weight="bold" fill="{INK}"'),
        *((line, f'fill="{INK}"') for line in _in_two_lines(label)),
        (facts, f'font-size="10" fill="{_FAINT}"'),
    ]
    first = y + 11 - 7 * len(lines)
    return (
        f"<g><title>{escape(f'{id}: {label or entity.role}')}</title>"
        f'<rect x="{x}" y="{y - _HEIGHT / 2:.0f}" width="{_WIDTH}" height="{_HEIGHT}" '
        f'rx="{_CORNERS[entity.role]}" fill="{fill}" stroke="{stroke}"/>'
        + "".join(
            f'<text x="{x + _WIDTH // 2}" y="{first + 14 * n:.0f}" text-anchor="middle" {style}>'
            f"{escape(text)}</text>"
            for n, (text, style) in enumerate(lines)
        )
        + "</g>"
    )


def short_label(entity: Entity) -> str:
    """An artifact's own label repeats its id, so its type stands for it."""
    own = (type for type in ARTIFACT_TYPES if entity.label == f"{entity.entity_id} [{type}]")
    return next(own, entity.label or "")


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text)


def _start(text: str, room: int) -> str:
    """As much as takes the room of this many Latin letters."""
    widths = itertools.accumulate(1 + (unicodedata.east_asian_width(c) in "WF") for c in text)
    return text[: sum(width <= room for width in widths)]


def _without_its_middle(id: str) -> str:
    """Paths and generated ids differ at their ends."""
    if _start(id, _ID_ROOM) == id:
        return id
    return f"{_start(id, _ID_ROOM // 2)}…{_start(id[::-1], _ID_ROOM // 2)[::-1]}"


def _in_two_lines(label: str) -> list[str]:
    if (first := _start(label, _LABEL_ROOM)) == label:
        return [label] * bool(label)
    first = first.rpartition(" ")[0] or first
    rest = label[len(first) :].lstrip()
    second = _start(rest, _LABEL_ROOM)
    return [first, rest if second == rest else f"{second[:-1]}…"]
