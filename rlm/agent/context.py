"""Input of any size, which the model gets as the variable `context` and not as a message."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rlm.agent.previews import sample_of
from rlm.wording import counted, listing
from rlm_kernel.decoding import NotTextError, decode
from rlm_kernel.toolbox.walk import walk
from rlm_namespace.errors import UsageError
from rlm_namespace.summary import type_name

MAX_BYTES = 1 << 30
_MAX_KEYS = 10
_SHORT = 2000


class Context(NamedTuple):
    value: Any
    skipped: Sequence[str] = ()
    """Files in a folder that are not text."""
    guessed: Sequence[tuple[str, str]] = ()
    """Files that are not UTF-8, each with the encoding that it was taken to have."""

    @property
    def remarks(self) -> list[str]:
        """For the user and the model alike."""
        remarks = []
        if self.skipped:
            remarks.append(f"Left out of the context: {counted(len(self.skipped), 'binary file')}.")
        if self.guessed:
            named = [f"{path} as {encoding}" for path, encoding in self.guessed[:_MAX_KEYS]]
            if rest := self.guessed[_MAX_KEYS:]:
                named.append(f"{len(rest):,} more as {listing({name for _, name in rest})}")
            remarks.append(f"Not UTF-8, so read by a guess at the encoding: {listing(named)}.")
        return remarks

    @property
    def note(self) -> str:
        value = self.value
        if isinstance(value, str):
            lines = value.count("\n") + (value[-1:] not in "\n")
            shape = f"a str of {len(value):,} characters in {lines:,} lines"
        elif isinstance(value, Files):
            keys = ", ".join(map(repr, list(value)[:_MAX_KEYS]))
            if len(value) > _MAX_KEYS:
                keys += ", …"
            size = sum(map(len, value.values()))
            shape = f"a dict of path to text: {len(value):,} files, {size:,} characters ({keys})"
        else:
            count = f" of {len(value):,} items" if isinstance(value, list | tuple | dict) else ""
            shape = f"a {type_name(type(value))}{count}"
        note = f"The variable `context` is {shape}. Work on it in cells; do not print all of it."
        return " ".join([note, *self.remarks])

    def preview(self, task: str) -> str:
        """For a model that would guess at its format. A short one it can print for itself."""
        name, text = "context", self.value
        if isinstance(text, Files):
            key = max(text, key=lambda path: len(self.value[path]))
            name, text = f"context[{key!r}]", text[key]
        is_long = isinstance(text, str) and len(text) > _SHORT
        return sample_of(name, text, task) if is_long else ""

    @property
    def plain(self) -> Any:
        return dict(self.value) if isinstance(self.value, Files) else self.value


class Files(dict[str, str]):
    """Its keys are paths, which unlike other keys may be told to the model."""


def gather(given: Any) -> Context:
    """A path, or a list of paths, is read. Any other value is the context as it is."""
    if isinstance(given, Context):
        return given
    paths = given if isinstance(given, list | tuple) and given else [given]
    if all(isinstance(path, os.PathLike) for path in paths):
        return read(list(map(Path, paths)))
    return Context(given)


def read(paths: Sequence[Path], piped: bytes = b"", encoding: str | None = None) -> Context:
    """A `str` for one file, and a dict of path to text for several or for a folder."""
    texts, skipped, guessed, room = Files(), [], [], MAX_BYTES - len(piped)

    def take(name: str, data: bytes, *, by_name: bool) -> None:
        try:
            texts[name], used, is_a_guess = decode(data, encoding)
        except NotTextError as error:
            if by_name:
                cure = "name it in the task, for a cell to open"
                raise UsageError(f"the context {name} {error}; {cure}") from None
            skipped.append(name)
        except LookupError:
            raise UsageError(f"{encoding!r} is not the name of an encoding") from None
        else:
            guessed.extend([(name, used)] * is_a_guess)

    try:
        named = [path.expanduser() for path in dict.fromkeys(paths)]
        folders = [path for path in named if path.is_dir()]
        files = {file: False for top in folders for file in _files_in(top)}
        files |= {path: True for path in named if path not in folders}
        _check_room(room - sum(file.stat().st_size for file in files))
        for file, by_name in files.items():
            with file.open("rb") as stream:
                data = stream.read(room + 1)
            _check_room(room := room - len(data))  # A pipe has no size until it is read.
            take(str(file), data, by_name=by_name)
    except OSError as error:
        raise UsageError(f"cannot read the context {error.filename}: {error.strerror}") from None
    if piped:
        take("<stdin>", piped, by_name=True)
    if not texts:
        raise UsageError(f"the context {listing(paths)} holds no text files")
    return Context(texts if folders or len(texts) > 1 else texts.popitem()[1], skipped, guessed)


def _check_room(left: int) -> None:
    if left < 0:
        raise UsageError("the context is over 1 GiB; let cells read it from disk in pieces")


def _files_in(folder: Path) -> list[Path]:
    """Whoever names a folder in which git ignores everything, such as logs, wants it all."""
    return [file for file, _ in walk(folder) if file.is_file()] or sorted(
        file
        for file in folder.rglob("*")
        if file.is_file() and not {".git", ".rlm"} & {*file.parts}
    )
