"""Slash commands: how one is declared, and how a typed line becomes its arguments."""

import difflib
import inspect
import logging
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import NewType

from rlm_namespace.errors import RLMError, UsageError, describe

_log = logging.getLogger(__name__)
_CALLED_ELSEWHERE = {
    "session": "cost",
    "tree": "rewind",
    "clone": "fork",
    "hotkeys": "help",
    "exit": "quit",
}
"""Our nearest to the commands that other agents' users have in their fingers."""
_NUMBERS = int, int | None, "int", "int | None"
Rest = NewType("Rest", str)
"""A command's one parameter, when it takes the rest of the line as it was typed."""
Keyword = NewType("Keyword", str)
"""A parameter that is given by typing its own name, as in `/undo force`."""
ABSENT = Keyword("")


class Task(str):
    """What a command returns to have it sent to the model, as the user's own words."""


@dataclass(frozen=True)
class Command:
    name: str
    run: Callable[..., Awaitable[str]]
    """Takes the host and then words, which become numbers where it is so annotated."""
    changes_session: bool
    """Then it must wait for the agent's turn to end."""

    @property
    def summary(self) -> str:
        return inspect.getdoc(self.run) or ""

    @property
    def usage(self) -> str:
        words = [f"/{self.name}"]
        for one in self._parameters:
            word = one.name if one.annotation is Keyword else one.name.upper()
            words.append(word if one.default is one.empty else f"[{word}]")
        return " ".join(words)

    @property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.run).parameters.values())[1:]

    async def __call__(self, host: object, arguments: str) -> str:
        words, parameters = arguments.split(), self._parameters
        if parameters and parameters[0].annotation in (Rest, "Rest"):
            words = [arguments.strip()] if words else []
        try:
            inspect.signature(self.run).bind(host, *words)
            values = [
                int(word) if p.annotation in _NUMBERS else word
                for word, p in zip(words, parameters, strict=False)
            ]
        except (TypeError, ValueError):
            raise UsageError(f"usage: {self.usage}") from None
        try:
            said = await self.run(host, *values) or ""
            return said if isinstance(said, Task) else str(said)
        except RLMError:
            raise
        except Exception as error:  # A plug-in's fault must not end the host.
            _log.info("/%s failed", self.name, exc_info=True)
            raise RLMError(f"/{self.name} failed: {describe(error)}") from error


def command(
    name: str, *, changes_session: bool = False
) -> Callable[[Callable[..., Awaitable[str]]], Command]:
    """Declare `/name`. It returns the text to show, and its docstring is its help."""
    return lambda run: Command(name, run, changes_session)


def find(commands: Mapping[str, Command], line: str) -> tuple[Command, str]:
    """The command that `/name words` asks for, and its words."""
    name, arguments, *_ = *line.strip().removeprefix("/").split(maxsplit=1), "", ""
    if name not in commands:
        known = [one for one in [_CALLED_ELSEWHERE.get(name)] if one in commands]
        begun = [one for one in commands if one.startswith(name)]
        close = known or begun or difflib.get_close_matches(name, commands, 1) or ["help"]
        raise UsageError(f"there is no command /{name}; try /{close[0]}")
    return commands[name], arguments


def is_one(line: str) -> bool:
    """`/etc/hosts is wrong` is a task."""
    return bool(re.match(r"/[\w-]+(:[\w.-]+)?(\s|$)", line))
