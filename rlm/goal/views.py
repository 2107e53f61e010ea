"""Goals as text, for the slash command and the CLI."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlm import text
from rlm.goal.records import Status

_LINES = {
    "planned": "planned {tasks}",
    "amended": "amended the plan: {tasks}",
    "amendment_declined": "no amendment: {reason}",
    "replanned": "planned again ({kind}): {tasks}",
    "replan_failed": "no {kind} plan: {reason}",
    "unpriced": "a model has no known price, so the cap is {max_tokens:,} tokens",
    "wave_started": "wave {wave}: {tasks}",
    "reworking": "rework: {findings}",
    "attempt_failed": "{reason}",
    "excursion": "also changed {paths}",
    "approved": "approved",
    "blocked": "blocked: {findings}",
    "skipped": "skipped: {findings}",
    "conflict": "cannot be merged as it is: {problems}",
    "merge_failed": "still cannot be merged: {problems}",
    "ruled": "the arbiter rules: {ruling}",
    "merged": "merged by {by}",
    "kept": "left out {paths}; see kept/{folder}",
    "swept": "tidied up: {resolved}",
    "sweep_discarded": "discarded the tidying: {reason}",
    "reviewed": "reviewed the goal; gaps: {gaps}",
    "mirror_failed": "the state graph was not updated: {reason}",
    "adopted": "adopted the work on {branch}",
}


def event(one: Mapping[str, Any]) -> str:
    """Empty for one that is not worth a line."""
    data = {name: _briefly(value) for name, value in one["data"].items()}
    line = _LINES.get(one["type"], "").format(**data)
    return text.one_line(f"{one['task']} {line}" if one["task"] and line else line, 200)


def _briefly(value: object) -> object:
    """Of a list, each item's first line."""
    if not isinstance(value, list):
        return value
    return ", ".join(dict.fromkeys(item.partition("\n")[0] for item in value)) or "none"


def status(found: Status, advice: str, width: int | None) -> str:
    rows = [(t.id, t.wave, t.state, t.title, t.reason.partition("\n")[0]) for t in found.tasks]
    lines = [
        f"Goal {found.id}: {text.one_line(found.condition, 400)}",
        f"{found.progress} · {found.used}",
        text.table(("TASK", "WAVE", "STATE", "TITLE", "WHY"), rows, width) if rows else "",
        *(f"Gap: {text.one_line(gap, 400)}" for gap in found.gaps),
        f"Why: {found.reason}" if found.reason and found.state != "achieved" else found.reason,
        advice,
    ]
    return text.inert("\n".join(filter(None, lines)))


def runs(found: Sequence[Status], width: int | None) -> str:
    rows = [(one.id, one.state, text.one_line(one.condition, 200)) for one in found]
    return text.table(("RUN", "STATE", "GOAL"), rows, width)
