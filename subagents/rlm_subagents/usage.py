"""What model calls cost."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Usage:
    requests: int = 0
    input_tokens: int = 0
    """Cached tokens included."""
    output_tokens: int = 0
    cached_tokens: int = 0
    cost: float = 0.0
    """In US dollars, for the models whose price is known."""

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(**{name: mine + vars(other)[name] for name, mine in vars(self).items()})

    def __sub__(self, other: "Usage") -> "Usage":
        return Usage(**{name: mine - vars(other)[name] for name, mine in vars(self).items()})


@dataclass(frozen=True)
class Remaining:
    """`None` where there is no cap."""

    tokens: int | None
    cost: float | None
    seconds: float | None
    spent: Usage
