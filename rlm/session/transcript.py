"""The conversation. Messages form a tree, so that a rewind destroys none."""

import time
from dataclasses import dataclass, field
from typing import Any, Literal

from rlm_namespace.database import Database
from rlm_namespace.records import pack

Role = Literal["system", "user", "assistant", "tool"]


@dataclass
class Message:
    id: int
    role: Role
    text: str
    data: dict[str, Any]
    """What only the agent reads: tool calls, thinking, images, usage, the runtime's notes."""
    rendered: Any = field(default=None, compare=False, repr=False)
    """The SDK's form of it, kept so that a turn costs the same however long the history is."""

    @property
    def content(self) -> str:
        """What the model reads."""
        notes = (f"[{note}]" for note in self.data.get("notes", ()))
        return "\n\n".join(filter(None, (self.text, *notes)))


class Transcript:
    def __init__(self, database: Database) -> None:
        self._database = database

    @property
    def head(self) -> int:
        return self._database.value("SELECT message FROM session") or 0

    def append(self, role: Role, text: str, data: dict[str, Any], cell: int = 0) -> Message:
        """Returns once it is on disk. `cell` is the one whose result this is."""
        database = self._database
        with database.transaction():
            number = database.value(
                "INSERT INTO messages VALUES (NULL, ?, ?, ?, ?, ?, ?) RETURNING id",
                *(self.head, time.time(), role, cell, text, pack(data)),
            )
            database.query("UPDATE session SET message = ?, used = ?", number, time.time())
        return Message(number, role, text, data)

    def as_of(self, cell: int, began_at: int) -> int:
        """The last message as of a cell: its result if a model ran it, else the one before it."""
        found = self._database.value("SELECT max(id) FROM messages WHERE cell = ?", cell or -1)
        return int(found or began_at)

    def first_task(self) -> str:
        return self._database.value("SELECT text FROM messages WHERE role = 'user' LIMIT 1") or ""

    def read(self, head: int | None = None) -> list[Message]:
        rows = self._database.query(
            """
            WITH RECURSIVE line(id) AS (
                SELECT ? UNION SELECT parent FROM messages JOIN line USING (id)
            )
            SELECT id, role, text, data FROM messages JOIN line USING (id) ORDER BY id
            """,
            self.head if head is None else head,
        )
        unpack = self._database.unpacked
        return [Message(number, role, text, unpack(data)) for number, role, text, data in rows]
