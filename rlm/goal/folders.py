"""Where a run keeps its worktrees."""

from pathlib import Path

from rlm.goal.records import RUNS

TASKS = "worktrees"
MERGE = "merge"
SCRATCH = "scratch"
"""Holds the worktrees that are thrown away."""
KEPT = "kept"
RECORDS = "records"


def worktree_around(state: Path, folder: Path) -> Path | None:
    """It goes by the path alone, since an agent can remove or make any `.git`."""
    runs = state / RUNS
    parts = folder.relative_to(runs).parts if folder.is_relative_to(runs) else ()
    depth = 2 if parts[1:2] == (MERGE,) else 3
    return runs.joinpath(*parts[:depth]) if len(parts) >= depth else None
