"""Keeps Node from importing a workspace's own packages out of the user's checkout.

Node looks for `node_modules` in every folder above a file, and a worktree lies below the checkout.
There npm, pnpm and Yarn link each package of a workspace to its source.
"""

from collections.abc import Iterator
from pathlib import Path

from rlm.goal.state import Origin
from rlm_namespace.errors import UsageError


def lead_into(worktree: Path, origin: Origin) -> bool:
    """Give the worktree links to its own copies. Returns whether it needed any."""
    top, made = Path(origin.top), False
    for link, source in _workspace_links(top):
        ours = worktree / link
        if ours.resolve() == top / source:
            raise UsageError(
                f"{link} in a worktree leads to {source} in your checkout, so checks would not "
                "test the agents' code. Have `setup` install the packages, or leave it out."
            )
        if not ours.is_symlink() and not ours.exists():
            ours.parent.mkdir(parents=True, exist_ok=True)
            ours.symlink_to(worktree / source)
            made = True
    return made


def _workspace_links(top: Path) -> Iterator[tuple[Path, Path]]:
    for link in (*top.glob("node_modules/[!.]*"), *top.glob("node_modules/@*/*")):
        source = link.resolve() if link.is_symlink() else link
        if source.is_relative_to(top) and "node_modules" not in source.relative_to(top).parts:
            yield link.relative_to(top), source.relative_to(top)
