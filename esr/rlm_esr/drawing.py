"""A snapshot for people: as a tree, in Mermaid, and in a notebook."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rlm_esr import svg
from rlm_esr.context import metric_words, number, quoted, section_words, word
from rlm_esr.records import ROLES, STATES, Artifact, Entity, Relation, mirror_label

_MARKS = {"draft": "○", "active": "◐", "stable": "●", "blocked": "✗", "deprecated": "–"}
# The relations that nest, best first: the end that goes inside, the other, and the role it needs.
_NESTING = {
    "part_of": ("source", "target", ROLES),
    "validates": ("source", "target", ("Constraint",)),
    "produces": ("target", "source", ("Artifact",)),
}
_DEEPEST = 12
_SHAPES = {
    "Task": '["{}"]',
    "Constraint": '{{{{"{}"}}}}',
    "Concept": '("{}")',
    "Actor": '(["{}"])',
    "Artifact": '[/"{}"/]',
}
_ACTIVE_IN_MERMAID = re.compile(r"[^\w .,:/()'=+-]")


class _Nesting(NamedTuple):
    inner: str
    outer: str
    by: Relation


class Drawing:
    def __init__(self, snapshot: Mapping[str, Any]) -> None:
        self._entities = {one["entity_id"]: Entity(**one) for one in snapshot["entities"]}
        self._relations = [Relation(**one) for one in snapshot["relations"]]
        self._artifacts = {one["id"]: Artifact(**one) for one in snapshot["artifacts"]}
        omitted = f", {snapshot['omitted']:,} more not shown" if snapshot["omitted"] else ""
        self._caption = (
            f"Entities: {len(self._entities):,}{omitted}. Relations: {len(self._relations):,}. "
            f"Revision {snapshot['revision']:,}."
        )

    def __repr__(self) -> str:
        return self.tree()

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        picture = {"image/svg+xml": self.svg()} if self._entities else {}
        return {"text/plain": self.tree(), **picture}

    def svg(self) -> str:
        return svg.draw(self._entities, self._relations, self._caption)

    def mermaid(self) -> str:
        names = {id: f"n{index}" for index, id in enumerate(self._entities)}
        lines = []
        for id, one in self._entities.items():
            parts = id, svg.short_label(one), f"{one.role}, {one.state}"
            label = "<br>".join(_inert_in_mermaid(part) for part in parts if part)
            lines.append(f"{names[id]}{_SHAPES[one.role].format(label)}:::{one.state}")
        lines += (f"{names[r.source]} -->|{r.type}| {names[r.target]}" for r in self._relations)
        lines += (
            f"classDef {state} fill:{fill},stroke:{stroke},color:{svg.INK}"
            for state, (fill, stroke) in svg.COLOURS.items()
        )
        return "\n  ".join(["flowchart LR", *lines])

    def tree(self) -> str:
        """Each entity and each relation appears once."""
        if not self._entities:
            return "The graph is empty."
        return "\n".join([*self._lines(), "", self._caption])

    def _lines(self) -> Iterator[str]:
        roots, inside = self._nested()
        others = defaultdict(list)
        drawn = {tuple(nested.by.values()) for nest in inside.values() for nested in nest}
        for one in self._relations:
            if tuple(one.values()) not in drawn:
                others[one.source].append(f"→ {one.type} {word(one.target)}")

        def branch(id: str) -> Iterator[str]:
            yield self._line(self._entities[id])
            parts = [[text] for text in others[id]]
            parts += [list(branch(nested.inner)) for nested in inside[id]]
            for index, (first, *rest) in enumerate(parts, 1):
                last = index == len(parts)
                yield ("└─ " if last else "├─ ") + first
                yield from (("   " if last else "│  ") + line for line in rest)

        for root in roots:
            yield from branch(root)

    def _nested(self) -> tuple[list[str], dict[str, list[_Nesting]]]:
        """The roots, and what goes inside each entity."""
        ordered = sorted(self._entities, key=self._rank)
        nestings = self._best_nestings()
        wanted = defaultdict(list)
        for id in ordered:
            if id in nestings:
                wanted[nestings[id].outer].append(nestings[id])

        roots = []
        inside = defaultdict(list)
        depths: dict[str, int] = {}
        # What is in a loop, or too deep, is left over and becomes a root too.
        for root in sorted(ordered, key=lambda id: id in nestings):
            if root in depths:
                continue
            roots.append(root)
            depths[root] = 0
            queue = [root]
            for id in queue:
                for nested in wanted[id]:
                    if depths[id] < _DEEPEST and nested.inner not in depths:
                        depths[nested.inner] = depths[id] + 1
                        inside[id].append(nested)
                        queue.append(nested.inner)
        return roots, inside

    def _best_nestings(self) -> dict[str, _Nesting]:
        """By the inner entity."""
        found: dict[str, _Nesting] = {}
        for type, (inner, outer, roles) in _NESTING.items():
            for one in self._relations:
                if one.type == type and self._entities[one[inner]].role in roles:
                    found.setdefault(one[inner], _Nesting(one[inner], one[outer], one))
        return found

    def _rank(self, id: str) -> tuple[int, int, str]:
        entity = self._entities[id]
        return ROLES.index(entity.role), STATES.index(entity.state), id

    def _line(self, entity: Entity) -> str:
        facts = f"{entity.role} {entity.state} {number(entity.confidence)}"
        label = quoted(entity.label) if entity.label else ""
        details = metric_words(entity)
        if artifact := self._artifacts.get(entity.entity_id):
            details += section_words(artifact)
            if entity.label == mirror_label(artifact.id, artifact.type):
                label = artifact.type
        parts = f"{_MARKS[entity.state]} {word(entity.entity_id)}", facts, label, " ".join(details)
        return "  ".join(filter(None, parts))


def _inert_in_mermaid(text: str) -> str:
    return _ACTIVE_IN_MERMAID.sub(lambda found: f"#{ord(found[0])};", " ".join(text.split()))
