"""The merge ladder: rebase, regenerate, merger, arbiter, person."""

from typing import NoReturn

from rlm.goal import decisions, folders, prompts
from rlm.goal.git import edits
from rlm.goal.ports import AgentFailed
from rlm.goal.replies import Resolution, Ruling
from rlm.goal.state import Conflict, Task
from rlm.goal.workspace import Ending, GoalWorkspace

_BY_A_MODEL = ("merger", "arbiter")


async def merge(workspace: GoalWorkspace) -> None:
    run = workspace.run
    waiting = run.conflict.task if run.conflict else None
    approved = decisions.in_id_order(run.in_state("approved"))
    for task in sorted(approved, key=lambda task: task.id != waiting):
        await _Ladder(workspace, task).climb()
        await workspace.publish()
    for task in run.in_state("merged"):
        await _clear_away(workspace, task)
    workspace.enter("amend" if run.requests else "next", "wave_merged", wave=run.wave)


async def _clear_away(workspace: GoalWorkspace, task: Task) -> None:
    worktree = workspace.worktree(task)
    if not worktree.path.exists():
        return
    # Where a model merged it, only its branch is sure to hold all that its worker did.
    is_whole = task.merged_by not in _BY_A_MODEL and not task.overruled
    if is_whole and await workspace.owns_branch_of(task):
        await workspace.git.forget(workspace.run.branch_of(task))
    if await worktree.reopen():
        await workspace.keep(worktree, f"{folders.TASKS}/{task.id}")
    await worktree.remove()


class _Ladder:
    def __init__(self, workspace: GoalWorkspace, task: Task) -> None:
        self._workspace = workspace
        self._run = workspace.run
        self._git = workspace.git
        self._task = task
        self._worktree = workspace.merging
        self._files: list[str] = []
        """Those in conflict."""
        self._problems: list[str] = []
        """What is wrong with the last candidate."""

    async def climb(self) -> None:
        """Each rung returns whether the task has landed."""
        if conflict := self._run.conflict:
            landed = await self._hear_person(conflict)
        else:
            landed = await self._without_models()
        if landed:
            return
        self._workspace.record("conflict", self._task, files=self._files, problems=self._problems)
        if await self._merger("merger", ""):
            return
        if (ruling := await self._arbiter()) and await self._merger("arbiter", ruling):
            return
        self._hand_over()

    async def _without_models(self) -> bool:
        run, git, task = self._run, self._git, self._task
        if await git.contains(run.head, task.commit):  # It changed nothing, or a person merged it.
            landed = await self._land("person" if task.paths else "fast-forward", run.head)
        elif task.base == run.head:
            landed = await self._land("fast-forward", task.commit)
        else:
            await self._worktree.create(run.head)
            await self._worktree.mark_prepared(by_setup=False)
            clean = not await self._worktree.apply(task.commit)
            landed = clean and await self._land("rebase", await self._snapshot())
        if landed:
            return True
        # Only now is `setup` worth its time.
        await self._workspace.check_out(self._worktree, run.head)
        if not await git.contains(run.head, task.commit):
            self._files = await self._worktree.apply(task.commit)
        for file in self._generated:
            await self._worktree.take_ours(file)
        if sources := [file for file in self._files if file not in self._generated]:
            self._problems = [f"These files are in conflict: {', '.join(sources)}"]
            self._problems += self._unmarked()
            return False
        return bool(self._files) and await self._finish("regeneration")

    async def _hear_person(self, conflict: Conflict) -> bool:
        if not conflict.answer:
            raise Ending("halted", conflict.reason)
        self._files = conflict.files
        if await self._finish("person"):
            return True
        if conflict.answer != "advised":
            self._hand_over()
        return False

    async def _merger(self, tier: str, ruling: str) -> bool:
        await self._worktree.reopen()  # The last merger may have removed its clone.
        brief = prompts.merge(self._task, self._others, self._problems, [*self._generated], ruling)
        try:
            reply = await self._workspace.ask(
                "merger", self._task.id, self._worktree, brief, Resolution
            )
            failure = "" if reply.resolved else f"The merger gave up. {reply.summary}".strip()
        except AgentFailed as error:
            failure = str(error)
        if failure:
            self._problems.append(failure)
        elif await self._finish(tier):
            return True
        self._workspace.record("merge_failed", self._task, problems=self._problems)
        return False

    async def _arbiter(self) -> str:
        workspace, task = self._workspace, self._task
        workspace.check_budget()
        checkout = await workspace.check_out(workspace.scratch("arbiter"), self._run.head)
        patches = await self._git.patches(task.base, task.commit)
        brief = prompts.arbitration(task, self._others, self._problems, patches)
        try:
            ruling = (await workspace.ask("arbiter", task.id, checkout, brief, Ruling)).ruling
        except AgentFailed as failure:
            self._problems.append(str(failure))
            return ""
        workspace.record("ruled", task, ruling=ruling)
        return ruling

    def _hand_over(self) -> NoReturn:
        task, files = self._task, self._files or self._task.paths
        why = "; ".join(dict.fromkeys(p.partition("\n")[0].rstrip(".") for p in self._problems))
        reason = (
            f"task {task.id} cannot be merged ({why}). Resolve {', '.join(files)} in "
            f"{self._worktree.path}, and continue."
        )
        self._run.conflict = Conflict(task.id, self._run.head, self._files, reason)
        raise Ending("halted", reason)

    @property
    def _generated(self) -> dict[str, str]:
        return decisions.regenerators(self._run.config, self._files, self._run.origin.prefix)

    @property
    def _others(self) -> list[Task]:
        return decisions.counterparts(self._task, self._run.in_state("merged"), self._files)

    async def _snapshot(self) -> str:
        message = prompts.commit_message(self._run, self._task)
        return (await self._worktree.snapshot(self._run.head, message))[0]

    def _unmarked(self) -> list[str]:
        if not (files := self._worktree.placeholders(self._files)):
            return []
        return [
            f"Git cannot mark the conflict in {', '.join(files)}\nEach holds a placeholder, which "
            "must be replaced or deleted. The versions are in .git/conflict/ours and theirs."
        ]

    async def _finish(self, tier: str) -> bool:
        """The sources are merged, so generate from them what is generated."""
        results = await self._workspace.execute(self._generated.values(), self._worktree)
        self._problems = decisions.failures(results) or self._unmarked()
        if self._problems:
            return False
        candidate = await self._snapshot()
        if tier in _BY_A_MODEL and candidate == self._run.head and await self._has_more():
            self._problems = ["All of the incoming task is gone, even what did not conflict"]
            return False
        return await self._land(tier, candidate, edited=True)

    async def _has_more(self) -> bool:
        """Whether the task has changes that are neither in conflict nor merged already."""
        lacking = await self._git.changed(self._run.head, self._task.commit)
        return bool(set(lacking) & set(self._task.paths) - set(self._files))

    async def _overruled(self, candidate: str) -> list[str]:
        """The files in which it drops the change of either side."""
        git, base, sides = self._git, self._task.base, (self._task.commit, self._run.head)
        found = set()
        for side, other in (sides, sides[::-1]):
            altered = set(await git.changed(base, side)) & set(await git.changed(side, candidate))
            for path in altered - set(self._generated):
                versions = [await git.blob(at, path) for at in (base, side, other, candidate)]
                found |= {path} if edits.is_dropped(*versions) else set()
        return sorted(found)

    async def _faults(self, candidate: str) -> list[str]:
        workspace, run, task = self._workspace, self._run, self._task
        commands = {*task.spec.commands, *decisions.standing_commands(run.tasks, task)}
        if candidate == task.commit and commands <= {check.command for check in task.checks}:
            return []  # They passed on this very commit, or it was not approved.
        if marked := await self._git.marked(candidate, [run.head, task.commit]):
            return [f"Conflict markers remain in {', '.join(marked)}"]
        return decisions.failures(
            await workspace.test_task(task, run.head, candidate, workspace.gate)
        )

    async def _land(self, tier: str, candidate: str, *, edited: bool = False) -> bool:
        """A candidate is `edited` if more than git had a hand in it."""
        workspace, run, task = self._workspace, self._run, self._task
        self._problems = await self._faults(candidate)
        if self._problems:
            return False
        if edited:
            task.overruled = await self._overruled(candidate)
            await workspace.keep(self._worktree, f"{folders.MERGE}/{task.id}")
        run.head = task.merged_as = candidate
        run.conflict = None
        task.merged_by = tier
        workspace.move(task, "merged", by=tier, commit=candidate)
        return True
