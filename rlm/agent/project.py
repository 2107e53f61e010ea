"""What the prompt says of the project: its instructions, its files and its repository."""

import datetime
import platform
import warnings
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from rlm import repository
from rlm.agent.prompt import SITUATION
from rlm.trust import Links, config_dir
from rlm.wording import counted
from rlm_kernel.decoding import NotTextError, decode
from rlm_kernel.toolbox.walk import walk
from rlm_namespace.errors import UsageError

_MAX_INSTRUCTIONS = 256 << 10
_INSTRUCTION_FILES = ("AGENTS.md", "CLAUDE.md")
_MAX_FILES = 25
_WELL_KNOWN = ("pandas", "numpy", "matplotlib", "pytest")


def instruction_files(cwd: Path) -> Iterator[Path]:
    """The user's own, and then the project's from the repository's top down to `cwd`."""
    yield from filter(Path.is_file, [config_dir() / "AGENTS.md"])
    for folder in reversed(repository.folders_up_to_top(cwd)):
        yield from islice(filter(Path.is_file, (folder / name for name in _INSTRUCTION_FILES)), 1)


def may_be_read(path: Path, links: Links) -> bool:
    return path.parent == config_dir() or links.may_follow(path)


def instructions(cwd: Path, links: Links) -> Iterator[str]:
    for path in instruction_files(cwd):
        if may_be_read(path, links):
            whose = "user" if path.parent == config_dir() else "project"
            yield from _section(f"The {whose}'s instructions", path)
        else:
            warnings.warn(f"{path} was not read: it is one of the {links.refusal}", stacklevel=1)


def _section(heading: str, path: Path) -> Iterator[str]:
    if path.stat().st_size > _MAX_INSTRUCTIONS:
        raise UsageError(f"{path} is over 256 KiB, which is too long for every request")
    try:
        text, encoding, guessed = decode(path.read_bytes())
    except NotTextError as error:
        raise UsageError(f"{path} {error}") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if guessed:
        warnings.warn(f"{path} is not UTF-8, and was read as {encoding}, a guess", stacklevel=1)
    if text := text.replace("\r\n", "\n").replace("\r", "\n").strip():
        yield f"# {heading}, from {path}\n\n{text}\n"


def surroundings(cwd: Path, python: str, packages: Sequence[Path]) -> Iterator[str]:
    names = [path.name + "/" * is_dir for path, is_dir in walk(cwd, recursive=False)]
    names = [name if name.isprintable() else repr(name) for name in names if name[0] != "."]
    more = f" and {len(names) - _MAX_FILES:,} more" if names[_MAX_FILES:] else ""
    holds = f", which holds {', '.join(names[:_MAX_FILES])}{more}" if names else ""
    yield f"{SITUATION} {cwd}{holds}."
    if status := repository.status(cwd):
        branch, changes = status
        yield f"Git: {branch}; {counted(changes, 'path')} with uncommitted changes."
    held = [name for name in _WELL_KNOWN if any((folder / name).is_dir() for folder in packages)]
    libraries = f" with {', '.join(held)}" if held else ""
    yield f"Cells run on {platform.system()}, in Python {python}{libraries}."
    yield f"Today is {datetime.date.today()}."
