"""The seam between the agent and whatever keeps its conversation short enough."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from rlm.agent.events import OnEvent
from rlm.agent.providers import Choice
from rlm.session.transcript import Message


class Request(NamedTuple):
    messages: Sequence[Message]
    size: int
    """About how many tokens the provider will count."""
    stamp: dict[str, Any]
    """To be stored with the reply. Its `prefix` names what stands for the pruned messages."""


class ContextPolicy(Protocol):
    async def make_room(self, model: Choice, emit: OnEvent, *, refused: bool = False) -> None:
        """Before each request. `refused` means that the provider found the last one too long."""

    def request(self) -> Request: ...
