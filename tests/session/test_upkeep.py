"""`rlm gc`, `rm` and `verify`."""

import json
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import rlm
from rlm.session import upkeep
from rlm.session.root import StateRoot
from rlm.session.writer import Writer
from tests.session.store import (
    all_chunks,
    assert_one_message,
    big,
    chunks_of,
    database,
    interrupt_rm,
    problems,
)
from tests.support import cli, run


def gc(*arguments):
    return json.loads(cli("gc", "--json", *arguments).stdout)


def noise(seed):
    return random.Random(seed).randbytes(1_500_000)


def test_gc_frees_only_what_no_session_refers_to(session, open_session):
    session.set("x", noise(1))
    session.set("x", noise(2))
    needed = all_chunks()
    with session.fork("copy") as fork:
        fork.set("y", noise(3))
    assert gc()["chunks"] == 0
    only_the_forks = all_chunks() - needed
    size = sum(path.stat().st_size for path in only_the_forks)
    assert cli("rm", "copy").returncode == 0
    assert gc() == {"chunks": len(only_the_forks), "bytes": size, "busy": []}
    assert all_chunks() == needed


def test_keep_drops_old_values_but_not_the_log(session, open_session):
    run(session, f"early = {big(0)}", *(f"x = {big(seed)}" for seed in (1, 2, 3)))
    session.flush()
    assert gc("--keep", 2) == {"chunks": 0, "bytes": 0, "busy": ["test"]}
    session.close()
    assert 1_400_000 < gc("--keep", 2)["bytes"] < 1_600_000
    session = open_session()
    assert len(session.log()) == 4
    for attempt in (lambda: session.rewind(2), lambda: session.fork("copy", at=1)):
        with pytest.raises(rlm.UsageError, match="dropped by `rlm gc --keep`"):
            attempt()
    session.rewind(3)
    assert (session.get("early"), session.get("x")) == (noise(0), noise(2))
    session.close()
    gc("--keep", 0)
    assert all_chunks() == {*chunks_of("early"), *chunks_of("x")}
    assert problems() == []


def test_keep_thins_only_the_named_session(session, open_session):
    run(session, f"x = {big(1)}", f"x = {big(2)}")
    session.fork("copy").close()
    session.close()
    assert gc("--keep", 1, "-s", "test")["chunks"] == 0
    fork = open_session("copy")
    fork.rewind(1)
    assert fork.get("x") == noise(1)


def test_gc_is_safe_beside_a_session_that_is_committing(session, project):
    root, done = StateRoot(project / ".rlm"), threading.Event()

    def collect():
        rounds = 0
        while not done.is_set():
            assert upkeep.collect(root).chunks == 0
            rounds += 1
        return rounds

    with ThreadPoolExecutor(1) as pool:
        collecting = pool.submit(collect)
        try:
            for seed in range(15):
                assert session.execute(f"x = {big(seed)}").notices == []
                assert session.get("x") == noise(seed)
        finally:
            done.set()
        assert collecting.result() > 1
    assert problems() == []


@pytest.mark.parametrize("through", ["cell", "set"])
def test_a_commit_survives_gc_taking_a_chunk_that_it_counted_on(
    session, open_session, project, monkeypatch, through
):
    with open_session("old") as old:
        old.set("x", noise(1))
    upkeep.remove(root := StateRoot(project / ".rlm"), "old")
    commit, freed = Writer.commit, []

    def collect_first(*arguments):
        freed.append(upkeep.collect(root).chunks)
        commit(*arguments)

    monkeypatch.setattr(Writer, "commit", collect_first)
    if through == "cell":
        run(session, f"x = {big(1)}")
    else:
        session.set("x", noise(1))
    assert session.get("x") == noise(1)
    assert freed[0] > 0


def test_gc_frees_the_half_saved_chunks_of_a_killed_writer_only(session):
    session.set("x", 1)
    (waiting := database().with_name("outbox") / ("ab" * 32)).write_bytes(bytes(100))
    assert gc()["chunks"] == 0
    session.close()
    assert gc()["bytes"] == 100
    assert not waiting.exists()


def test_rm_deletes_a_session_and_leaves_its_forks_whole(session, open_session):
    session.set("x", noise(1))
    session.fork("copy").close()
    assert_one_message(cli("rm", "test"), "in use")
    session.close()
    assert_one_message(cli("rm", "test", "absent"), "no session 'absent'", code=2)
    assert database().exists()
    assert cli("rm", "test").returncode == 0
    assert not database().parent.exists()
    gc()
    assert open_session("copy").get("x") == noise(1)
    assert open_session().variables() == []


def test_the_remains_of_a_killed_rm_do_not_leak_into_a_fork(session, open_session):
    session.set("wanted", 1)
    with open_session("doomed") as doomed:
        doomed.set("stale", 2)
        shutil.copytree(database("doomed").parent, database("copy").parent)
    interrupt_rm("copy")
    with session.fork("copy") as fork:
        assert [variable.name for variable in fork.variables()] == ["wanted"]


def test_verify_tells_an_earlier_value_from_a_present_one(session):
    session.set("x", noise(1))
    earlier = chunks_of("x")[0]
    session.set("x", noise(2))
    assert cli("verify").stdout == f"Sessions: 1. Chunks: {len(all_chunks())}. Problems: none.\n"
    earlier.unlink()
    assert cli("verify").stdout.startswith("test: x (an earlier value): chunk ")
    chunks_of("x")[0].unlink()
    assert problems() == [(["x"], False), (["x"], True)]


def test_upkeep_of_an_empty_project_creates_nothing():
    for arguments in (["verify"], ["gc", "--keep", 1], ["sessions"]):
        assert cli(*arguments).returncode == 0
    assert not Path(".rlm").exists()
