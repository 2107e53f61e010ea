"""What a model under the fenced protocol is told of a cell that ran well and got it nowhere."""

import ast
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

from rlm.agent import fenced
from rlm.agent.previews import files_in_question
from rlm_kernel.decoding import NotTextError, decode
from rlm_kernel.results import CellResult

_log = logging.getLogger(__name__)
UNCHANGED = "is NOT changed yet."
_NOTHING_FOUND = ("0", "0.0", "[]", "{}", "0 []", "None", "nan")
_EMPTY_TABLES = ("Series([]", "Empty DataFrame")
_MAX_VALUES = 4
_MAX_BYTES = 1 << 18


class Coach:
    """Make it before the cell runs. Its calls block."""

    def __init__(self, task: str, cwd: Path) -> None:
        self._task, self._cwd = task, cwd
        self._before = dict(self._files())

    def advice(self, code: str, result: CellResult, bound: Mapping[str, str]) -> list[str]:
        """`bound` has a preview of each value that the cell bound."""
        if result.status != "ok":
            return []
        if missed := next(self._missed_edits(code), None):
            return [missed]
        if result.stdout.strip() in _NOTHING_FOUND or result.stdout.startswith(_EMPTY_TABLES):
            return ["Nothing matched. If that is a surprise, compare your condition with the data."]
        if result.text == "[no output]" and bound:
            values = (f"{name} = {value}" for name, value in list(bound.items())[-_MAX_VALUES:])
            return [f"The block printed nothing. It left {', '.join(values)}."]
        return []

    def _missed_edits(self, code: str) -> Iterator[str]:
        for name, (written, text) in self._files():
            was_written, old_text = self._before.get(name, (0, None))
            if text != old_text:
                continue
            if written != was_written:
                yield (
                    f"{name} {UNCHANGED} Your code wrote the same text back. Use "
                    f"tools.edit({name!r}, old, new), with one line of the file as old."
                )
            in_file = _functions(text) if name.endswith(".py") else {}
            for function, meaning in _functions(code).items():
                if in_file.get(function, meaning) != meaning:
                    call = f"tools.replace_def({name!r}, {function!r}, {function})"
                    yield (
                        f"{name} {UNCHANGED} To save your {function} into it, run this:\n"
                        f"```python\nprint({call})\n```\n"
                    )

    def _files(self) -> Iterator[tuple[str, tuple[int, str]]]:
        for name in files_in_question(self._task, self._cwd):
            try:
                if (found := (self._cwd / name).stat()).st_size <= _MAX_BYTES:
                    yield name, (found.st_mtime_ns, decode((self._cwd / name).read_bytes()).text)
            except (OSError, NotTextError) as error:
                _log.debug("%s is not watched for edits: %s", name, error)


def _functions(code: str) -> dict[str, str]:
    tree = fenced.syntax_of(code)
    body = tree.body if isinstance(tree, ast.Module) else []
    kinds = ast.FunctionDef, ast.AsyncFunctionDef
    return {node.name: ast.dump(node) for node in body if isinstance(node, kinds)}
