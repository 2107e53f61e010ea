"""SQLite, as every package here uses it: WAL, explicit transactions, and versioned tables."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlm_namespace.errors import StoreError


class Database:
    """One connection that any thread may use."""

    def __init__(self, path: Path, *, read_only: bool = False, shared_disk: bool = False) -> None:
        self.path = path
        self.read_only = read_only
        self._lock = threading.RLock()
        self._durable: bool | None = None
        with self._errors():
            self._connection = sqlite3.connect(
                f"{path.absolute().as_uri()}?mode={'ro' if read_only else 'rwc'}",
                uri=True,
                timeout=30,
                isolation_level=None,
                check_same_thread=False,
            )
            if not read_only:
                # WAL needs shared memory, which machines that share only a disk do not have.
                self._connection.execute(
                    f"PRAGMA journal_mode={'DELETE' if shared_disk else 'WAL'}"
                )

    def migrate(self, owner: str, steps: Sequence[str]) -> None:
        """Bring `owner`'s tables up to date. Its format version is the number of steps taken."""
        version = 0
        if self.query("SELECT 1 FROM sqlite_master WHERE name = 'formats'"):
            version = self.value("SELECT version FROM formats WHERE owner = ?", owner) or 0
        if version > len(steps):
            raise StoreError(
                f"{self.path} was written by a newer rlm ({owner} format {version}; this one "
                f"reads up to {len(steps)}). Upgrade rlm-kernel to open it."
            )
        if version == len(steps):
            return
        with self.transaction():
            self.query("CREATE TABLE IF NOT EXISTS formats (owner TEXT PRIMARY KEY, version INT)")
            for statement in ";".join(steps[version:]).split(";"):
                self.query(statement)
            self.query("INSERT OR REPLACE INTO formats VALUES (?, ?)", owner, len(steps))

    def query(self, statement: str, *parameters: Any) -> list[Any]:
        with self._lock, self._errors():
            return self._connection.execute(statement, parameters).fetchall()

    def value(self, statement: str, *parameters: Any) -> Any:
        rows = self.query(statement, *parameters)
        return rows[0][0] if rows else None

    @contextmanager
    def transaction(self, *, durable: bool = True) -> Iterator[None]:
        """All or nothing. One that is not `durable` survives a kill, but maybe not a power cut."""
        with self._lock:
            if self._connection.in_transaction:
                yield
                return
            if durable != self._durable:
                self.query(f"PRAGMA synchronous={'FULL' if durable else 'NORMAL'}")
                self._durable = durable
            self.query("BEGIN" if self.read_only else "BEGIN IMMEDIATE")
            try:
                yield
                self.query("COMMIT")
            finally:
                self._connection.rollback()

    def copy_to(self, path: Path) -> None:
        with self._lock, self._errors():
            target = sqlite3.connect(path)
            try:
                self._connection.backup(target)
            finally:
                target.close()

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise StoreError(f"cannot use {self.path}: {error}") from error
