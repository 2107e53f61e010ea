"""What the toolbox returns. Variables hold these, so their names are part of the stored format."""

from dataclasses import dataclass
from typing import Any

from rlm_namespace.tables import html_table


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

    def _repr_html_(self) -> str:
        return Variables([self])._repr_html_()


class Variables(list[Variable]):
    """A list, which a notebook shows as a table."""

    def _repr_html_(self) -> str:
        header = "Name", "Type", "Bytes", "Cell", "State", "Value", "Lost"
        rows = (
            (v.name, v.type, f"{v.size:,}", v.cell or "", v.state, v.preview, v.lost) for v in self
        )
        return html_table(header, rows)
