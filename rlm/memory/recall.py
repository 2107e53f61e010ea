"""Reads a session's original messages by the page. Every call blocks."""

import itertools
import re
from collections.abc import Iterator

from rlm.memory import messages
from rlm.memory.records import Page
from rlm.session.transcript import Line, Message, Transcript
from rlm_namespace.errors import UsageError

_ROLES = ("user", "assistant", "tool")
_MAX_LIMIT = 10_000


def page(
    transcript: Transcript,
    cursor: int | str | None,
    number: int,
    limit: int,
    detail: str,
    role: str | None,
    session: str | None,
) -> Page:
    check_limit(limit)
    if type(number) is not int or not number:
        raise UsageError(f"pages count 1, 2… from the cursor and -1, -2… before it, not {number!r}")
    if detail not in ("low", "high"):
        raise UsageError(f"detail is 'low' or 'high', not {detail!r}")
    if role not in (None, *_ROLES):
        raise UsageError(f"role is one of {', '.join(_ROLES)}, not {role!r}")
    roles = (role,) if role else _ROLES
    line, first, last = _locate(transcript, cursor)

    def walk(part: Line, *, backwards: bool = False) -> Iterator[Message]:
        found = transcript.along(part, backwards=backwards)
        return (message for message in found if message.role in roles)

    earlier = walk(line.within(0, first - 1), backwards=True)
    later = walk(line.within(first, last))
    ahead, behind = (later, earlier) if number > 0 else (earlier, later)
    skipped = (abs(number) - 1) * limit
    found = list(itertools.islice(ahead, skipped, skipped + limit + 1))
    further = len(found) > limit
    nearer = bool(skipped) or next(behind, None) is not None
    chosen = [messages.original(message) for message in found[:limit]]
    if number > 0:
        return Page(chosen, further, nearer, detail, session)
    return Page(chosen[::-1], nearer, further, detail, session)


def _locate(transcript: Transcript, cursor: int | str | None) -> tuple[Line, int, int | None]:
    """A cursor may point off the present branch, as a plan's summaries do."""
    if cursor is None:
        return transcript.line(), 0, None
    if not (parts := re.fullmatch(r"\s*(\d{1,18})(?:\s*:\s*(\d{1,18}))?\s*", str(cursor))):
        raise UsageError(f"a cursor is a message's id or a range such as '12:40', not {cursor!r}")
    first, last = int(parts[1]), int(parts[2] or parts[1])
    for id in (first, last):
        if not transcript.between(id, id):
            raise UsageError(f"there is no message {id} in this session")
    line = transcript.line_through(last)
    if first not in line or first > last:
        raise UsageError(f"{cursor!r} is no range: message {first} does not lead to {last}")
    return line, first, last if parts[2] else None


def check_limit(limit: int) -> None:
    if type(limit) is not int or not 1 <= limit <= _MAX_LIMIT:
        raise UsageError(f"limit is a number from 1 to {_MAX_LIMIT:,}, not {limit!r}")
