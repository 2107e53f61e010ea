"""Errors that a user can cause. Each message names the cause and, where there is one, the cure."""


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
