"""A snapshot for people: as a tree, in Mermaid, and in a notebook."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from rlm_esr import svg
from rlm_esr.context import metric_words, number, quoted, section_words, word
from rlm_esr.records import ROLES, STATES, Artifact, Entity, Relation

_MARKS = {"draft": "○", "active": "◐", "stable": "●", "blocked": "✗", "deprecated": "–"}
# The relations that nest, best first, and whether it is the source that goes inside.
_NESTING = {"part_of": True, "validates": True, "produces": False}
_DEEPEST = 12
_SHAPES = {
    "Task": '["{}"]',
    "Constraint": '{{{{"{}"}}}}',
    "Concept": '("{}")',
    "Actor": '(["{}"])',
    "Artifact": '[/"{}"/]',
}
_ACTIVE_IN_MERMAID = re.compile(r"[^\w .,:/()'=+-]")


class Drawing:
    def __init__(self, snapshot: Mapping[str, Any]) -> None:
        self._entities = {one["entity_id"]: Entity(**one) for one in snapshot["entities"]}
        self._relations = [Relation(**one) for one in snapshot["relations"]]
        self._artifacts = {one["id"]: Artifact(**one) for one in snapshot["artifacts"]}
        omitted = f", {snapshot['omitted']:,} more not shown" * bool(snapshot["omitted"])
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
        def inert(text: str) -> str:
            return _ACTIVE_IN_MERMAID.sub(
                lambda found: f"#{ord(found[0])};", " ".join(text.split())
            )

        names = {id: f"n{index}" for index, id in enumerate(self._entities)}
        lines = []
        for id, one in self._entities.items():
            label = "<br>".join(
                map(inert, filter(None, (id, svg.short_label(one), f"{one.role}, {one.state}")))
            )
            lines.append(f"{names[id]}{_SHAPES[one.role].format(label)}:::{one.state}")
        lines += (f"{names[r.source]} -->|{r.type}| {names[r.target]}" for r in self._relations)
        lines += (
            f"classDef {state} fill:{fill},stroke:{stroke},color:{svg.INK}"
            for state, (fill, stroke) in svg.COLOURS.items()
        )
        return "\n  ".join(["flowchart LR", *lines])

    def tree(self) -> str:
        """Each entity and each relation appears once."""
        return (
            "\n".join([*self._lines(), "", self._caption])
            if self._entities
            else "The graph is empty."
        )

    def _lines(self) -> Iterator[str]:
        roots, inside, drawn = self._nested()
        others = defaultdict(list)
        for one in self._relations:
            if (one.source, one.type, one.target) not in drawn:
                others[one.source].append(f"→ {one.type} {word(one.target)}")

        def branch(id: str) -> Iterator[str]:
            yield self._line(self._entities[id])
            parts = [[text] for text in others[id]] + [list(branch(one)) for one in inside[id]]
            for index, (first, *rest) in enumerate(parts, 1):
                last = index == len(parts)
                yield ("└─ " if last else "├─ ") + first
                yield from (("   " if last else "│  ") + line for line in rest)

        for root in roots:
            yield from branch(root)

    def _nested(self) -> tuple[list[str], dict[str, list[str]], set[tuple[str, str, str]]]:
        """The roots, what goes inside each entity, and the relations which that stands for."""

        def rank(id: str) -> tuple[int, int, str]:
            entity = self._entities[id]
            return ROLES.index(entity.role), STATES.index(entity.state), id

        parents: dict[str, tuple[str, Relation]] = {}
        for type, source_inside in _NESTING.items():
            role = {"validates": "Constraint", "produces": "Artifact"}.get(type)
            for one in (one for one in self._relations if one.type == type):
                inner, outer = (one.source, one.target)[:: 1 if source_inside else -1]
                if role in (None, self._entities[inner].role):
                    parents.setdefault(inner, (outer, one))
        ordered, wanted = sorted(self._entities, key=rank), defaultdict(list)
        for id in (id for id in ordered if id in parents):
            wanted[parents[id][0]].append(id)
        roots, inside, depths, drawn = [], defaultdict(list), dict[str, int](), set()
        # What is in a loop, or too deep, is left over and becomes a root too.
        for root in sorted(ordered, key=lambda id: id in parents):
            if root in depths:
                continue
            roots.append(root)
            depths[root], queue = 0, [root]
            for id in queue:
                for inner in wanted[id] if depths[id] < _DEEPEST else ():
                    if inner not in depths:
                        depths[inner], link = depths[id] + 1, parents[inner][1]
                        inside[id].append(inner)
                        queue.append(inner)
                        drawn.add((link.source, link.type, link.target))
        return roots, inside, drawn

    def _line(self, entity: Entity) -> str:
        facts = f"{entity.role} {entity.state} {number(entity.confidence)}"
        label, details = entity.label and quoted(entity.label), metric_words(entity)
        if artifact := self._artifacts.get(entity.entity_id):
            details += section_words(artifact)
            if entity.label == f"{artifact.id} [{artifact.type}]":
                label = artifact.type
        parts = f"{_MARKS[entity.state]} {word(entity.entity_id)}", facts, label, " ".join(details)
        return "  ".join(filter(None, parts))
