"""Files that come with a task, as by `@file`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from rlm import text
from rlm.agent import context, images
from rlm.agent.previews import as_attached
from rlm.trust import Links
from rlm.wording import listing
from rlm_kernel.decoding import NotTextError, decode
from rlm_kernel.toolbox.walk import walk
from rlm_namespace.errors import UsageError

_MENTION = re.compile(r'(?<![^\s(])@(?:"([^"]+)"|(\S+))')
_ROOM = 100_000
"""In bytes, for all the text of one task."""


class Attached(NamedTuple):
    notes: list[str]
    pictures: list[Path]
    remarks: list[str]
    """For the user."""


def mentioned(typed: str, cwd: Path) -> dict[str, Path | None]:
    """`None` stands for what looks like a path, and is not there."""
    found: dict[str, Path | None] = {}
    for quoted, bare in _MENTION.findall(typed):
        names = [quoted] if quoted else [bare, bare.rstrip(".,;:!?)'\"")]
        paths = ((name, cwd / os.path.expanduser(name)) for name in names if name)
        if there := next((pair for pair in paths if os.path.exists(pair[1])), None):
            found[there[0]] = there[1]
        elif quoted or re.search(r"[./]", names[-1]):
            found[names[-1]] = None
    return found


def attach(named: Mapping[str, Path | None], links: Links) -> Attached:
    """It blocks."""
    attached, room = Attached([], [], []), _ROOM
    for name, path in named.items():
        if path is None:
            attached.remarks.append(f"There is no file {name}, so nothing is attached for it.")
            continue
        context.refuse_planted_links(path, links)
        if path.is_dir():
            entries = (one.name + "/" * is_dir for one, is_dir in walk(path, recursive=False))
            attached.notes.append(f"The folder {name} holds: {listing(entries)}")
        elif _is_an_image(path):
            attached.pictures.append(path)
        elif (size := path.stat().st_size) > room or (content := _text(path)) is None:
            why = "is too long to show" if size > room else "is not text"
            attached.notes.append(f"{name} ({text.size(size)}) {why}. Open it in a cell.")
            attached.remarks.append(f"{name} {why}, so the model is told to open it in a cell.")
            continue
        else:
            room -= size
            attached.notes.append(as_attached(name, content))
        attached.remarks.append(f"Attached {name}.")
    return attached


def _is_an_image(path: Path) -> bool:
    if not path.is_file():
        raise UsageError(f"{path} is not a plain file, so it cannot be attached")
    try:
        with path.open("rb") as file:
            return images.is_one(file.read(64))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _text(path: Path) -> str | None:
    try:
        return decode(path.read_bytes())[0]
    except NotTextError:
        return None
