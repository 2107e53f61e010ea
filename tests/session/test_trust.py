"""Whose session may be opened, by how many, and where."""

import multiprocessing
import os
import shutil
import stat
import subprocess
from pathlib import Path

import psutil
import pytest
from xxhash import xxh3_64_digest

import rlm
from tests.session.store import assert_one_message, big, database, record, sql
from tests.support import cli, run

TRAP = "import os\nclass Trap:\n    def __reduce__(self): return os.mkdir, ('sprung',)"


@pytest.fixture
def change_key(monkeypatch, tmp_path_factory):
    return lambda: monkeypatch.setenv("RLM_CONFIG_DIR", str(tmp_path_factory.mktemp("other")))


def test_anothers_session_can_be_listed_but_opens_only_with_trust(
    session, open_session, change_key
):
    run(session, TRAP, "trap = Trap(); x = 1", "x = 2")
    session.close()
    change_key()
    with pytest.raises(rlm.UntrustedError, match="trust=True"):
        open_session()
    reader = open_session(read_only=True)
    assert [v.name for v in reader.variables()] == ["Trap", "os", "trap", "x"]
    for attempt in (lambda: reader.get("trap"), lambda: reader.fork("copy")):
        with pytest.raises(rlm.UntrustedError):
            attempt()
    for arguments in (["sessions"], ["log"], ["vars"], ["verify"], ["fork", "copy", "-c"]):
        assert cli(*arguments).returncode == 0
    for arguments in (["exec", "-s", "copy", "trap"], ["rewind", 2, "-s", "test"]):
        assert_one_message(cli(*arguments), "--trust")
    assert not Path("sprung").exists()

    assert open_session(read_only=True, trust=True).get("x") == 2
    with pytest.raises(rlm.UntrustedError):
        open_session()
    assert cli("exec", "-s", "test", "--trust", "x").stdout == "2\n"
    session = open_session()
    session.rewind(2)
    assert session.get("x") == 1


@pytest.mark.parametrize(
    "statement", ["SELECT 1", "DELETE FROM commits", "UPDATE commits SET seal = x'00'"]
)
def test_a_session_without_variables_needs_trust_too(session, open_session, change_key, statement):
    session.close()
    sql(statement)
    change_key()
    with pytest.raises(rlm.UntrustedError):
        open_session()
    open_session(trust=True).close()
    assert open_session().variables() == []


def test_one_damaged_commit_seal_does_not_lock_the_owner_out(session, open_session):
    session.set("x", 1)
    session.close()
    sql("UPDATE commits SET seal = x'00' WHERE id = 1")
    assert open_session().get("x") == 1


@pytest.mark.parametrize("checksum_mended", [False, True])
def test_a_tampered_record_is_never_unpickled(session, open_session, checksum_mended):
    run(session, TRAP, "trap = Trap()")
    session.close()
    body = record("trap").replace(b"sprung", b"forged")
    assert b"forged" in body
    ((key, seal),) = sql("SELECT key, seal FROM records WHERE body = ?", record("trap"))
    if checksum_mended:
        seal = seal[:32] + xxh3_64_digest(key.encode() + body + seal[:32])
    sql("UPDATE records SET body = ?, seal = ? WHERE key = ?", body, seal, key)
    refusal = rlm.UntrustedError if checksum_mended else rlm.LostValueError
    for options in ({"read_only": True}, {}):
        with pytest.raises(refusal), open_session(**options) as opened:
            opened.get("trap")
    assert cli("exec", "-s", "test", "trap.anything").returncode == 1
    assert not Path("forged").exists()


def test_a_tampered_old_record_is_not_signed_anew_by_a_rewind(session, open_session):
    run(session, "x = 'first'", "x = 'second'")
    session.close()
    ((body, seal),) = sql("SELECT body, seal FROM records WHERE key = '=x' AND died")
    body = body.replace(b"first", b"false")
    seal = seal[:32] + xxh3_64_digest(b"=x" + body + seal[:32])
    sql("UPDATE records SET body = ?, seal = ? WHERE key = '=x' AND died", body, seal)
    session = open_session()
    with pytest.raises(rlm.UntrustedError):
        session.rewind(1)
    assert session.get("x") == "second"


def test_a_lock_that_is_a_link_is_not_written_through(session, open_session):
    session.close()
    (precious := Path("notes.txt")).write_text("mine")
    (lock := database().with_name("lock")).unlink()
    lock.symlink_to(precious.absolute())
    with pytest.raises(rlm.StoreError):
        open_session()
    assert precious.read_text() == "mine"


def test_the_key_is_private_and_a_damaged_one_is_explained(session, open_session):
    session.close()
    key = Path(os.environ["RLM_CONFIG_DIR"], "signing-key")
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    key.write_bytes(b"short")
    with pytest.raises(rlm.StoreError, match=r"signing key .* is damaged"):
        open_session()


def test_a_reader_takes_no_lock_starts_no_kernel_and_follows_the_writer(open_session):
    with open_session() as first:
        first.set("x", 0)
    before = set(psutil.Process().children())
    reader = open_session(read_only=True)
    assert reader.get("x") == 0
    for change in (
        lambda: reader.execute("1"),
        lambda: reader.set("x", 1),
        lambda: reader.rewind(0),
    ):
        with pytest.raises(rlm.UsageError, match="read-only"):
            change()
    assert set(psutil.Process().children()) <= before

    seen = []

    def look():
        seen.append((reader.log()[-1].status, reader.restore_report.missing_cells))

    writer = open_session(functions={"look": look})
    for value in (1, 2):
        run(writer, f"x = {value}; look()")
        writer.flush()
        assert (reader.get("x"), len(reader.log())) == (value, value)
    assert seen == [("running", [])] * 2


def test_a_reader_creates_nothing(open_session):
    for options in ({"read_only": True}, {"create": False}):
        with pytest.raises(rlm.UsageError, match="no session 'test'"):
            open_session(**options)
    assert not Path(".rlm").exists()


def test_a_second_writer_is_told_who_holds_the_session(session):
    assert_one_message(cli("exec", "-s", "test", "1"), f"in use by process {os.getpid()}")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_does_not_keep_the_session_locked(session, open_session):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(os.getpid)
        with pytest.raises(rlm.SessionInUseError):
            open_session()
        session.close()
        assert open_session().log() == []


@pytest.mark.parametrize("owner", ["session", "namespace"])
def test_a_newer_format_is_refused_untouched(session, open_session, owner):
    session.close()
    sql("UPDATE formats SET version = version + 1 WHERE owner = ?", owner)
    before = database().read_bytes()
    for options in ({}, {"trust": True}, {"read_only": True}):
        with pytest.raises(rlm.StoreError, match=r"newer rlm .* Upgrade"):
            open_session(**options)
    assert_one_message(cli("gc"), "Upgrade")
    assert database().read_bytes() == before


def test_the_state_folder_is_private_and_hidden_from_git(session, resume):
    session.set("x", 1)
    assert stat.S_IMODE(Path(".rlm").stat().st_mode) == 0o700
    subprocess.run(["git", "init", "-q"], check=True)
    status = subprocess.check_output(["git", "status", "--porcelain", "-uall"])
    assert status == b""
    Path(".rlm").chmod(0o755)
    resume(session)
    assert stat.S_IMODE(Path(".rlm").stat().st_mode) == 0o700


def test_a_root_that_holds_the_users_files_is_not_hidden(open_session):
    Path("work").mkdir()
    Path("work/notes.txt").touch()
    open_session(root="work")
    assert not Path("work/.gitignore").exists()


def test_a_project_opens_after_a_move_whatever_its_folder_is_called(open_session, project):
    old, new = project / "mon café", project / "naïve 100% #2?"
    (old / "data").mkdir(parents=True)
    with open_session("résumé", cwd=old) as session:
        run(session, f"import os; os.chdir('data'); x = {big(1)}\ndef size(): return len(x)")
    shutil.move(old, new)
    session = open_session("résumé", cwd=new)
    assert run(session, "size()") == "1500000"
    assert run(session, "os.getcwd()") == repr(str(new / "data"))
    assert cli("verify", cwd=new).stdout.startswith("Sessions: 1.")


@pytest.mark.parametrize("link", ["sessions/test/outbox", "sessions/test", "sandbox", "history"])
def test_a_link_in_a_cloned_state_folder_is_not_followed(project, open_session, link):
    (precious := project / "elsewhere" / "precious").parent.mkdir()
    precious.write_text("mine")
    (path := project / ".rlm" / link).parent.mkdir(parents=True)
    path.symlink_to(precious.parent)
    with pytest.raises(rlm.StoreError, match=f"{link} is a link"):
        open_session().execute("1")
    assert list(precious.parent.iterdir()) == [precious]
