"""Counts the cells that ran when the disk had no room even for their rows.

The last one's number is kept in the name of an empty file, which needs no block of the disk.
"""

import logging
import re
from pathlib import Path

_log = logging.getLogger(__name__)
_NAME = re.compile(r"unrecorded-(\d{1,7})")
CODE = "# This cell's code was not recorded, because the disk could not be written."


def _notes(folder: Path) -> dict[Path, int]:
    files = folder.glob("unrecorded-*")
    return {file: int(found[1]) for file in files if (found := _NAME.fullmatch(file.name))}


def after(folder: Path, recorded: int) -> range:
    """The cells that ran after the last one that has a row."""
    return range(recorded + 1, max(_notes(folder).values(), default=0) + 1)


def note(folder: Path, cell: int) -> None:
    path = folder / f"unrecorded-{cell}"
    try:
        if earlier := _notes(folder):
            max(earlier, key=earlier.__getitem__).rename(path)
        else:
            path.touch()
    except OSError as error:  # The cell has a notice of its own, that it is not saved.
        _log.info("nothing on disk tells of cell %d: %s", cell, error)
