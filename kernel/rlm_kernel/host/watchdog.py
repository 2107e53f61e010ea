"""Gives up on a kernel that shows no sign of life. A sign is a touch of its folder."""

import asyncio
import contextlib
from collections.abc import Iterator
from pathlib import Path

import anyio

from rlm_namespace.errors import ignoring


@contextlib.contextmanager
def move_on_after_silence(folder: Path, seconds: float, every: float = 1) -> Iterator[None]:
    """Counts looks and not time, so that a suspended or busy host never blames the kernel."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def look(last_sign: float, silence: float) -> None:
        nonlocal timer
        with ignoring(FileNotFoundError):  # It has died, which the caller will hear.
            sign = folder.stat().st_mtime
            silence = silence + every if sign == last_sign else 0
            if silence >= seconds:
                scope.cancel()
            timer = loop.call_later(every, look, sign, silence)

    with anyio.CancelScope() as scope:
        timer = loop.call_later(every, look, 0, 0)
        try:
            yield
        finally:
            timer.cancel()
