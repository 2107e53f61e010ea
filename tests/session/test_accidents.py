"""The store survives what happens to files and processes in an ordinary day."""

import errno
import fcntl
import json
import os
import random
import shutil
from pathlib import Path

import pytest

import rlm
from rlm.api.core import core_of
from tests.model_server import cell
from tests.session.store import (
    all_chunks,
    assert_one_message,
    big,
    chunks_of,
    database,
    interrupt_rm,
    problems,
)
from tests.session.test_format import DATA
from tests.support import cli, run


def noise(seed):
    return random.Random(seed).randbytes(1_500_000)


# A drive's cache


def test_sqlite_is_asked_to_sync_past_the_drives_cache(session):
    value = core_of(session).store.database.value
    assert (value("PRAGMA fullfsync"), value("PRAGMA checkpoint_fullfsync")) == (1, 1)


@pytest.mark.parametrize("failure", [None, errno.ENOTSUP, errno.EIO])
def test_chunks_are_synced_with_f_fullfsync_where_there_is_one(session, monkeypatch, failure):
    """The call is a stand-in, so this shows what rlm asks for, and not what a Mac then does."""
    full, plain, real = set(), set(), fcntl.fcntl

    def control(descriptor, command, *rest):
        if command != fcntl.F_FULLFSYNC:
            return real(descriptor, command, *rest)
        if failure:
            raise OSError(failure, os.strerror(failure))
        full.add(os.fstat(descriptor).st_ino)
        return 0

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: plain.add(os.fstat(descriptor).st_ino))
    if failure == errno.EIO:
        with pytest.raises(rlm.StoreError, match="Input/output error"):
            session.set("x", noise(1))
        return
    session.set("x", noise(1))
    written = {path.stat().st_ino for chunk in chunks_of("x") for path in (chunk, chunk.parent)}
    assert written <= (plain if failure else full)


# A folder without its database


@pytest.fixture(params=["used", "forked", "first release", "first release, with its lock"])
def lost(request, open_session):
    """A session whose database is now in `backup.db`."""
    if request.param.startswith("first release"):
        shutil.copytree(DATA / "format-1", ".rlm")
        if "lock" in request.param:  # As that release left it. git keeps neither of these.
            database("old").with_name("lock").write_text("process 1 (rlm)")
            database("old").with_name("outbox").mkdir()
    else:
        with open_session("old" if request.param == "used" else "origin") as session:
            session.set("x", noise(1))
        if request.param == "forked":
            assert cli("fork", "old", "-s", "origin").returncode == 0
            assert cli("rm", "origin").returncode == 0
    database("old").rename("backup.db")
    return "old"


def test_a_session_without_its_database_is_refused_and_keeps_its_chunks(lost, open_session):
    before, cure = all_chunks(), "session.db is missing. Restore it from a backup, or delete"
    for arguments in (["exec", "-s", lost, "1"], ["vars", "-s", lost], ["gc"], ["gc", "--keep", 0]):
        assert_one_message(cli(*arguments), cure)
    with pytest.raises(rlm.StoreError, match=cure):
        open_session("other").fork(lost)
    for arguments in (["verify"], ["verify", "-s", lost]):
        done = cli(*arguments)
        assert done.returncode == 1 and done.stdout.startswith("old: ") and cure in done.stdout
    assert cure in cli("sessions", "--json").stdout
    assert all_chunks() == before
    Path("backup.db").rename(database(lost))
    assert problems() == []


def test_rm_removes_a_session_without_its_database(lost):
    assert cli("rm", lost).returncode == 0
    assert json.loads(cli("gc", "--json").stdout)["chunks"] > 0
    assert problems() == []


def test_folders_that_never_had_a_database_are_no_problem(open_session, server):
    server.respond = lambda request: cell("__import__('time').sleep(60)")
    session = open_session(**server.options(), concurrency=1)
    session.run("one")
    queued = session.run("two", vars={"x": noise(1)}, returns=int)
    open_session("half-removed").close()
    interrupt_rm("half-removed")
    for name, files in {"locked": ["lock"], "half-made": ["lock", "draft.db", "output"]}.items():
        database(name).parent.mkdir()
        for file in files:
            database(name).with_name(file).touch()
    assert problems() == []
    assert json.loads(cli("gc", "--json").stdout)["chunks"] == 0
    assert queued.status == "queued" and not database(queued.id).exists()
    assert not list(Path(".rlm/sessions").glob(".*"))
    for name in ("locked", "half-made", "half-removed"):
        assert open_session(name).variables() == []


# A full disk


@pytest.mark.parametrize("room", [0, 200_000], ids=["no rows", "rows"])
def test_the_cells_that_a_full_disk_cost_are_named_on_reopening(no_room, open_session, room):
    session = open_session()
    kernel = int(run(session, "import os; kept = [1]; os.getpid()"))
    session.flush()
    with no_room(kernel, room):
        run(session, f"kept.append({big(1)})", "later = 3")
        with pytest.raises(rlm.StoreError, match="cell 3 is not saved"):
            session.close()
    assert open_session(read_only=True).restore_report.missing_cells == [2, 3]
    assert cli("fork", "copy", "-s", "test").returncode == 0
    for name in ("test", "copy"):
        with open_session(name) as session:
            assert session.restore_report.missing_cells == [2, 3]
            result = session.execute("kept")
            assert (result.cell, result.result) == (4, "[1]")
            assert "Changes to variables by cells 2, 3 are missing" in result.text
            session.flush()
            assert [record.saved for record in session.log()] == [True, False, False, True]
        assert open_session(name).restore_report.missing_cells == []
    assert problems() == []
