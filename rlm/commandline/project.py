"""The folder whose `.rlm` a command works with."""

import os
import shlex
from pathlib import Path

from rlm.commandline import display

_found: Path | None = None


def folder() -> Path:
    return _found or Path.cwd()


def command(*words: str) -> str:
    """An `rlm` command line that works from where the user is."""
    line = shlex.join(["rlm", *words])
    return f"cd {shlex.quote(str(_found))} && {line}" if _found else line


def search_upward() -> None:
    """With no `.rlm` here, take the repository's nearest. Nothing that deletes may call it."""
    from rlm.repository import folders_up_to_top

    global _found
    if _found or os.environ.get("RLM_STATE_DIR") or Path(".rlm").exists():
        return
    for parent in folders_up_to_top(Path.cwd())[1:]:
        state = parent / ".rlm"
        if state.is_dir() and not state.is_symlink() and state.stat().st_uid == os.getuid():
            _found = parent
            display.say(f"[using {state}]")
            return
