"""What changed behind the model's back. It arrives in messages, so that the prompt stays put."""

from collections.abc import Awaitable, Callable, Sequence

from rlm.agent import prompt
from rlm.session import reports
from rlm.session.evaluator import Evaluator
from rlm.session.transcript import Message
from rlm.wording import listing
from rlm_kernel.mounts import Mount
from rlm_subagents.link import Link
from rlm_subagents.usage import Usage

_LOW = 0.25
Briefing = Callable[[Sequence[str]], Awaitable[list[str]]]


class News:
    def __init__(
        self, evaluator: Evaluator, link: Link, mounts: Sequence[Mount], briefing: Briefing
    ) -> None:
        self._briefing = briefing
        self._evaluator = evaluator
        self._link = link
        self._mounts = mounts
        """The user's own."""
        self._changes_told: int | None = None
        self._warned = False

    async def before_a_task(self, in_view: Sequence[Message]) -> list[str]:
        changed = self._evaluator.outside_changes != self._changes_told
        self._changes_told = self._evaluator.outside_changes
        variables = self._variables() if changed else []
        return variables + await self._standing(in_view) + await self.after_a_cell()

    async def after_pruning(self, in_view: Sequence[Message]) -> list[str]:
        await self._evaluator.caught_up()
        variables = [note for note in self._variables() if note not in notes_in(in_view)]
        return variables + await self._standing(in_view)

    def _variables(self) -> list[str]:
        found = reports.variables_in(self._evaluator.store.current, self._evaluator.failures)
        named = [f"{v.name} ({v.type})" for v in found if v.state != "lost"]
        return [f"Variables in the kernel: {listing(named)}."] if named else []

    async def _standing(self, in_view: Sequence[Message]) -> list[str]:
        """What should always be in view, and is not."""
        said = "\n".join(m.content for m in in_view if m.role in ("system", "user"))
        fresh = [line for line in prompt.function_lines(self._mounts) if line not in said]
        functions = ["Now also preloaded:\n" + "\n".join(fresh)] if fresh else []
        return functions + await self._briefing(notes_in(in_view))

    async def after_a_cell(self) -> list[str]:
        notes: list[str] = self._evaluator.take_notices() + await self._link("news")
        if not self._warned:
            left = await self._link("budget")
            spent = Usage(**left["spent"])
            for rest, used, shown in (
                (left["tokens"], spent.total_tokens, "{:,.0f} tokens"),
                (left["cost"], spent.cost, "${:.2f}"),
            ):
                if rest is not None and rest < _LOW * (rest + used):
                    self._warned = True
                    notes.append(f"The budget has only {shown.format(rest)} left. Finish soon.")
        return notes


def notes_in(messages: Sequence[Message]) -> list[str]:
    return [note for message in messages for note in message.data.get("notes", ())]
