"""Errors that a user can cause. Each message names the cause and, where there is one, the cure."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class RLMError(Exception):
    """Base of every error that rlm raises on purpose."""


class UsageError(RLMError, ValueError):
    """An argument or setting cannot be used."""


class StoreError(RLMError):
    """Stored state cannot be read or written."""


class UntrustedError(StoreError):
    """The session was not signed with this user's key."""


class LostValueError(RLMError):
    """A value that did not survive a restart was used."""


def describe(error: BaseException) -> str:
    """One line for an error that came from somewhere else."""
    if isinstance(error, RLMError):
        return str(error)
    first_line = str(error).partition("\n")[0][:300].encode(errors="replace").decode()
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


class ignoring:
    """As `contextlib.suppress`, with a line in the log of the module that uses it."""

    def __init__(self, *kinds: type[BaseException]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if ignored := isinstance(error, self._kinds):
            log = logging.getLogger(sys._getframe(1).f_globals["__name__"])
            log.debug("ignored: %r", error, stacklevel=2)
        return ignored


@contextmanager
def ungrouped() -> Iterator[None]:
    """Put it around a task group, out of which a single error would come wrapped."""
    try:
        yield
    except ExceptionGroup as group:
        error: Exception = group
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        logging.getLogger(__name__).debug("tasks failed", exc_info=group)
        raise error from error.__cause__
