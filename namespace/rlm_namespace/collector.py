"""Spares bulk work the garbage collector."""

import gc


class Paused:
    """Nothing that is being saved or loaded is garbage, and looking costs half the time."""

    def __enter__(self) -> None:
        self._was_on = gc.isenabled()
        gc.disable()

    def __exit__(self, *exception: object) -> None:
        if self._was_on:
            gc.enable()
