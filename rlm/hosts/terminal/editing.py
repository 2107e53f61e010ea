"""What the input line understands."""

import codeop
import logging
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping

from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory

from rlm.commands import Command
from rlm_namespace.masking import mask

_log = logging.getLogger(__name__)
CELL = ">>>"


def code_in(line: str) -> str:
    """A cell as typed, or as pasted from Python's own prompt."""
    first, *rest = line.removeprefix(CELL).removeprefix(" ").split("\n")
    return "\n".join([first, *(re.sub(r"^(>>>|\.\.\.)( |$)", "", one) for one in rest)])


def is_command(line: str) -> bool:
    """`/etc/hosts is wrong` is a task."""
    return bool(re.match(r"/[\w-]+(\s|$)", line))


def continuation(line: str) -> str | None:
    """What Enter inserts if the input is unfinished. A blank line ends a block, as in Python."""
    if not line.startswith(CELL):
        return None
    code = code_in(line)
    last = code.rpartition("\n")[2]
    try:
        with warnings.catch_warnings(action="ignore"):
            unfinished = codeop.compile_command(code, symbol="exec") is None
    except (SyntaxError, ValueError, OverflowError):
        unfinished = False  # Perhaps a magic. The kernel will say.
    if not last.strip() or not (unfinished or last[0] in " \t"):
        return None
    indent = last.removesuffix(last.lstrip())
    return f"\n{indent}    " if last.rstrip().endswith(":") else f"\n{indent}"


class Completions(Completer):
    def __init__(self, names: Callable[[], Iterable[str]], commands: Mapping[str, Command]) -> None:
        self._names, self._commands = names, commands

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        before = document.text_before_cursor
        if re.fullmatch(r"/[\w-]*", before):
            for name, command in self._commands.items():
                if name.startswith(before[1:]):
                    yield Completion(f"/{name}", -len(before), display_meta=command.summary)
        elif event.completion_requested and (word := re.search(r"[\w.]+$", before)):
            for name in sorted(self._names()):
                if name.startswith(word[0]):
                    yield Completion(name, -len(word[0]))


class MaskedHistory(FileHistory):
    def store_string(self, string: str) -> None:
        try:
            super().store_string(mask(string))
        except OSError as error:  # The line must still run: it may bring the folder back.
            _log.info("the line is not kept in the history: %s", error)
