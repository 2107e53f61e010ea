import dataclasses
import json
import shutil
from collections import Counter

import anyio
import pytest

from rlm.goal.ports import AgentFailed
from rlm_subagents.errors import ModelError
from tests.goal.harness import ACHIEVED, APPROVE, commit, does_its_task, git, plan, states, task

MINOR = APPROVE | {"findings": [{"severity": "minor", "path": "a.txt", "text": "Tidy it"}]}
CLAIMS = {"summary": "All done, and the tests pass."}


def mirrored(bench):
    return {one.task_id.partition("/")[2]: one.task_state for one in bench.graph.list_tasks()}


def test_the_checkout_is_untouched_until_success_and_then_fast_forwarded(bench, repo):
    def reviewer(call):
        assert sorted(path.name for path in repo.iterdir()) == [".git", ".rlm", "shared.txt"]
        assert git("status", "--porcelain") == "" and git("rev-list", "--count", "main") == "1"
        return call.writes({"meddled.txt": ""}, **APPROVE | ACHIEVED)

    bench.roles |= {"reviewer": reviewer, "goal_reviewer": reviewer}
    git("worktree", "add", "--detach", ".git/mine")
    run = bench.start(task("a"), task("b", "a"), checks=["test -f b.txt"])
    assert (run.state, run.delivered) == ("achieved", True)
    assert git("ls-files").split() == ["a.txt", "b.txt", "shared.txt"]
    assert git("log", "--format=%s").splitlines() == ["Task b", "Task a", "By hand"]
    assert len(git("worktree", "list").splitlines()) == 2
    assert git("branch", "--format=%(refname:short)").split() == ["main", "rlm/goal/r/main"]

    events = list(map(json.loads, bench.file("events.jsonl").splitlines()))
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    assert list(events[0]) == ["seq", "time", "type", "task", "data"]
    assert [t["wave"] for t in json.loads(bench.file("plan.json"))["tasks"]] == [1, 2]
    assert "- **WHEN** `test -f a.txt` is run" in bench.file("openspec/changes/a/specs/a/spec.md")
    assert "- [ ] 1.1 It is there" in bench.file("openspec/changes/a/tasks.md")
    assert "Depends on: a" in bench.file("openspec/changes/b/proposal.md")
    for fact in ("**achieved**", "`test -f b.txt` passed", "| worker | 2 | 200 | 0.2500 |"):
        assert fact in bench.file("report.md")


@pytest.mark.parametrize(
    ("meanwhile", "obstacle"),
    [
        (lambda repo: commit(repo, {"mine.txt": "mine"}), "main has moved"),
        (lambda repo: (repo / "shared.txt").write_text("mine"), "uncommitted changes"),
        (lambda repo: (repo / "a.txt").write_text("mine"), "would be overwritten"),
        (lambda repo: git("switch", "-qc", "other"), "no longer checked out"),
    ],
)
def test_a_checkout_that_has_changed_is_left_alone(bench, repo, meanwhile, obstacle):
    bench.roles["goal_reviewer"] = lambda call: (meanwhile(repo), ACHIEVED)[1]
    run = bench.start(task("a"))
    assert (run.state, run.delivered) == ("achieved", False) and obstacle in run.reason
    assert "done\n" not in [path.read_text() for path in repo.glob("*.txt")]
    assert "git merge rlm/goal/r/main" in bench.file("report.md")


def test_a_wave_runs_concurrently_within_the_cap_and_the_next_sees_its_work(bench):
    busy, most, seen = set(), [], {}

    async def worker(call):
        busy.add(call.subject)
        most.append(len(busy))
        seen[call.subject] = len(list(call.cwd.glob("t*.txt")))
        with anyio.fail_after(20):
            while max(most) < 2:
                await anyio.sleep(0.01)
        busy.remove(call.subject)
        return does_its_task(call)

    bench.roles["worker"] = worker
    run = bench.start(task("t10"), task("t4", "t1"), task("t2"), task("t1"), max_parallel=2)
    assert (run.state, max(most), seen) == ("achieved", 2, {"t1": 0, "t2": 0, "t10": 0, "t4": 3})
    assert [event["task"] for event in bench.events("merged")] == ["t1", "t2", "t10", "t4"]
    order = [(e["type"], e["task"]) for e in bench.events("working", "approved")]
    assert "approved" in [type for type, _ in order[: order.index(("working", "t10"))]]


def test_rework_is_bounded_and_a_blocked_task_costs_only_its_dependants(bench):
    rework = {"verdict": "rework", "findings": [{"text": "Wrong colour"}]}
    bench.roles["reviewer"] = lambda call: rework if call.subject == "a" else APPROVE
    run = bench.start(task("a"), task("b", "a"), task("c", "b"), task("d"))
    assert states(run) == {"a": "blocked", "b": "skipped", "c": "skipped", "d": "merged"}
    assert bench.launched("worker").count("a") == 3 and run.state == "achieved"
    assert "Wrong colour" in bench.told("worker")[-1]
    assert [path.name for path in (bench.folder("r") / "worktrees").iterdir()] == ["a"]
    assert "it depends on b, which is skipped" in bench.file("report.md")
    assert mirrored(bench) == {"a": "blocked", "b": "deprecated", "c": "deprecated", "d": "stable"}
    assert bench.graph.get_closure_status("goal-r/d").satisfied_constraints == ["goal-r/d/1"]


def test_a_crash_a_timeout_and_two_malformed_replies_each_use_one_attempt(bench):
    async def worker(call):
        if call.number == 1:
            raise AgentFailed("it crashed")
        if call.number == 2:
            await anyio.sleep_forever()
        return "no JSON" if call.number < 6 else does_its_task(call)

    bench.roles["worker"] = worker
    run = bench.start(task("a"), max_rework=3, agent_timeout=0.2)
    assert (run.state, run.tasks["a"].setbacks) == ("achieved", 3)
    reasons = [event["data"]["reason"] for event in bench.events("attempt_failed")]
    assert ["crashed" in reasons[0], "timeout" in reasons[1], "twice" in reasons[2]] == [True] * 3
    assert "does not fit the schema" in bench.told("worker")[3]


def test_a_worker_may_commit_switch_delete_or_wreck_its_worktree(bench, repo):
    def worker(call):
        if call.number == 1:
            shutil.rmtree(call.cwd / ".git")
            return CLAIMS
        git("switch", "-qc", "elsewhere", at=call.cwd)
        commit(call.cwd, {"a.txt": "done"})
        (call.cwd / "shared.txt").unlink()
        (call.cwd / "old").rename(call.cwd / "new")
        (call.cwd / "old").symlink_to("new")
        return call.writes({"shared.txt/ü *.txt": "", "__pycache__/x.pyc": ""})

    commit(repo, {"old/f": ""})
    bench.roles["worker"] = worker
    assert bench.start(task("a")).state == "achieved"
    assert git("ls-files", "-z").split("\0")[:-1] == ["a.txt", "new/f", "old", "shared.txt/ü *.txt"]


def test_an_outage_halts_the_run_without_using_an_attempt(bench):
    def unreachable(call):
        raise ModelError("cannot reach the model")

    bench.roles["worker"] = unreachable
    run = bench.start(task("a"), task("b"))
    assert (run.state, run.reason) == ("halted", "cannot reach the model")
    bench.roles["worker"] = does_its_task
    assert (bench.resume().state, bench.events("attempt_failed")) == ("achieved", [])


def test_excursions_are_shown_to_the_reviewer_and_an_emptied_graph_is_filled_again(bench):
    def worker(call):
        bench.graph.clear()
        return call.writes({"a.txt": "", "far/away.txt": ""})

    bench.roles["worker"] = worker
    assert (bench.start(task("a")).state, mirrored(bench)) == ("achieved", {"a": "stable"})
    assert bench.events("excursion")[0]["data"] == {"paths": ["far/away.txt"]}
    assert "expected paths\n\n- far/away.txt" in bench.told("reviewer")[0]
    assert "| a | far/away.txt |" in bench.file("report.md")


def test_an_amendment_adds_and_alters_unstarted_tasks_up_to_the_limit(bench):
    plans = {"plan": plan(task("a"), task("b", "a")), "amendment": plan(task("c"), task("b", "c"))}
    bench.roles["planner"] = lambda call: plans[call.subject]
    bench.roles["worker"] = lambda call: does_its_task(call) | {"amendment": "We need c"}
    run = bench.start(max_amendments=1)
    assert {id: one.wave for id, one in run.tasks.items()} == {"a": 1, "c": 2, "b": 3}
    assert (run.state, bench.launched("planner")) == ("achieved", ["plan", "amendment"])
    assert "From a: We need c" in bench.told("planner")[1]
    edges = bench.graph.get_relations_by_type("depends_on")
    assert [(edge.source, edge.target) for edge in edges] == [("goal-r/b", "goal-r/c")]


def test_setup_runs_in_each_worktree_of_a_subfolder_and_leaves_nothing_to_commit(bench, repo):
    commit(repo, {"app/keep": ""})
    checks = ["test -f env -a -f a.txt -a -f keep"]
    run = bench.start(task("a"), cwd=repo / "app", setup="touch env", checks=checks)
    assert (run.state, run.tasks["a"].excursions) == ("achieved", [])
    assert git("ls-files").split() == ["app/a.txt", "app/keep", "shared.txt"]


def test_a_setup_that_fails_halts_before_any_agent(bench):
    run = bench.start(task("a"), setup="echo no such tool; false")
    assert (run.state, bench.calls) == ("halted", []) and "no such tool" in run.reason


# Verdicts


def test_no_claim_beats_a_failing_command(bench):
    bench.roles["worker"] = CLAIMS
    run = bench.start(task("a"), checks=["echo missing; test -f a.txt"], max_rework=1)
    assert (run.state, set(states(run).values())) == ("unmet", {"blocked"})
    assert bench.launched("planner") == ["plan", "targeted replan", "full replan"]
    assert run.gaps[0] == "`echo missing; test -f a.txt` failed"
    assert "```\nmissing\n```" in bench.file("report.md")
    assert git("rev-list", "--count", "main") == "1"


@pytest.mark.parametrize("command", ["true", ""])
def test_claims_that_change_nothing_fail_even_checks_that_always_pass(bench, command):
    bench.roles["worker"] = CLAIMS
    run = bench.start(task("a", command=command), max_rework=0, full_replans=0)
    assert (run.state, run.gaps) == ("unmet", ["Tasks were planned, and no file has changed."])


def test_a_file_that_git_ignores_cannot_make_a_command_pass(bench):
    bench.roles["worker"] = lambda call: call.writes({"a.txt": "", ".gitignore": "a.txt"})
    assert states(bench.start(task("a"), max_rework=0, full_replans=0))["a"] == "blocked"


@pytest.mark.parametrize(("checks", "calls"), [([], 1), (["true"], 2)])
def test_a_goal_with_nothing_to_check_halts_and_asks_for_criteria(bench, checks, calls):
    bench.roles["planner"] = plan(task("a"), checks=checks)
    run = bench.start(checks=[])
    assert (run.state, bench.launched()) == ("halted", ["planner"] * calls)
    assert "Say how to check it" in run.reason
    bench.roles["planner"] = plan(task("a"), checks=["test -f a.txt"])
    assert bench.continue_("Look for a.txt").state == "achieved"
    assert "Look for a.txt" in bench.told("planner")[-1]


def test_a_plan_that_is_wrong_twice_halts_the_run(bench):
    run = bench.start(task("a", "b"), task("b", "a"))
    assert (run.state, bench.launched()) == ("halted", ["planner"] * 2) and "cycle" in run.reason


def test_a_goal_that_already_holds_needs_no_task(bench):
    run = bench.start()
    assert (run.state, bench.launched()) == ("achieved", ["planner", "goal_reviewer"])
    assert run.reason == "it already held, so nothing was changed"


@pytest.mark.parametrize("tier", ["targeted replan", "full replan"])
def test_recovery_plans_again_under_the_same_frozen_checks(bench, tier):
    plans = {"plan": plan(task("a"), checks=["test -f z.txt"]), tier: plan(task("z", "a"))}
    bench.roles["planner"] = lambda call: plans.get(call.subject, plan(checks=["true"]))
    run = bench.start(checks=[])
    assert (run.state, run.checks) == ("achieved", ["test -f z.txt"])
    assert bench.launched("planner")[-1] == tier
    assert "## Gaps\n\n- `test -f z.txt` failed" in bench.told("planner")[-1]


def test_weakened_tests_fail_the_goal_though_its_checks_pass(bench):
    bench.roles["goal_reviewer"] = {"achieved": True, "tests_weakened": True}
    run = bench.start(task("a"), targeted_replans=0, full_replans=0)
    assert (run.state, run.gaps) == ("unmet", ["Tests were weakened."])


@pytest.mark.parametrize("where", ["rlm/goal/r/main", "the blocked worktree"])
def test_continue_adopts_a_persons_commits_and_runs_the_gate_again(bench, repo, where):
    bench.roles["worker"] = lambda call: CLAIMS if call.subject == "a" else does_its_task(call)
    once = {"max_rework": 0, "targeted_replans": 0, "full_replans": 0}
    run = bench.start(task("a"), task("b", "a"), task("c"), checks=["test -f a.txt"], **once)
    assert run.state == bench.resume().state == "unmet"
    if " " in where:
        commit(bench.folder("r") / "worktrees/a", {"a.txt": "mine"})
    else:
        git("switch", "-q", where)
        commit(repo, {"a.txt": "mine"})
        git("switch", "-q", "main")
    run = bench.continue_()
    assert (run.state, run.delivered, (repo / "a.txt").read_text()) == ("achieved", True, "mine")
    assert (repo / "c.txt").exists() and (repo / "b.txt").exists() == (" " in where)


# The sweep


@pytest.mark.parametrize(("text", "kept"), [("done, neatly", True), ("broken", False)])
def test_a_sweep_is_kept_unless_it_breaks_a_passing_check(bench, repo, text, kept):
    bench.roles["reviewer"] = MINOR
    bench.roles["refactor"] = lambda call: call.writes({"a.txt": text}, resolved=["d1"])
    run = bench.start(task("a", command="grep done a.txt"))
    assert (run.state, (repo / "a.txt").read_text() == text) == ("achieved", kept)
    item = {"id": "d1", "task": "a", "path": "a.txt", "severity": "minor", "text": "Tidy it"}
    status = "resolved" if kept else "open"
    assert json.loads(bench.file("debt.json"))["debt"] == [item | {"status": status}]


# Every stage at once


def busy_team(bench):
    """A rework, an amendment, a conflict for the arbiter, debt, and a replan."""

    def worker(call):
        if call.subject == "a" and "Mend these" not in call.message:
            return CLAIMS
        files = {f"{call.subject}.txt": "", "shared.txt": call.subject}
        return call.writes(files, amendment="More" * (call.subject == "a"))

    def merger(call):
        return call.writes({"shared.txt": "ab"} if "arbiter's ruling" in call.message else {})

    plans = {"plan": plan(task("a"), task("b")), "amendment": plan(task("c"))}
    bench.roles |= {
        "planner": lambda call: plans.get(call.subject, plan(task("z"))),
        "worker": worker,
        "reviewer": lambda call: MINOR if call.subject == "b" else APPROVE,
        "merger": merger,
        "arbiter": {"ruling": "Keep both"},
        "refactor": lambda call: call.writes({"tidy.txt": ""}, resolved=["d1"]),
    }
    return {"checks": ["test -f z.txt"], "max_parallel": 1}


HISTORY = ["Task z", "Tidy up", "Task c", "Task b", "Task a", "By hand"]


def test_a_kill_on_either_side_of_every_transition_resumes_with_no_duplicate_merge(bench):
    kills = Counter()

    def dies_at(side, type, task):
        run = bench.store.load("r")[0]
        point = side, type, task, run.wave, run.round, sum(t.setbacks for t in run.tasks.values())
        kills[point] += 1
        return kills[point] == 1

    bench.dies_at = dies_at
    run, resumes = bench.start(**busy_team(bench)), 0
    while run.state == "running":
        run, resumes = bench.resume(), resumes + 1
    assert (run.state, git("log", "--format=%s").splitlines()) == ("achieved", HISTORY)
    assert [event["task"] for event in bench.events("merged")] == ["a", "b", "c", "z"]
    assert mirrored(bench) == dict.fromkeys("abcz", "stable")
    assert resumes > 70 and len(git("worktree", "list").splitlines()) == 1


def test_the_budget_stops_the_run_before_each_launch_and_spend_accumulates(bench):
    run = bench.start(**busy_team(bench), max_cost=1 / 8)
    stops = []
    while run.state == "budget_limited":
        assert len(bench.calls) / 8 == run.config.max_cost
        assert "**budget_limited**" in bench.file("report.md")
        stops.append(run.phase)
        # A ladder starts from its foot, so it needs room for all three of its calls.
        more = 3 if stops[-2:] == ["merge"] * 2 else 1
        config = dataclasses.replace(run.config, max_cost=run.config.max_cost + more / 8)
        run = bench.resume(config=config)
    assert set(stops) == {"next", "work", "merge", "amend", "sweep", "review", "replan"}
    assert (run.state, git("log", "--format=%s").splitlines()) == ("achieved", HISTORY)


@pytest.mark.parametrize("cap", [{"max_tokens": 300}, {"max_time": 60}])
def test_tokens_and_time_are_compared_between_waves(bench, cap):
    def reviewer(call):
        bench.now += 61
        return APPROVE

    bench.roles["reviewer"] = reviewer
    run = bench.start(task("a"), task("b", "a"), **cap)
    assert (run.state, states(run)) == ("budget_limited", {"a": "merged", "b": "pending"})
    assert f"a higher --{next(iter(cap)).replace('_', '-')}." in bench.file("report.md")
    assert next(iter(cap)) in run.reason and bench.resume().state == "budget_limited"
