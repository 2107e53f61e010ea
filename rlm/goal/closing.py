"""After the last wave: the sweep, the goal review, and delivery."""

import anyio

from rlm.goal import decisions, prompts, report
from rlm.goal.git import checkout
from rlm.goal.git.runner import GitError
from rlm.goal.ports import AgentFailed
from rlm.goal.replies import Judgement, Sweep
from rlm.goal.site import Ending, Site


async def sweep(site: Site) -> None:
    run, gate = site.run, site.gate
    merged = {task.id: task for task in run.in_state("merged")}
    due = [item for item in run.debt if item.status == "open" and item.task in merged]
    if not any(item in due for item in run.debt[run.swept :]):
        return site.enter("review", "sweep_skipped")
    site.check_budget()
    commands = [*run.checks, *decisions.standing_commands(run.tasks)]
    before = await site.test(commands, run.head, gate)
    worktree = await site.check_out(site.scratch("sweep"), run.head)
    try:
        reply = await site.ask("refactor", "sweep", worktree, prompts.sweep(due, commands), Sweep)
        commit, _ = await worktree.snapshot(run.head, f"Tidy up\n\n{run.trailer}")
        await site.keep(worktree, f"sweep/{run.round}")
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
    standing = decisions.standing(run.tasks)
    commands = [*run.checks, *decisions.standing_commands(run.tasks)]
    run.results = await site.test(commands, run.head, gate)
    failed = [check.command for check in run.results if check.failure]
    for task in standing:
        task.broken = not set(failed).isdisjoint(task.spec.commands)
    site.record("checked", failed=failed)
    patches = await site.survey()
    brief = prompts.goal_review(run, patches)
    try:
        judgement = await site.ask("goal_reviewer", "goal", gate, brief, Judgement)
    except AgentFailed:
        if not decisions.failures(run.results):
            raise
        judgement = Judgement(achieved=False, tests_weakened=False)
    idle = not patches and any(task.round == run.round for task in run.tasks.values())
    run.gaps = decisions.gaps(judgement, run, idle=idle)
    site.enter("replan" if run.gaps else "deliver", "reviewed", gaps=run.gaps)


async def deliver(site: Site) -> None:
    run = site.run
    if run.head == run.base:
        run.delivered = True
        raise Ending("achieved", "it already held, so nothing was changed" + report.caveats(run))
    with anyio.CancelScope(shield=True):  # The record must say whether the user's branch moved.
        obstacle = await checkout.deliver(site.git, run.origin, run.head)
    run.delivered = not obstacle
    left = f"{obstacle}, so merge {run.branch} yourself"
    outcome = left if obstacle else f"{run.origin.branch} was fast-forwarded"
    raise Ending("achieved", outcome + report.caveats(run))
