"""Calls models, and tries again when that may help."""

import contextlib
import itertools
import random
from collections.abc import Sequence
from typing import TYPE_CHECKING

import anyio

from rlm.agent.events import OnEvent, ignore
from rlm.agent.providers import Choice
from rlm.agent.replies import Failure, Reply
from rlm.agent.usage import ModelError
from rlm.session.threads import offload
from rlm.session.transcript import Message

if TYPE_CHECKING:
    from rlm.agent.sdk import Client

_ATTEMPTS = 7
_ATTEMPTS_IF_UNREACHABLE = 3
_LONGEST_WAIT = 300.0


class Models:
    def __init__(self) -> None:
        self._clients: dict[Choice, Client] = {}
        self._connecting = anyio.Lock()
        self._connections = contextlib.AsyncExitStack()

    async def request(
        self,
        choice: Choice,
        messages: Sequence[Message],
        *,
        tool: bool = False,
        emit: OnEvent = ignore,
    ) -> Reply:
        client = await self._client(choice)
        for attempt in itertools.count(1):
            try:
                return await client.request(messages, tool=tool, max_tokens=None, emit=emit)
            except Failure as failure:
                delay = _delay(failure, attempt)
                about = {"reason": str(failure), "unreachable": failure.unreachable}
                emit({"type": "retry", "delay": round(delay, 2), **about})
                await anyio.sleep(delay)
        raise AssertionError("unreachable")

    async def _client(self, choice: Choice) -> "Client":
        if choice not in self._clients:
            async with self._connecting:
                if choice not in self._clients:
                    client = await offload(_make_client, choice)
                    await self._connections.enter_async_context(client.model)
                    self._clients[choice] = client
        return self._clients[choice]

    async def close(self) -> None:
        await self._connections.aclose()


def _make_client(choice: Choice) -> "Client":
    from rlm.agent.sdk import Client

    return Client(choice)


def _delay(failure: Failure, attempt: int) -> float:
    """How long to wait before the next attempt. Raises if there should be none."""
    if not failure.passing or (failure.unreachable and attempt >= _ATTEMPTS_IF_UNREACHABLE):
        raise ModelError(str(failure)) from failure.__cause__
    if attempt >= _ATTEMPTS:
        raise ModelError(f"{failure}; gave up after {attempt} attempts") from failure.__cause__
    if failure.retry_after is None:
        return 0.5 * 2.0 ** (attempt - 1) * random.SystemRandom().uniform(0.75, 1.25)
    if failure.retry_after > _LONGEST_WAIT:
        raise ModelError(f"{failure}, and asks to wait {failure.retry_after:.0f} s; try again then")
    return failure.retry_after
