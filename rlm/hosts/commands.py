"""Slash commands. Every interactive host reads this one table."""

import difflib
import inspect
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass

from rlm.api.asynchronous import AsyncSession
from rlm.hosts import text, views
from rlm.session.catalog import fresh_name
from rlm_namespace.errors import UsageError


@dataclass
class Desk:
    """What a host lends to a command."""

    session: AsyncSession
    """A command may close it, and put another here."""
    width: int | None = None
    without: Collection[str] = ()
    """Commands that this host does not offer."""


@dataclass(frozen=True)
class Command:
    name: str
    run: Callable[..., Awaitable[str]]
    """Takes a `Desk` and then words, which become numbers where it is so annotated."""
    changes_session: bool
    """Then it must wait for the agent's turn to end."""

    @property
    def summary(self) -> str:
        return inspect.getdoc(self.run) or ""

    @property
    def usage(self) -> str:
        words = (
            p.name.upper() if p.default is p.empty else f"[{p.name.upper()}]"
            for p in self._parameters
        )
        return " ".join([f"/{self.name}", *words])

    @property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.run).parameters.values())[1:]

    async def __call__(self, desk: Desk, arguments: str) -> str:
        words, parameters = arguments.split(), self._parameters
        try:
            inspect.signature(self.run).bind(desk, *words)
            values = [
                int(word) if p.annotation in (int, int | None) else word
                for word, p in zip(words, parameters, strict=False)
            ]
        except (TypeError, ValueError):
            raise UsageError(f"usage: {self.usage}") from None
        return await self.run(desk, *values)


COMMANDS: dict[str, Command] = {}


def command(
    name: str, *, changes_session: bool = False
) -> Callable[[Callable[..., Awaitable[str]]], Command]:
    return lambda run: COMMANDS.setdefault(name, Command(name, run, changes_session))


def find(line: str) -> tuple[Command, str]:
    """The command that `/name words` asks for, and its words."""
    name, _, arguments = line.strip().removeprefix("/").partition(" ")
    if name not in COMMANDS:
        close = difflib.get_close_matches(name, COMMANDS, 1) or ["help"]
        raise UsageError(f"there is no command /{name}; try /{close[0]}")
    return COMMANDS[name], arguments


@command("help")
async def _help(desk: Desk) -> str:
    """List the commands."""
    rows = [(one.usage, one.summary) for one in COMMANDS.values() if one.name not in desk.without]
    return text.table(("COMMAND", "JOB"), rows, desk.width)


@command("vars")
async def _vars(desk: Desk, cell: int | None = None) -> str:
    """List the variables."""
    found = await desk.session.variables(at=cell)
    return views.variables(found, desk.width) if found else "There are no variables."


@command("log")
async def _log(desk: Desk, cell: int | None = None) -> str:
    """List the cells, or show one."""
    look = desk.session._look
    return await look(
        lambda store: views.cell(store, cell) if cell else views.log(store, desk.width)
    )


@command("diff")
async def _diff(desk: Desk, old: int, new: int | None = None) -> str:
    """Compare two cells' variables."""
    return await desk.session._look(lambda store: views.diff(store, old, new)) or "No difference."


@command("stack")
async def _stack(desk: Desk) -> str:
    """Draw the tree of children."""
    return await desk.session._look(lambda store: views.stack(store, desk.width))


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
    if any(child.status in ("queued", "running") for child in await old.children()):
        raise UsageError("children are still at work here; wait for them, or cancel them")
    desk.session = await old.fork(name or fresh_name(), at=cell)
    await old.close()
    return f"Now in {desk.session.name}, a fork of {old.name}. {views.FILES_STAY}"


@command("model", changes_session=True)
async def _model(desk: Desk, name: str = "") -> str:
    """Show the model, or change it."""
    live = desk.session._writable
    if name:
        live.use_model(name)
    return f"The model is {live.options.choose()}."
