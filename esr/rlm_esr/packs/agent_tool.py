"""The contract of a tool that an agent calls."""

from pathlib import Path
from typing import Any

from rlm_esr.packs.templates import Baseline, Topic, artifact, keyword_score, tasks

name = "agent-tool"
version = "1"
description = "A tool for agents: its schemas, errors, timeouts, idempotency and tests"

_KEYWORDS = (
    "tools?",
    "agents?",
    "mcp",
    "schemas?",
    "handlers?",
    "contracts?",
    "plugins?",
    "function calling",
    "idempoten(?:t|cy|ce)",
)
_PARTS = {
    "task-tool-schema": "Define the input and output schemas",
    "task-tool-errors": "Define the error classes",
    "task-tool-timeout": "Bound each call with a timeout",
    "task-tool-idempotency": "Make writes idempotent",
    "task-tool-tests": "Write integration tests",
}
_CONSTRAINTS = (
    "must define an input schema",
    "must define an output schema",
    "must distinguish its error classes",
    "must enforce timeouts",
    "must make idempotent writes",
    "must pass integration tests",
)
_TIMEOUTS = Topic("time(?: )?outs?|deadlines?", "Give each call a timeout.", "implementer")
_BASELINE = Baseline(
    "tool-contract",
    sections={
        "schema": Topic("schemas?", "Describe what goes in and what comes out.", "designer"),
        "errors": Topic("errors?|failures?|exceptions?", "Describe how it fails.", "designer"),
        "timeout": _TIMEOUTS,
        "idempotency": Topic(r"idempoten\w+", "Say what a repeated call does.", "implementer"),
        "tests": Topic(r"test\w*", "Say how it is tested.", "tester"),
    },
    signals={
        "input schema": Topic(
            "input(?:(?: and |/)output)? schemas?", "Define the input schema.", "designer"
        ),
        "output schema": Topic("output schemas?", "Define the output schema.", "designer"),
        "error classes": Topic(
            r"error (?:class\w*|codes?|types?|taxonomy)", "List the error classes.", "designer"
        ),
        "timeouts": _TIMEOUTS,
        "idempotent writes": Topic(r"idempoten\w+", "Make writes idempotent.", "implementer"),
        "integration tests": Topic(r"integration test\w*", "Add integration tests.", "tester"),
    },
)


def detect(prompt: str, cwd: Path) -> float:
    return keyword_score(prompt, _KEYWORDS)


def expand(goal: str, cwd: Path) -> dict[str, Any]:
    return tasks("task-tool-contract", goal, _PARTS, _CONSTRAINTS) | {
        "artifacts": [
            artifact("tool-schema", "spec", "input", "output"),
            artifact("tool-handler", "code", "handler", "timeout", "idempotency"),
            artifact("tool-errors", "spec", "classes"),
            artifact("tool-tests", "code", "integration"),
        ],
        "checks": list(_BASELINE.signals),
        "reference_baselines": [_BASELINE.reference()],
        "summary": "A tool's contract in five parts, with four artifacts and six constraints.",
    }


def validate(context: str, cwd: Path) -> dict[str, Any]:
    return _BASELINE.review(context)
