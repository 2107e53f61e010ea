"""Names the classes of cells, so that each is stored once and its instances only refer to it.

The variable's name would not do: a cell that defines the class again leaves the old instances.
"""

from collections.abc import Container
from typing import Any

from rlm_namespace.records import CLASS


class ClassRecords:
    def __init__(self, values: dict[str, Any], taken: Container[str]) -> None:
        self._values = values
        self._taken = taken
        self._names: dict[int, str] = {}

    def add(self, name: str, cls: type) -> None:
        self._values[name] = cls
        self._names[id(cls)] = name

    def name_of(self, cls: type, cell: int) -> str:
        if self._values.get(name := self._names.get(id(cls), "")) is not cls:
            name = f"{CLASS}{cls.__name__} of cell {cell}"
            if name in self._values or name in self._taken:
                name += f", no. {len(self._names)}"
            while name in self._values or name in self._taken:
                name += "'"
            self.add(name, cls)
        return name
