"""Brings a checkpoint and git into step, and takes up what a person has done meanwhile."""

import dataclasses

from rlm.goal import folders, prompts
from rlm.goal.site import Ending, Site
from rlm.goal.state import Task
from rlm.goal.working import take_in


async def reconcile(site: Site) -> None:
    run = site.run
    published = await site.git.resolve(f"refs/heads/{run.branch}")
    if published != run.head:
        if not await site.git.resolve(run.head):
            raise Ending("halted", f"its commit {run.head} is not in {run.origin.top}")
        await _take_up(site, run.branch)
    if run.adopting:
        if run.origin.branch and (tip := await _take_up(site, run.origin.branch)):
            run.origin = dataclasses.replace(run.origin, commit=tip)
        await _take_up_worktrees(site)
        run.adopting = False
        run.replans = []
        if run.phase == "replan":
            run.phase = "review"
        site.record("continued")
    await _rebase_conflict(site)
    if published != run.head:
        await site.publish()


async def _take_up(site: Site, branch: str) -> str:
    """Bring in the commits of a branch that the run lacks. Returns its tip."""
    run, git, worktree = site.run, site.git, site.scratch("adopt")
    tip = await git.resolve(f"refs/heads/{branch}")
    if tip and not await git.contains(run.head, tip):
        await worktree.create(run.head)
        if not (joined := await worktree.join(tip)):
            raise Ending(
                "halted",
                f"the commits on {branch} conflict with the run's. Check out {run.branch}, "
                f"merge {run.head if branch == run.branch else branch} into it, and continue.",
            )
        run.head = joined
        site.enter("review" if run.phase == "deliver" else run.phase, "adopted", branch=branch)
    return tip


async def _take_up_worktrees(site: Site) -> None:
    """A task whose files have changed is reviewed again, even if it was blocked."""
    run = site.run
    for task in run.in_state("working", "reviewing", "reworking", "approved", "blocked"):
        if run.conflict and run.conflict.task == task.id:
            continue
        if await site.worktree(task).reopen(run.branch_of(task)) and await take_in(site, task):
            if task.state in ("approved", "blocked"):
                _review_again(site, task)
            site.record("adopted", task, branch=run.branch_of(task))


def _review_again(site: Site, task: Task) -> None:
    """The tasks that were skipped get another chance too."""
    run = site.run
    task.state = "reviewing"
    task.setbacks = 0
    task.wave = run.wave
    run.phase = "work"
    for skipped in run.in_state("skipped"):
        if skipped.round == run.round:
            skipped.state, skipped.findings = "pending", []
    site.schedule()


async def _rebase_conflict(site: Site) -> None:
    """If the ground has moved under a conflict, the task begins the ladder again."""
    run, git, conflict = site.run, site.git, site.run.conflict
    if not conflict:
        return
    is_there, task = await site.merging.reopen(), run.tasks[conflict.task]
    if is_there and conflict.onto == run.head:
        return
    if is_there and not await git.contains(run.head, task.commit):
        message = prompts.commit_message(run, task)
        resolution, _ = await site.merging.snapshot(conflict.onto, message)
        marked = await git.marked(resolution, [conflict.onto, task.commit])
        if conflict.answer and not marked and not site.merging.placeholders(conflict.files):
            await site.keep(site.merging, f"{folders.MERGE}/{task.id}")
            if await site.owns_branch_of(task):
                await git.move(run.branch_of(task), resolution)
            task.base, task.commit, task.checks = conflict.onto, resolution, []
    run.conflict = None
    site.record("merge_restarted", task)
