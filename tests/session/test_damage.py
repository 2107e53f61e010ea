"""Damage costs only the values that use the damaged bytes, and names them."""

import random
from pathlib import Path

import pytest

import rlm
from rlm_namespace.chunks import DamagedChunkError, address_of, encode, read_chunk
from tests.session.store import (
    all_chunks,
    assert_one_message,
    big,
    chunks_of,
    database,
    flipped,
    problems,
    record,
    sql,
)
from tests.support import cli, run

HURT = random.Random(1).randbytes(1_500_000)
INJURIES = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:1000]),
    "missing": Path.unlink,
    "flipped": lambda path: path.write_bytes(flipped(path.read_bytes(), 5000)),
}


@pytest.fixture
def saved(session):
    run(session, f"hurt = [{big(1)}]; alias = hurt; other = {big(2)}; small = 3")
    session.close()


@pytest.mark.parametrize("injury", INJURIES)
def test_a_damaged_chunk_costs_only_its_values_until_it_is_mended(saved, open_session, injury):
    chunk = chunks_of("alias")[1]
    original = chunk.read_bytes()
    INJURIES[injury](chunk)
    before = all_chunks()
    assert problems() == [(["alias", "hurt"], True)]

    session = open_session()
    assert run(session, "len(other), small") == "(1500000, 3)"
    result = session.execute("len(hurt)")
    assert result.error.type == "LostValueError"
    assert "Could not load alias, hurt: chunk" in result.text
    assert sorted(session.restore_report.lost) == ["alias", "hurt"]
    with pytest.raises(rlm.LostValueError, match="hurt cannot be loaded: chunk"):
        session.get("hurt")
    assert cli("gc", "--keep", 0).returncode == 0
    assert all_chunks() == before

    chunk.write_bytes(original)
    assert run(session, "len(hurt[0]), alias is hurt") == "(1500000, True)"
    assert session.restore_report.lost == {}


@pytest.mark.parametrize("injury", INJURIES)
def test_rebinding_the_same_value_heals_its_chunk_for_every_name(saved, open_session, injury):
    INJURIES[injury](chunks_of("alias")[1])
    session = open_session()
    run(session, f"hurt = [{big(1)}]")
    assert {v.name: v.state for v in session.variables()}["hurt"] == "saved"
    assert "hurt" not in session.restore_report.lost
    assert session.get("hurt") == session.get("alias") == [HURT]
    assert problems() == []


def test_setting_the_same_value_heals_its_chunk(session):
    session.set("hurt", HURT)
    INJURIES["flipped"](chunks_of("hurt")[0])
    session.set("hurt", HURT)
    assert session.get("hurt") == HURT


def test_no_flipped_bit_in_a_compressed_chunk_gives_wrong_bytes():
    data, path = b"".join(b"%d," % (i % 70) for i in range(5000)), Path("chunk")
    stored, refused = b"".join(encode(data)), 0
    assert stored.startswith(b"Z")
    for at in range(len(stored)):
        path.write_bytes(flipped(stored, at))
        try:
            assert read_chunk(path, address_of(data)) == data
        except DamagedChunkError:
            refused += 1
    assert refused > len(stored) * 0.9


def test_a_chunk_that_cannot_be_read_counts_as_damaged(saved):
    chunk = chunks_of("other")[0]
    chunk.unlink()
    chunk.mkdir()
    assert problems() == [(["other"], True)]


def flip_in_file(text, at):
    data = database().read_bytes()
    assert text in data
    database().write_bytes(data.replace(text, flipped(text, at)))


RECORD_INJURIES = {
    "body": lambda: flip_in_file(record("alias")[:60], 50),
    "key": lambda: flip_in_file(b"=aliasalias\nhurt", 3),
    "seal": lambda: sql("UPDATE records SET seal = zeroblob(40) WHERE key = '=alias'"),
    "type": lambda: sql("UPDATE records SET seal = 7 WHERE key = '=alias'"),
}


@pytest.mark.parametrize("injury", RECORD_INJURIES)
def test_a_damaged_record_costs_only_its_names(saved, open_session, resume, injury):
    RECORD_INJURIES[injury]()
    before = all_chunks()
    assert (["alias", "hurt"], True) in problems()
    assert cli("gc").returncode == 0
    assert all_chunks() == before

    session = open_session()
    assert session.restore_report.lost == dict.fromkeys(["alias", "hurt"], "its record is damaged")
    result = session.execute("len(other), small")
    assert result.result == "(1500000, 3)"
    assert "alias (its record is damaged), hurt (its record is damaged)" in result.text
    with pytest.raises(rlm.LostValueError, match="its record is damaged"):
        session.get("hurt")

    run(session, "alias = 'healed'")
    session = resume(session)
    assert list(session.restore_report.lost) == ["hurt"]
    assert session.execute("len(hurt)").error.type == "LostValueError"
    run(session, "del hurt")
    session = resume(session)
    assert (session.restore_report.lost, session.get("alias")) == ({}, "healed")
    assert problems() == [(["alias", "hurt"], False)]


def test_a_flipped_bit_in_the_index_costs_nothing(saved, open_session, resume):
    ((page,),) = sql("SELECT rootpage FROM sqlite_master WHERE name = 'live_records'")
    data = database().read_bytes()
    at = data.index(b"=small", (page - 1) * 4096, page * 4096)
    database().write_bytes(flipped(data, at + 5))
    assert problems() == [([], True)]
    session = open_session()
    assert run(session, "found = small; del small; found") == "3"
    assert "small" not in [variable.name for variable in resume(session).variables()]
    assert problems() == []


def test_a_rewind_crosses_a_damaged_record_both_ways(session, open_session, resume):
    run(session, "x = 'first'", "x = 'second'")
    session.close()
    sql("UPDATE records SET body = x'00' WHERE key = '=x' AND died IS NULL")
    session = open_session()
    session.rewind(1)
    assert (session.restore_report.lost, session.get("x")) == ({}, "first")
    session.rewind(2)
    assert list(resume(session).restore_report.lost) == ["x"]


def test_a_stray_file_in_the_store_is_neither_fatal_nor_collected(session):
    run(session, f"x = {big(1)}")
    session.flush()
    stray = chunks_of("x")[0].with_name(".DS_Store")
    stray.touch()
    Path(".rlm/sessions/test/outbox/.DS_Store").touch()
    run(session, "y = 2")
    assert session.get("y") == 2
    assert cli("gc").returncode == 0
    assert stray.exists()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: b"not a database" * 500,
        lambda data: data[: len(data) // 2],
        lambda data: data[:4096] + b"\xff" * (len(data) - 4096),
        lambda data: data.replace(b"CREATE TABLE cells", b"CREATE T\xc1BLE cells"),
    ],
    ids=["emptied", "overwritten", "truncated", "pages", "schema"],
)
def test_a_damaged_database_gives_one_clear_error_and_is_left_alone(open_session, spoil):
    with open_session() as session:
        session.set("x", HURT)
    open_session("healthy").close()
    database().write_bytes(spoilt := spoil(database().read_bytes()))
    before = all_chunks()
    for options in ({}, {"trust": True}, {"read_only": True}):
        with pytest.raises(rlm.StoreError, match=r"session\.db is damaged .* backup"):
            open_session(**options).variables()
    assert_one_message(cli("gc"), "is damaged")
    assert problems() == [([], True)]
    listed = cli("sessions").stdout
    assert "healthy" in listed and "unreadable" in listed
    assert all_chunks() == before
    assert database().read_bytes() == spoilt or not spoilt
    assert cli("rm", "test").returncode == 0


def test_a_row_that_cannot_be_decoded_is_reported_as_damage(saved):
    sql("UPDATE cells SET changes = x'c1'")
    assert_one_message(cli("log"), "is damaged")
    assert problems() == [([], True)]


@pytest.mark.parametrize(
    "statement",
    ["DELETE FROM session", "UPDATE cells SET parent = 1", "UPDATE cells SET message = NULL"],
)
def test_a_row_that_leads_nowhere_is_reported_as_damage(saved, statement):
    sql(statement)
    assert_one_message(cli("rewind", 1, "-s", "test"), "is damaged")
    assert cli("sessions").returncode == 0
