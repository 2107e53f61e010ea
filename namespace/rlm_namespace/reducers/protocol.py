"""What a reducer is, and what it may ask of the pickling that it is part of."""

from collections.abc import Callable
from typing import Any, Protocol


class Context(Protocol):
    globals: dict[str, Any]
    uses: set[str]
    """Global names that the pickled code can reach."""
    has_code: bool
    """Whether there is bytecode, which ties the pickle to this minor version of Python."""
    scratch: dict[Any, Any]
    """Lasts as long as the pickler's memo."""

    def store_array(self, memory: memoryview) -> int: ...

    def lose(self, value: object, what: str) -> Any:
        """The reduction that puts a placeholder where `value` was."""


Reducer = Callable[[Any, Context], Any]
"""Returns what `__reduce__` would, or `NotImplemented` to have the object stored by name."""


class Reduced:
    """Pickles as the given reduction, for a step that has no object of its own."""

    __slots__ = ("reduction",)

    def __init__(self, *reduction: Any) -> None:
        self.reduction = reduction


def with_state(maker: Any, args: tuple[Any, ...], setter: Any, state: Any) -> tuple[Any, ...]:
    """`setter(maker(*args), state)`. Cycles may pass through `state`, but not through `args`."""
    return maker, args, state, None, None, setter


def qualified(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
