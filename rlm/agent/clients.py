"""Connections to models, each made at its first use and shared by a whole tree of sessions."""

import contextlib
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import anyio

from rlm.agent import ollama
from rlm.agent.events import OnEvent
from rlm.agent.providers import ModelRef
from rlm.agent.replies import Reply
from rlm.session.threads import offload
from rlm.session.transcript import Message

if TYPE_CHECKING:
    from rlm.agent import plain, sdk

# Whatever looks like a chat template's control token. pydantic-ai defuses those, so that a prompt
# which quotes one cannot end its own turn.
_CONTROL_TOKEN = re.compile(
    r"[<\[][|\uff5c]|\|>|<\S{1,16}[_:▁]\S{1,24}>|\[/?(INST|[A-Z]+_[A-Z]+)\]|\[e~\[|\]~!?b"
)
# OpenAI's SDK makes headers of these.
_SDK_VARIABLES = ("OPENAI_CUSTOM_HEADERS", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID")


class Client(Protocol):
    @property
    def window(self) -> int | None: ...

    async def request(
        self,
        messages: Sequence[Message],
        *,
        tool: bool,
        max_tokens: int,
        temperature: float | None,
        emit: OnEvent,
    ) -> Reply: ...

    def price(
        self, input_tokens: int, output_tokens: int, cache_reads: int = 0, cache_writes: int = 0
    ) -> float | None: ...


class HostModels(Protocol):
    """A host whose own models and sign-in stand in for ours."""

    def choose(self, model: str | None) -> ModelRef: ...

    def client(self, choice: ModelRef) -> Client: ...


def is_plain(messages: Sequence[Message]) -> bool:
    """Whether they are text that any server can be sent as it is."""
    return all(
        message.text.strip() and not message.data and not _CONTROL_TOKEN.search(message.text)
        for message in messages
    )


class Clients:
    def __init__(self, host_models: HostModels | None = None) -> None:
        self.refused_at: dict[ModelRef, int] = {}
        """The windows that providers' refusals have revealed."""
        self.without_tools: set[ModelRef] = set()
        """The models that have been found to need the fenced protocol."""
        self._host_models = host_models
        self._input_rates: dict[ModelRef, float | None] = {}
        self._ollama_windows = ollama.Windows()
        self._clients: dict[tuple[ModelRef, bool], Client] = {}
        self._connecting = anyio.Lock()
        self._connections = contextlib.AsyncExitStack()

    async def get(self, choice: ModelRef, *, plain: bool = False) -> Client:
        """With `plain`, the client may be one that does no more than plain text and prices."""
        if self._host_models:
            return self._host_models.client(choice)
        key = choice, plain and _needs_no_sdk(choice)
        if key not in self._clients:
            async with self._connecting:
                if key not in self._clients:
                    client = await offload(_connect, *key)
                    await self._connections.enter_async_context(client.connection)
                    self._clients[key] = client
        return self._clients[key]

    def input_rate(self, choice: ModelRef, client: Client) -> float | None:
        """Dollars for a token, if its price is known."""
        if choice not in self._input_rates:
            price = client.price(1000, 0)
            self._input_rates[choice] = price and price / 1000
        return self._input_rates[choice]

    async def ollama_window(self, choice: ModelRef) -> int | None:
        return await self._ollama_windows.of(choice) if choice.is_ollama else None

    async def aclose(self) -> None:
        await self._connections.aclose()


def _needs_no_sdk(choice: ModelRef) -> bool:
    return choice.is_compatible and not any(map(os.environ.get, _SDK_VARIABLES))


def _connect(choice: ModelRef, text_only: bool) -> "plain.Client | sdk.Client":
    """Each is imported late: the SDK takes two seconds."""
    if text_only:
        from rlm.agent import plain

        return plain.Client(choice)
    from rlm.agent import sdk

    return sdk.Client(choice)
