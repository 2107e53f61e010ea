"""Reaches into the project's state folder, as a failing disk or another program would."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import pytest

from rlm.session import upkeep
from rlm.session.root import StateRoot
from rlm_namespace.records import Group
from tests.support import cli


def big(seed, size=1_500_000):
    """Code for a value of several chunks that does not compress."""
    return f"__import__('random').Random({seed}).randbytes({size})"


def database(name="test"):
    return Path(".rlm/sessions", name, "session.db")


def sql(statement, *parameters, name="test"):
    with contextlib.closing(sqlite3.connect(database(name))) as connection, connection:
        return connection.execute(statement, parameters).fetchall()


def record(variable):
    rows = sql("SELECT names, body FROM records WHERE died IS NULL")
    return next(body for names, body in rows if variable in names.split("\n"))


def chunks_of(variable):
    store = StateRoot(Path(".rlm")).chunks
    return [store.path(address) for address in Group.unpack(record(variable)).chunks()]


def all_chunks():
    return set(Path(".rlm/chunks").glob("??/*"))


def interrupt_rm(name):
    """`rlm rm`, stopped when it has deleted the database and nothing else."""

    def delete_one_file(folder):
        (folder / "session.db").unlink()
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "rmtree", delete_one_file)
        upkeep.remove(StateRoot(Path(".rlm")), name)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def problems():
    """What `rlm verify` finds: the names, and whether their present value is hit."""
    done = cli("verify", "--json")
    found = [(one["names"], one["current"]) for one in json.loads(done.stdout)["problems"]]
    assert done.returncode == bool(found)
    return found


def assert_one_message(done, words, code=1):
    assert done.returncode == code, done.stderr
    assert done.stderr.startswith("rlm: ") and done.stderr.count("\n") == 1, done.stderr
    assert words in done.stderr
