"""What model calls cost, and how they fail."""

from dataclasses import dataclass

from rlm_namespace.errors import RLMError


class ModelError(RLMError):
    """There is no model, or it cannot be reached or used."""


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
        return Usage(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )
