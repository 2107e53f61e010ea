"""The places where notes and the journal can be kept."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from rlm_esr.records import JournalEntry, Note
from rlm_esr.store import Store, folded

_COLUMNS = {
    "notes": ("entity_id", "content", "tags", "session_id", "created_at"),
    "journal": ("entity_id", "transition", "created_at"),
}
_NEWEST, _OLDEST = "created_at DESC, id DESC", "created_at, id"
_OVERVIEW = 50
_MOST_READ = 100_000
_AUTOMATIC = {"state-transition", "task-completed"}
_VITAL = re.compile(r"\W*(decision|decided|block(er|ed)|rule)s?\b", re.I)
Rows = Sequence[Mapping[str, Any]]


class NoteStore(Protocol):
    """It is given checked values. What adds a record returns its id, if it was kept."""

    def add_note(self, note: Note) -> int | str | None: ...

    def add_entry(self, entry: JournalEntry) -> int | str | None: ...

    def add_transition(self, entry: JournalEntry, notes: Iterable[Note]) -> None:
        """Call it in the transaction that changed the entity."""

    def recall(self, entity_id: str | None, query: str | None, limit: int) -> list[Note]: ...

    def timeline(self, entity_id: str, limit: int) -> list[Note]: ...

    def entries(self, entity_id: str | None, limit: int) -> list[JournalEntry]: ...


def written_on(note_store: NoteStore, entity_id: str) -> list[Note]:
    """The notes that people and agents stored: the vital ones, then the rest, newest first."""
    notes = note_store.recall(entity_id, None, _MOST_READ)
    written = (note for note in notes if _AUTOMATIC.isdisjoint(note.tags))
    return sorted(written, key=is_vital, reverse=True)


def is_vital(note: Note) -> bool:
    """Whether a tag or its first word calls it a decision, a blocker or a rule."""
    return any(map(_VITAL.match, (note.content, *note.tags)))


class Nowhere:
    """The provider `null`."""

    def add_note(self, note: Note) -> None:
        pass

    def add_entry(self, entry: JournalEntry) -> None:
        pass

    def add_transition(self, entry: JournalEntry, notes: Iterable[Note]) -> None:
        pass

    def recall(self, entity_id: str | None, query: str | None, limit: int) -> list[Note]:
        return []

    def timeline(self, entity_id: str, limit: int) -> list[Note]:
        return []

    def entries(self, entity_id: str | None, limit: int) -> list[JournalEntry]:
        return []


class Tables:
    """The provider `sqlite`: two tables beside the graph's."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def add_note(self, note: Note) -> int | None:
        with self._store.writing():
            return self._store.insert("notes", note)

    def add_entry(self, entry: JournalEntry) -> int | None:
        with self._store.writing():
            return self._store.insert("journal", entry)

    def add_transition(self, entry: JournalEntry, notes: Iterable[Note]) -> None:
        self._store.insert("journal", entry)
        for note in notes:
            self._store.insert("notes", note)

    def add_imported(self, notes: Rows, journal: Rows) -> dict[str, int]:
        """Returns how many of each were new."""
        with self._store.writing():
            return {
                "notes": sum(self._import("notes", row) for row in notes),
                "journal": sum(self._import("journal", row) for row in journal),
            }

    def _import(self, table: str, row: Mapping[str, Any]) -> bool:
        known = {column: row[column] for column in (*_COLUMNS[table], "origin")}
        return self._store.insert(table, known, or_="IGNORE") is not None

    def recall(self, entity_id: str | None, query: str | None, limit: int) -> list[Note]:
        conditions = _about(entity_id)
        if query:
            conditions["(instr(folded(content), ?) OR entity_id = ?)"] = [folded(query), query]
        return self._notes(conditions, _NEWEST, limit)

    def timeline(self, entity_id: str, limit: int) -> list[Note]:
        return self._notes(_about(entity_id), _OLDEST, limit)

    def entries(self, entity_id: str | None, limit: int) -> list[JournalEntry]:
        rows = self._select("journal", _about(entity_id), _NEWEST, limit)
        return [JournalEntry(**row) for row in rows]

    def overview(self) -> dict[str, Any]:
        """How much is held here, and the entities that were written of last."""
        with self._store.reading():
            [(notes, entities)] = self._store.query(
                "SELECT count(*), count(DISTINCT entity_id) FROM notes"
            )
            # SQLite takes `content` from the row that has the maximum.
            latest = self._store.query(
                "SELECT entity_id, count(*), max(created_at || printf('%020d', id)) AS last, "
                "content FROM notes GROUP BY entity_id ORDER BY last DESC LIMIT ?",
                _OVERVIEW,
            )
            entries = self._store.value("SELECT count(*) FROM journal")
        rows = [(id, count, content) for id, count, _, content in latest]
        return {"notes": notes, "entities": entities, "journal": entries, "latest": rows}

    def _notes(self, conditions: Mapping[str, list[str]], order: str, limit: int) -> list[Note]:
        rows = self._select("notes", conditions, order, limit)
        return [Note(**row | {"tags": self._store.decoded(row["tags"])}) for row in rows]

    def _select(
        self, table: str, conditions: Mapping[str, list[str]], order: str, limit: int
    ) -> list[dict[str, Any]]:
        """`conditions` maps each one's SQL to its parameters."""
        columns = ("id", *_COLUMNS[table])
        where = " AND ".join(conditions) or "1"
        statement = (
            f"SELECT {', '.join(columns)} FROM {table} WHERE {where} ORDER BY {order} LIMIT ?"
        )
        parameters = [value for values in conditions.values() for value in values]
        with self._store.reading():
            rows = self._store.query(statement, *parameters, limit)
        return [dict(zip(columns, row, strict=True)) for row in rows]


def _about(entity_id: str | None) -> dict[str, list[str]]:
    return {"entity_id = ?": [entity_id]} if entity_id else {}
