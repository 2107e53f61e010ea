"""What Tab offers: commands, paths, variables and preloaded functions."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import get_args

from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document

from rlm import text
from rlm.commands import Command
from rlm.hosts.terminal import editing
from rlm_kernel.toolbox.walk import walk
from rlm_namespace.errors import ignoring
from rlm_subagents.frames import Thinking

MENTION = re.compile(r'(?<!\S)@("[^"]*|[^\s"]*)$')
COMMAND = re.compile(r"/(?:(?P<name>[\w:.-]*)|thinking (?P<level>\w*))")
_MOST = 50
_MOST_SEARCHED = 20_000


def _matching(typed: str, names: Iterable[str]) -> list[str]:
    """Those that have its letters in order. The very name is first, then those that begin so."""

    def has_its_letters(name: str) -> bool:
        rest = iter(name.lower())
        return all(letter in rest for letter in typed.lower())

    found = filter(has_its_letters, names)
    return sorted(found, key=lambda name: (name != typed, not name.startswith(typed)))


class Completions(Completer):
    """It may read many folders, so it belongs in a thread."""

    def __init__(
        self,
        names: Callable[[], Iterable[str]],
        commands: Callable[[], Mapping[str, Command]],
        cwd: Path,
    ) -> None:
        self._names, self._commands, self._cwd = names, commands, cwd

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        before = document.text_before_cursor
        is_code = before.startswith(editing.CELL)
        if (command := COMMAND.fullmatch(before)) and (level := command["level"]) is not None:
            yield from (
                Completion(one, -len(level)) for one in _matching(level, get_args(Thinking))
            )
        elif command:
            for name in _matching(command["name"], known := self._commands()):
                yield Completion(f"/{name}", -len(before), display_meta=known[name].summary)
        elif not is_code and (mention := MENTION.search(before)):
            begun = mention[1].removeprefix('"')
            found = dict.fromkeys([*self._paths(begun), *self._anywhere(begun)])
            for path in list(found)[:_MOST]:
                quote, is_whole = '"' * (" " in path), path[-1] != "/"
                written = quote + path + f"{quote} " * is_whole
                yield Completion(written, -len(mention[1]), text.inert(path))
        elif event.completion_requested:
            if word := re.search(r"[\w.]+$" if is_code else r"(?<![\w./])[\w.]+$", before):
                names = (name for name in sorted(self._names()) if name.startswith(word[0]))
                yield from (Completion(name, -len(word[0])) for name in names)
            opening = r"(?<=['\"])[^'\"]*$" if is_code else r"[^\s'\"`(=!]*$"
            if path_so_far := re.search(opening, before):
                for path in self._paths(path_so_far[0]):
                    yield Completion(path, -len(path_so_far[0]), text.inert(path))

    def _paths(self, begun: str) -> list[str]:
        folder, slash, start = begun.rpartition("/")
        found = []
        with ignoring(OSError, ValueError):  # What was typed is no folder.
            found = [
                folder + slash + entry.name + "/" * entry.is_dir()
                for entry in os.scandir(self._cwd / os.path.expanduser(folder + slash))
                if entry.name.startswith(start) and (start or entry.name[0] != ".")
            ]
        return sorted(found)

    def _anywhere(self, part: str) -> list[str]:
        """The project's files whose path has these letters, the shortest first."""
        if not part or part[0] in "/~" or part[-1] == "/":
            return []
        entries = zip(range(_MOST_SEARCHED), walk(self._cwd, recursive=True), strict=False)
        paths = (os.path.relpath(path, self._cwd) for _, (path, is_dir) in entries if not is_dir)
        return sorted((path for path in paths if part.lower() in path.lower()), key=len)
