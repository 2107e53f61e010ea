"""Chooses where entity memory lives, and talks to a provider from another package."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from rlm_esr.records import JournalEntry, Note, timestamp
from rlm_namespace.errors import RLMError, UsageError, describe

_GROUP = "rlm.memory"
_METHODS = ("store", "recall", "timeline", "journal")
NOT_STORED = "Nothing was stored, because the memory provider is null."


class Outside:
    """It has `memory`'s four methods, and answers with dicts or objects like our records."""

    def __init__(self, name: str, provider: Any) -> None:
        self._name = name
        self._provider = provider

    def store(self, note: Note) -> int | str:
        stored = self._call("store", note.entity_id, note.content, note.tags)
        if (id := _field(stored, "id")) is None:
            raise RLMError(f"the memory provider {self._name} returned a note with no id")
        return id if isinstance(id, int) else str(id)

    def record(self, entry: JournalEntry) -> int | str:
        added = self._call("journal", entry.entity_id, entry.transition, 1)
        return _field(added[0] if isinstance(added, list) and added else added, "id") or ""

    def notes(self, method: str, *args: Any) -> list[Note]:
        return [
            Note(
                id=_field(one, "id"),
                entity_id=_field(one, "entity_id"),
                content=_field(one, "content"),
                tags=list(_field(one, "tags") or ()),
                session_id=_field(one, "session_id"),
                created_at=_time(one),
            )
            for one in self._call(method, *args)
        ]

    def entries(self, entity_id: str | None, limit: int) -> list[JournalEntry]:
        return [
            JournalEntry(
                id=_field(one, "id"),
                entity_id=_field(one, "entity_id"),
                transition=_field(one, "transition"),
                created_at=_time(one),
            )
            for one in self._call("journal", entity_id, None, limit)
        ]

    def tell(self, entry: JournalEntry, notes: Iterable[Note]) -> None:
        """The change is committed by now, so a failure must not read as a refusal."""
        try:
            self.record(entry)
            for note in notes:
                self.store(note)
        except RLMError as error:
            warnings.warn(f"{entry.entity_id}'s change was not journalled: {error}", stacklevel=1)

    def _call(self, method: str, *args: Any) -> Any:
        try:
            return getattr(self._provider, method)(*args)
        except Exception as error:
            raise RLMError(f"the memory provider {self._name} failed: {describe(error)}") from error


def _field(record: Any, name: str) -> Any:
    return record.get(name) if isinstance(record, Mapping) else getattr(record, name, None)


def _time(record: Any) -> str:
    found = _field(record, "created_at") or ""
    return found if isinstance(found, str) else timestamp(found)


class Choice(NamedTuple):
    name: str
    why: str
    outside: Outside | None = None

    @property
    def stores(self) -> bool:
        return self.name != "null"


def choose(setting: str) -> Choice:
    if setting == "sqlite":
        return Choice("sqlite", "the default")
    if setting == "null":
        return Choice("null", "memory.provider is null, so nothing is stored")
    from importlib.metadata import entry_points

    installed = sorted(entry_points(group=_GROUP), key=lambda point: point.name)
    passed_over = []
    for point in (point for point in installed if setting in ("auto", point.name)):
        try:
            provider = point.load()
            provider = provider() if callable(provider) else provider
            if lacking := [m for m in _METHODS if not callable(getattr(provider, m, None))]:
                raise RLMError(f"it lacks {', '.join(lacking)}")
            if not getattr(provider, "available", lambda: True)():
                raise RLMError("it is not available")
        except Exception as error:
            passed_over.append(f"{point.name}: {describe(error)}")
        else:
            why = f"memory.provider is {setting}, and it is available"
            return Choice(point.name, why, Outside(point.name, provider))
    reasons = f" ({'; '.join(passed_over)})" if passed_over else ""
    if setting == "auto":
        return Choice("sqlite", f"memory.provider is auto, and no other is available{reasons}")
    names = ", ".join(["sqlite", "auto", "null", *(point.name for point in installed)])
    raise UsageError(f"memory.provider cannot be {setting!r}{reasons}. There are: {names}.")
