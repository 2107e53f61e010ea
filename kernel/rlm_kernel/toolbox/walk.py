"""Walks a folder as git would see it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_ALWAYS_HIDDEN = (".git", ".rlm")

_Rules = list[tuple[str, Any]]


def pattern_set(patterns: list[str]) -> Any:
    from pathspec import GitIgnoreSpec

    return GitIgnoreSpec.from_lines(patterns)


def walk(top: Path, *, recursive: bool = True) -> Iterator[tuple[Path, bool]]:
    """Each path that is not ignored, in order, and whether it is a folder."""
    if top.is_file():
        return iter([(top, False)])
    absolute = top.resolve(strict=True)
    repository = next((p for p in (absolute, *absolute.parents) if (p / ".git").exists()), None)
    rules: _Rules = []
    if repository:
        rules += _read_rules(repository, ".git/info/exclude")
        for folder in reversed(absolute.parents):
            rules += _read_rules(folder) if folder.is_relative_to(repository) else []
        if _ignored(f"{absolute}/", rules):
            rules = []  # It was asked for by name.
    return _walk(top, absolute, rules, recursive)


def _walk(top: Path, absolute: Path, rules: _Rules, recursive: bool) -> Iterator[tuple[Path, bool]]:
    rules = rules + _read_rules(absolute)
    with os.scandir(absolute) as scan:
        entries = sorted(scan, key=lambda entry: entry.name)
    for entry in entries:
        is_dir = entry.is_dir(follow_symlinks=False)
        if entry.name in _ALWAYS_HIDDEN or _ignored(entry.path + "/" * is_dir, rules):
            continue
        yield top / entry.name, entry.is_dir()
        if is_dir and recursive and os.access(entry.path, os.R_OK | os.X_OK):
            yield from _walk(top / entry.name, Path(entry.path), rules, recursive)


def _read_rules(folder: Path, name: str = ".gitignore") -> _Rules:
    try:
        text = (folder / name).read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return []
    return [(os.path.join(folder, ""), pattern_set(text.splitlines()))]


def _ignored(path: str, rules: _Rules) -> bool:
    """The nearest file with an opinion decides."""
    verdicts = (spec.check_file(path.removeprefix(base)).include for base, spec in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)
