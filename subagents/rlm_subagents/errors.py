"""How model calls and children fail."""

from typing import Any

from rlm_namespace.errors import RLMError


class ModelError(RLMError):
    """There is no model, or it cannot be reached or used."""


class BudgetError(RLMError):
    """The work does not fit in what is left of the budget."""


class ChildError(RLMError):
    """A child failed, was cancelled or was lost."""


class BatchError(RLMError):
    """Some items of a batch have no answer."""

    def __init__(self, answers: list[Any], errors: dict[int, str]) -> None:
        first = min(errors)
        super().__init__(
            f"{len(errors)} of {len(answers)} items have no answer. Item {first}: "
            f"{errors[first].rstrip('.')}. This error's .answers holds the others, and running "
            "the batch again pays only for what is missing."
        )
        self.answers = answers
        """In input order, with `None` for each item in `errors`."""
        self.errors = errors
