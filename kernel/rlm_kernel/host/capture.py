"""One cell's output, in bounded memory however much there is."""

from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlm_kernel.results import Image

MODEL_LIMIT = 20_000
STREAM_LIMIT = 1_000_000
FILE_LIMIT = 64 << 20
MAX_IMAGES = 20
_NOTICES_LIMIT = 5_000
_LATE_LIMIT = 2_000
_ROOM_TO_ANNOUNCE = 60

OnOutput = Callable[[str, str], object]
"""Called with `"stdout"`, `"stderr"` or `"progress"`, and text."""

OnDisplay = Callable[[str, dict[str, Any]], object]
"""Called with the type and content of a Jupyter display message."""


class Clip:
    """Keeps the head and the tail of a text."""

    def __init__(self, limit: int, text: str = "") -> None:
        self._limit = limit
        self._head = ""
        self._tail: deque[str] = deque()
        self._tail_size = 0
        self.size = 0
        self.add(text)

    def add(self, text: str) -> None:
        self.size += len(text)
        if (room := self._limit // 2 - len(self._head)) > 0:
            self._head += text[:room]
            text = text[room:]
        if text := text[-self._limit :]:
            self._tail.append(text)
            self._tail_size += len(text)
            while self._tail_size - len(self._tail[0]) >= self._limit:
                self._tail_size -= len(self._tail.popleft())

    def render(self, where: str = "", limit: int | None = None) -> str:
        """At most `limit` characters, the announcement of a cut included."""
        limit = limit or self._limit
        text = self._head + "".join(self._tail)
        if self.size <= limit:
            return text
        half = (limit - len(where) - _ROOM_TO_ANNOUNCE) // 2
        cut = f"\n[… {self.size - 2 * half:,} characters cut{where} …]\n"
        return text[:half] + cut + text[-half:]


class Capture:
    def __init__(self, cell: int, file: Path, on_output: OnOutput | None = None) -> None:
        self.cell = cell
        self.streams = {"stdout": Clip(STREAM_LIMIT), "stderr": Clip(STREAM_LIMIT)}
        self.images: list[Image] = []
        self.notices: list[str] = []
        self.finished = False
        self.on_display: OnDisplay | None = None
        self._all = Clip(MODEL_LIMIT)
        self._late = Clip(_LATE_LIMIT)
        self._ends_line = True
        self._path = file
        self._written: int | None = None
        self._on_output = on_output
        self._where = f"; rlm.output({cell}) has the full text" if cell else ""

    def write(self, stream: str, text: str, *, shown: bool = False) -> None:
        """`shown` text stands for a display that `on_display` already has."""
        if self.finished:
            self._spill(text)
            self._late.add(text)
            return
        self.streams[stream].add(text)
        self._add(text)
        if self._on_output and not shown:
            try:
                self._on_output(stream, text)
            except Exception as error:
                self._on_output = None
                self.notices.append(f"on_output raised {error!r}, and was not called again.")

    def show(self, image: Image) -> None:
        if self.finished:
            self.write("stdout", f"[{image!r}, which came too late to be shown]\n")
        elif len(self.images) < MAX_IMAGES:
            self.images.append(image)
        elif (notice := f"Only the first {MAX_IMAGES} images are kept.") not in self.notices:
            self.notices.append(notice)

    def finish(self, *endings: str | None) -> str:
        """Add the result or traceback, and return what the model is shown."""
        for ending in filter(None, endings):
            self._add(ending if self._ends_line else "\n" + ending)
        self.finished = True
        notes = [f"[{notice}]" for notice in self.notices]
        if count := len(self.images):
            notes.insert(0, "[1 image]" if count == 1 else f"[{count} images]")
        footer = Clip(_NOTICES_LIMIT, "\n".join(notes)).render()
        room = MODEL_LIMIT - len(footer) - bool(footer)
        if self._all.size > room:
            self._spill("")
        body = self._all.render(self._where, room).rstrip("\n")
        self.streams = {}
        return "\n".join(filter(None, (body, footer))) or "[no output]"

    def stream_text(self, stream: str) -> str:
        return self.streams[stream].render(self._where)

    def full_text(self) -> str:
        """All the output, if it was short enough to need no file."""
        return self._all.render() if self._written is None else ""

    def take_late(self) -> str | None:
        if not self._late.size:
            return None
        late, self._late = self._late, Clip(_LATE_LIMIT)
        origin = f"cell {self.cell}" if self.cell else "an earlier cell"
        return f"Late output from {origin}:\n{late.render(self._where).rstrip()}"

    def _add(self, text: str) -> None:
        if self._written is not None or self._all.size + len(text) > MODEL_LIMIT:
            self._spill(text)
        self._all.add(text)
        self._ends_line = text.endswith("\n") if text else self._ends_line

    def _spill(self, text: str) -> None:
        if self._written is None:
            self._written = 0
            text = self._all.render() + text
        if self._written >= FILE_LIMIT or not self.cell:
            return
        data = text.encode(errors="replace")[: FILE_LIMIT - self._written]
        self._written += len(data)
        if self._written == FILE_LIMIT:
            self._where = f"; rlm.output({self.cell}) has the first 64 MiB"
        try:
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab") as file:
                file.write(data)
        except OSError as error:
            self._written = FILE_LIMIT
            self._where = f"; the rest is lost: {error.strerror}"
