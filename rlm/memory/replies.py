"""What the Observer and Reflector are shown, and what is accepted back. All of it is pure."""

import itertools
import math
import re
import zlib
from collections.abc import Iterator, Sequence
from datetime import datetime

from rlm.agent.replies import Reply
from rlm.memory import messages, tokens
from rlm.session.transcript import Message

_OUR_TAGS = re.compile(
    r"<(?=/?\s*(user|agent|cell|output|runtime|messages|earlier|observations|guidance)\b)", re.I
)
# Ranges are the runtime's to give, and these headings would pass for its own.
_OUR_HEADINGS = re.compile(r"^#+ *(Messages \d+:\d+|Current task|Suggested response) *\n?", re.M)
_DATE = re.compile(r"[#* ]*Date\b")
_SPEAKERS = {"user": "user", "assistant": "agent", "tool": "output", "system": "runtime"}
_LEAST_PART = 50


class Unusable(ValueError):
    """Its message is the cause."""


def tagged(tag: str, text: str, attributes: str = "") -> str:
    """Nothing in `text` can close the tag, or pass for another speaker."""
    return f"<{tag}{attributes}>\n{_OUR_TAGS.sub('&lt;', text)}\n</{tag}>"


def transcript(chosen: Sequence[Message], room: float) -> str:
    """A cell too large for the window goes in with its middle left out."""
    parts = [part for message in chosen for part in _parts(message)]
    if (excess := messages.total(chosen) / room) > 1:
        parts = [(tag, _shrunk(text, excess), attributes) for tag, text, attributes in parts]
    return "\n".join(["<messages>", *(tagged(*part) for part in parts), "</messages>"])


def _shrunk(text: str, factor: float) -> str:
    return tokens.abridged(text, max(int(tokens.count(text) / factor), _LEAST_PART))


def _parts(message: Message) -> Iterator[tuple[str, str, str]]:
    code = messages.original(message).code
    when = datetime.fromtimestamp(message.time).strftime(' at="%a %Y-%m-%d %H:%M"')
    if message.text:
        yield _SPEAKERS[message.role], message.text, "" if message.role == "tool" else when
    if code:
        yield "cell", code, "" if message.text else when
    if images := len(message.data.get("images", ())):
        yield "runtime", f"That came with {images} image(s).", ""
    for note in message.data.get("notes", ()):
        yield "runtime", note, ""


def parts_of(log: str, room: float) -> list[str]:
    """Even parts of about `room` tokens at most. Each begins under the date that it belongs to."""
    if tokens.count(log) <= room:
        return [log]
    lines = log.splitlines(keepends=True)
    starts = list(itertools.accumulate(map(tokens.count, lines), initial=0))
    share = starts[-1] / math.ceil(starts[-1] / room)
    parts: dict[float, str] = {}
    date = ""
    for start, line in zip(starts, lines, strict=False):
        is_date = bool(_DATE.match(line))
        number = start // share
        if number not in parts:
            parts[number] = "" if is_date else date
        parts[number] += line
        if is_date:
            date = line
    return [part.strip() for part in parts.values()]


def whole_text(reply: Reply) -> str:
    if reply.finish == "length":
        raise Unusable("its reply was cut off at the length limit")
    if reply.finish == "content_filter":
        raise Unusable("it declined to answer")
    if not reply.text.strip():
        raise Unusable("its reply was empty")
    if is_repetitive(reply.text):
        raise Unusable("its reply was repetitive")
    return reply.text.strip()


def is_repetitive(text: str) -> bool:
    """A model that is stuck repeats a line, or a phrase within one."""
    lines = [line for line in map(str.strip, text.splitlines()) if len(line) > 8]
    if len(lines) >= 10 and len(set(lines)) <= len(lines) / 3:
        return True
    return any(len(zlib.compress(line.encode())) < len(line) / 15 for line in lines)


def _block(tag: str) -> re.Pattern[str]:
    """From the first opening tag to the last closing one, as the content may quote either."""
    return re.compile(rf"<{tag}>(.*)</{tag}>", re.S | re.I)


def _section(text: str, tag: str) -> str | None:
    found = _block(tag).search(text)
    return _OUR_HEADINGS.sub("", found[1]).strip() if found else None


def beside_notes(text: str, tag: str) -> str:
    """A tag that the observations quote, from a cell's output perhaps, does not count."""
    return _section(_block("observations").sub("", text), tag) or ""


def observations(text: str) -> str:
    if (found := _section(text, "observations")) is None:
        raise Unusable("its reply was unparsable: it has no <observations> block")
    if not found:
        raise Unusable("its <observations> block was empty")
    return found
