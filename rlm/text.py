"""Text for a terminal. What came from a cell or a model is shown, never obeyed."""

import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

from rlm_namespace.base.masking import mask

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PREAMBLE = re.compile(r"\s|import |from |#|@|%%|[)\]}]|(else|finally|try):")
_DELEGATES = re.compile(r"\b(llm_query|rlm_query|rlm\.run|rlm\.answer|sh\(|tools\.(write|edit))")


def inert(text: str) -> str:
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], mask(text).replace("\r\n", "\n"))


def exact(code: str) -> str:
    """For a review. Characters that are invisible, or that reorder others, are spelled out."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in mask(code))


def one_line(text: str, width: int) -> str:
    from rich.cells import cell_len, set_cell_size

    text = inert(" ".join(text[: 8 * width].split()))
    return text if cell_len(text) <= width else set_cell_size(text, max(width - 1, 0)) + "…"


def wrapped(text: str, width: int) -> list[str]:
    """Its lines, each folded at spaces to fit."""
    from rich.console import Console
    from rich.text import Text

    return [line.plain.rstrip() for line in Text(inert(text)).wrap(Console(), width)]


def telling_line(code: str, width: int) -> str:
    """The line that acts on the world, or else the first that is no import or comment."""
    lines = [line for line in code.splitlines() if line.strip()]
    statements = [line for line in lines if not _PREAMBLE.match(line)]
    chosen = next(iter([*filter(_DELEGATES.search, lines), *statements, *lines]), "")
    for line in lines[lines.index(chosen) + 1 :] if chosen else ():
        if len(chosen) > 8 * width or not (chosen := chosen.rstrip()).endswith((*"([{", ",")):
            break
        chosen += " " * chosen.endswith(",") + line.strip()
    return one_line(chosen, width)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:.{1 if count < 10 and unit != 'B' else 0}f} {unit}"


def duration(seconds: float) -> str:
    if seconds >= 100:
        return elapsed(seconds)
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def elapsed(seconds: float) -> str:
    """For a clock that is still running."""
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def from_home(path: Path) -> str:
    home = Path(os.path.expanduser("~"))
    return str("~" / path.relative_to(home) if home.name and path.is_relative_to(home) else path)


def moment(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp)) if timestamp else ""


def ago(timestamp: float) -> str:
    minutes = int(time.time() - timestamp) // 60
    if not timestamp or minutes >= 24 * 60:
        return moment(timestamp)
    if minutes < 1:
        return "just now"
    return f"{minutes // 60} h ago" if minutes >= 60 else f"{minutes} min ago"


def table(header: Sequence[str], rows: Sequence[Sequence[object]], width: int | None) -> str:
    """Given a width, the widest columns are cut until the table fits. Empty ones are left out."""
    from rich.cells import cell_len, set_cell_size

    cells = [[inert(re.sub(r"[\t\r\n]+", " ", str(cell))) for cell in row] for row in rows]
    columns = [c for c in zip(header, *cells, strict=True) if any(c[1:]) or not rows]
    widths = [min(max(map(cell_len, column)), width or 1000) for column in columns]
    while width and sum(widths) + 2 * (len(widths) - 1) > width and max(widths) > 4:
        widths[widths.index(max(widths))] -= 1

    def fitted(cell: str, room: int) -> str:
        fits = cell_len(cell) <= room
        return set_cell_size(cell, room) if fits else set_cell_size(cell, room - 1) + "…"

    lines = ("  ".join(map(fitted, row, widths)).rstrip() for row in zip(*columns, strict=True))
    return "\n".join(lines)
