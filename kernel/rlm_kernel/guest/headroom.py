"""Holds a cell to the soft memory limit, and leaves what lies above it to the kernel.

A cell that has used the last byte would otherwise leave none for its traceback or its save.
"""

import resource
import sys
from pathlib import Path

_FOR_A_CELL = 32 << 20


class Headroom:
    def __init__(self) -> None:
        self._soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        self._lifted = hard, hard
        self._limited = sys.platform == "linux" and 0 <= self._soft < hard

    def withhold(self) -> None:
        """Variables that fill the limit must not stop the cell that deletes them."""
        if self._limited:
            used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
            hard = self._lifted[1]
            self._set((min(max(self._soft, used + _FOR_A_CELL), hard - _FOR_A_CELL), hard))

    def release(self) -> None:
        if self._limited:
            self._set(self._lifted)

    def _set(self, limits: tuple[int, int]) -> None:
        try:  # noqa: SIM105 - `suppress` would need memory.
            resource.setrlimit(resource.RLIMIT_DATA, limits)
        except ValueError:
            pass  # A cell has lowered the hard limit.
