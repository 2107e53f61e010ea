"""Puts a cell's images where the user can open them, since a terminal cannot draw them."""

import logging
import mimetypes
import tempfile
from pathlib import Path

from rlm_kernel.results import CellResult

_log = logging.getLogger(__name__)


class Figures:
    """The files go when the terminal does. The session has the images themselves."""

    def __init__(self) -> None:
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._count = 0

    def files_of(self, result: CellResult) -> list[Path]:
        files = []
        try:
            for image in result.images:
                self._folder = self._folder or tempfile.TemporaryDirectory(prefix="rlm-")
                self._count += 1
                suffix = mimetypes.guess_extension(image.mime_type) or ""
                file = Path(self._folder.name, f"figure-{self._count}{suffix}")
                file.write_bytes(image.data)
                files.append(file)
        except OSError as error:
            _log.warning("a figure of cell %s has no file: %s", result.cell, error)
        return files

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()
