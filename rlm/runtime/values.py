"""Carries pickled values into a session and out of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlm.session import bundles
from rlm.session.evaluator import Evaluator
from rlm_subagents.bundle import Packer


@dataclass(frozen=True)
class Values:
    _cells: Evaluator
    _trust: bool

    async def bind(self, values: Mapping[str, Any]) -> None:
        store, packer = self._cells.store, self.packer()
        await self._cells.bind(lambda: packer.send(values, store.bind_records))

    def packer(self, outbox: Path | None = None) -> Packer:
        store = self._cells.store
        inert = store.only_data_loads(trust=self._trust)
        return Packer(store.root.chunks, outbox or store.outbox, inert=inert)

    def read(self, path: Path) -> bundles.ValueBundle:
        """One whose values may be loaded. It blocks."""
        return bundles.read(path, None if self._trust else self._cells.store.signer)
