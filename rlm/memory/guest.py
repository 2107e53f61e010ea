"""Raw history and observations, as cells call them. The host has the transcript and the models."""

import os
from datetime import date
from pathlib import Path
from typing import Any

from rlm.memory import records
from rlm.memory.records import Hit, MemoryStatus, Observations, Page
from rlm_kernel.mounts import Runtime
from rlm_namespace.exports import write_json


class Recall:
    MemoryPassError = records.MemoryPassError

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def raw(
        self,
        cursor: int | str | None = None,
        page: int = 1,
        limit: int = 20,
        detail: str = "low",
        role: str | None = None,
        session: str | None = None,
    ) -> Page:
        """Original messages from an id or a "first:last" range. .messages[i].text is always whole.

        Page 1 starts at the cursor, and negative pages go back from it. detail="high" prints more.
        """
        return Page.rebuilt(self._call("raw", cursor, page, limit, detail, role, session))

    def search(
        self,
        query: str,
        limit: int = 10,
        regex: bool = False,
        session: str | None = None,
        before: int | str | date | None = None,
        after: int | str | date | None = None,
    ) -> list[Hit]:
        """Find earlier messages and observations that hold all these words, oldest first.

        The whole phrase ranks first, then the words in order. Case is ignored; punctuation counts.
        `before` and `after` take a message's id or a time. session="all" covers the project.
        """
        found = self._call("search", query, limit, regex, session, before, after)
        return [Hit(**hit) for hit in found]

    def observations(self) -> Observations:
        """What stands for the messages that have left the context."""
        return Observations.rebuilt(self._call("observations"))

    def status(self) -> MemoryStatus:
        """Token counts, thresholds, running passes and the latest results."""
        return MemoryStatus.rebuilt(self._call("status"))

    def observe(self) -> MemoryStatus:
        """Replace every finished message with observations, from the next request on."""
        return MemoryStatus.rebuilt(self._call("observe"))

    def reflect(self, guidance: str | None = None) -> MemoryStatus:
        """Condense the observations now."""
        return MemoryStatus.rebuilt(self._call("reflect", guidance))

    def compact(self) -> MemoryStatus:
        """Observe all but the recent messages, and condense if that is due."""
        return MemoryStatus.rebuilt(self._call("compact"))

    def enable(self) -> None:
        """Switch observation on for this session."""
        self._call("switch", True)

    def disable(self) -> None:
        """Switch observation off for this session. Compaction then writes a plain summary."""
        self._call("switch", False)

    def export(self, path: str | os.PathLike[str], force: bool = False) -> None:
        """Write the observations, their originals and their ranges as JSON.

        Only `force` replaces another kind of file.
        """
        write_export(path, self._call("export"), force=force)

    def _call(self, function: str, *args: Any) -> Any:
        return self._runtime.call(f"memory._{function}", *args)


def write_export(path: str | os.PathLike[str], data: dict[str, Any], *, force: bool) -> None:
    write_json(Path(path).expanduser(), data, ("format", "originals", "generations"), force=force)
