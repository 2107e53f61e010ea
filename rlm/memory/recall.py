"""Reads and searches a session's original messages. Every call blocks."""

import itertools
import re
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import NamedTuple

from rlm.memory import messages
from rlm.memory.records import Hit, Page
from rlm.memory.store import Store
from rlm.session.transcript import Line, Message, Transcript
from rlm_namespace.errors import UsageError

_ROLES = ("user", "assistant", "tool")
_MAX_LIMIT, _MAX_QUERY, _PATTERN_SECONDS = 10_000, 10_000, 30
_BEFORE_MATCH, _SNIPPET = 80, 240
Finder = Callable[[str], int]
"""Where it matches in a text, or -1."""


def page(
    transcript: Transcript,
    cursor: int | str | None,
    number: int,
    limit: int,
    detail: str,
    role: str | None,
    session: str | None,
) -> Page:
    _check_limit(limit)
    if type(number) is not int or not number:
        raise UsageError(f"pages count 1, 2… from the cursor and -1, -2… before it, not {number!r}")
    if detail not in ("low", "high"):
        raise UsageError(f"detail is 'low' or 'high', not {detail!r}")
    if role not in (None, *_ROLES):
        raise UsageError(f"role is one of {', '.join(_ROLES)}, not {role!r}")
    line, first, last = _locate(transcript, cursor)

    def walk(part: Line, *, backwards: bool = False) -> Iterator[Message]:
        found = transcript.along(part, backwards=backwards)
        return (message for message in found if message.role in ((role,) if role else _ROLES))

    earlier, later = walk(line.within(0, first - 1), backwards=True), walk(line.within(first, last))
    ahead, behind = (later, earlier) if number > 0 else (earlier, later)
    skipped = (abs(number) - 1) * limit
    found = list(itertools.islice(ahead, skipped, skipped + limit + 1))
    further, nearer = len(found) > limit, bool(skipped) or next(behind, None) is not None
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


def _check_limit(limit: int) -> None:
    if type(limit) is not int or not 1 <= limit <= _MAX_LIMIT:
        raise UsageError(f"limit is a number from 1 to {_MAX_LIMIT:,}, not {limit!r}")


class _Text(NamedTuple):
    id: int | str
    first: int
    last: int
    time: float
    role: str
    text: str


class Search:
    def __init__(
        self, query: str, limit: int, regex: bool, before: int | str | None, after: int | str | None
    ) -> None:
        _check_limit(limit)
        if not isinstance(query, str) or not query.strip() or len(query) > _MAX_QUERY:
            raise UsageError(f"the query is text of 1 to {_MAX_QUERY:,} characters")
        self._limit = limit
        self._before, self._after = _bound("before", before), _bound("after", after)
        # Each round has the phrases that the index can narrow by, and the test that decides.
        self._rounds: list[tuple[list[str], Finder]] = [([], _pattern(query))] if regex else []
        if not regex:
            phrase, words = [query.strip()], query.split()
            self._rounds.append((phrase, _holding(phrase)))
            if len(words) > 1:
                self._rounds += [(words, _in_order(words)), (words, _holding(words))]

    def run(self, stores: Iterable[Store]) -> list[Hit]:
        ranked = [hit for store in stores for hit in self._in(store)]
        return [hit for _, hit in sorted(ranked, key=lambda one: one[0])[: self._limit]]

    def _in(self, store: Store) -> Iterable[tuple[tuple[int, float], Hit]]:
        hits: dict[int | str, tuple[tuple[int, float], Hit]] = {}
        for rank, (phrases, find) in enumerate(self._rounds):
            for source in _texts(store, phrases) if len(hits) < self._limit else ():
                fresh = (one for one in source if one.id not in hits and self._in_bounds(one))
                matches = ((one, at) for one in fresh if (at := find(one.text)) >= 0)
                for one, at in itertools.islice(matches, self._limit):
                    about = messages.moment(one.time), one.role, _snippet(one.text, at)
                    hits[one.id] = (rank, one.time), Hit(one.id, *about, store.session.name)
        return hits.values()

    def _in_bounds(self, text: _Text) -> bool:
        before, after = self._before, self._after
        if before is not None and (text.last if type(before) is int else text.time) >= before:
            return False
        return after is None or (text.first if type(after) is int else text.time) > after


def _texts(store: Store, phrases: list[str]) -> list[Iterator[_Text]]:
    """The messages and the observations that may match, each oldest first."""
    transcript, log = store.session.transcript, store.log()
    ids, indexed = store.candidates(phrases)
    line = transcript.line(_last_finished(transcript))
    narrowed = (m for id in ids if id in line for m in transcript.between(id, id))
    found = itertools.chain(narrowed, transcript.along(line.within(indexed + 1, None)))
    said = (
        _Text(m.id, m.id, m.id, m.time, m.role, messages.searchable(messages.original(m)))
        for m in found
        if m.role != "system"
    )
    wanted = {-id for id in ids if id < 0}
    groups = (group for group in (*log.groups, *log.buffered) if group.id in wanted)
    return [said, (_Text(g.range, g.first, g.last, g.time, "observation", g.text) for g in groups)]


def _last_finished(transcript: Transcript) -> int:
    """The cell that searches holds its own query."""
    latest = transcript.along(transcript.line(), backwards=True)
    for answered, message in enumerate(latest):
        if message.role != "tool":
            running = answered < len(message.data.get("calls", ()))
            return next((m.id for m in latest), 0) if running else transcript.head
    return 0


def _holding(phrases: Iterable[str]) -> Finder:
    folded = [phrase.casefold() for phrase in phrases]
    return lambda text: min(map(text.casefold().find, folded))


def _in_order(words: Iterable[str]) -> Finder:
    folded = [word.casefold() for word in words]

    def find(text: str) -> int:
        text, end = text.casefold(), 0
        for word in folded:
            if (at := text.find(word, end)) < 0:
                return -1
            end = at + len(word)
        return text.find(folded[0])

    return find


def _pattern(query: str) -> Finder:
    """`re` would hold the GIL, and so the whole host, for as long as a bad pattern backtracks."""
    import regex

    try:
        pattern = regex.compile(query, regex.IGNORECASE | regex.MULTILINE)
    except regex.error as error:
        raise UsageError(f"the query is not a regular expression: {error}") from None
    deadline = time.monotonic() + _PATTERN_SECONDS

    def find(text: str) -> int:
        try:
            left = max(deadline - time.monotonic(), 0)
            found = pattern.search(text, timeout=left, concurrent=True)
        except TimeoutError:
            raise UsageError(f"the pattern took over {_PATTERN_SECONDS} s; simplify it") from None
        return int(found.start()) if found else -1

    return find


def _bound(name: str, value: int | str | None) -> int | float | None:
    """An `int` is a message's id, and a `float` a time."""
    if value is None or str(value).isdecimal():
        return None if value is None else int(value)
    try:
        return datetime.fromisoformat(value).timestamp()  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise UsageError(f"{name} is a message's id or an ISO time, not {value!r}") from None


def _snippet(text: str, at: int) -> str:
    start = max(at - _BEFORE_MATCH, 0)
    return "…" * bool(start) + text[start : start + _SNIPPET] + "…" * (start + _SNIPPET < len(text))
