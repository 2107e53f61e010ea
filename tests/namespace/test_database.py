"""Several processes may be the first to open one database."""

import sqlite3
import threading
from contextlib import closing

from rlm_namespace.database import Database

STEPS = ["CREATE TABLE notes (text)", "INSERT INTO notes VALUES ('once')"]


def test_a_migration_that_another_has_just_made_is_not_made_again(project):
    class Overtaken(Database):
        def transaction(self):
            with closing(Database(self.path)) as other:
                other.migrate("test", STEPS)
            return super().transaction()

    with closing(Overtaken(project / "new.db")) as database:
        database.migrate("test", STEPS)
        assert database.query("SELECT text FROM notes") == [("once",)]


def test_opening_waits_for_whoever_is_creating_the_file(project):
    with closing(sqlite3.connect(project / "new.db", check_same_thread=False)) as creator:
        creator.execute("BEGIN IMMEDIATE")
        finish = threading.Timer(0.05, creator.commit)
        finish.start()
        try:
            with closing(Database(project / "new.db")) as database:
                assert database.value("PRAGMA journal_mode") == "wal"
        finally:
            finish.join()
