"""One task, gated by the type checker and the tests."""

from pathlib import Path
from typing import Any

from rlm_esr.packs.templates import says, tasks

name = "software"
version = "1"
description = "A change to code, gated by the type checker and the tests"

_KEYWORDS = (
    "software|code|coding|bugs?|fix|debug|implement|features?|patch|tests?|typecheck|lint"
    "|compile|build|api|endpoints?|cli|flag|python|typescript|javascript"
)
_GATES = {"typecheck": r"type(?: )?check\w*|mypy|pyright|tsc", "tests": r"test\w*|pytest"}


def detect(prompt: str, cwd: Path) -> float:
    return 0.85 if says(prompt, _KEYWORDS) else 0.2


def expand(goal: str, cwd: Path) -> dict[str, Any]:
    plan = tasks("task-main", goal, {}, ["must pass typecheck", "must pass tests when available"])
    return plan | {"checks": list(_GATES), "summary": "One task with two constraints."}


def validate(context: str, cwd: Path) -> dict[str, Any]:
    gaps = [gate for gate, pattern in _GATES.items() if not says(context, pattern)]
    return {
        "gaps": gaps,
        "summary": f"Gates that the text leaves out: {', '.join(gaps) or 'none'}.",
    }
