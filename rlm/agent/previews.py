"""Shows a model the start of each file that its task names.

Models that need the fenced protocol are mostly small. Told to look first, they still guess a
table's columns, and then guess again.
"""

import contextlib
import logging
import os
import re
import sqlite3
from collections.abc import Callable, Iterable
from pathlib import Path

from rlm.session.transcript import Message
from rlm_kernel.decoding import NotTextError, decode
from rlm_kernel.toolbox.walk import walk

_log = logging.getLogger(__name__)
_FILE_NAME = re.compile(r"(?<![\w./~-])(?:\./)?((?:\w[\w.-]*/)*\w[\w.-]*\.\w+)")
_MAX_FILES = 4
_SHOWN_UNNAMED = (".py", ".db", ".sqlite", ".sqlite3")
_DATA = (".csv", ".tsv", ".json", ".jsonl", ".log")
_READ_BYTES = 1 << 16
_WHOLE_UP_TO = 1200
_FIRST_CHARACTERS = 400
_MAX_TABLES = 12
_FIRST_ROWS = 3
_MAX_WORDS = 3
_WIDEST = 200
_SEARCHED = 10_000_000


def files_named(task: str, cwd: Path) -> list[str]:
    """Never a link, through which a sandboxed cell could have the host read what it cannot."""
    paths = {name: cwd.resolve() / name for name in _FILE_NAME.findall(task[:10_000])}
    return [name for name, path in paths.items() if os.path.isfile(path) and path.resolve() == path]


def as_attached(name: str, content: str) -> str:
    return f"The file {name} holds:\n{content}"


def unread(names: Iterable[str], task: Message) -> list[str]:
    """A file that came with the task has been read, but data must still be computed on."""
    notes = task.data.get("notes", ())

    def is_attached(name: str) -> bool:
        starts = as_attached(name, ""), as_attached(f"./{name}", "")
        return any(note.startswith(starts) for note in notes)

    return [name for name in names if name.lower().endswith(_DATA) or not is_attached(name)]


def files_in_question(task: str, cwd: Path) -> list[str]:
    """Those that the task names, or else a very small project's code and databases."""
    if named := files_named(task, cwd):
        return named
    found = [path.name for path, _ in walk(cwd, recursive=False) if path.suffix in _SHOWN_UNNAMED]
    return files_named(" ".join(found), cwd) if len(found) <= _MAX_FILES else []


def previews(task: Message, cwd: Path, of_context: Callable[[str], str] | None) -> list[str]:
    found = list(filter(None, [of_context and of_context(task.text)]))
    names = (files_named if of_context else files_in_question)(task.text, cwd)
    for name in unread(names, task)[:_MAX_FILES]:
        try:
            with (path := cwd.resolve() / name).open("rb") as file:
                start = file.read(_READ_BYTES)
            is_database = start.startswith(b"SQLite format 3\0")
            found.append(_database(name, path) if is_database else _text(name, start))
        except (OSError, NotTextError, sqlite3.Error) as error:
            _log.info("no preview of %s: %s", name, error)
    return found


def _text(name: str, start: bytes) -> str:
    if len(start) == _READ_BYTES:  # Half a character would spoil the guess at the encoding.
        start = start[: start.rfind(b"\n") & ~1] if b"\0" in start else start.rpartition(b"\n")[0]
    text, encoding, _ = decode(start)
    arguments = [] if encoding == "utf-8" else [f'encoding="{encoding}"']
    if name.lower().endswith((".csv", ".tsv")):
        delimiter = max(",;\t|", key=text.partition("\n")[0].count)
        arguments += [f"delimiter={delimiter!r}"] * (delimiter != ",")
    advice = f"\nRead it with {', '.join(arguments)}." if arguments else ""
    return f"{name} {_start_of(text)}{advice}"


def sample_of(name: str, text: str, task: str) -> str:
    """Its first lines, and the first line that holds each of a few words of the task."""
    lines = [line[:_WIDEST] for line in text[:_FIRST_CHARACTERS].splitlines()[:2]]
    searched = text[:_SEARCHED]
    words = dict.fromkeys(re.findall(r"\w{5,}", task[:1000]))
    for word in sorted(words, key=len, reverse=True)[:_MAX_WORDS]:
        pattern = re.compile(rf"\b{word}\b", re.I)
        if not pattern.search("\n".join(lines)) and (found := pattern.search(searched)):
            start = max(searched.rfind("\n", 0, found.start()) + 1, found.start() - _WIDEST // 2)
            lines += ["…", searched[start : start + _WIDEST].partition("\n")[0]]
    return "\n".join([f"A few lines of `{name}`, to show its format:", *lines, "…"])


def _start_of(text: str) -> str:
    """The rest of a sentence about it."""
    text = text[: 2 * _WHOLE_UP_TO].replace("\r\n", "\n").rstrip()
    if len(text) <= _WHOLE_UP_TO:
        return f"holds:\n{text}"
    rows = text[:_FIRST_CHARACTERS].split("\n")
    is_nested = rows[0].strip() in ("{", "[")
    shown = (rows[:-1] or rows)[: 8 if is_nested else 4]
    return "\n".join(["begins:", *shown, "…"])


def _database(name: str, path: Path) -> str:
    lines = [f"{name} is an SQLite database. Query it with sqlite3. Its tables:"]
    address = f"{path.as_uri()}?mode=ro&immutable=1"
    with contextlib.closing(sqlite3.connect(address, uri=True)) as database:
        tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage LIMIT ?"
        for (table,) in database.execute(tables, [_MAX_TABLES]).fetchall():
            quoted = table.replace('"', '""')
            rows = database.execute(f'SELECT * FROM "{quoted}" LIMIT {_FIRST_ROWS + 1}')
            columns = ", ".join(column[0] for column in rows.description)
            first = rows.fetchall()
            more = ", … and more rows" * (len(first) > _FIRST_ROWS)
            shown = str(first[:_FIRST_ROWS])[1:-1][:_FIRST_CHARACTERS]
            lines.append(f"{table}({columns}): {shown}{more}")
    return "\n".join(lines)
