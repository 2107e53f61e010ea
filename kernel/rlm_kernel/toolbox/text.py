"""Changing a text file without changing anything else about it."""

import difflib
import os
import re
import stat
from pathlib import Path

BOM = "\ufeff"


def load(path: Path) -> str:
    """Bytes that are not UTF-8 survive the trip through `store`."""
    data = path.read_bytes()
    if b"\0" in data[:8192]:
        raise ValueError(f"{path} is binary or UTF-16, not UTF-8 text; use open() for it")
    return data.decode(errors="surrogateescape")


def store(path: Path, data: str | bytes) -> None:
    """Replace the file in one step, keeping its mode. A symlink keeps pointing at it."""
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".rlm-{os.urandom(6).hex()}")
    try:
        with draft.open("xb") as file:
            if target.exists():
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
            file.write(data.encode(errors="surrogateescape") if isinstance(data, str) else data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def lines(text: str) -> list[str]:
    """Unlike `splitlines`, this counts as editors do: a form feed ends no line."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def with_endings_of(original: str, text: str) -> str:
    mostly_crlf = 2 * original.count("\r\n") > original.count("\n")
    return re.sub(r"\r?\n", "\r\n", text) if mostly_crlf else text


def replace_once(text: str, old: str, new: str, path: Path) -> str:
    if not old:
        raise ValueError("`old` is empty; use tools.write to replace a whole file")
    pattern = r"\r?\n".join(map(re.escape, re.split(r"\r?\n", old)))
    # The lookahead counts overlapping matches. The lookbehind keeps a CRLF in one piece.
    spans = [m.span(1) for m in re.finditer(rf"(?!(?<=\r)\n)(?=({pattern}))", text)]
    if len(spans) != 1:
        places = ", ".join(str(text.count("\n", 0, start) + 1) for start, _ in spans[:10])
        raise ValueError(
            f"`old` matches {len(spans)} times in {path} (lines {places}); include more context"
            if spans
            else f"`old` does not occur in {path}; it must match exactly, whitespace included"
        )
    ((start, end),) = spans
    around = text[start:end] if "\n" in old else text
    return text[:start] + with_endings_of(around, new) + text[end:]


def diff(path: Path, before: str, after: str) -> str:
    old, new = ([line.rstrip("\r\n") for line in lines(text)] for text in (before, after))
    return "\n".join(difflib.unified_diff(old, new, str(path), str(path), lineterm=""))
