"""What the toolbox returns. Variables hold these, so their names are part of the stored format."""

from dataclasses import dataclass
from typing import Any


class Record:
    """Fields read as attributes or as keys, since models try both."""

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def keys(self) -> Any:
        return vars(self).keys()


@dataclass(frozen=True)
class Completed(Record):
    returncode: int
    stdout: str
    stderr: str


@dataclass(frozen=True)
class Match(Record):
    path: str
    line: int
    text: str


@dataclass(frozen=True)
class Entry(Record):
    path: str
    is_dir: bool
    size: int

    def __fspath__(self) -> str:
        return self.path


@dataclass(frozen=True)
class Definition(Record):
    name: str
    kind: str
    line: int
    end_line: int
    signature: str


@dataclass(frozen=True)
class Variable(Record):
    name: str
    type: str
    size: int
    """Bytes when pickled, counting what it shares with other names."""
    preview: str
    cell: int
    """The cell that last changed it."""
    state: str
    """`loaded`, `deferred` (not yet loaded), `saved` (seen from outside a kernel) or `lost`."""
    lost: str = ""
    """What of it does not survive a restart, and why."""
