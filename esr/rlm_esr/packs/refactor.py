"""A change of structure that keeps behaviour."""

import itertools
from pathlib import Path
from typing import Any

from rlm_esr.packs.templates import Baseline, Topic, artifact, keyword_score, relation, tasks

name = "refactor"
version = "1"
description = "A change of structure in six steps, which keeps the public API and the tests"

_KEYWORDS = (
    "refactor(?:s|ed|ing)?",
    "extract(?:ing)?",
    "migrat(?:e|ing|ion)",
    "renam(?:e|ing)",
    "restructur(?:e|ing)",
    "reorgani[sz]e",
    "decouple",
    "split",
    "deduplicate",
    "clean(?: )?up",
)
_PARTS = {
    "task-refactor-audit": "Audit the public API and its call sites",
    "task-refactor-extract": "Extract the new structure",
    "task-refactor-migrate": "Migrate the call sites",
    "task-refactor-remove": "Remove the old code",
    "task-refactor-verify": "Verify tests and imports",
    "task-refactor-document": "Document the change",
}
_CONSTRAINTS = (
    "must keep the public API",
    "must pass the existing tests",
    "must update all call sites",
    "must add no import cycles",
    "must update the documentation",
)
_DOCS = Topic(r"document\w*|docs|readme|changelog", "Update the documentation.", "author")
_BASELINE = Baseline(
    "refactor-safety",
    sections={
        "api": Topic("apis?|interfaces?", "Say which interfaces are touched.", "designer"),
        "tests": Topic(r"test\w*", "Say how behaviour is checked.", "tester"),
        "callers": Topic("call(?: )?sites?|callers?|usages?", "Find who uses it.", "implementer"),
        "imports": Topic("imports?|dependenc(?:y|ies)", "Say how imports change.", "implementer"),
        "documentation": _DOCS,
    },
    signals={
        "public API": Topic("public (?:apis?|interfaces?)", "Keep the public API.", "designer"),
        "existing tests": Topic(
            r"(?:existing|regression) test\w*", "Keep the existing tests passing.", "tester"
        ),
        "call sites": Topic("call(?: )?sites?|callers?", "Update every call site.", "implementer"),
        "import cycles": Topic(
            "(?:(?:no|without) (?:new )?)?"
            "(?:import cycles?|(?:circular|cyclic) (?:imports?|dependenc(?:y|ies)))",
            "Check for import cycles.",
            "implementer",
        ),
        "documentation": _DOCS,
    },
)


def detect(prompt: str, cwd: Path) -> float:
    return keyword_score(prompt, _KEYWORDS)


def expand(goal: str, cwd: Path) -> dict[str, Any]:
    plan = tasks("task-refactor", goal, _PARTS, _CONSTRAINTS)
    chain = [relation(later, "depends_on", first) for first, later in itertools.pairwise(_PARTS)]
    return plan | {
        "relations": plan["relations"] + chain,
        "artifacts": [
            artifact("refactor-plan", "document", "scope", "steps", "risks"),
            artifact("refactor-api-audit", "report", "public API", "call sites"),
        ],
        "checks": list(_BASELINE.signals),
        "reference_baselines": [_BASELINE.reference()],
        "summary": "A refactoring in six steps, with two artifacts and five constraints.",
    }


def validate(context: str, cwd: Path) -> dict[str, Any]:
    return _BASELINE.review(context)
