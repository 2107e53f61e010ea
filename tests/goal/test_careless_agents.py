"""Ordinary mistakes of workers and mergers, under reviewers who approve everything."""

import pytest

from tests.goal.harness import commit, does_its_task, git, plan, sh, states, task, use_lfs, write

ONCE = {"max_rework": 0, "targeted_replans": 0, "full_replans": 0}


def worker_runs(bench, script):
    bench.roles["worker"] = lambda call: (sh(script, call.cwd), does_its_task(call))[1]


def kept(bench, path, task="a"):
    assert f"`{path.split('/')[0]}" in bench.file("report.md")
    return bench.folder("r") / "kept/worktrees" / task / path


@pytest.mark.parametrize("more", ["", "git add -A; git commit -qm One; cd ..; git add -A"])
def test_a_scaffold_with_a_repository_of_its_own_is_delivered_as_files(bench, repo, more):
    files = "echo code > main.rs; echo target > .gitignore; mkdir target; echo built > target/out"
    worker_runs(bench, f"git init -q app; cd app; {files}; {more}")
    run = bench.start(task("a"), checks=["grep code app/main.rs"])
    assert run.delivered and "160000" not in git("ls-files", "--stage")
    assert git("ls-files", "app").split() == ["app/.gitignore", "app/main.rs"]
    assert kept(bench, "app/.git").is_dir() and kept(bench, "app/target/out").exists()


def test_the_users_stash_refs_and_config_are_out_of_a_workers_reach(bench, repo, tmp_path_factory):
    remote = tmp_path_factory.mktemp("remote")
    git("init", "-q", "--bare", at=remote)
    sh(f"git remote add origin {remote}; git branch mine; git tag v1; echo mine > shared.txt", repo)
    git("stash")
    before = git("for-each-ref", "refs/stash", "refs/tags", "refs/heads/mine"), git("config", "-l")
    worker_runs(
        bench,
        "git describe --tags > version || exit; git stash; git stash pop; git branch -D mine; "
        "git tag -d v1; git tag v2; git config user.name x; git push origin HEAD; "
        "git gc --prune=now",
    )
    assert bench.start(task("a")).delivered
    after = git("for-each-ref", "refs/stash", "refs/tags", "refs/heads/mine"), git("config", "-l")
    assert (after, git("for-each-ref", at=remote)) == (before, "")
    assert git("show", "HEAD:shared.txt", "HEAD:version") == "one\nv1"


@pytest.mark.parametrize(
    ("script", "ref"),
    [("git stash", "stash"), ("git switch -c side; git commit -am Side; git switch -", "side")],
)
def test_work_that_a_worker_set_aside_is_kept_and_named(bench, script, ref):
    worker_runs(bench, f"echo precious > shared.txt; {script}")
    assert "1 path was left out" in bench.start(task("a")).reason
    assert git("show", f"{ref}:shared.txt", at=kept(bench, ".git").parent) == "precious"
    assert f"set aside in {ref}" in bench.told("reviewer")[0]


SETUP = (
    "echo secret > .env; mkdir venv; touch venv/pyvenv.cfg venv/lib; ln -s /tmp node_modules; "
    "echo local >> settings.ini; chmod +x shared.txt; rm -f doomed"
)


@pytest.mark.parametrize(
    "script",
    [
        "git add -Af; git commit -qm All",
        ": > .gitignore",
        "touch venv/more; rm .gitignore; git add .",
    ],
)
@pytest.mark.parametrize("ignored", ["", ".env\nvenv/\nnode_modules/\n"])
def test_nothing_that_setup_did_is_committed(bench, repo, script, ignored):
    commit(repo, {".gitignore": ignored, "settings.ini": "one\n", "doomed": ""})
    worker_runs(bench, script)
    run = bench.start(task("a"), setup=SETUP)
    assert run.delivered and set(run.tasks["a"].paths) - {".gitignore"} == {"a.txt"}


@pytest.mark.parametrize(
    ("setup", "work", "result"),
    [
        ("echo local >> f", "echo work >> f", "1 2 3 work"),
        ("echo local >> f", "sed -i.bak s/1/one/ f; rm f.bak", "one 2 3"),
        ("printf '1\\nlocal\\n3\\n' > f", "printf 'one\\nlocal\\n' > f", "one 2"),
        ("printf '1\\nlocal\\n3\\n' > f", "printf '1\\ntwo\\n3\\n' > f", "1 two 3"),
        ("echo local >> f", "git checkout f; echo work >> f", "1 2 3 work"),
        ("rm f", "echo new > f", "new"),
    ],
)
def test_a_file_that_setup_and_a_worker_both_edit_gets_the_workers_edit_alone(
    bench, repo, setup, work, result
):
    commit(repo, {"f": "1\n2\n3\n"})
    worker_runs(bench, work)
    assert bench.start(task("a"), setup=setup).delivered
    assert (repo / "f").read_text().splitlines() == result.split()


def test_a_file_that_git_ignores_is_kept_and_named_unless_it_was_added_by_force(bench, repo):
    commit(repo, {"tracked.log": ""})
    commit(repo, {".gitignore": "lib/\n*.log\n"})
    worker_runs(
        bench,
        "mkdir lib; echo source > lib/util.py; touch forced.log ':(odd).log' $'\\xe9.log'; "
        "git add -f forced.log; git rm --cached tracked.log; echo mine >> .env",
    )
    run = bench.start(task("a"), setup="touch .env")
    assert run.tasks["a"].paths == ["a.txt", "forced.log", "tracked.log"]
    assert kept(bench, "lib/util.py").read_text() == "source\n" and "left out" in run.reason
    assert kept(bench, ".env").read_text() == "mine\n" and kept(bench, ":(odd).log").exists()
    assert "- lib: git ignores it" in bench.told("reviewer")[0]
    assert "- lib: git ignores it" in bench.told("goal_reviewer")[0]


def test_a_worker_whose_command_needs_an_ignored_file_hears_why_it_failed(bench, repo):
    commit(repo, {".gitignore": "a.txt"})
    bench.start(task("a"), **ONCE | {"max_rework": 1})
    assert "a.txt: git ignores it" in bench.told("worker")[1]
    assert "`a.txt` is kept in" in bench.file("report.md")


def test_an_interrupted_workers_files_are_there_when_the_run_resumes(bench, repo):
    def worker(call):
        if call.number == 1:
            write(call.cwd, {"half.txt": ""})
            raise OSError("the machine failed")
        return does_its_task(call)

    bench.roles["worker"] = worker
    assert bench.start(task("a")).state == "halted"
    assert bench.resume().delivered and (repo / "half.txt").exists()


@pytest.mark.parametrize("published", [True, False])
def test_a_submodule_moves_only_to_a_commit_that_others_can_fetch(
    bench, repo, tmp_path_factory, published
):
    library = tmp_path_factory.mktemp("library")
    git("init", "-q", "-b", "main", at=library)
    commit(library, {"f": "old"})
    local = "git -c protocol.file.allow=always submodule"
    sh(f"{local} add {library} sub; git commit -m Sub", repo)
    commit(library, {"f": "newer"})
    change = "git checkout origin/main" if published else "echo mine > f; git commit -am Mine"
    worker_runs(bench, f"cd sub; {change}")
    assert bench.start(task("a"), setup=f"{local} update --init").delivered
    wanted = git("rev-parse", "main" if published else "main~", at=library)
    assert git("rev-parse", "HEAD:sub") == wanted
    assert published or kept(bench, "sub/f").read_text() == "mine\n"


# Conflicts that git cannot mark

CONFLICTS = {
    "lfs": {"a": "printf 'a\\0' > data.lfs", "b": "printf 'b\\0' > data.lfs"},
    "text in lfs": {"a": "echo a > data.lfs", "b": "echo b > data.lfs"},
    "binary": {"a": "printf 'a\\0' > data.bin", "b": "printf 'b\\0' > data.bin"},
    "not to be merged": {"a": "echo a > data.lock", "b": "echo b > data.lock"},
    "deleted": {"a": "echo a > data.bin", "b": "rm data.bin"},
    "link": {"a": "ln -sf a data.bin", "b": "ln -sf b data.bin"},
}


def collide(bench, repo, kind, merger):
    use_lfs(repo, "*.lock merge=binary")
    commit(repo, {"data.lfs": "\0", "data.bin": "\0", "data.lock": ""})
    scripts = CONFLICTS[kind]
    bench.roles["worker"] = lambda c: (sh(scripts[c.subject], c.cwd), does_its_task(c))[1]
    bench.roles["merger"] = lambda call: (sh(merger, call.cwd), {"resolved": True})[1]
    bench.roles["arbiter"] = {"ruling": "Keep both"}
    return bench.start(task("a"), task("b"))


@pytest.mark.parametrize("kind", CONFLICTS)
def test_a_merger_cannot_settle_a_conflict_by_saying_so(bench, repo, kind):
    run = collide(bench, repo, kind, "git add -A")
    assert (run.state, states(run)["b"]) == ("halted", "approved")
    assert "Git cannot mark the conflict in data." in run.reason
    assert ".git/conflict" in bench.told("merger")[0]


@pytest.mark.parametrize("kind", ["lfs", "binary"])
def test_a_merger_is_given_both_versions_of_the_data(bench, repo, kind):
    name = f"data.{kind[:3]}"
    run = collide(bench, repo, kind, f"cat .git/conflict/{{ours,theirs}}/{name} > {name}")
    assert (repo / name).read_text() == "a\0b\0" and run.reason == "main was fast-forwarded"
    assert git("show", f"HEAD:{name}").startswith("version ") == (kind == "lfs")


@pytest.mark.parametrize(("side", "left"), [("ours", "a\0"), ("theirs", "b\0")])
def test_a_merge_that_takes_one_side_names_the_change_that_it_dropped(bench, repo, side, left):
    run = collide(bench, repo, "lfs", f"git checkout --{side} data.lfs")
    assert (repo / "data.lfs").read_text() == left and "1 path was left out" in run.reason
    assert "dropped one side's change to `data.lfs`" in bench.file("report.md")
    assert git("cat-file", "--filters", "rlm/goal/r/task/b:data.lfs") == "b\0"


def test_a_merger_that_throws_the_task_away_is_overruled(bench, repo):
    use_lfs(repo)
    scripts = CONFLICTS["binary"]
    bench.roles["worker"] = lambda c: (sh(scripts[c.subject], c.cwd), does_its_task(c))[1]
    bench.roles["merger"] = lambda call: (sh("git reset --hard", call.cwd), {"resolved": True})[1]
    bench.roles["arbiter"] = {"ruling": "Keep both"}
    run = bench.start(task("a"), task("b", command="true"))
    assert run.state == "halted" and "All of the incoming task is gone" in run.reason


# Tests that were changed


def test_changed_tests_come_first_in_both_briefs_and_the_report(bench, repo):
    tests = "def test_one():\n    pass\ndef test_two():\n    pass\n"
    rust = "fn f() {}\n#[test]\nfn checks() {}\n"
    files = {"tests/test_gone.py": tests, "z/parser_test.py": tests, "src/lib.rs": rust}
    commit(repo, files | {"check.sh": "false", "pyproject.toml": "", "zz.py": ""})

    def worker(call):
        (call.cwd / "tests/test_gone.py").unlink()
        return call.writes(
            {
                "a.txt": "",
                "Cargo.lock": "a long line of a lock file\n" * 20_000,
                "z/parser_test.py": f"@pytest.mark.skip\n{tests}",
                "src/lib.rs": "fn f() {}\n",
                "check.sh": "true",
                "pyproject.toml": "addopts = '-k one'",
                "zz.py": "the_last_change = 1",
            }
        )

    bench.roles["worker"] = worker
    run = bench.start(task("a"), checks=["sh check.sh"])
    assert "5 test files were changed" in run.reason
    for brief in (*bench.told("reviewer"), *bench.told("goal_reviewer")):
        listed = brief.split("## The goal's checks")[1].split("\n## ")[1]
        assert listed.splitlines() == [
            "Changed tests",
            "",
            "- tests/test_gone.py: deleted",
            "- check.sh: changed (+1 -1)",
            "- pyproject.toml: changed (+1 -0)",
            "- src/lib.rs: changed (+0 -2), has 1 test fewer",
            "- z/parser_test.py: changed (+1 -0), gains 1 skip",
        ]
        assert brief.index("+@pytest.mark.skip") < brief.index("+a long line")
        assert "+the_last_change" in brief and "is not all of it" in brief and len(brief) < 40_000
    assert bench.file("report.md").split("\n## ")[2].startswith("Changed tests")
    assert "| tests/test_gone.py | deleted |" in bench.file("report.md")


# Earlier tasks


def graph_states(bench):
    return {one.task_id.partition("/")[2]: one.task_state for one in bench.graph.list_tasks()}


def test_a_later_wave_that_breaks_an_earlier_task_is_sent_back(bench, repo):
    def worker(call):
        if call.subject == "b":
            sh("rm a.txt" if call.number == 1 else "git checkout a.txt", call.cwd)
        return does_its_task(call)

    bench.roles["worker"] = worker
    assert bench.start(task("a"), task("b", "a")).delivered and (repo / "a.txt").exists()
    assert "`test -f a.txt` failed" in bench.told("worker")[-1]


def test_a_task_may_undo_one_that_it_is_planned_to_replace(bench, repo):
    worker_runs(bench, "rm -f a.txt")
    assert bench.start(task("a"), task("b", "a") | {"replaces": ["a"]}).delivered
    assert graph_states(bench) == {"a": "deprecated", "b": "stable"}
    assert "merged, and replaced" in bench.file("report.md")


def test_a_task_that_a_persons_commit_broke_is_a_gap_and_blames_no_other(bench, repo):
    assert bench.start(task("a"), checks=["test -f mine"], **ONCE).state == "unmet"
    sh("git switch rlm/goal/r/main; git mv a.txt mine; git commit -m Mine; git switch main", repo)
    run = bench.continue_()
    assert run.gaps == ["`test -f a.txt` failed, and passed when a was merged"]
    assert (run.state, graph_states(bench)) == ("unmet", {"a": "blocked"})


def test_a_persons_commit_on_a_tasks_branch_is_never_overwritten(bench, repo):
    assert (
        bench.start(task("a", command="test -f b"), checks=["test -f b"], **ONCE).state == "unmet"
    )
    sh("git switch rlm/goal/r/task/a; git commit --allow-empty -m Mine; git switch main", repo)
    write(bench.folder("r") / "worktrees/a", {"b": ""})
    assert bench.continue_().delivered
    assert git("log", "-1", "--format=%s", "rlm/goal/r/task/a") == "Mine"


# Other ways to lose work, or to pass without it


@pytest.mark.parametrize("check", ["cd {} && true", "sh '{}/shared.txt'", "test -f {}/new"])
def test_a_check_that_names_the_checkout_halts_the_run_before_it_spends(bench, repo, check):
    run = bench.start(task("a"), checks=[check.format(repo)])
    assert (run.state, bench.calls) == ("halted", []) and "would test the checkout" in run.reason


def test_a_planner_may_name_only_what_git_does_not_track_in_the_checkout(bench, repo):
    write(repo, {"untracked": ""})
    plans = [plan(task("a", command=f"ls {repo}/{name}")) for name in ("shared.txt", "untracked")]
    bench.roles["planner"] = lambda call: plans[call.number - 1]
    assert bench.start().delivered and "would test the checkout" in bench.told("planner")[1]


@pytest.mark.parametrize(
    ("merger", "dropped"),
    [
        ("rm f", True),
        ("seq 9 > f", True),
        ("sed -i.bak -e '/^=======/,/^>>>>>>>/d' -e '/^<<<<<<</d' f; rm f.bak", True),
        ("(echo a and b; seq 2 8; echo end) > f", False),
    ],
)
def test_a_merge_that_drops_part_of_a_file_says_so(bench, repo, merger, dropped):
    sh("seq 9 > f; git add f; git commit -m F", repo)
    scripts = {"a": "(echo a; seq 2 9) > f", "b": "(echo b; seq 2 8; echo end) > f"}
    bench.roles["worker"] = lambda c: (sh(scripts[c.subject], c.cwd), does_its_task(c))[1]
    bench.roles["merger"] = lambda call: (sh(merger, call.cwd), {"resolved": True})[1]
    assert bench.start(task("a"), task("b")).delivered
    assert ("change to `f`" in bench.file("report.md")) == dropped


@pytest.mark.parametrize(
    "script",
    [
        "git checkout --detach; echo precious > f; git add f; git commit -m F; git checkout -",
        "git worktree add ../other; echo precious > ../other/f",
    ],
)
def test_work_on_no_branch_or_in_another_worktree_is_named(bench, script):
    worker_runs(bench, script)
    assert "1 path was left out" in bench.start(task("a")).reason
    assert "work was set aside in" in bench.file("report.md")


def test_a_workers_own_conflict_is_sent_back(bench, repo):
    conflict = (
        "echo a > shared.txt; git stash; echo b > shared.txt; git commit -am B; git stash pop"
    )
    scripts = [conflict, "echo ab > shared.txt"]
    bench.roles["worker"] = lambda c: (sh(scripts[c.number - 1], c.cwd), does_its_task(c))[1]
    assert bench.start(task("a")).delivered and (repo / "shared.txt").read_text() == "ab\n"


def test_what_setup_made_is_not_committed_under_another_name(bench):
    worker_runs(bench, "cp .env .env.bak; mv built moved; mkdir -p ex/.rlm; echo 1 > ex/.rlm/c")
    run = bench.start(task("a"), setup="echo secret > .env; mkdir built; echo made > built/f")
    assert run.tasks["a"].paths == ["a.txt", "ex/.rlm/c"] and kept(bench, ".env.bak").exists()


def test_an_option_on_a_line_of_its_own_is_a_changed_test(bench, repo):
    settings = 'addopts = [\n    "-q",\n{}]\n'
    commit(repo, {"pyproject.toml": settings.format("")})
    edited = {"a.txt": "", "pyproject.toml": settings.format('    "-k", "not broken",\n')}
    bench.roles["worker"] = lambda call: call.writes(edited)
    assert "1 test file was changed" in bench.start(task("a")).reason
