"""The store survives what happens to files and processes in an ordinary day."""

import errno
import fcntl
import os
import random

import pytest

import rlm
from rlm.api.core import core_of
from tests.session.store import chunks_of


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
