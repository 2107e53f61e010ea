"""The sandbox holds."""

from pathlib import Path

import pytest

import rlm
from tests.goal.harness import commit, git
from tests.model_server import cell
from tests.support import cli, require, run

WRITES = """
def writes(path):
    try:
        open(path, "a").close()
    except OSError:
        return False
    return True
"""
LARGE = "import random; data = random.Random({}).randbytes(300_000)"
CHUNKS = "import glob; len(glob.glob('.rlm/chunks/??/*'))"


@pytest.fixture
def sandboxed(open_session):
    require("bwrap")
    return lambda name="boxed", **options: open_session(name, sandbox=True, **options)


def test_the_users_repositories_are_read_only_and_a_cells_own_is_not(
    sandboxed, resume, project, server
):
    for folder in (project, project / "vendor" / "lib"):
        folder.mkdir(parents=True, exist_ok=True)
        git("init", "-q", at=folder)
        commit(folder, {"a.txt": "one", ".gitignore": "vendor\n"})
    server.script = ["ok"]
    (session := sandboxed(**server.options())).ask("Go.")
    assert ".git is read-only" in server.requests[0].messages[0][1]
    files = [".git/commondir", ".git/index", "vendor/lib/.git/config", "a.txt"]
    assert run(session, WRITES, f"list(map(writes, {files}))") == "[False, False, False, True]"
    assert run(session, "sh('mv .git old').returncode, sh('git status').returncode") == "(1, 0)"
    run(session, "sh('git init -q mine', check=True)")
    assert run(resume(session), "writes('mine/.git/config')") == "True"


def test_other_sessions_are_absent_but_its_tree_and_its_origins_are_not(
    sandboxed, open_session, server
):
    server.respond = lambda request: cell(LARGE.format(3) + "; rlm.answer(data)")
    for name in ("other", "boxed.v2"):
        with open_session(name, **server.options()) as other:
            server.script = ["Noted."]
            other.ask("My password is swordfish.")
            run(other, LARGE.format(1))
            (foreign := other.run("Go.")).result()
    with open_session("inner", cwd=Path("sub").mkdir() or "sub") as inner:
        run(inner, LARGE.format(1))
    with sandboxed("origin", **server.options()) as origin:
        assert run(origin, CHUNKS) == "0"
        server.script = ["Noted."]
        origin.ask("I like swordfish.")
        run(origin, LARGE.format(2))
        origin.fork("boxed").close()

    session = sandboxed()
    assert run(session, "data == random.Random(2).randbytes(300_000)") == "True"
    assert run(session, "import os; os.listdir('sub/.rlm')") == "[]"
    hits = "[hit.session for hit in memory.search('swordfish', session='all')]"
    assert sorted(eval(run(session, hits))) == ["boxed", "origin"]
    run(session, "mine = rlm.run('Go.')")
    assert run(session, "mine.result() == random.Random(3).randbytes(300_000)") == "True"
    for code in ("memory.raw(session='other')", f"type(mine)({foreign.id!r}).result()"):
        assert "in the sandbox, there is no session" in session.execute(code).text


def test_a_link_that_a_cell_made_delivers_nothing(sandboxed, server, tmp_path_factory):
    (home := tmp_path_factory.mktemp("home")).joinpath("diary").write_text("a private thought")
    with sandboxed() as session:
        run(
            session,
            f"sh('mkdir logs; echo ok >logs/a; ln -s {home}/diary logs/b; ln -s {home} more')",
        )
    assert cli("exec", "-s", "boxed", "--context", "logs", "list(context)").stdout == "['logs/a']\n"
    for named in ("more", "more/diary", "logs/b"):
        with (
            pytest.raises(rlm.UsageError, match="links that lead out"),
            sandboxed(**server.options()) as session,
        ):
            session.ask("Go.", context=Path(named))


def test_what_cannot_be_undone_is_refused(sandboxed):
    run(session := sandboxed(), "esr.create_entity('t', 'Task'); esr.export_state('g.json')")
    for code in ("esr.clear()", "esr.remove_entity('t')", "esr.import_state('g.json', True)"):
        assert "cannot be undone" in session.execute(code).text
    assert run(session, "len(esr.list_tasks())") == "1"
