"""One session's commits.

A record is stored once, with the commits at which it was born and died. So a commit writes only
what changed, and reading any state is one query whose cost does not grow with the history.
"""

import time
from collections.abc import Iterator
from typing import NamedTuple

from rlm_namespace.database import Database
from rlm_namespace.errors import UntrustedError
from rlm_namespace.records import GROUP_PREFIX, Delta, Group, as_text, groups_in
from rlm_namespace.signing import Signer, intact

_MIGRATIONS = [
    """
    CREATE TABLE commits (id INTEGER PRIMARY KEY, time REAL NOT NULL, seal BLOB NOT NULL);
    CREATE TABLE records (
        key TEXT NOT NULL, names TEXT NOT NULL, born INT NOT NULL, died INT,
        seal BLOB NOT NULL, body BLOB NOT NULL
    );
    CREATE UNIQUE INDEX live_records ON records (key) WHERE died IS NULL
    """
]


class State(NamedTuple):
    records: dict[str, bytes]
    damaged: dict[str, list[str]]
    """The keys of records that failed their checksum, with the names that they held."""


class History:
    def __init__(self, database: Database) -> None:
        self._database = database
        database.migrate("namespace", _MIGRATIONS)

    @property
    def head(self) -> int:
        return self._database.value("SELECT max(id) FROM commits") or 0

    def names(self) -> list[str]:
        rows = self._database.query("SELECT names FROM records WHERE died IS NULL AND names != ''")
        return [name for (names,) in rows for name in names.split("\n")]

    def state(self, commit: int | None = None, *, signer: Signer | None = None) -> State:
        """The records at a commit. Give a `signer` if any of them may be unpickled."""
        select = "SELECT key, names, seal, body FROM records WHERE "
        if commit is None:
            rows = self._database.query(select + "died IS NULL")
        else:
            rows = self._database.query(select + "born <= ?1 AND ifnull(died > ?1, 1)", commit)
        state = State({}, {})
        for key, names, seal, body in rows:
            if not intact(key, body, seal):
                state.damaged[key] = names.split("\n") if names else []
            else:
                self._check(signer, key, body, seal)
                state.records[key] = body
        # A session with no variables still has a conversation, which a model would act on.
        for number, seal in self._database.query("SELECT max(id), seal FROM commits"):
            if number and intact(_commit_label(number), b"", seal):
                self._check(signer, _commit_label(number), b"", seal)
        return state

    def commit(self, delta: Delta, signer: Signer) -> int:
        """Append a commit. The caller has made its chunks durable."""
        database = self._database
        with database.transaction():
            number = self.head + 1
            seal = signer.seal(_commit_label(number), b"")
            database.query("INSERT INTO commits VALUES (?, ?, ?)", number, time.time(), seal)
            for key, body in delta.items():
                database.query(
                    "UPDATE records SET died = ? WHERE key = ? AND died IS NULL", number, key
                )
                if body is not None:
                    names = Group.unpack(body).names if key.startswith(GROUP_PREFIX) else []
                    row = key, "\n".join(map(as_text, names)), number, signer.seal(key, body), body
                    database.query("INSERT INTO records VALUES (?, ?, ?, NULL, ?, ?)", *row)
        return number

    def adopt(self, signer: Signer) -> None:
        """Sign everything as this user's own."""
        database = self._database
        with database.transaction():
            for row, key, seal, body in database.query(
                "SELECT rowid, key, seal, body FROM records"
            ):
                if intact(key, body, seal):
                    seal = signer.seal(key, body)
                    database.query("UPDATE records SET seal = ? WHERE rowid = ?", seal, row)
            for (number,) in database.query("SELECT id FROM commits"):
                seal = signer.seal(_commit_label(number), b"")
                database.query("UPDATE commits SET seal = ? WHERE id = ?", seal, number)

    def truncate(self, commit: int) -> None:
        """Drop all that came after a commit. This is for the copy that becomes a fork."""
        self._database.query("DELETE FROM commits WHERE id > ?", commit)
        self._database.query("DELETE FROM records WHERE born > ?", commit)
        self._database.query("UPDATE records SET died = NULL WHERE died > ?", commit)

    def thin(self, oldest: int) -> None:
        """Drop the records that only commits before `oldest` need."""
        self._database.query("DELETE FROM records WHERE died <= ?", oldest)

    def all_groups(self) -> Iterator[tuple[bool, Group | None, list[str]]]:
        """Every stored group with whether it is current, and its names. Damage gives `None`."""
        rows = self._database.query("SELECT key, names, died IS NULL, seal, body FROM records")
        for key, names, live, seal, body in rows:
            if not intact(key, body, seal):
                yield bool(live), None, names.split("\n") if names else [key]
            else:
                yield from ((bool(live), g, g.names) for g in groups_in({key: body}))

    def _check(self, signer: Signer | None, label: str, body: bytes, seal: bytes) -> None:
        if signer and not signer.made(label, body, seal):
            raise UntrustedError(
                f"session {self._database.path.parent.name!r} was not signed with your key, and "
                "loading it would run its author's code. If you trust them, pass --trust "
                "(trust=True)."
            )


def _commit_label(number: int) -> str:
    return f"commit {number}"
