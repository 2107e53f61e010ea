"""Workstreams, as cells call them. The host has the plan and its run."""

from pathlib import Path
from typing import Any

from rlm.plan import records
from rlm.plan.records import Batch, PlanInfo, Problem, Status
from rlm_kernel.mounts import Runtime
from rlm_kernel.toolbox import files


class Plans:
    PlanError = records.PlanError

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        files.diversions.append(self._divert)

    def start(self) -> Status:
        """Record the checkpoint, when this turn ends. The run inherits only what came before."""
        return Status(**self._call("start"))

    def write(self, markdown: str) -> PlanInfo:
        """Validate a plan and store it. If planning has not begun, it begins before this cell."""
        return PlanInfo(**self._call("write", _encoded(markdown)))

    def edit(self, old: str, new: str) -> PlanInfo:
        """Replace the one place in the plan where `old` occurs. The title cannot change."""
        if not (isinstance(old, str) and isinstance(new, str)):
            raise TypeError("`old` and `new` must be text")
        return PlanInfo(**self._call("edit", old, new))

    def read(self) -> str:
        """The whole plan, while planning."""
        return str(self._call("read"))

    def validate(self, markdown: str) -> list[Problem]:
        """What is wrong with a plan: .line, .code, .message. Nothing is stored."""
        return [Problem(**one) for one in self._call("validate", _encoded(markdown))]

    def run(self) -> Status:
        """Ask to run the plan on a fork of the checkpoint, or to resume, when this turn ends."""
        return Status(**self._call("run"))

    def current(self) -> Batch | None:
        """The batch in hand: .preamble, .text, .tasks, .index, .total."""
        found = self._call("current")
        return Batch.rebuilt(found) if found else None

    def fail(self, reason: str) -> Status:
        """Say that this batch cannot be finished. The run stops with its boxes unticked."""
        if not isinstance(reason, str) or not reason.strip():
            raise ValueError("give the reason, as text")
        return Status(**self._call("fail", reason))

    def status(self) -> Status:
        """The phase, ids and counts, and the reason for any stop."""
        return Status(**self._call("status"))

    def _divert(self, file: Path, content: str | bytes, editing: bool) -> str | None:
        target = file.resolve()
        if target.suffix.lower() not in (".md", ".markdown"):
            return None
        planning, shelf = self._call("watching")
        if not planning and bytes(target.parent) != shelf:
            return None
        stored = self._call("divert", bytes(target), _encoded(content), editing, target.exists())
        return stored and f"this is the workstream's plan, so it was validated and went to {stored}"

    def _call(self, function: str, *args: Any) -> Any:
        return self._runtime.call(f"plan._{function}", *args)


def _encoded(markdown: str | bytes) -> bytes:
    if not isinstance(markdown, str | bytes):
        raise TypeError(f"a plan is Markdown text, not {type(markdown).__name__}")
    return markdown.encode(errors="surrogatepass") if isinstance(markdown, str) else markdown
