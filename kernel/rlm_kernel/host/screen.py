"""Output as a terminal would leave it: no colour codes, and only the last of a line's redraws."""

import re

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][\w]|[78=>])")
_UP_AND_DOWN = "\x1b[A\n"  # As nested progress bars move between redraws.
_LONGEST_LINE = 1 << 16


def as_seen(text: str) -> str:
    if "\x1b" in text:
        text = _ESCAPE.sub("", text.replace(_UP_AND_DOWN, ""))
    if "\r" in text:
        text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    return text


class Screen:
    """Holds each stream's unfinished line back, since it may yet be redrawn."""

    def __init__(self) -> None:
        self._unfinished: dict[str, str] = {}

    def write(self, stream: str, text: str) -> str:
        """Returns what is now final."""
        others = [s for s, line in self._unfinished.items() if s != stream and "\r" not in line]
        earlier = "".join(map(self._unfinished.pop, others))
        text = (self._unfinished.pop(stream, "") + text).replace(_UP_AND_DOWN, "")
        lines, newline, rest = text.rpartition("\n")
        rest = rest[max(rest.rstrip("\r").rfind("\r"), 0) :]
        if len(rest) > _LONGEST_LINE:
            return as_seen(earlier) + as_seen(text)
        self._unfinished[stream] = rest
        return as_seen(earlier) + as_seen(lines + newline)

    def flush(self) -> str:
        lines, self._unfinished = self._unfinished.values(), {}
        return "\n".join(filter(None, map(as_seen, lines)))
