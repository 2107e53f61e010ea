"""What a command is, and what a host lends to one."""

import difflib
import inspect
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import NewType, Protocol

from rlm.api.asynchronous import AsyncSession
from rlm.api.core import Core, core_of
from rlm.api.systems.plan.stage import Stage
from rlm_namespace.errors import UsageError

Rest = NewType("Rest", str)
"""A command's one parameter, when it takes the rest of the line as it was typed."""
Tabs = Callable[[int | None], dict[str, str]]
"""Gives a panel's pages, by title, for a width."""


class User(Protocol):
    """Whoever typed the command."""

    @property
    def stage(self) -> Stage:
        """Where this host runs a workstream."""

    async def confirm(self, question: str) -> bool: ...

    async def browse(self, tabs: Tabs) -> bool:
        """Show a panel until it is closed. False if this host has none."""


@dataclass
class Desk:
    """What a host lends to a command."""

    session: AsyncSession
    """A command may close it, and put another here."""
    user: User
    width: int | None = None
    without: Collection[str] = ()
    """Commands that this host does not offer."""

    @property
    def core(self) -> Core:
        return core_of(self.session)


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
        if parameters and parameters[0].annotation is Rest:
            words = [arguments.strip()] if words else []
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
    name, arguments, *_ = *line.strip().removeprefix("/").split(maxsplit=1), "", ""
    if name not in COMMANDS:
        close = difflib.get_close_matches(name, COMMANDS, 1) or ["help"]
        raise UsageError(f"there is no command /{name}; try /{close[0]}")
    return COMMANDS[name], arguments
