"""The shell that runs commands."""

import shutil


def in_a_shell(command: str) -> list[str]:
    """Models write bash. dash would misread `{a,b}` and `&>`, and exit with 0."""
    return [shutil.which("bash") or "/bin/sh", "-c", "--", command]
