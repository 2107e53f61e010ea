"""A plug-in that points out slow cells. docs/plugins.md explains it."""

from dataclasses import dataclass

from rlm import CellResult
from rlm.plugin import Hooks, Host, System, command


@dataclass(frozen=True)
class Settings:
    slow_seconds: float = 5.0


class Stopwatch(Hooks):
    async def open(self) -> None:
        self.seconds: dict[int, float] = {}

    async def after_cell(self, code: str, result: CellResult) -> list[str]:
        self.seconds[result.cell] = result.duration
        if result.duration < self.context.settings.slow_seconds:
            return []
        return ["That cell was slow. Keep its result in a variable, and do not run it again."]

    def slowest(self, count: int = 3) -> list[int]:
        """The numbers of the slowest cells since the session was opened."""
        return sorted(self.seconds, key=self.seconds.__getitem__, reverse=True)[:count]


@command("slowest")
async def show_slowest(host: Host, count: int = 3) -> str:
    """List the slowest cells."""
    stopwatch = host.service(Stopwatch)
    lines = (f"cell {n}: {stopwatch.seconds[n]:.1f} s" for n in stopwatch.slowest(count))
    return "\n".join(lines) or "No cell has run yet."


SYSTEM = System(
    "stopwatch",
    Stopwatch,
    functions=[Stopwatch.slowest],
    commands=[show_slowest],
    settings=Settings,
)
