"""Commands that look at the session, or move it in time."""

from rlm.hosts import text, views
from rlm.hosts.commands.table import COMMANDS, Desk, command
from rlm.session.catalog import fresh_name
from rlm_namespace.errors import UsageError
from rlm_subagents.frames import ACTIVE


@command("help")
async def _help(desk: Desk) -> str:
    """List the commands."""
    rows = [(one.usage, one.summary) for one in COMMANDS.values() if one.name not in desk.without]
    if desk.width:  # A table would cut what each one does.
        room = max(desk.width - max(len(usage) for usage, _ in rows) - 2, 20)
        rows = [
            ("" if index else usage, line)
            for usage, summary in rows
            for index, line in enumerate(text.wrapped(summary, room))
        ]
    return text.table(("COMMAND", "JOB"), rows, desk.width)


@command("vars")
async def _vars(desk: Desk, cell: int | None = None) -> str:
    """List the variables."""
    found = await desk.session.variables(at=cell)
    return views.variables(found, desk.width) if found else "There are no variables."


@command("log")
async def _log(desk: Desk, cell: int | None = None) -> str:
    """List the cells, or show one."""
    look = desk.core.look
    return await look(
        lambda store: views.cell(store, cell) if cell else views.log(store, desk.width)
    )


@command("diff")
async def _diff(desk: Desk, old: int, new: int | None = None) -> str:
    """Compare two cells' variables."""
    return await desk.core.look(lambda store: views.diff(store, old, new)) or "No difference."


@command("stack")
async def _stack(desk: Desk) -> str:
    """Draw the tree of children."""
    return await desk.core.look(lambda store: views.stack(store, desk.width))


@command("rewind", changes_session=True)
async def _rewind(desk: Desk, cell: int) -> str:
    """Go back to just after a cell."""
    await desk.session.rewind(cell)
    return f"Rewound to cell {cell}. {views.FILES_STAY}"


@command("fork", changes_session=True)
async def _fork(desk: Desk, name: str = "", cell: int | None = None) -> str:
    """Go on in a copy of this session."""
    old = desk.session
    if name.isdecimal() and cell is None:
        name, cell = "", int(name)
    if any(child.status in ACTIVE for child in await old.children()):
        raise UsageError("children are still at work here; wait for them, or cancel them")
    desk.session = await old.fork(name or fresh_name(), at=cell)
    await old.close()
    return f"Now in {desk.session.name}, a fork of {old.name}. {views.FILES_STAY}"


@command("model", changes_session=True)
async def _model(desk: Desk, name: str = "") -> str:
    """Show the model, or change it."""
    live = desk.core.live
    if name:
        live.use_model(name)
    return f"The model is {live.options.choose()}."
