"""How a plain value is shown if it ends the cell that made it. The value stays plain data."""

from collections.abc import Callable
from typing import TypeVar

from rlm_kernel.results import MODEL_LIMIT
from rlm_kernel.toolbox.text import lines

_T = TypeVar("_T")
_ROOM = MODEL_LIMIT - 2000  # The rest is for notices, and for what the cell printed.
_latest: tuple[object, Callable[[], str]] | None = None


def shown_as(value: _T, render: Callable[[], str]) -> _T:
    global _latest
    _latest = value, render
    return value


def verbatim(text: str) -> str:
    return shown_as(text, lambda: text.removesuffix("\n")) if text else text


def rendering_of(value: object) -> str | None:
    return _latest[1]() if _latest and _latest[0] is value else None


def forget() -> None:
    global _latest
    _latest = None


def numbered(text: str, first: int, path: str) -> str:
    """As many lines as the model is shown, and how to get the rest."""
    found, shown, size = lines(text), list[str](), 0
    last = first + len(found) - 1
    for number, line in enumerate(found, first):
        row = f"{number:>{len(str(last))}}\t{line}".rstrip("\r\n").replace("\r", "␍")
        if shown and (size := size + len(row) + 1) > _ROOM - len(shown[0]):
            call = f"tools.read({path!r}, offset={number})"
            return "\n".join([*shown, f"[lines {number}-{last} are not shown; {call} has them]"])
        shown.append(row)
    return "\n".join(shown)
