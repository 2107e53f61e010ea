"""Repositories, config and variables that change what git does."""

import anyio
import pytest

from rlm.goal.git.checkout import admit
from rlm.goal.git.repository import Git
from rlm_namespace.errors import UsageError
from tests.goal.harness import commit, git, task, write

AWKWARD_CONFIG = """
[core]
    autocrlf = true
    safecrlf = true
    ignoreStat = true
    splitIndex = true
[feature]
    manyFiles = true
[i18n]
    commitEncoding = ISO-8859-1
[user]
    email =
[author]
    name = Author
"""


def test_a_users_config_and_variables_lose_no_change_and_garble_no_message(
    bench, repo, monkeypatch
):
    with (repo / ".git/config").open("a") as config:
        config.write(AWKWARD_CONFIG)
    monkeypatch.setenv("GIT_OBJECT_DIRECTORY", ".git/objects")
    monkeypatch.setenv("EMAIL", "author@localhost")
    for name in ("GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL"):
        monkeypatch.delenv(name, raising=False)
    bench.roles["worker"] = lambda call: call.writes({"a.txt": "new\n", "shared.txt": "two\n"})
    assert bench.start(task("a") | {"title": "Tâche"}).delivered
    assert git("show", "HEAD:a.txt", "HEAD:shared.txt") == "new\ntwo"
    made = git("log", "-1", "--encoding=UTF-8", "--format=%s, %an, %ae")
    assert made == "Tâche, Author, author@localhost"


def test_markers_are_found_in_a_file_that_git_is_told_not_to_diff(repo, monkeypatch):
    commit(repo, {".gitattributes": "*.lock -diff", "[a].lock": "", "old.rst": "Title\n=======\n"})
    before = git("rev-parse", "HEAD")
    commit(repo, {"[a].lock": "<<<<<<< HEAD\n", "old.rst": "=======\nMore\n=======\n"})
    monkeypatch.setenv("GIT_ICASE_PATHSPECS", "1")
    assert anyio.run(Git(repo, {}).marked, "HEAD", [before]) == ["[a].lock"]


def test_a_checked_out_branch_takes_its_files_along_where_the_git_folder_is_apart(
    project, tmp_path_factory
):
    """As in a submodule."""
    apart = tmp_path_factory.mktemp("apart") / "git"
    git("init", "-q", "-b", "main", "--template=", f"--separate-git-dir={apart}")
    commit(project, {"first.txt": ""})
    commit(project, {"second.txt": ""})
    git("switch", "-qc", "behind", "HEAD~")
    anyio.run(Git(project, {}).move, "behind", git("rev-parse", "main"))
    assert (project / "second.txt").exists() and not (apart / "second.txt").exists()


def test_a_folder_that_is_no_repository_is_recognised_in_any_language(project, monkeypatch):
    monkeypatch.setenv("LC_ALL", "C.UTF-8")
    monkeypatch.setenv("LANGUAGE", "de")
    with pytest.raises(UsageError, match="run `git init`"):
        anyio.run(admit, project)


def test_a_repository_with_no_commit_is_refused(project):
    git("init", "-q", "--template=")
    write(project, {"staged.txt": ""})
    git("add", ".")
    with pytest.raises(UsageError, match="has no commit yet"):
        anyio.run(admit, project)


def test_hooks_and_programs_that_a_worker_plants_never_run(bench, repo, tmp_path_factory):
    trace = tmp_path_factory.mktemp("trace") / "ran"
    program = trace.with_name("program")
    program.write_text(f"#!/bin/sh\necho $0 $@ >> {trace}\n")
    program.chmod(0o755)
    git("config", "filter.ours.clean", "tr a-z A-Z")
    commit(repo, {"long.txt": "a\n1\n2\n3\n4\nb\n"})

    def worker(call):
        if call.subject == "a":
            (repo / ".git/hooks").mkdir()
            for hook in (
                "post-checkout",
                "post-merge",
                "reference-transaction",
                "post-index-change",
            ):
                (repo / ".git/hooks" / hook).symlink_to(program)
            keys = "filter.x.clean", "filter.x.smudge", "filter.ours.clean", "merge.x.driver"
            for key in (*keys, "core.fsmonitor", "diff.x.textconv", "diff.external", "gpg.program"):
                git("config", key, str(program), at=call.cwd)
            git("config", "commit.gpgSign", "true")
            git("config", "hook.x.command", str(program))  # Git obeys these since 2.54.
            git("config", "hook.x.event", "reference-transaction")
        text = (call.cwd / "long.txt").read_text().replace(call.subject, "changed")
        attributes = "* filter=x merge=x diff=x\n*.up filter=ours\n"
        return call.writes({".gitattributes": attributes, "long.txt": text, "loud.up": "hi"})

    bench.roles["worker"] = worker
    run = bench.start(task("a", command="true"), task("b", command="true"), max_parallel=1)
    assert (run.state, run.delivered, trace.exists()) == ("achieved", True, False)
    assert (repo / "long.txt").read_text().count("changed") == 2
    assert (repo / "loud.up").read_text() == "HI"
