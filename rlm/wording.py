"""Numbers and lists within a sentence."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rlm_subagents.usage import Usage

_MAX_LISTED = 40


def counted(number: int, one: str, many: str = "") -> str:
    """As in `1 cell` and `2,000 cells`."""
    return f"{number:,} {one if number == 1 else many or f'{one}s'}"


def dollars(usage: "Usage") -> str:
    return "no known price" if usage.total_tokens and not usage.cost else f"${usage.cost:.4f}"


def spend(usage: "Usage") -> str:
    """A model with no known price has no cost to show."""
    tokens = counted(usage.total_tokens, "token")
    return f"{tokens}, ${usage.cost:.4f}" if usage.cost else tokens


def listing(names: Iterable[object]) -> str:
    items = list(map(str, names))
    more = f" and {len(items) - _MAX_LISTED} more" if len(items) > _MAX_LISTED else ""
    return ", ".join(items[:_MAX_LISTED]) + more
