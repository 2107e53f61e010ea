"""Draws a graph as SVG. The picture needs no script, font or network."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from unicodedata import east_asian_width

from rlm_esr.layout import GAP, HEIGHT, MARGIN, WIDTH, Point, lay_out
from rlm_esr.records import ACYCLIC, ARTIFACT_TYPES, Entity, Relation, mirror_label

INK = "#1f2328"
COLOURS = {
    "draft": ("#f6f8fa", "#818b98"),
    "active": ("#ddf4ff", "#0969da"),
    "stable": ("#dafbe1", "#1a7f37"),
    "blocked": ("#ffebe9", "#cf222e"),
    "deprecated": ("#ffffff", "#c8d1da"),
}
_FAINT = "#59636e"
_CORNERS = {"Task": 6, "Constraint": 0, "Concept": 14, "Actor": 22, "Artifact": 2}
_ID_ROOM = 23
_LABEL_ROOM = 27
_LINE = 13
_MAX_RELATIONS = 600


def draw(entities: Mapping[str, Entity], relations: Sequence[Relation], caption: str) -> str:
    if len(relations) > _MAX_RELATIONS:
        relations = relations[:_MAX_RELATIONS]
        caption += f" {_MAX_RELATIONS} are drawn."
    arrows = defaultdict(list)
    for relation in relations:
        arrows[relation.source, relation.target].append(relation.type)
    places, routes = lay_out(list(entities), arrows)
    width = max([x + WIDTH + GAP * 2 // 3 for x, _ in places.values()] + [7 * len(caption)])
    height = max([y + HEIGHT / 2 for _, y in places.values()] + [0]) + 2 * MARGIN
    lines: list[str] = []
    labels: list[str] = []
    taken: dict[int, list[float]] = defaultdict(list)
    for (source, target), route in routes.items():
        backward = route[0] != source
        types = arrows[source, target]
        points = [places[stop] for stop in route]
        if source != target and (target, source) in arrows:  # Opposite arrows run side by side.
            points = [(x, y + 8 if backward else y - 8) for x, y in points]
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
            f'<text x="{MARGIN}" y="{height - 12:.0f}" fill="{_FAINT}">{escape(caption)}</text>',
            "</svg>",
        ]
    )


def _arrow(points: list[Point], types: list[str], backward: bool) -> str:
    x, y = points[0]
    if points[0] == points[-1]:
        path = f"M{x + WIDTH} {y - 26:.0f}c24 -8 24 20 0 12"
    else:
        path = f"M{x + WIDTH} {y:.0f}" + "".join(_curves(points))
    dashes = "" if set(types) & set(ACYCLIC) else ' stroke-dasharray="4 3"'
    return (
        f'<path d="{path}" fill="none" stroke="{_FAINT}"{dashes} '
        f'marker-{"start" if backward else "end"}="url(#esr-arrow)"/>'
    )


def _curves(points: list[Point]) -> Iterator[str]:
    for (_, before), (x, y) in itertools.pairwise(points):
        middle = x - GAP // 2
        yield f"H{x - GAP}C{middle} {before:.0f} {middle} {y:.0f} {x} {y:.0f}"


def _label(type: str, points: list[Point], taken: dict[int, list[float]]) -> str:
    """On its arrow, clear of earlier labels if it can be. `taken` has their heights, by lane."""
    (left, first), (right, second) = points[:2]
    lane = left + WIDTH
    if len(points) > 2:  # Where it runs level across a column, nothing else does.
        lane, spots = right, [(right + WIDTH / 2, second)]
    elif left == right:
        spots = [(lane + 46, first - 24)]
    else:  # Points of the Bézier curve.
        spots = [
            (
                lane + GAP * (1.5 * t * (1 - t) + t**3),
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
        f'<rect x="{x}" y="{y - HEIGHT / 2:.0f}" width="{WIDTH}" height="{HEIGHT}" '
        f'rx="{_CORNERS[entity.role]}" fill="{fill}" stroke="{stroke}"/>'
        + "".join(
            f'<text x="{x + WIDTH // 2}" y="{first + 14 * n:.0f}" text-anchor="middle" {style}>'
            f"{escape(text)}</text>"
            for n, (text, style) in enumerate(lines)
        )
        + "</g>"
    )


def short_label(entity: Entity) -> str:
    """An artifact's own label repeats its id, so its type stands for it."""
    own = (type for type in ARTIFACT_TYPES if entity.label == mirror_label(entity.entity_id, type))
    return next(own, entity.label or "")


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text)


def _start(text: str, room: int) -> str:
    """As much as takes the room of this many Latin letters."""
    widths = itertools.accumulate(2 if east_asian_width(c) in ("W", "F") else 1 for c in text)
    return text[: sum(width <= room for width in widths)]


def _without_its_middle(id: str) -> str:
    """Paths and generated ids differ at their ends."""
    if _start(id, _ID_ROOM) == id:
        return id
    return f"{_start(id, _ID_ROOM // 2)}…{_start(id[::-1], _ID_ROOM // 2)[::-1]}"


def _in_two_lines(label: str) -> list[str]:
    if (first := _start(label, _LABEL_ROOM)) == label:
        return [label] if label else []
    first = first.rpartition(" ")[0] or first
    rest = label[len(first) :].lstrip()
    second = _start(rest, _LABEL_ROOM)
    return [first, rest if second == rest else f"{second[:-1]}…"]
