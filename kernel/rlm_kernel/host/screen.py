"""Output as a terminal would leave it: no colour codes, and only the last of a line's redraws."""

import re

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][\w]|[78=>])")
_DOWN_AND_UP = re.compile(r"\n[^\n]*?\x1b\[A")  # As an inner progress bar is drawn.
_REDRAWN = re.compile(r"\r[^\r\n]")
_LONGEST_LINE = 1 << 16


def as_seen(text: str) -> str:
    if "\x1b" in text:
        text = _ESCAPE.sub("", _without_inner_bars(text))
    if "\r" in text:
        text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    return text


def _without_inner_bars(text: str) -> str:
    count = text.count("\x1b[A")
    while count:
        text, count = _DOWN_AND_UP.subn("", text)
    return text


class Screen:
    """Holds each stream's unfinished line back, since it may yet be redrawn."""

    def __init__(self) -> None:
        self._unfinished: dict[str, str] = {}

    def write(self, stream: str, text: str) -> str:
        """Returns what is now final."""
        held = self._unfinished
        others = [s for s in held if s != stream and ("\r" not in held[s] or "\n" in held[s])]
        earlier = "".join(map(held.pop, others))
        text = _without_inner_bars(held.pop(stream, "") + text)
        lines, newline, rest = text.rpartition("\n")
        rest = rest[max(rest.rstrip("\r").rfind("\r"), 0) :]
        if _REDRAWN.search(lines, lines.rfind("\n") + 1):  # The cursor may come back up to it.
            lines, newline, bar = lines.rpartition("\n")
            rest = f"\r{as_seen(bar)}\n{rest}"
        if len(rest) > _LONGEST_LINE:
            return as_seen(earlier) + as_seen(text)
        self._unfinished[stream] = rest
        return as_seen(earlier) + as_seen(lines + newline)

    def flush(self) -> str:
        lines, self._unfinished = self._unfinished.values(), {}
        return "\n".join(filter(None, map(as_seen, lines)))
