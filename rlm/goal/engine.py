"""Takes a run from its checkpoint to an ending, one phase at a time."""

import logging
from collections.abc import Awaitable, Callable

import anyio

from rlm.goal import adoption, closing, decisions, folders, merging, planning, report, working
from rlm.goal.ports import AgentFailed, Journal, Ports
from rlm.goal.state import Checkpoint, Meter, Phase, State
from rlm.goal.workspace import Ending, GoalWorkspace
from rlm_namespace.errors import RLMError, describe
from rlm_subagents.errors import BudgetError

_log = logging.getLogger(__name__)


async def _next_wave(workspace: GoalWorkspace) -> None:
    run = workspace.run
    while stuck := decisions.next_to_skip(run.tasks):
        task, dependency = stuck
        task.findings = [f"it depends on {dependency.id}, which is {dependency.state}"]
        workspace.move(task, "skipped", findings=task.findings)
    if not (pending := decisions.in_id_order(run.in_state("pending"))):
        return workspace.enter("sweep", "waves_ended")
    workspace.check_budget()
    run.wave = min(task.wave for task in pending)
    due = [task.id for task in pending if task.wave == run.wave]
    return workspace.enter("work", "wave_started", wave=run.wave, tasks=due)


_PHASES: dict[Phase, Callable[[GoalWorkspace], Awaitable[None]]] = {
    "plan": planning.decompose,
    "next": _next_wave,
    "work": working.work,
    "merge": merging.merge,
    "amend": planning.amend,
    "sweep": closing.sweep,
    "review": closing.review,
    "replan": planning.replan,
    "deliver": closing.deliver,
}


class Engine:
    def __init__(self, run: Checkpoint, meter: Meter, ports: Ports) -> None:
        self.workspace = GoalWorkspace(run, meter, ports)
        self._scope = anyio.CancelScope()
        self._stopped: Ending | None = None

    def stop(self, state: State, reason: str) -> None:
        self._stopped = self._stopped or Ending(state, reason)
        self._scope.cancel()

    async def run(self) -> None:
        workspace = self.workspace
        ending = await self._until_the_end()
        try:
            await self._tidy()
        except (RLMError, OSError) as error:
            _log.warning("Run %s could not be tidied up: %s", workspace.run.id, error)
        conclude(
            workspace.ports.journal, workspace.run, workspace.meter, ending.state, ending.reason
        )
        await workspace.mirror()

    async def _tidy(self) -> None:
        workspace = self.workspace
        await workspace.survey()
        for path in (workspace.folder / folders.SCRATCH).glob("*"):
            await workspace.scratch(path.name).remove()
        if not workspace.run.conflict:
            await workspace.merging.remove()

    async def _until_the_end(self) -> Ending:
        try:
            with self._scope:
                await adoption.reconcile(self.workspace)
                while True:
                    await _PHASES[self.workspace.run.phase](self.workspace)
                    await self.workspace.mirror()
        except Ending as ending:
            return ending
        except BudgetError as error:
            return Ending("budget_limited", str(error))
        except AgentFailed as failure:
            return Ending("halted", str(failure))
        except (RLMError, OSError) as error:
            return Ending("halted", describe(error))
        assert self._stopped
        return self._stopped


def conclude(journal: Journal, run: Checkpoint, meter: Meter, state: State, reason: str) -> None:
    run.state, run.reason = state, reason
    journal.write(run.id, "report.md", report.render(run, meter, journal.folder(run.id)))
    journal.save(run, meter, "ended", None, {"state": state, "reason": reason})
