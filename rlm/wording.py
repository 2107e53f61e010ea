"""Numbers and lists within a sentence."""

from collections.abc import Iterable

_MAX_LISTED = 40


def counted(number: int, one: str, many: str = "") -> str:
    """As in `1 cell` and `2,000 cells`."""
    return f"{number:,} {one if number == 1 else many or f'{one}s'}"


def listing(names: Iterable[object]) -> str:
    items = list(map(str, names))
    more = f" and {len(items) - _MAX_LISTED} more" if len(items) > _MAX_LISTED else ""
    return ", ".join(items[:_MAX_LISTED]) + more
