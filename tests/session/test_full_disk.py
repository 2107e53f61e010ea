"""A full disk is a notice and a retry, and spoils nothing."""

import contextlib
import random
import resource
from pathlib import Path

import pytest

import rlm
from tests.session.store import all_chunks, assert_one_message, big, problems
from tests.support import cli, run


def start(session):
    kernel = int(run(session, "import os; kept = [1]; os.getpid()"))
    session.flush()
    return kernel


@pytest.mark.parametrize(
    "size, room, culprit",
    [(3_000_000, 200_000, "outbox"), (100, 0, "session.db")],
    ids=["chunks", "commit"],
)
def test_cells_run_on_a_full_disk_and_are_saved_once_there_is_room(
    no_room, open_session, resume, size, room, culprit
):
    session = open_session()
    with no_room(start(session), room):
        run(session, f"value = {big(1, size)}; kept.append(2)")
        with pytest.raises(rlm.StoreError, match=f"cell 2 is not saved: .*{culprit}"):
            session.flush()
        result = session.execute("later = len(value); later")
        assert result.result == str(size)
        assert "Cell 2 is not saved" in result.text
        with pytest.raises(rlm.StoreError, match="cell 3 is not saved"):
            session.flush()
        assert not any(Path(".rlm/sessions/test/outbox").iterdir())
        with rlm.Session.open("test", read_only=True) as reader:
            assert reader.get("kept") == [1]
    session.flush()
    assert "not saved" not in session.execute("kept").text
    session = resume(session)
    assert session.restore_report.missing_cells == []
    assert [record.cell for record in session.log()] == [1, 2, 3, 4]
    assert run(session, f"kept, later, value == {big(1, size)}") == f"([1, 2], {size}, True)"
    assert problems() == []


def test_closing_on_a_full_disk_raises_and_keeps_the_last_commit(no_room, open_session):
    session = open_session()
    with no_room(start(session), 0):
        run(session, f"kept.append({big(1)})")
        with pytest.raises(rlm.StoreError, match="cell 2 is not saved"):
            session.close()
    assert run(open_session(), "kept") == "[1]"
    assert problems() == []


def test_set_rewind_and_fork_change_nothing_on_a_full_disk(no_room, open_session):
    session = open_session()
    with no_room(start(session), 0):
        for attempt in (
            lambda: session.set("kept", 2),
            lambda: session.set("kept", random.randbytes(100_000)),
            lambda: session.rewind(0),
            lambda: session.fork("copy"),
            lambda: open_session("new"),
        ):
            with pytest.raises(rlm.StoreError, match=r"cannot (use|write to)"):
                attempt()
        assert run(session, "kept") == "[1]"
    with session.fork("copy") as fork:
        assert fork.get("kept") == [1]
    assert open_session("new").variables() == []
    assert problems() == []


def test_with_no_room_a_session_can_be_read_and_says_why_it_cannot_be_written(session):
    session.set("x", 1)
    session.close()

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    assert cli("vars", preexec_fn=limit).stdout.splitlines()[1].startswith("x ")
    assert_one_message(cli("exec", "-s", "test", "x", preexec_fn=limit), "Make room")
    assert cli("exec", "-s", "test", "x").stdout == "1\n"


def test_deleting_the_value_that_does_not_fit_lets_the_rest_be_saved(small_disk, open_session):
    session = open_session()
    run(session, f"huge = {big(1, 14_000_000)}; small = 1", f"del huge; medium = {big(2)}")
    session.flush()
    assert [v.name for v in session.variables()] == ["medium", "small"]


def test_a_full_disk_can_be_looked_at_and_freed(small_disk, open_session):
    for seed, name in enumerate(["test", "old"]):
        with open_session(name) as session:
            session.set("x", random.Random(seed).randbytes(1_000_000))
    assert cli("rm", "old").returncode == 0
    with small_disk.full():
        assert_one_message(cli("exec", "-s", "test", "len(x)"), "Make room")
        reader = open_session(read_only=True)
        assert len(reader.get("x")) == 1_000_000
        assert problems() == []
        before = all_chunks()
        assert cli("gc").returncode == 0
        assert all_chunks() < before
        writer = open_session()
        run(writer, "y = len(x)")
        writer.flush()
        assert reader.get("y") == 1_000_000


def test_a_session_appears_whole_or_not_at_all_however_little_room_is_left(small_disk):
    made = []
    for pages in range(0, 60, 2):
        with small_disk.full(pages * 4096), contextlib.suppress(rlm.StoreError):
            rlm.Session.open(f"s{pages}").close()
            made.append(pages)
        with rlm.Session.open(f"s{pages}") as session:
            session.set("x", pages)
            assert session.get("x") == pages
    assert 0 < len(made) < 30
