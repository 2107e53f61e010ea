"""What the built-in packs are made from."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

_HEDGE = r"no|not|never|without|skip|maybe|perhaps|might|later|todo|tbd|unclear|\w+n['\u2019]t"
_CLAUSE_END = re.compile(r"[.;,!?\n]")
# What is wrong with a topic, and how much that matters.
_RANKS = {
    "missing_section": ("high", "The text has nothing on {}"),
    "missing_signal": ("medium", "The text does not specify {}"),
    "weak_signal": ("low", "The text mentions {} only to deny, doubt or put it off"),
}


def _words(pattern: str) -> re.Pattern[str]:
    """As whole words, in any case. A space in the pattern stands for any gap or hyphen."""
    spaced = pattern.replace(" ", r"[\s_-]+")
    return re.compile(rf"\b(?:{spaced})\b", re.IGNORECASE)


def says(text: str, pattern: str) -> bool:
    return bool(_words(pattern).search(text))


def keyword_score(prompt: str, keywords: Iterable[str]) -> float:
    matches = sum(says(prompt, keyword) for keyword in keywords)
    return {0: 0.1, 1: 0.75}.get(matches, 0.92)


def tasks(
    root: str, goal: str, parts: Mapping[str, str], constraints: Iterable[str]
) -> dict[str, Any]:
    def task(id: str, label: str, confidence: float) -> dict[str, Any]:
        facts = {"role": "Task", "state": "draft", "confidence": confidence}
        return {"entity_id": id, "label": label, **facts}

    return {
        "entities": [task(root, goal, 0.5), *(task(*part, 0.4) for part in parts.items())],
        "relations": [relation(part, "part_of", root) for part in parts],
        "artifacts": [],
        "constraints": [{"entity_id": root, "description": text} for text in constraints],
    }


def relation(source: str, type: str, target: str) -> dict[str, str]:
    return {"source": source, "type": type, "target": target}


def artifact(id: str, type: str, *sections: str) -> dict[str, Any]:
    return {"id": id, "type": type, "sections": [{"name": s, "state": "draft"} for s in sections]}


@dataclass(frozen=True)
class Topic:
    pattern: str
    action: str
    owner: str


@dataclass(frozen=True)
class Baseline:
    """Sections are the subjects that a text must touch. Signals are what it must commit to."""

    id: str
    sections: Mapping[str, Topic]
    signals: Mapping[str, Topic]

    def reference(self) -> dict[str, Any]:
        return {"id": self.id, "sections": list(self.sections), "signals": list(self.signals)}

    def review(self, text: str) -> dict[str, Any]:
        clauses = _CLAUSE_END.split(text)
        faults: dict[str, dict[str, str]] = {category: {} for category in _RANKS}
        faults["missing_section"] = {
            name: "" for name, topic in self.sections.items() if not says(text, topic.pattern)
        }
        for name, topic in self.signals.items():
            mentions = [clause.strip() for clause in clauses if says(clause, topic.pattern)]
            if not says(text, topic.pattern):
                faults["missing_signal"][name] = ""
            elif mentions and all(_hedged(mention, topic) for mention in mentions):
                faults["weak_signal"][name] = f": {mentions[0][:200]!r}"
        found = [
            self._finding(category, name, quote)
            for category, names in faults.items()
            for name, quote in names.items()
        ]
        difference = {f"{category}s": list(names) for category, names in faults.items()}
        return {
            "summary": f"Findings against {self.id}: {len(found) or 'none'}.",
            "gaps": list(dict.fromkeys(name for names in faults.values() for name in names)),
            "baseline_diffs": [{"baseline": self.id, **difference}],
            "review_findings": [finding for finding, _ in found],
            "remediation_items": [remedy for _, remedy in found],
        }

    def _finding(self, category: str, name: str, quote: str) -> tuple[Any, Any]:
        topic = (self.sections if category == "missing_section" else self.signals)[name]
        severity, evidence = _RANKS[category]
        id = f"{category}:{name}"
        finding = {
            "id": id,
            "severity": severity,
            "category": category,
            "evidence": f"{evidence.format(name)}{quote}.",
            "recommendations": [topic.action],
        }
        return finding, {
            "finding": id,
            "priority": severity,
            "action": topic.action,
            "owner_hint": topic.owner,
            "baseline": self.id,
            "acceptance": f"The text says plainly how it deals with {name}.",
        }


def _hedged(clause: str, topic: Topic) -> bool:
    """The topic's own words do not count, since "no import cycles" is a commitment."""
    return says(_words(topic.pattern).sub("", clause), _HEDGE)
