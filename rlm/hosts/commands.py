"""The slash commands that look at the session, or move it in time."""

from collections.abc import Collection, Sequence
from typing import cast, get_args

from rlm import text
from rlm.commands import ABSENT, Command, Keyword, command
from rlm.hosts import views
from rlm.runtime.hosting import SessionHost
from rlm.session.catalog import fresh_name
from rlm_namespace.errors import UsageError
from rlm_subagents.frames import Thinking
from rlm_subagents.usage import Usage


class CommandHost(SessionHost):
    """A host at which someone types slash commands."""

    left_out: Collection[str] = ()
    own: Sequence[Command] = ()
    """They add to those of every host, or stand in for them."""

    @property
    def commands(self) -> dict[str, Command]:
        opened = self.tree.session.systems.opened
        added = (one for system, hooks in opened for one in (*system.commands, *hooks.commands))
        found = *_OURS, *self.own, *added
        return {one.name: one for one in found if one.name not in self.left_out}

    def think(self, level: Thinking) -> None:
        self.tree.session.selector.think(level)
        self.tree.session.models.thinking = level

    def refuse_to_leave_children(self) -> None:
        if self.tree.registry.active:
            raise UsageError("children are still at work here; wait for them, or cancel them")


@command("help")
async def _help(host: CommandHost) -> str:
    """List the commands."""
    rows = [(one.usage, one.summary) for one in host.commands.values()]
    if host.ui.width:  # A table would cut what each one does.
        room = max(host.ui.width - max(len(usage) for usage, _ in rows) - 2, 20)
        rows = [
            ("" if index else usage, line)
            for usage, summary in rows
            for index, line in enumerate(text.wrapped(summary, room))
        ]
    return text.table(("COMMAND", "JOB"), rows, host.ui.width)


@command("vars")
async def _vars(host: CommandHost, cell: int | None = None) -> str:
    """List the variables."""
    found = await host.tree.variables(at=cell)
    return views.variables(found, host.ui.width) if found else "There are no variables."


@command("log")
async def _log(host: CommandHost, cell: int | None = None) -> str:
    """List the cells, or show one."""
    look = host.tree.look
    return await look(
        lambda store: views.cell(store, cell) if cell else views.log(store, host.ui.width)
    )


@command("diff")
async def _diff(host: CommandHost, old: int, new: int | None = None) -> str:
    """Compare two cells' variables."""
    return await host.tree.look(lambda store: views.diff(store, old, new)) or "No difference."


@command("stack")
async def _stack(host: CommandHost) -> str:
    """Draw the tree of children."""
    return await host.tree.look(lambda store: views.stack(store, host.ui.width))


def check_rewind(files: str, force: str) -> None:
    if files.lstrip("-") not in ("", "files") or force.lstrip("-") not in ("", "force"):
        raise UsageError("usage: /rewind CELL, /rewind CELL files, or /rewind CELL files force")


@command("rewind", changes_session=True)
async def rewind(
    host: CommandHost, cell: int, files: Keyword = ABSENT, force: Keyword = ABSENT
) -> str:
    """Go back to just after a cell. The word `files` restores those too."""
    check_rewind(files, force)
    report = await host.tree.rewind(cell, files=bool(files), force=bool(force))
    how = None if files else f"/rewind {cell} files"
    return f"Rewound {views.rewound(cell, report, how)}"


@command("fork", changes_session=True)
async def fork(host: CommandHost, name: str = "", cell: int | None = None) -> str:
    """Go on in a copy of this session."""
    old = host.tree
    if name.isdecimal() and cell is None:
        name, cell = "", int(name)
    host.refuse_to_leave_children()
    await old.copy(name := name or fresh_name(), cell)
    await host.move_to(name)
    return f"Now in {name}, a fork of {old.name}. {views.FILES_STAY}"


@command("model", changes_session=True)
async def model(host: CommandHost, name: str = "") -> str:
    """Show the model, or change it."""
    session = host.tree.session
    if name:
        session.selector.use(name)
        await session.models.known.forget(session.selector.choose())
        session.models.given_window = host.tree.options.settings.context_window
    return f"The model is {host.tree.options.choose()}."


@command("thinking", changes_session=True)
async def _thinking(host: CommandHost, level: str = "") -> str:
    """Show how hard the model thinks, or set it: off, low, medium or high."""
    session, levels = host.tree.session, get_args(Thinking)
    if level:
        if level.lower() not in levels:
            raise UsageError(f"the level must be one of {', '.join(levels)}, and not {level!r}")
        host.think(cast(Thinking, level.lower()))
    return f"Thinking is {session.models.thinking or 'left to the provider'}."


@command("cost")
async def _cost(host: CommandHost) -> str:
    """Show what this session has spent."""
    tree = host.tree
    children = (f.usage for f in tree.registry.descendants(tree.name) if f.parent == tree.name)
    return views.cost(tree.usage, sum(children, Usage()), tree.options.settings, host.ui.width)


_OURS = _help, _vars, _log, _diff, _stack, rewind, fork, model, _thinking, _cost
