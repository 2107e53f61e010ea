"""Connections to models, each made at its first use and shared by a whole tree of sessions."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import anyio

from rlm.agent import ollama
from rlm.agent.events import OnEvent
from rlm.agent.providers import ModelRef
from rlm.agent.quirks import Findings
from rlm.agent.replies import Reply, RequestOptions
from rlm.session.threads import offload
from rlm.session.transcript import Message

if TYPE_CHECKING:
    from rlm.agent import sdk

_log = logging.getLogger(__name__)
_SECONDS_TO_LIST = 5


class Client(Protocol):
    @property
    def window(self) -> int | None: ...

    async def request(
        self, messages: Sequence[Message], options: RequestOptions, emit: OnEvent
    ) -> Reply: ...

    def price(
        self, input_tokens: int, output_tokens: int, cache_reads: int = 0, cache_writes: int = 0
    ) -> float | None: ...


class HostModels(Protocol):
    """A host whose own models and sign-in stand in for ours."""

    def choose(self, model: str | None) -> ModelRef: ...

    def client(self, choice: ModelRef) -> Client: ...


class Clients:
    def __init__(self, host_models: HostModels | None = None) -> None:
        self.findings = defaultdict[ModelRef, Findings](Findings)
        self._host_models = host_models
        self._input_rates: dict[ModelRef, float | None] = {}
        self._ollama_windows = ollama.Windows()
        self._clients: dict[ModelRef, sdk.Client] = {}
        self._connecting = anyio.Lock()
        self._connections = contextlib.AsyncExitStack()

    async def get(self, choice: ModelRef) -> Client:
        if self._host_models:
            return self._host_models.client(choice)
        return await self._own(choice)

    async def _own(self, choice: ModelRef) -> "sdk.Client":
        if choice not in self._clients:
            async with self._connecting:
                if choice not in self._clients:
                    client = await offload(_connect, choice)
                    await self._connections.enter_async_context(client.connection)
                    self._clients[choice] = client
        return self._clients[choice]

    async def names_beside(self, choice: ModelRef) -> list[str]:
        """The models that are served where this one is, or none if the server does not tell."""
        client = await self._own(choice)
        try:
            with anyio.fail_after(_SECONDS_TO_LIST):
                return sorted(f"{choice.provider}/{name}" for name in await client.model_names())
        except Exception as error:  # Each SDK has errors of its own.
            _log.info("%s lists no models: %r", choice.where, error)
            return []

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


def _connect(choice: ModelRef) -> "sdk.Client":
    from rlm.agent import sdk

    return sdk.Client(choice)
