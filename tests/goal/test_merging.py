import pytest

from tests.goal.harness import commit, git, states, task, write

GIVES_UP = {"resolved": False, "summary": "They disagree"}


def both_write(bench, files):
    """Tasks `a` and `b` write these files, with `{}` standing for their id."""

    def worker(call):
        own = {f"{call.subject}.txt": ""} | files
        return call.writes({name: text.format(call.subject) for name, text in own.items()})

    bench.roles["worker"] = worker
    return task("a"), task("b")


def tiers(run):
    return [one.merged_by for one in run.tasks.values()]


def test_changes_that_combine_cleanly_are_rebased_with_no_model(bench, repo):
    commit(repo, {"long.txt": "a\n1\n2\n3\n4\nb\n"})

    def worker(call):
        text = (call.cwd / "long.txt").read_text()
        return call.writes({"long.txt": text.replace(call.subject, "Title\n=======")})

    bench.roles["worker"] = worker
    run = bench.start(task("a", command="true"), task("b", command="true"))
    assert tiers(run) == ["fast-forward", "rebase"] and "merger" not in bench.launched()
    assert (repo / "long.txt").read_text().count("Title") == 2


def test_a_generated_file_is_regenerated_with_no_model(bench, repo):
    tasks = both_write(bench, {"deps.lock": "{}.txt\n"})
    run = bench.start(*tasks, generated={"*.lock": "ls ?.txt > deps.lock"})
    assert tiers(run) == ["fast-forward", "regeneration"]
    assert (repo / "deps.lock").read_text() == "a.txt\nb.txt\n"


def test_the_merger_gets_both_specs_and_generated_files_follow_its_sources(bench, repo):
    bench.roles["merger"] = lambda call: call.writes({"shared.txt": "a and b\n"})
    tasks = both_write(bench, {"shared.txt": "{}\n", "copy.lock": "{}\n"})
    run = bench.start(*tasks, generated={"*.lock": "cp shared.txt copy.lock"})
    assert tiers(run) == ["fast-forward", "merger"]
    assert (repo / "copy.lock").read_text() == "a and b\n"
    assert all(f"The scope of {id}." in bench.told("merger")[0] for id in "ab")


def test_a_merger_that_leaves_markers_is_overruled_and_the_arbiter_is_asked(bench, repo):
    bench.roles["merger"] = lambda c: c.writes({"shared.txt": "b\n"} if c.number > 1 else {})
    bench.roles["arbiter"] = {"ruling": "Prefer b"}
    run = bench.start(*both_write(bench, {"shared.txt": "{}\n"}))
    assert tiers(run) == ["fast-forward", "arbiter"] and "Prefer b" in bench.told("merger")[1]
    assert "markers remain in shared.txt" in bench.told("arbiter")[0]


def test_a_clean_merge_that_breaks_an_earlier_tasks_check_goes_to_the_merger(bench, repo):
    def merger(call):
        assert git("ls-tree", "--name-only", "rlm/goal/r/main").split() == ["a.txt", "shared.txt"]
        return call.writes({"truce": ""})

    bench.roles["merger"] = merger
    run = bench.start(task("a", command="test ! -f b.txt -o -f truce"), task("b"))
    assert tiers(run) == ["fast-forward", "merger"] and run.state == "achieved"
    assert "`test ! -f b.txt -o -f truce` failed" in bench.told("merger")[0]


@pytest.fixture
def stuck(bench):
    """The worktree of a conflict that waits for a person."""
    bench.roles |= {"merger": GIVES_UP, "arbiter": {"ruling": "Try again"}}
    run = bench.start(*both_write(bench, {"shared.txt": "{}\n"}))
    worktree = bench.folder("r") / "merge"
    assert (run.state, states(run)) == ("halted", {"a": "merged", "b": "approved"})
    assert f"Resolve shared.txt in {worktree}" in run.reason
    assert bench.launched()[-3:] == ["merger", "arbiter", "merger"]
    assert "<<<<<<<" in (worktree / "shared.txt").read_text()
    bench.calls.clear()
    return worktree


@pytest.mark.parametrize("how", ["commits", "edits, and moves main", "merges the branch"])
def test_continue_takes_a_persons_resolution(bench, repo, stuck, how):
    if how == "merges the branch":
        git("switch", "-q", "rlm/goal/r/main")
        git("merge", "-Xours", "--no-commit", "rlm/goal/r/task/b")
        commit(repo, {"shared.txt": "mine\n"})
        git("switch", "-q", "main")
    else:
        (commit if how == "commits" else write)(stuck, {"shared.txt": "mine\n"})
    if "main" in how:
        commit(repo, {"other.txt": ""})
    run = bench.continue_()
    assert (run.state, run.delivered, bench.launched()) == ("achieved", True, ["goal_reviewer"])
    assert (repo / "shared.txt").read_text() == "mine\n" and (repo / "b.txt").exists()
    assert not stuck.exists()


def test_an_unresolved_conflict_halts_again_unless_a_note_helps_the_merger(bench, repo, stuck):
    write(stuck, {"half-done.txt": ""})
    assert ("markers remain" in bench.continue_().reason, bench.calls) == (True, [])
    bench.roles["merger"] = lambda call: call.writes({"shared.txt": "b\n"})
    assert bench.continue_("b is right").state == "achieved"
    assert "b is right" in bench.told("merger")[0] and (repo / "half-done.txt").exists()
