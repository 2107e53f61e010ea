"""The graph as a library."""

import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self

from rlm_esr.backend import Backend
from rlm_esr.closure import Policy
from rlm_esr.engine import Engine
from rlm_esr.local import Local
from rlm_esr.notes import Notes
from rlm_esr.store import Store
from rlm_esr.writer import GraphWriter


class Graph(Engine, Local):
    """The graph in a SQLite file, or else in memory. Threads and processes may share it.

    Entity memory is `.memory`. `actor` and `session` are logged with each change.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        policy: Policy | None = None,
        provider: str = "sqlite",
        actor: str = "library",
        session: str | None = None,
    ) -> None:
        store = Store(None if path is None or path == ":memory:" else Path(path).expanduser())
        writer = GraphWriter(store, policy or Policy(), provider, actor, session)
        Engine.__init__(self, writer)
        Local.__init__(self)
        self.memory = Notes(writer)
        self._backend = Backend(writer)

    def transaction(self) -> AbstractContextManager[None]:
        """`with esr.transaction():` keeps all of its calls or none. Other writers wait."""
        return self._store.writing()

    def close(self) -> None:
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, op: str, /, **arguments: Any) -> Any:
        return self._backend.call(op, **arguments)


def backend_of(graph: Graph) -> Backend:
    """For rlm's own hosts."""
    return graph._backend
