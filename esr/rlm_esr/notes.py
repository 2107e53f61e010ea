"""Entity memory: notes and a journal, anchored to ids that need not be in the graph."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from rlm_esr import checks, context, providers
from rlm_esr.records import Entity, ESRError, JournalEntry, Note, timestamp
from rlm_esr.store import Store

_NOTE = "id", "entity_id", "content", "tags", "session_id", "created_at"
_ENTRY = "id", "entity_id", "transition", "created_at"
_NEWEST, _OLDEST = "created_at DESC, id DESC", "created_at, id"
_OVERVIEW = 50


class Notes:
    def __init__(
        self,
        store: Store,
        provider: str,
        session: str | None,
        refer: Callable[[str, str, str], None],
    ) -> None:
        self._store = store
        self._setting = provider
        self._session = session
        self._refer = refer

    @cached_property
    def _choice(self) -> providers.Choice:
        return providers.choose(self._setting)

    def store(self, entity_id: str, content: str, tags: Iterable[str] = ()) -> Note:
        """Keep a note on an entity, for every session of the project."""
        entity_id, content = checks.name("entity_id", entity_id), checks.filled("content", content)
        given = [tags] if isinstance(tags, str) else checks.listed("tags", tags or ())
        note = self._new_note(entity_id, content, [checks.name("a tag", tag) for tag in given])
        if outside := self._choice.outside:
            note.id = outside.store(note)
            self._refer(entity_id, self._choice.name, str(note.id))
        elif self._choice.stores:
            with self._store.writing():
                note.id = self._store.insert("notes", note)
        return note

    def recall(
        self, entity_id: str | None = None, query: str | None = None, limit: int = 20
    ) -> list[Note]:
        """Notes on an entity, or that hold some text, or both. Newest first.

        `query` is a substring in any case, or an exact entity id.
        """
        entity_id = checks.optional(checks.name, "entity_id", entity_id)
        query, limit = checks.optional(checks.filled, "query", query), checks.whole("limit", limit)
        if entity_id is None and query is None:
            raise ESRError("invalid_value", "give an entity_id, a query or both")
        if outside := self._choice.outside:
            return outside.notes("recall", entity_id, query, limit)
        conditions = {"entity_id = ?": [entity_id]} if entity_id else {}
        if query:
            conditions["(instr(casefold(content), ?) OR entity_id = ?)"] = [query.casefold(), query]
        return self._notes(conditions, _NEWEST, limit)

    def timeline(self, entity_id: str, limit: int = 50) -> list[Note]:
        """An entity's notes from the start, oldest first."""
        entity_id, limit = checks.name("entity_id", entity_id), checks.whole("limit", limit)
        if outside := self._choice.outside:
            return outside.notes("timeline", entity_id, limit)
        return self._notes({"entity_id = ?": [entity_id]}, _OLDEST, limit)

    def journal(
        self, entity_id: str | None = None, transition: str | None = None, limit: int = 30
    ) -> list[JournalEntry]:
        """Changes of state, newest first. Given a `transition`, it adds that and returns it."""
        entity_id = checks.optional(checks.name, "entity_id", entity_id)
        if transition is None:
            return self._history(entity_id, checks.whole("limit", limit))
        if entity_id is None:
            raise ESRError("invalid_value", "a transition needs an entity_id")
        entry = _new_entry(entity_id, checks.filled("transition", transition))
        if outside := self._choice.outside:
            entry.id = outside.record(entry)
        elif self._choice.stores:
            with self._store.writing():
                entry.id = self._store.insert("journal", entry)
        return [entry]

    def import_notes(self, path: str | os.PathLike[str]) -> dict[str, int]:
        """Add what is new in pi-esr's memory.db, which is only read. Returns the counts."""
        from rlm_esr import note_files

        return self._add(*note_files.read(path))

    def _add(
        self, notes: Sequence[Mapping[str, Any]], journal: Sequence[Mapping[str, Any]]
    ) -> dict[str, int]:
        if self._choice.name != "sqlite":
            problem = (
                f"notes are imported into the provider sqlite, and this is {self._choice.name}"
            )
            raise ESRError("invalid_value", problem)

        def added(table: str, columns: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> int:
            known = ({key: row[key] for key in (*columns[1:], "origin")} for row in rows)
            return sum(self._store.insert(table, row, or_="IGNORE") is not None for row in known)

        with self._store.writing():
            return {
                "notes": added("notes", _NOTE, notes),
                "journal": added("journal", _ENTRY, journal),
            }

    def _provider(self) -> tuple[str, str]:
        return self._choice.name, self._choice.why

    def _overview(self) -> dict[str, Any]:
        """How much is held here, and the entities that were written of last."""
        with self._store.reading():
            notes, entities = self._store.query(
                "SELECT count(*), count(DISTINCT entity_id) FROM notes"
            )[0]
            latest = self._store.query(
                "SELECT entity_id, count(*), max(created_at || printf('%020d', id)) AS last, "
                "content FROM notes GROUP BY entity_id ORDER BY last DESC LIMIT ?",
                _OVERVIEW,
            )
            entries = self._store.value("SELECT count(*) FROM journal")
        rows = [(id, count, content) for id, count, _, content in latest]
        return {"notes": notes, "entities": entities, "journal": entries, "latest": rows}

    def _note_transition(self, old: str, entity: Entity) -> None:
        """Call it in the transaction that changed the entity."""
        id, transition = entity.entity_id, f"{old} → {entity.state}"
        label = f": {entity.label}" if entity.label else ""
        tags = ["state-transition", f"from:{old}", f"to:{entity.state}"]
        entry, notes = _new_entry(id, transition), [self._new_note(id, transition + label, tags)]
        if (entity.role, entity.state) == ("Task", "stable"):
            facts = [f"confidence={context.number(entity.confidence)}"]
            summary = f"Completed ({' '.join(facts + context.metric_words(entity))}){label}"
            notes.append(self._new_note(id, summary, ["task-completed"]))
        if outside := self._choice.outside:
            self._store.after_commit(lambda: outside.tell(entry, notes))
        elif self._choice.stores:
            self._store.insert("journal", entry)
            for note in notes:
                self._store.insert("notes", note)

    def _new_note(self, entity_id: str, content: str, tags: list[str]) -> Note:
        own = [f"session:{self._session}"] if self._session else []
        return Note(
            id=None,
            entity_id=entity_id,
            content=content,
            tags=list(dict.fromkeys(tags + own)),
            session_id=self._session,
            created_at=timestamp(),
        )

    def _history(self, entity_id: str | None, limit: int) -> list[JournalEntry]:
        if outside := self._choice.outside:
            return outside.entries(entity_id, limit)
        conditions = {"entity_id = ?": [entity_id]} if entity_id else {}
        rows = self._rows("journal", _ENTRY, conditions, _NEWEST, limit)
        return [JournalEntry(**row) for row in rows]

    def _notes(self, conditions: Mapping[str, list[str]], order: str, limit: int) -> list[Note]:
        rows = self._rows("notes", _NOTE, conditions, order, limit)
        return [Note(**row | {"tags": self._store.decoded(row["tags"])}) for row in rows]

    def _rows(
        self,
        table: str,
        columns: Sequence[str],
        conditions: Mapping[str, list[str]],
        order: str,
        limit: int,
    ) -> list[dict[str, Any]]:
        where = " AND ".join(conditions) or "1"
        statement = (
            f"SELECT {', '.join(columns)} FROM {table} WHERE {where} ORDER BY {order} LIMIT ?"
        )
        values = [value for values in conditions.values() for value in values]
        with self._store.reading():
            rows = self._store.query(statement, *values, limit if self._choice.stores else 0)
        return [dict(zip(columns, row, strict=True)) for row in rows]


def _new_entry(entity_id: str, transition: str) -> JournalEntry:
    return JournalEntry(id=None, entity_id=entity_id, transition=transition, created_at=timestamp())
