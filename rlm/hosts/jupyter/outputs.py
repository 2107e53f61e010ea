"""One cell's output, as Jupyter messages."""

import asyncio
import uuid
from collections.abc import Callable
from typing import Any

_BATCH_SECONDS = 0.05
# A widget talks to the front end over a comm, which does not reach the session's kernel.
_WIDGET = "application/vnd.jupyter.widget-view+json"


class Outputs:
    """Text goes in batches, because Jupyter drops output beyond a thousand messages a second."""

    def __init__(self, publish: Callable[[str, dict[str, Any]], None], count: int) -> None:
        self._publish = publish
        self._count = count
        self._pending: dict[str, list[str]] = {}
        self._progress = self._progress_id = ""
        self._timer: asyncio.TimerHandle | None = None

    def write(self, stream: str, text: str) -> None:
        if stream == "progress":
            self._progress = text
        else:
            self._pending.setdefault(stream, []).append(text)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_BATCH_SECONDS, self.flush)

    def display(self, kind: str, content: dict[str, Any]) -> None:
        self.flush()
        content.get("data", {}).pop(_WIDGET, None)
        if kind == "execute_result":
            content["execution_count"] = self._count
        self._publish(kind, content)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        pending, self._pending = self._pending, {}
        for name, pieces in pending.items():
            self._publish("stream", {"name": name, "text": "".join(pieces)})
        if self._progress:
            self._show_progress()

    def _show_progress(self) -> None:
        """One line, which is updated in place."""
        kind = "update_display_data" if self._progress_id else "display_data"
        self._progress_id = self._progress_id or uuid.uuid4().hex
        data, self._progress = {"text/plain": self._progress}, ""
        transient = {"display_id": self._progress_id}
        self._publish(kind, {"data": data, "metadata": {}, "transient": transient})
