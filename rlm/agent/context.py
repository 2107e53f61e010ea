"""Input of any size, which the model gets as the variable `context` and is never shown."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rlm.wording import listing
from rlm_kernel.toolbox.walk import walk
from rlm_namespace.errors import UsageError
from rlm_namespace.summary import type_name

MAX_BYTES = 1 << 30
_MAX_KEYS = 10


class Context(NamedTuple):
    value: Any
    skipped: Sequence[str] = ()
    """Files in a folder that are not text."""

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
        skipped = f" Left out, as not UTF-8 text: {listing(self.skipped)}." if self.skipped else ""
        return f"The variable `context` is {shape}. Work on it in cells; do not print it.{skipped}"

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


def read(paths: Sequence[Path], piped: bytes = b"") -> Context:
    """A `str` for one file, and a dict of path to text for several or for a folder."""
    texts, skipped, room = Files(), [], MAX_BYTES - len(piped)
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
            if (text := _decode(data)) is not None:
                texts[str(file)] = text
            elif by_name:
                raise _not_text(file)
            else:
                skipped.append(str(file))
    except OSError as error:
        raise UsageError(f"cannot read the context {error.filename}: {error.strerror}") from None
    if piped:
        if (text := _decode(piped)) is None:
            raise _not_text("on stdin")
        texts["<stdin>"] = text
    if not texts:
        raise UsageError(f"the context {listing(paths)} holds no UTF-8 text files")
    return Context(texts if folders or len(texts) > 1 else texts.popitem()[1], skipped)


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


def _decode(data: bytes) -> str | None:
    try:
        return None if b"\0" in data else data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return None


def _not_text(source: object) -> UsageError:
    return UsageError(
        f"the context {source} is not UTF-8 text: it is binary, or in another encoding such as "
        "UTF-16. Save it as UTF-8, or name it in the task for a cell to open."
    )
