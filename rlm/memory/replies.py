"""What the Observer and Reflector are shown, and what is accepted back. All of it is pure."""

import itertools
import math
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from rlm.agent.replies import Reply
from rlm.memory import messages, tokens
from rlm.session.transcript import Message

EMPTY = "its reply was empty"
NOTHING_NEW = "Nothing new was noted here. `memory.raw` has these messages."
_UNPARSABLE = "its reply was unparsable: it has no <observations> block"
_SECTIONS = "observations", "current-task", "suggested-response"
_TAGS = "|".join([*_SECTIONS, "user|agent|cell|output|runtime|messages|earlier|guidance"])
# After a name, as in `Promise<User>`, it is no tag.
_TAG_START = re.compile(rf"(?:(?<!\w)<|<(?=/))(?=/?\s*(?:{_TAGS})\b)", re.I)
_SECTION_END = rf"(?=\s*(?:<(?:{'|'.join(_SECTIONS)})>|\Z))"
_SAYS_NOTHING_NEW = re.compile(r"(?<![a-z])(no|none|nothing|already|n/a)(?![a-z])", re.I)
_LONGEST_REMARK = 200
_DATE = re.compile(r"[#* ]*Date\b")
_SPEAKERS = {"user": "user", "assistant": "agent", "tool": "output", "system": "runtime"}
_LEAST_PART = 50
_LONGEST_TIMES, _LONGEST_PLUS = 3, 500
"""Notes may have this many times the tokens of their source, and this many more."""


class Unusable(ValueError):
    """Its message is the cause."""


class Late(Exception):
    """No reply came, which says nothing of what was asked."""


class Part(NamedTuple):
    tag: str
    text: str
    attributes: str = ""


class Notes(NamedTuple):
    observations: str
    task: str
    response: str


class Quoting:
    """Keeps the texts of one request from closing our tags, or passing for another speaker.

    What looks like one of our tags gets a bracket that none of the texts holds. The model copies
    that into its notes, where it is changed back.
    """

    def __init__(self, *parts: Part) -> None:
        texts = "\n".join(part.text for part in parts)
        self._bracket = "<"
        if _TAG_START.search(texts):
            taken = set(texts)
            self._bracket = next(c for c in map(chr, itertools.count(0x27E8)) if c not in taken)

    def tagged(self, *parts: Part) -> str:
        return "\n".join(
            f"<{tag}{attributes}>\n{_TAG_START.sub(self._bracket, text)}\n</{tag}>"
            for tag, text, attributes in parts
        )

    def shown(self, earlier: Sequence[Part], said: Sequence[Part]) -> str:
        return f"{self.tagged(*earlier)}\n\n<messages>\n{self.tagged(*said)}\n</messages>".lstrip()

    def restored(self, text: str) -> str:
        return re.sub(rf"{self._bracket}(?=/?\s*(?:{_TAGS})\b)", "<", text, flags=re.I)

    def notes(self, reply: str) -> Notes:
        """A tag that an earlier section quotes, from a cell's output perhaps, does not count."""
        found = []
        for tag in _SECTIONS:
            text, reply = _without_section(reply, tag)
            found.append(text)
        if found[0] is None and (remark := reply.strip()):
            if len(remark) > _LONGEST_REMARK or not _SAYS_NOTHING_NEW.search(remark):
                raise Unusable(_UNPARSABLE)
            found[0] = remark  # It may go on with "except that".
        return Notes(*(self.restored(text) if text and text.strip() else "" for text in found))

    def rewrite(self, reply: str) -> str:
        """It replaces the whole log, so it may be neither empty nor a remark."""
        text, _ = _without_section(reply, "observations")
        if text is None:
            raise Unusable(_UNPARSABLE)
        if not text.strip():
            raise Unusable("its <observations> block was empty")
        return self.restored(text)


def transcript(chosen: Sequence[Message], room: float) -> list[Part]:
    """A cell too large for the window goes in with its middle left out."""
    parts = [Part(*part) for message in chosen for part in _parts(message)]
    if (excess := messages.total(chosen) / room) > 1:
        parts = [part._replace(text=_shrunk(part.text, excess)) for part in parts]
    return parts


def in_place_of(skipped: Sequence[Message]) -> str:
    """What the user said there may be a rule, so some of it is kept."""
    said = "\n".join(one.text for one in skipped if messages.is_request(one))
    where = f"{skipped[0].id}:{skipped[-1].id}"
    note = f"No notes could be made of messages {where}. `memory.raw({where!r})` has them."
    kept = tokens.abridged(said, messages.total(skipped) // 4)
    return f"{note} In them, the user said:\n{kept}" if said else note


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


def whole_text(reply: Reply, source: str, *, may_be_empty: bool = False) -> str:
    if reply.finish == "length":
        raise Unusable("its reply was cut off at the length limit")
    if reply.finish == "content_filter":
        raise Unusable("it declined to answer")
    if not reply.text.strip() and not may_be_empty:
        raise Unusable(EMPTY)
    if is_repetitive(reply.text, source):
        raise Unusable("its reply was repetitive")
    return reply.text.strip()


def is_repetitive(text: str, source: str) -> bool:
    """A model that is stuck repeats a line, or a phrase within one, more than its source does.

    Only words count, so that a table's rule does not.
    """
    copied = "\n".join(_worded_lines(source))
    lines = [line for line in _worded_lines(text) if len(line) > 8]
    counts = Counter(lines)
    surplus = (n - max(copied.count(_middle(line)), 1) for line, n in counts.items() if n > 1)
    if len(lines) >= 10 and sum(n for n in surplus if n > 0) >= len(lines) * 2 / 3:
        return True
    looping = (line for line in counts if len(zlib.compress(line.encode())) < len(line) / 15)
    return any(_middle(line) not in copied for line in looping)


def _worded_lines(text: str) -> list[str]:
    return [" ".join(re.findall(r"[^\W_]+", line)) for line in text.splitlines()]


def _middle(line: str) -> str:
    """Without what a note puts around a quotation."""
    return line[len(line) // 4 : -len(line) // 4]


def refuse_if_swollen(reply: str, source_tokens: int) -> None:
    if (size := tokens.count(reply)) > _LONGEST_TIMES * source_tokens + _LONGEST_PLUS:
        sizes = f"{size:,} tokens for {source_tokens:,}"
        raise Unusable(f"its notes were far longer than their source: {sizes}")


def _without_section(reply: str, tag: str) -> tuple[str | None, str]:
    """The section, and the rest. It runs to the last closing tag, as its text may quote one."""
    for end in (_SECTION_END, ""):
        if found := re.search(rf"<{tag}>\n?(.*)</{tag}>{end}", reply, re.S | re.I):
            return found[1].removesuffix("\n"), reply[: found.start()] + reply[found.end() :]
    return None, re.sub(rf"<{tag} ?/>", "", reply, flags=re.I)
