"""`goal.set`, whose wait is a call of its own, so that a replay knows both."""

from collections.abc import Iterable
from typing import Any, cast

from rlm.goal.records import Run
from rlm_kernel.mounts import Runtime
from rlm_kernel.toolbox.records import rebuilt


class Goal:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def set(
        self, condition: str, checks: Iterable[str] = (), wait: bool = False, **overrides: Any
    ) -> Run:
        """Have a team of agents work unattended, in git worktrees, until `condition` holds.

        `checks` are shell commands that must pass. `overrides` are those of goal.config(), such as
        max_cost=2 or worker_model="provider/name". An active goal is halted and replaced.
        """
        many = checks if isinstance(checks, str) else list(checks or ())
        run = self._runtime.call("goal._set", condition, many, overrides)
        return cast(Run, rebuilt(Run, self._runtime.call("goal.wait", run["id"]) if wait else run))
