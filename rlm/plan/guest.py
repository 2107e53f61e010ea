"""The functions of `plan` that begin in the kernel, where a cell writes files."""

from pathlib import Path

from rlm.plan import records
from rlm.plan.records import PlanInfo, Problem
from rlm_kernel.mounts import Runtime
from rlm_kernel.toolbox import files


class PlanWriter:
    PlanError = records.PlanError

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        files.diversions.append(self._divert)

    def write(self, markdown: str) -> PlanInfo:
        """Validate a plan and store it. If planning has not begun, it begins before this cell."""
        return PlanInfo(**self._runtime.call("plan._write", _encoded(markdown)))

    def validate(self, markdown: str) -> list[Problem]:
        """What is wrong with a plan: .line, .code, .message. Nothing is stored."""
        return [Problem(**one) for one in self._runtime.call("plan._validate", _encoded(markdown))]

    def _divert(self, file: Path, content: str | bytes, editing: bool) -> str | None:
        target = file.resolve()
        if target.suffix.lower() not in (".md", ".markdown"):
            return None
        planning, plan_files = self._runtime.call("plan._watching")
        if not planning and bytes(target.parent) != plan_files:
            return None
        stored = self._runtime.call(
            "plan._divert", bytes(target), _encoded(content), editing, target.exists()
        )
        return stored and f"this is the workstream's plan, so it was validated and went to {stored}"


def _encoded(markdown: str | bytes) -> bytes:
    if not isinstance(markdown, str | bytes):
        raise TypeError(f"a plan is Markdown text, not {type(markdown).__name__}")
    return markdown.encode(errors="surrogatepass") if isinstance(markdown, str) else markdown
