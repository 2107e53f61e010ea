"""What the input line understands."""

import codeop
import re
import warnings
from typing import NamedTuple

from rlm import commands

CELL = ">>>"
_MOST_LINES, _MOST_CHARACTERS = 10, 1000
_BEGIN, _END = "\x1b[200~", "\x1b[201~"
"""As a terminal brackets a paste, so none can hold them."""
_BRACKETED = re.compile(f"{re.escape(_BEGIN)}(.*?){re.escape(_END)}", re.DOTALL)
_MARKER = re.compile(r"\[paste \d+: [\d,]+ \w+\]")


class Line(NamedTuple):
    """What was entered."""

    typed: str
    """With its long pastes folded."""
    text: str

    @property
    def code(self) -> str | None:
        """The cell that it asks for, if it does. `![figure](a.png)` is Markdown."""
        if re.match(r"![^\[]", self.typed) or self.typed.startswith("![paste "):
            return f"%%shell\n{self.text.removeprefix('!').removeprefix('!').strip()}"
        return code_in(self.text) if self.text.startswith(CELL) else None

    @property
    def is_private(self) -> bool:
        return self.typed.startswith("!!")

    @property
    def is_task(self) -> bool:
        return self.code is None and not commands.is_one(self.typed)


def code_in(line: str) -> str:
    """A cell as typed, or as pasted from Python's own prompt."""
    first, *rest = line.removeprefix(CELL).removeprefix(" ").split("\n")
    return "\n".join([first, *(re.sub(r"^(>>>|\.\.\.)( |$)", "", one) for one in rest)])


def continuation(line: str) -> str | None:
    """What Enter inserts if the input is unfinished. A blank line ends a block, as in Python."""
    if not line.startswith(CELL):
        return None
    code = code_in(line)
    last = code.rpartition("\n")[2]
    try:
        with warnings.catch_warnings(action="ignore"):
            unfinished = codeop.compile_command(code, symbol="exec") is None
    except (SyntaxError, ValueError, OverflowError):
        unfinished = False  # Perhaps a magic. The kernel will say.
    if not last.strip() or not (unfinished or last[0] in " \t"):
        return None
    indent = last.removesuffix(last.lstrip())
    return f"\n{indent}    " if last.rstrip().endswith(":") else f"\n{indent}"


class Pastes:
    """A long paste stands in the input as one short marker."""

    def __init__(self) -> None:
        self._by_marker: dict[str, str] = {}

    def add(self, pasted: str) -> str:
        """What to insert."""
        pasted = pasted.replace("\r\n", "\n").replace("\r", "\n")
        lines = len(pasted.strip("\n").split("\n"))
        if lines <= _MOST_LINES and len(pasted) <= _MOST_CHARACTERS:
            return pasted
        size = f"{lines:,} lines" if lines > 1 else f"{len(pasted):,} characters"
        self._by_marker[marker := f"[paste {len(self._by_marker) + 1}: {size}]"] = pasted
        return marker

    def unfolded(self, typed: str) -> str:
        return _MARKER.sub(lambda found: self._by_marker.get(found[0], found[0]), typed)

    def for_history(self, typed: str) -> str:
        """A marker would mean nothing in a later session, and a bare paste could be a command."""
        return _MARKER.sub(lambda one: self._bracketed(one[0]), typed)

    def _bracketed(self, marker: str) -> str:
        return f"{_BEGIN}{self._by_marker[marker]}{_END}" if marker in self._by_marker else marker

    def from_history(self, stored: str) -> str:
        return _BRACKETED.sub(lambda one: self.add(one[1]), stored)

    def kept_whole(self, old: str, new: str, cursor: int) -> tuple[str, int]:
        """The input and its cursor after an edit. Half a marker would be sent for the paste."""
        spans = [one.span() for one in _MARKER.finditer(old) if one[0] in self._by_marker]
        grown = len(new) - len(old)
        start, end = min(cursor, cursor - grown), max(cursor, cursor - grown)
        if grown < 0 and new == old[:start] + old[end:]:
            hit = [span for span in spans if span[0] < end and start < span[1]]
            start, end = min([start, *(a for a, _ in hit)]), max([end, *(b for _, b in hit)])
            return old[:start] + old[end:], start
        if grown > 0 and start >= 0 and old == new[:start] + new[end:]:
            at = next((b for a, b in spans if a < start < b), start)
            return old[:at] + new[start:end] + old[at:], at + grown
        return new, cursor
