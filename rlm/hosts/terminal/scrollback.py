"""Prints above the input, without a flicker."""

import asyncio
import io
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from prompt_toolkit.application import in_terminal
from prompt_toolkit.output import ColorDepth
from prompt_toolkit.output.vt100 import Vt100_Output

from rlm_namespace.errors import ignoring

_BEGIN_FRAME, _END_FRAME = "\x1b[?2026h", "\x1b[?2026l"
_SAVE_TITLE, _RESTORE_TITLE = "\x1b[22;0t", "\x1b[23;0t"


class Output(Vt100_Output):
    _is_held = False

    @classmethod
    def of_the_terminal(cls) -> "Output":
        output = cls.from_pty(sys.stdout, os.environ.get("TERM"), ColorDepth.from_env())
        output.enable_cpr = False  # Each drawing would wait to hear where the cursor is.
        assert isinstance(output, cls)
        return output

    @contextmanager
    def as_one_frame(self) -> Iterator[None]:
        self._is_held = True
        self.write_raw(_BEGIN_FRAME)
        try:
            yield
        finally:
            self._is_held = False
            self.write_raw(_END_FRAME)
            self.flush()

    @contextmanager
    def keeping_the_title(self) -> Iterator[None]:
        self.write_raw(_SAVE_TITLE)
        try:
            yield
        finally:
            self.write_raw(_RESTORE_TITLE)
            self.flush()

    def flush(self) -> None:
        if not self._is_held:
            with ignoring(OSError):  # If the terminal has gone, its input ends too.
                super().flush()


class Scrollback(io.TextIOBase):
    """It stands in for `sys.stdout`, in any thread."""

    def __init__(self, output: Output) -> None:
        self._output, self._loop = output, asyncio.get_running_loop()
        self._whole = self._begun = ""
        self._lock, self._is_due = threading.RLock(), asyncio.Event()

    def isatty(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._output.fileno()

    def write(self, text: str) -> int:
        with self._lock:
            lines, newline, self._begun = (self._begun + text).rpartition("\n")
            self._add(lines + newline)
        return len(text)

    def flush(self) -> None:
        with self._lock:
            self._add(self._begun)
            self._begun = ""

    def close(self) -> None:
        if not self.closed:
            super().close()
            self.print_now()

    def _add(self, text: str) -> None:
        if text and not self._loop.is_closed():
            self._whole += text
            self._loop.call_soon_threadsafe(self._is_due.set)

    async def keep_printing(self) -> None:
        """The input is erased, the text printed and the input drawn again, all in one write."""
        while await self._is_due.wait():
            self._is_due.clear()
            with self._output.as_one_frame():
                async with in_terminal():
                    self.print_now()
            await asyncio.sleep(0.01)

    def print_now(self) -> None:
        with self._lock:
            text, self._whole = self._whole, ""
        self._output.enable_autowrap()
        self._output.write_raw(text)
        self._output.flush()
