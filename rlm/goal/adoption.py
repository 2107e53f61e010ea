"""Brings a checkpoint and git into step, and takes up what a person has done meanwhile."""

import dataclasses

from rlm.goal import folders, prompts
from rlm.goal.state import Task
from rlm.goal.working import take_in
from rlm.goal.workspace import Ending, GoalWorkspace


async def reconcile(workspace: GoalWorkspace) -> None:
    run = workspace.run
    published = await workspace.git.resolve(f"refs/heads/{run.branch}")
    if published != run.head:
        if not await workspace.git.resolve(run.head):
            raise Ending("halted", f"its commit {run.head} is not in {run.origin.top}")
        await _take_up(workspace, run.branch)
    if run.adopting:
        if run.origin.branch and (tip := await _take_up(workspace, run.origin.branch)):
            run.origin = dataclasses.replace(run.origin, commit=tip)
        await _take_up_worktrees(workspace)
        run.adopting = False
        run.replans = []
        if run.phase == "replan":
            run.phase = "review"
        workspace.record("continued")
    await _rebase_conflict(workspace)
    if published != run.head:
        await workspace.publish()


async def _take_up(workspace: GoalWorkspace, branch: str) -> str:
    """Bring in the commits of a branch that the run lacks. Returns its tip."""
    run, git, worktree = workspace.run, workspace.git, workspace.scratch("adopt")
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
        workspace.enter("review" if run.phase == "deliver" else run.phase, "adopted", branch=branch)
    return tip


async def _take_up_worktrees(workspace: GoalWorkspace) -> None:
    """A task whose files have changed is reviewed again, even if it was blocked."""
    run = workspace.run
    for task in run.in_state("working", "reviewing", "reworking", "approved", "blocked"):
        if run.conflict and run.conflict.task == task.id:
            continue
        if await workspace.worktree(task).reopen(run.branch_of(task)) and await take_in(
            workspace, task
        ):
            if task.state in ("approved", "blocked"):
                _review_again(workspace, task)
            workspace.record("adopted", task, branch=run.branch_of(task))


def _review_again(workspace: GoalWorkspace, task: Task) -> None:
    """The tasks that were skipped get another chance too."""
    run = workspace.run
    task.state = "reviewing"
    task.setbacks = 0
    task.wave = run.wave
    run.phase = "work"
    for skipped in run.in_state("skipped"):
        if skipped.round == run.round:
            skipped.state, skipped.findings = "pending", []
    workspace.schedule()


async def _rebase_conflict(workspace: GoalWorkspace) -> None:
    """If the ground has moved under a conflict, the task begins the ladder again."""
    run, git, conflict = workspace.run, workspace.git, workspace.run.conflict
    if not conflict:
        return
    is_there, task = await workspace.merging.reopen(), run.tasks[conflict.task]
    if is_there and conflict.onto == run.head:
        return
    if is_there and not await git.contains(run.head, task.commit):
        message = prompts.commit_message(run, task)
        resolution, _ = await workspace.merging.snapshot(conflict.onto, message)
        marked = await git.marked(resolution, [conflict.onto, task.commit])
        if conflict.answer and not marked and not workspace.merging.placeholders(conflict.files):
            await workspace.keep(workspace.merging, f"{folders.MERGE}/{task.id}")
            if await workspace.owns_branch_of(task):
                await git.move(run.branch_of(task), resolution)
            task.base, task.commit, task.checks = conflict.onto, resolution, []
    run.conflict = None
    workspace.record("merge_restarted", task)
