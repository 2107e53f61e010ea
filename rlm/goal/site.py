"""A run in progress, and the moves that its stages share."""

from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import anyio

from rlm.goal import decisions, prompts
from rlm.goal.mirror import Mirror
from rlm.goal.ports import AgentFailed, Ports
from rlm.goal.state import Check, Checkpoint, Meter, Phase, State, Task, TaskState
from rlm_namespace.errors import RLMError
from rlm_subagents.returns import Mismatch, Shape

_T = TypeVar("_T")


class Ending(Exception):
    """Raised by a stage to end the run."""

    def __init__(self, state: State, reason: str) -> None:
        self.state, self.reason = state, reason


class SetupFailed(RLMError):
    def __init__(self, check: Check) -> None:
        super().__init__(f"setup {decisions.failures([check])[0]}")
        self.check = check


class Site:
    """Any task's `record` saves the whole run, so never await between a change and its record."""

    def __init__(self, run: Checkpoint, meter: Meter, ports: Ports) -> None:
        self.run = run
        self.ports = ports
        self.git = ports.git
        self.folder = ports.journal.folder(run.id)
        self.scratch = self.folder / "scratch"
        """Holds the checkouts that are thrown away."""
        self.gate = self.scratch / "gate"
        """Where commands judge a commit."""
        self.merging = self.folder / "merge"
        self._began = ports.clock() - meter.seconds
        self._mirror = Mirror(ports.graph, run)
        self._mirroring = anyio.Lock()
        self._mirror_fault = ""

    # The record

    @property
    def meter(self) -> Meter:
        return Meter(self.ports.clock() - self._began, self.ports.launcher.spend())

    def record(self, type: str, task: Task | None = None, **data: Any) -> None:
        self.ports.journal.save(self.run, self.meter, type, task.id if task else None, data)

    def enter(self, phase: Phase, type: str, **data: Any) -> None:
        self.run.phase = phase
        self.record(type, **data)

    def move(self, task: Task, state: TaskState, **data: Any) -> None:
        assert state in decisions.NEXT[task.state], f"{task.state} cannot become {state}"
        task.state = state
        self.record(state, task, **data)

    def schedule(self) -> None:
        """Give each pending task its wave."""
        for id, wave in decisions.waves(self.run.tasks, self.run.wave).items():
            self.run.tasks[id].wave = wave

    async def mirror(self) -> None:
        """The graph is a view of the run, so trouble with it never stops the run."""
        try:
            async with self._mirroring:
                await self._mirror.follow()
        except RLMError as error:
            if str(error) != self._mirror_fault and self.run.state == "running":
                self._mirror_fault = str(error)
                self.record("mirror_failed", reason=str(error))

    def check_budget(self) -> None:
        if reason := decisions.cap_reached(self.meter, self.run.config):
            raise Ending("budget_limited", reason)

    # Worktrees and commands

    def worktree(self, task: Task) -> Path:
        return self.folder / "worktrees" / task.id

    def _within(self, worktree: Path) -> Path:
        cwd = worktree / self.run.origin.prefix
        cwd.mkdir(parents=True, exist_ok=True)
        return cwd

    async def check_out(self, path: Path, commit: str, branch: str = "") -> Path:
        await self.git.add(path, commit, branch)
        if setup := (self.run.config.setup or "").strip():
            (check,) = await self.execute([setup], path)
            if check.failure:
                raise SetupFailed(check)
            await self.git.overlook_untracked(path)
        return path

    async def execute(self, commands: Iterable[str], worktree: Path) -> list[Check]:
        shell, timeout = self.ports.shell, self.run.config.check_timeout
        return [await shell(c, self._within(worktree), timeout) for c in dict.fromkeys(commands)]

    async def test(self, commands: Iterable[str], commit: str, path: Path) -> list[Check]:
        """In a new checkout, so that nothing passes by a file that was never committed."""
        try:
            return await self.execute(commands, await self.check_out(path, commit))
        except SetupFailed as failed:
            if commit == self.run.head:
                raise
            return [failed.check]

    async def publish(self) -> None:
        """The integration branch follows the checkpoint."""
        await self.git.move(self.run.branch, self.run.head)

    # Agents

    async def ask(
        self,
        role: str,
        subject: str,
        worktree: Path,
        brief: str,
        kind: type[_T],
        vet: Callable[[_T], Awaitable[None]] | None = None,
    ) -> _T:
        """`vet` raises `Mismatch` for a reply that has the right shape and cannot be used."""
        shape, timeout = Shape(kind), self.run.config.agent_timeout
        message = shape.instruct(prompts.addressed(role, self.run, brief), has_kernel=False)
        await self.mirror()
        agent = self.ports.launcher.launch(role, subject, self._within(worktree))
        for _ in range(2):
            self.check_budget()
            with anyio.move_on_after(timeout) as timer:
                answer = await agent(message)
            if timer.cancelled_caught:
                raise AgentFailed(f"the {role} was stopped after {timeout:g} s (agent_timeout)")
            try:
                reply: _T = shape.from_text(answer)
                if vet:
                    await vet(reply)
                return reply
            except Mismatch as mismatch:
                message = str(mismatch)
        fault = message.removesuffix(" Answer again.")
        raise AgentFailed(f"the {role} answered wrongly twice. {fault}")
