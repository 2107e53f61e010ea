"""`goal`, as cells see it."""

from collections.abc import Iterable
from typing import Any

from rlm.goal.records import Run, Status
from rlm_kernel.mounts import Runtime


class Goal:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def _call(self, name: str, *args: Any) -> Any:
        return self._runtime.call(f"goal._{name}", *args)

    def set(
        self, condition: str, checks: Iterable[str] = (), wait: bool = False, **overrides: Any
    ) -> Run:
        """Have a team of agents work unattended, in git worktrees, until `condition` holds.

        `checks` are shell commands that must pass. `overrides` are those of goal.config(), such as
        max_cost=2 or worker_model="provider/name". An active goal is halted and replaced.
        """
        many = checks if isinstance(checks, str) else list(checks or ())
        run = Status.from_data(self._call("set", condition, many, overrides)).run
        return self.wait(run.id).run if wait else run

    def status(self, run_id: str | None = None) -> Status:
        """How a run stands: .state, .reason, .tasks, .cost and more. The latest, unless named."""
        return Status.from_data(self._call("status", run_id))

    def wait(self, run_id: str | None = None, timeout: float | None = None) -> Status:
        """Wait until a run ends or `timeout` seconds pass. Interrupting this leaves it going."""
        return Status.from_data(self._call("wait", run_id, timeout))

    def clear(self) -> Status:
        """Stop the active run, and record it as halted."""
        return Status.from_data(self._call("clear"))

    def resume(self, run_id: str | None = None, **overrides: Any) -> Run:
        """Restart a run from its latest checkpoint."""
        return Status.from_data(self._call("resume", run_id, overrides)).run

    def continue_(
        self, run_id: str | None = None, note: str | None = None, **overrides: Any
    ) -> Run:
        """Go on after a person has stepped in: adopt their commits, and give agents the `note`."""
        return Status.from_data(self._call("continue", run_id, note, overrides)).run

    def runs(self, limit: int = 20) -> list[Run]:
        """This project's runs, the latest first."""
        return [Status.from_data(data).run for data in self._call("runs", limit)]

    def report(self, run_id: str | None = None) -> str:
        """A run's report, in Markdown."""
        return str(self._call("report", run_id))

    def events(self, run_id: str | None = None, since: int = 0) -> list[dict[str, Any]]:
        """A run's events whose `seq` is above `since`."""
        return list(self._call("events", run_id, since))

    def config(self, **overrides: Any) -> dict[str, dict[str, Any]]:
        """Each setting's `value` and `source`, by its dotted name."""
        return dict(self._call("config", overrides))
