"""Reads pi-esr's `memory.db`."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from rlm_esr import checks
from rlm_esr.interchange import existing_file
from rlm_esr.records import ESRError

Row = dict[str, Any]


def read(path: str | os.PathLike[str]) -> tuple[list[Row], list[Row]]:
    """Its notes and its journal."""
    file = existing_file(path)
    # Without a log to read, `immutable` keeps SQLite from leaving files beside it.
    logged = any(Path(f"{file.resolve()}-{log}").exists() for log in ("wal", "journal"))
    options = "mode=ro" if logged else "mode=ro&immutable=1"
    address = f"{file.absolute().as_uri()}?{options}"
    with checks.at(file):
        try:
            with closing(sqlite3.connect(address, uri=True, isolation_level=None)) as database:
                database.row_factory = sqlite3.Row
                database.execute("BEGIN")
                return (
                    _rows(database, "observations", "session_id, content, tags", _note),
                    _rows(database, "journal", "transition", _entry),
                )
        except sqlite3.Error as error:
            problem = f"it cannot be read as pi-esr's memory.db: {error}"
            raise ESRError("invalid_value", problem) from None


def _rows(
    database: sqlite3.Connection, table: str, columns: str, convert: Callable[[Any], Row]
) -> list[Row]:
    found = []
    statement = f"SELECT id, entity_id, created_at, {columns} FROM {table} ORDER BY id"
    for row in database.execute(statement):
        with checks.at(f"{table}, row {row['id']}"):
            shared = {
                "entity_id": checks.text("entity_id", row["entity_id"]),
                "created_at": checks.moment("created_at", row["created_at"] or ""),
                # Two projects' files both count from 1, so the id alone would not do.
                "origin": hashlib.sha256(ascii(tuple(row)).encode()).hexdigest()[:32],
            }
            found.append(shared | convert(row))
    return found


def _note(row: Any) -> Row:
    try:
        tags = json.loads(row["tags"] or "[]")
    except (TypeError, ValueError):
        raise checks.invalid("tags", "a JSON array", row["tags"]) from None
    return {
        "content": checks.text("content", row["content"]),
        "tags": [checks.text("a tag", tag) for tag in checks.listed("tags", tags)],
        "session_id": checks.optional(checks.text, "session_id", row["session_id"]),
    }


def _entry(row: Any) -> Row:
    return {"transition": checks.text("transition", row["transition"])}
