"""One session's files, as any process may read them. Every call here blocks."""

import contextlib
import shutil
import time
from functools import cached_property
from pathlib import Path
from typing import Any

from rlm.session import reports
from rlm.session.cells import CellLog, CellRecord, Row
from rlm.session.root import DATABASE, StateRoot
from rlm.session.transcript import Transcript
from rlm.settings import config_dir
from rlm_namespace.chunks import sync
from rlm_namespace.database import Database
from rlm_namespace.errors import UsageError
from rlm_namespace.history import History, State
from rlm_namespace.signing import Signer

_MIGRATIONS = [
    """
    CREATE TABLE session (
        created REAL NOT NULL, used REAL NOT NULL, hash_seed INT NOT NULL,
        cell INT NOT NULL DEFAULT 0, message INT NOT NULL DEFAULT 0,
        oldest INT NOT NULL DEFAULT 0, told BLOB, forked_from TEXT
    );
    CREATE TABLE cells (
        number INTEGER PRIMARY KEY, parent INT, time REAL, code TEXT, base INT, message INT,
        call TEXT, status TEXT, duration REAL, text TEXT, output TEXT, details BLOB,
        saved INT, changes BLOB
    );
    CREATE TABLE messages (
        id INTEGER PRIMARY KEY, parent INT, time REAL, role TEXT, cell INT, text TEXT, data BLOB
    )
    """
]


class Reader:
    """Takes no lock, and sees each commit as the writer makes it."""

    def __init__(self, root: StateRoot, name: str, database: Database) -> None:
        self.root = root
        self.folder = root.folder(name)
        self.name = self.folder.name
        self.database = database
        try:
            database.migrate("session", _MIGRATIONS)
            self.history = History(database)
        except BaseException:
            database.close()
            raise
        self.cells = CellLog(database)
        self.transcript = Transcript(database)

    @classmethod
    def read(cls, root: StateRoot, name: str) -> "Reader":
        return Reader(root, name, Database(root.existing(name) / DATABASE, read_only=True))

    def field(self, name: str) -> Any:
        return self.database.value(f"SELECT {name} FROM session")

    @cached_property
    def signer(self) -> Signer:
        return Signer(config_dir() / "signing-key")

    def state(self, cell: int | None = None, *, signed: bool = False) -> State:
        """The variables now, or as a cell left them."""
        with self.database.transaction():
            commit = None if cell is None else self._kept(cell).commit
            return self.history.state(commit, signer=self.signer if signed else None)

    def _kept(self, cell: int) -> Row:
        row = self.cells.get(cell)
        if cell and row.commit < self.field("oldest"):
            raise UsageError(f"the variables of cell {cell} were dropped by `rlm gc --keep`")
        return row

    def restore_report(self, state: State) -> reports.RestoreReport:
        return reports.restore_report(state, self.cells.unsaved_up_to(self.field("cell")))

    def log(self) -> list[CellRecord]:
        return self.cells.records(writer_lives=self.root.in_use(self.name))

    def output_file(self, cell: int) -> Path:
        return self.folder / "output" / f"{cell}.txt"

    def output(self, cell: int) -> str:
        row = self.cells.get(cell)
        try:
            return self.output_file(cell).read_bytes().decode(errors="replace")
        except FileNotFoundError:
            return row.output

    def fork(self, name: str, at: int | None = None) -> None:
        """Copy the records up to a cell into a new session. The values stay where they are."""
        root, target = self.root, self.root.folder(name)
        if at is not None:
            self._kept(at)
        self._refuse_existing(name)
        with root.lock(name), root.explaining(), root.chunks.lock():
            self._refuse_existing(name)
            draft = target / "draft.db"
            draft.unlink(missing_ok=True)
            self.database.copy_to(draft)
            with contextlib.closing(Reader(root, name, Database(draft))) as copy:
                copy._become_fork(self.name, at)
                highest = copy.cells.highest
            shutil.rmtree(target / "output", ignore_errors=True)
            for file in self.folder.glob("output/*.txt"):
                if int(file.stem) <= highest:
                    (target / "output").mkdir(exist_ok=True)
                    (target / "output" / file.name).hardlink_to(file)
            draft.replace(target / DATABASE)
            sync(target)

    def _refuse_existing(self, name: str) -> None:
        if self.root.has(name):
            raise UsageError(f"there is already a session {name!r}; choose another name")

    def _become_fork(self, origin: str, at: int | None) -> None:
        database, now = self.database, time.time()
        with database.transaction():
            database.query(
                "UPDATE session SET created = ?1, used = ?1, forked_from = ?2", now, origin
            )
            if at is None:
                return
            row = self._kept(at)
            message = self.transcript.as_of(at, row.message)
            self.history.truncate(row.commit)
            database.query("DELETE FROM cells WHERE number > ?", at)
            database.query("UPDATE messages SET cell = 0 WHERE cell > ?", at)
            database.query(
                "UPDATE session SET cell = ?, message = ?, told = NULL, oldest = min(oldest, ?)",
                *(at, message, row.commit),
            )

    def close(self) -> None:
        self.database.close()
