"""Draws a graph in columns, from left to right. The picture needs no script, font or network."""

import itertools
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from statistics import mean

from rlm_esr.records import ACYCLIC, Entity, Relation

INK = "#1f2328"
COLOURS = {
    "draft": ("#f6f8fa", "#818b98"),
    "active": ("#ddf4ff", "#0969da"),
    "stable": ("#dafbe1", "#1a7f37"),
    "blocked": ("#ffebe9", "#cf222e"),
    "deprecated": ("#ffffff", "#c8d1da"),
}
_FAINT = "#59636e"
_WIDTH, _HEIGHT, _GAP, _SPACING, _MARGIN = 176, 54, 96, 14, 20
_CORNERS = {"Task": 6, "Constraint": 0, "Concept": 14, "Actor": 22, "Artifact": 2}
_SWEEPS = 4
_MAX_RELATIONS = 600
# An entity, or the place where one relation crosses a column.
Stop = str | tuple[int, int]


def draw(entities: Mapping[str, Entity], relations: Sequence[Relation], caption: str) -> str:
    if len(relations) > _MAX_RELATIONS:
        relations, caption = relations[:_MAX_RELATIONS], f"{caption} {_MAX_RELATIONS} are drawn."
    # Relations between the same two entities, in the same direction, share an arrow.
    arrows = defaultdict(list)
    for relation in relations:
        arrows[relation.source, relation.target].append(relation.type)
    columns: dict[Stop, int] = dict(_columns(list(entities), arrows).items())
    routes: list[list[Stop]] = []
    for index, ends in enumerate(arrows):
        left, right = sorted(ends, key=lambda end: columns[end])
        crossings = {(index, c): c for c in range(columns[left] + 1, columns[right])}
        columns.update(crossings.items())
        routes.append([left, *crossings, right])
    rows = _rows(columns, routes)
    places = {s: (_MARGIN + c * (_WIDTH + _GAP), _MARGIN + rows[s]) for s, c in columns.items()}
    width = max([x + _WIDTH + _GAP // 2 for x, _ in places.values()] + [7 * len(caption)])
    height = max([y + _HEIGHT / 2 for _, y in places.values()] + [0]) + 2 * _MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height:.0f}" '
            f'viewBox="0 0 {width} {height:.0f}" font-family="sans-serif" font-size="11" '
            'class="tex2jax_ignore mathjax_ignore">',
            '<marker id="esr-arrow" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="7" '
            f'markerHeight="7" orient="auto-start-reverse"><path d="M0 0L8 4L0 8z" '
            f'fill="{_FAINT}"/></marker>',
            '<rect width="100%" height="100%" fill="#fff"/>',
            *(
                _arrow([places[stop] for stop in route], types, route[0] != source, both)
                for route, ((source, target), types) in zip(routes, arrows.items(), strict=True)
                for both in [(target, source) in arrows]
            ),
            *(_box(entity, *places[id]) for id, entity in entities.items()),
            f'<text x="{_MARGIN}" y="{height - 12:.0f}" fill="{_FAINT}">{escape(caption)}</text>',
            "</svg>",
        ]
    )


def _columns(ids: list[str], arrows: Mapping[tuple[str, str], object]) -> dict[str, int]:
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
        wish = {s: mean([rows[n] for n in neighbours[s]] or [rows[s]]) for s in stacks[column]}
        bottom = None
        for stop in sorted(wish, key=lambda stop: (not neighbours[stop], wish[stop])):
            half = (_HEIGHT * isinstance(stop, str) + _SPACING) / 2
            packed = bottom is not None and (not neighbours[stop] or wish[stop] < bottom + half)
            rows[stop] = bottom + half if bottom is not None and packed else wish[stop]
            bottom = rows[stop] + half
        linked = [stop for stop in wish if neighbours[stop]]
        drift = mean([rows[stop] - wish[stop] for stop in linked] or [0])
        rows.update({stop: rows[stop] - drift for stop in wish})
    top = min(rows.values(), default=0) - _HEIGHT / 2
    return {stop: row - top for stop, row in rows.items()}


def _arrow(points: list[tuple[int, float]], types: list[str], backward: bool, both: bool) -> str:
    (x, y), (_, next_y) = points[:2]
    x += _WIDTH
    if points[0] == points[-1]:
        path, label = f"M{x} {y - 22:.0f}c30 -8 30 20 0 12", (x + 30, y - 27)
    else:
        shift = both * (12 if backward else -6)  # Opposite arrows run side by side.
        path = f"M{x} {y + shift:.0f}" + "".join(_curves(points, shift))
        label = (x + _GAP // 3 + 8, (3 * y + next_y) / 4 + shift - 4)
    dashes = "" if set(types) & set(ACYCLIC) else ' stroke-dasharray="4 3"'
    return (
        f'<path d="{path}" fill="none" stroke="{_FAINT}"{dashes} '
        f'marker-{"start" if backward else "end"}="url(#esr-arrow)"/>'
        f'<text x="{label[0]}" y="{label[1]:.0f}" text-anchor="middle" font-size="10" '
        f'fill="{_FAINT}" stroke="#fff" stroke-width="3" paint-order="stroke">'
        f"{', '.join(types)}</text>"
    )


def _curves(points: list[tuple[int, float]], shift: int) -> Iterator[str]:
    for (_, before), (x, y) in itertools.pairwise(points):
        middle, before, y = x - _GAP // 2, before + shift, y + shift
        yield f"H{x - _GAP}C{middle} {before:.0f} {middle} {y:.0f} {x} {y:.0f}"


def _box(entity: Entity, x: int, y: float) -> str:
    fill, stroke = COLOURS[entity.state]
    facts = f"{entity.role} · {entity.state} · {entity.confidence:.2g}"
    lines = [
        (_fitted(entity.entity_id, 23), f'font-weight="bold" fill="{INK}"'),
        *[(_fitted(entity.label or "", 27), f'fill="{INK}"')] * bool(entity.label),
        (facts, f'font-size="10" fill="{_FAINT}"'),
    ]
    first = y + 11 - 7 * len(lines)
    whole = _fitted(f"{entity.entity_id}: {entity.label or entity.role}", 500)
    return (
        f'<g><title>{whole}</title><rect x="{x}" y="{y - _HEIGHT / 2:.0f}" width="{_WIDTH}" '
        f'height="{_HEIGHT}" rx="{_CORNERS[entity.role]}" fill="{fill}" stroke="{stroke}"/>'
        + "".join(
            f'<text x="{x + _WIDTH // 2}" y="{first + 14 * n:.0f}" text-anchor="middle" {style}>'
            f"{text}</text>"
            for n, (text, style) in enumerate(lines)
        )
        + "</g>"
    )


def _fitted(text: str, room: int) -> str:
    """Escaped, on one line, and cut to about this many Latin letters."""
    shown = "".join(c if c.isprintable() else " " for c in text[: room + 1])
    widths = itertools.accumulate(1 + (unicodedata.east_asian_width(c) in "WF") for c in shown)
    fits = sum(width <= room for width in widths)
    return escape(shown if fits == len(text) else shown[: fits - 1] + "…")
