"""Looks at the user's git repository, and runs nothing that the repository names.

It may have come in a download, or have been made by a sandboxed cell.
"""

import logging
import os
import subprocess
from pathlib import Path

_log = logging.getLogger(__name__)
_PATIENCE_SECONDS = 5
_INERT = {"core.fsmonitor": "false", "core.hooksPath": os.devnull, "protocol.allow": "never"}


def folders_up_to_top(folder: Path) -> list[Path]:
    """It and its parents, as far as its repository's top. Outside a repository, it alone."""
    folders = [folder, *folder.parents]
    top = next((i for i, one in enumerate(folders) if (one / ".git").exists()), 0)
    return folders[: top + 1]


def is_inside_one(folder: Path) -> bool:
    return (folders_up_to_top(folder)[-1] / ".git").exists()


def may_be_tracked(path: Path) -> bool:
    """Also true if git cannot say."""
    return is_inside_one(path.parent) and _git(path.parent, ["ls-files", "--", path.name]) != ""


def ignores(path: Path) -> bool:
    folder = path.parent
    return is_inside_one(folder) and bool(_git(folder, ["check-ignore", "--", path.name]))


def tracked_though_ignored(folder: Path) -> list[str]:
    options = ["-z", "--cached", "--ignored", "--exclude-standard"]
    said = _git(folder, ["ls-files", *options]) if is_inside_one(folder) else ""
    return (said or "").split("\0")[:-1]


def branch(folder: Path) -> str:
    said = _git(folder, ["branch", "--show-current"]) if is_inside_one(folder) else ""
    return (said or "").strip()


def status(folder: Path) -> tuple[str, int] | None:
    """The branch as git describes it, and how many paths have uncommitted changes."""
    if not is_inside_one(folder):
        return None
    # To compare a file, git would pass it through these programs.
    names = (_git(folder, ["config", "--null", "--name-only", "--list"]) or "").split("\0")
    filters = {name: "" for name in names if name.startswith("filter.")}
    options = ["--porcelain", "--branch", "--no-renames", "--ignore-submodules"]
    if (said := _git(folder, ["status", *options], filters)) is None:
        return None
    branch, *changes = said.splitlines()
    return branch.removeprefix("## "), len(changes)


def _git(folder: Path, arguments: list[str], config: dict[str, str] | None = None) -> str | None:
    settings = _INERT | (config or {})
    variables = {"GIT_OPTIONAL_LOCKS": "0", "GIT_CONFIG_COUNT": str(len(settings))}
    for index, (name, value) in enumerate(settings.items()):
        variables |= {f"GIT_CONFIG_KEY_{index}": name, f"GIT_CONFIG_VALUE_{index}": value}
    try:
        done = subprocess.run(
            ["git", *arguments],
            cwd=folder,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError) as error:
        _log.info("git %s failed in %s: %s", arguments[0], folder, error)
        return None
    return os.fsdecode(done.stdout)
