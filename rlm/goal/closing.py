"""After the last wave: the sweep, the goal review, and delivery."""

import anyio

from rlm.goal import decisions, prompts
from rlm.goal.git import checkout
from rlm.goal.git.runner import GitError
from rlm.goal.ports import AgentFailed
from rlm.goal.replies import Judgement, Sweep
from rlm.goal.site import Ending, Site


async def sweep(site: Site) -> None:
    run, git, gate = site.run, site.git, site.gate
    merged = {task.id: task for task in run.in_state("merged")}
    due = [item for item in run.debt if item.status == "open" and item.task in merged]
    if not any(item in due for item in run.debt[run.swept :]):
        return site.enter("review", "sweep_skipped")
    site.check_budget()
    commands = [*run.checks, *(c for task in merged.values() for c in task.spec.commands)]
    before = await site.test(commands, run.head, gate)
    worktree = await site.check_out(site.scratch / "sweep", run.head)
    try:
        reply = await site.ask("refactor", "sweep", worktree, prompts.sweep(due, commands), Sweep)
        commit = await git.snapshot(worktree, run.head, f"Tidy up\n\nGoal-Run: {run.id}")
    except (AgentFailed, GitError) as failure:
        return _discard(site, str(failure))
    if commit == run.head:
        return _discard(site, "it changed nothing")
    if broken := decisions.regressions(before, await site.test(commands, commit, gate)):
        return _discard(site, f"it broke `{'`, `'.join(broken)}`")
    for item in due:
        item.status = "resolved" if item.id in reply.resolved else "open"
    run.head = commit
    run.sweep, run.swept = "kept", len(run.debt)
    site.enter("review", "swept", resolved=[item.id for item in due if item.status == "resolved"])
    return await site.publish()


def _discard(site: Site, reason: str) -> None:
    site.run.sweep, site.run.swept = f"discarded: {reason}", len(site.run.debt)
    site.enter("review", "sweep_discarded", reason=reason)


async def review(site: Site) -> None:
    run, gate = site.run, site.gate
    run.results = await site.test(run.checks, run.head, gate)
    site.record("checked", failed=[check.command for check in run.results if check.failure])
    diff = await site.git.diff(run.base, run.head)
    brief = prompts.goal_review(run, diff)
    try:
        judgement = await site.ask("goal_reviewer", "goal", gate, brief, Judgement)
    except AgentFailed:
        if not decisions.failures(run.results):
            raise
        judgement = Judgement(achieved=False, tests_weakened=False)
    idle = not diff and any(task.round == run.round for task in run.tasks.values())
    run.gaps = decisions.gaps(judgement, run.results, idle=idle)
    site.enter("replan" if run.gaps else "deliver", "reviewed", gaps=run.gaps)


async def deliver(site: Site) -> None:
    run = site.run
    if run.head == run.base:
        run.delivered = True
        raise Ending("achieved", "it already held, so nothing was changed")
    with anyio.CancelScope(shield=True):  # The record must say whether the user's branch moved.
        obstacle = await checkout.deliver(site.git, run.origin, run.head)
    run.delivered = not obstacle
    left = f"{obstacle}, so merge {run.branch} yourself"
    raise Ending("achieved", left if obstacle else f"{run.origin.branch} was fast-forwarded")
