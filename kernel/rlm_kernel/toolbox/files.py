"""`tools`."""

import os
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from rlm_kernel.mounts import Runtime
from rlm_kernel.toolbox import text
from rlm_kernel.toolbox.globs import compile_glob, expand_braces
from rlm_kernel.toolbox.records import Definition, Entry, Match
from rlm_kernel.toolbox.walk import walk

_Path = str | os.PathLike[str]
# By content: providers refuse an image of the wrong type, in every request from then on.
_IMAGE = re.compile(
    rb"(?P<png>\x89PNG\r\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF.{4}WEBP)",
    re.DOTALL,
)
_MAX_IMAGE = 5 << 20
diversions: list[Callable[[Path, str | bytes, bool], str | None]] = []
"""Each sees a file's new content first, and whether it comes of an edit. It may refuse it, or
store it elsewhere and say so."""


class Tools:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def read(self, path: _Path, offset: int = 1, limit: int | None = 2000) -> str:
        """A file's text from line `offset`, for `limit` lines (None: all). Images are shown to you.

        If lines remain, the text ends with a note that says how to continue.
        """
        file = Path(path).expanduser()
        if kind := _IMAGE.match(text.read(file, 12)):
            if (size := file.stat().st_size) > _MAX_IMAGE:
                raise ValueError(f"{file} has {size:,} bytes, and models take images up to 5 MiB")
            image = f"image/{kind.lastgroup}", file.read_bytes()
            self._runtime.call("_show", "", [image], "")
            return f"[image {file}, {size:,} bytes]"
        if offset < 0 or (limit is not None and limit < 1):
            raise ValueError("`offset` is a line number from 1, and `limit` is at least 1")
        lines = _lines(file)
        start = max(offset, 1) - 1
        if start and start >= len(lines):
            raise ValueError(f"{file} has only {len(lines)} lines")
        end = len(lines) if limit is None else start + limit
        shown = "".join(lines[start:end])
        if end < len(lines):
            shown += f"[lines {start + 1}-{end} of {len(lines)}; continue with offset={end + 1}]"
        return shown

    def write(self, path: _Path, content: str | bytes) -> str:
        """Create or replace a file atomically, keeping its mode and line endings."""
        file = Path(path).expanduser()
        if not isinstance(content, str | bytes):
            raise TypeError(f"content must be text or bytes, not {type(content).__name__}")
        if isinstance(content, str) and file.exists():
            old = text.read(file).decode(errors="replace")
            mark = text.BOM if old.startswith(text.BOM) and not content.startswith(text.BOM) else ""
            content = mark + text.with_endings_of(old, content)
        diverted = _store(file, content, editing=False)
        return diverted or f"wrote {file.stat().st_size:,} bytes to {file}"

    def edit(self, path: _Path, old: str, new: str) -> str:
        """Replace the one place where `old` occurs. Returns the diff."""
        file = Path(path).expanduser()
        before = text.load(file)
        after = text.replace_once(before, old, new, file)
        _store(file, after, editing=True)
        return text.diff(file, before, after)

    def grep(
        self,
        pattern: str,
        path: _Path = ".",
        glob: str | None = None,
        ignore_case: bool = False,
        limit: int | None = None,
    ) -> list[Match]:
        """Lines that match a regular expression: .path, .line, .text. Honours .gitignore."""
        search = re.compile(pattern, re.IGNORECASE if ignore_case else 0).search

        def matches() -> Iterator[Match]:
            for file, _ in _matching(glob or "*", path):
                try:
                    lines = _lines(file) if file.is_file() else []
                except (ValueError, OSError):
                    continue
                for number, line in enumerate(lines, 1):
                    if search(line := line.removesuffix("\n")):
                        yield Match(str(file), number, line)

        return list(islice(matches(), limit))

    def find(self, glob: str = "*", path: _Path = ".") -> list[Entry]:
        """Files at any depth that match a glob: .path, .is_dir, .size. Honours .gitignore."""
        return [_entry(file, False) for file, is_dir in _matching(glob, path) if not is_dir]

    def ls(self, path: _Path = ".") -> list[Entry]:
        """What a folder holds: .path, .is_dir, .size. Honours .gitignore."""
        return [_entry(*found) for found in walk(Path(path).expanduser(), recursive=False)]

    def outline(self, path: _Path) -> list[Definition]:
        """A Python file's classes and functions: .name, .kind, .line, .end_line, .signature."""
        from rlm_kernel.toolbox import structure  # libcst takes a third of a second to import.

        return structure.outline(Path(path).expanduser())

    def replace_def(self, path: _Path, name: str, source: str) -> str:
        """Replace one definition, such as "Class.method", decorators included. Returns the diff."""
        from rlm_kernel.toolbox import structure

        return structure.replace(Path(path).expanduser(), name, source)


def _store(file: Path, content: str | bytes, *, editing: bool) -> str | None:
    for divert in diversions:
        if said := divert(file, content, editing):
            return said
    text.store(file, content)
    return None


def _lines(file: Path) -> list[str]:
    return text.lines(text.readable(text.load(file)).replace("\r\n", "\n"))


def _matching(glob: str, path: _Path) -> Iterator[tuple[Path, bool]]:
    if glob.startswith(("/", "~/", "../")):
        raise ValueError(f"a glob is relative to `path`, so give the folder of {glob!r} there")
    top = Path(path).expanduser()
    patterns = [compile_glob(re.sub(r"^\./", "/", one)) for one in expand_braces(glob)]
    for found, is_dir in walk(top):
        name = found.name if found == top else str(found.relative_to(top))
        if any(pattern.fullmatch(name) for pattern in patterns):
            yield found, is_dir


def _entry(path: Path, is_dir: bool) -> Entry:
    return Entry(str(path), is_dir, 0 if is_dir or not path.exists() else path.stat().st_size)
