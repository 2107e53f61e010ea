"""Errors as a model reads them: the user's frames only, in plain text."""

import difflib
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable

_OURS = re.compile(r"/rlm_(kernel|namespace|subagents|esr)/|/site-packages/|^<frozen ")
_STDLIB = sysconfig.get_path("stdlib")
_CHECKSUM = re.compile(r"(<cell \d+) [0-9a-f]{8}>")
_MAX_MESSAGE = 1 << 20


def render(error: BaseException, known_names: Iterable[str]) -> tuple[str, str, str]:
    """The error's type, message and traceback."""
    report = traceback.TracebackException.from_exception(error, lookup_lines=False)
    reports = [report]
    for current in reports:
        current.stack[:] = [frame for frame in current.stack if _is_users(frame.filename)]
        reports += filter(None, (current.__cause__, current.__context__))
        reports += current.exceptions or ()
    text = _CHECKSUM.sub(r"\1>", "".join(report.format())).rstrip()
    if isinstance(error, NameError) and error.name and "Did you mean" not in text:
        for suggestion in difflib.get_close_matches(error.name, known_names, 1, 0.75):
            text += f". Did you mean: {suggestion!r}?"
    message = _CHECKSUM.sub(r"\1>", str(report))
    return type(error).__name__, message[:_MAX_MESSAGE], text[: 2 * _MAX_MESSAGE]


def _is_users(filename: str) -> bool:
    if not filename.startswith("<") and not os.path.exists(filename):
        return False  # Compiled code, such as Cython's.
    # By its place, since a user's own folder may be named `rlm` too.
    package = (folder + os.sep for folder in getattr(sys.modules.get("rlm"), "__path__", ()))
    return not filename.startswith((_STDLIB, *package)) and not _OURS.search(filename)
