"""The conversation. Messages form a tree, so that a rewind destroys none."""

from dataclasses import dataclass, field
from time import time as now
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
    time: float = field(default=0.0, compare=False)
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

    def append(
        self, role: Role, text: str, data: dict[str, Any], cell: int = 0, time: float = 0.0
    ) -> Message:
        """Returns once it is on disk. `cell` is the one whose result this is."""
        # A lone surrogate, as from a file name that is not UTF-8, could be neither stored nor sent.
        database, text, time = self._database, text.encode(errors="replace").decode(), time or now()
        with database.transaction():
            number = database.value(
                "INSERT INTO messages VALUES (NULL, ?, ?, ?, ?, ?, ?) RETURNING id",
                *(self.head, time, role, cell, text, pack(data)),
            )
            database.query("UPDATE session SET message = ?, used = ?", number, now())
        return Message(number, role, text, data, time)

    def move_to(self, message: int) -> None:
        """Go on from another message. Those that leave the branch stay in the tree."""
        self._database.query("UPDATE session SET message = ?", message)

    def as_of(self, cell: int, began_at: int) -> int:
        """The last message as of a cell: its result if a model ran it, else the one before it."""
        found = self._database.value("SELECT max(id) FROM messages WHERE cell = ?", cell or -1)
        return int(found or began_at)

    def first_task(self) -> str:
        return self._database.value("SELECT text FROM messages WHERE role = 'user' LIMIT 1") or ""

    def read(self, head: int | None = None) -> list[Message]:
        """The branch that ends at `head`, or else the present one."""
        return self._select(
            """
            WHERE id IN (
                WITH RECURSIVE line(id) AS (
                    SELECT ? UNION SELECT parent FROM messages JOIN line USING (id)
                )
                SELECT id FROM line
            )
            """,
            self.head if head is None else head,
        )

    def everything(self) -> list[Message]:
        return self._select("")

    def _select(self, condition: str, *parameters: Any) -> list[Message]:
        select = f"SELECT id, role, text, data, time FROM messages {condition} ORDER BY id"
        return [
            Message(number, role, text, self._database.unpacked(data), time)
            for number, role, text, data, time in self._database.query(select, *parameters)
        ]
