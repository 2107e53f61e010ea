"""Text for a terminal. What came from a cell or a model is shown, never obeyed."""

import dataclasses
import json
import re
import shutil
import sys
import time
from collections.abc import Sequence
from typing import Any

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def inert(text: str) -> str:
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text.replace("\r\n", "\n"))


def say(text: str) -> None:
    """Progress and remarks go to stderr, so that stdout holds the result alone."""
    print(inert(text), file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, default=dataclasses.asdict), flush=True)


def one_line(text: str, width: int) -> str:
    text = inert(" ".join(text.split()))
    return text if len(text) <= width else text[: width - 1] + "…"


def first_line(code: str, width: int = 60) -> str:
    """A cell's first statement that is neither an import nor a comment."""
    lines = [line for line in code.splitlines() if line.strip()]
    telling = [line for line in lines if not line.startswith(("import ", "from ", "#"))] or lines
    return one_line("".join(telling[:1]) + " …" * (len(lines) > 1), width)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:.{1 if count < 10 and unit != 'B' else 0}f} {unit}"


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def moment(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp)) if timestamp else ""


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """On a terminal, the last column is cut to fit."""
    from rich.cells import cell_len, set_cell_size

    cells = [
        [inert(re.sub(r"[\t\r\n]+", " ", str(cell))) for cell in row] for row in (header, *rows)
    ]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    room = shutil.get_terminal_size().columns - sum(widths[:-1]) - 2 * (len(widths) - 1)
    for *first, last in cells:
        last = one_line(last, max(room, 20)) if sys.stdout.isatty() else last
        print("  ".join([*map(set_cell_size, first, widths), last]).rstrip())
