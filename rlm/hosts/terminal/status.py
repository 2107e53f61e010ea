"""The line at the bottom of the window."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.cells import cell_len

from rlm import text
from rlm.hosts.terminal.layout import short_count
from rlm.runtime.tree import Tree
from rlm.wording import counted
from rlm_namespace.errors import RLMError, ignoring
from rlm_subagents.usage import Usage


@dataclass(frozen=True, kw_only=True)
class Status:
    model: str
    thinking: str | None
    context: int
    window: int | None
    spent: Usage
    children: int
    work: Sequence[str]
    folder: Path
    branch: str
    session: str

    @classmethod
    def of(cls, tree: Tree, title: str, branch: str) -> "Status":
        session, choice = tree.session, None
        with ignoring(RLMError):
            choice = tree.options.choose()
        return cls(
            model=str(choice or "no model"),
            thinking=session.models.thinking,
            context=session.turns.agent.context_tokens,
            window=session.models.windows.get(choice) if choice else None,
            spent=tree.budget.spent,
            children=tree.registry.active,
            work=session.systems.statuses(),
            folder=tree.options.cwd,
            branch=branch,
            session=title or tree.name,
        )

    def line(self, width: int) -> str:
        """The least useful parts go first when it does not fit."""
        model = " ".join(filter(None, [self.model, self.thinking]))
        children = counted(self.children, "child", "children") if self.children else ""
        core = [self._context, self._spend, children, *self.work]
        place = self._place(text.from_home(self.folder))
        for attempt in (
            [model, *core, place, self.session],
            [model, *core, place],
            [model, *core, self._place(self.folder.name)],
            [model, *core],
            [model.partition("/")[2] or model, *core],
            core,
            core[1:],
        ):
            if cell_len(line := " · ".join(filter(None, attempt))) <= width:
                break
        return text.one_line(line, width)

    def _place(self, folder: str) -> str:
        return f"{folder} ({self.branch})" if self.branch else folder

    @property
    def _context(self) -> str:
        of = f"/{short_count(self.window).replace('.0', '')}" if self.window else ""
        return f"{short_count(self.context)}{of} context" if self.context else ""

    @property
    def _spend(self) -> str:
        cost = self.spent.cost
        if not cost:
            return f"{short_count(self.spent.total_tokens)} tokens"
        return f"${cost:.2f}" if cost >= 0.1 else f"${max(cost, 0.001):.3f}"
