"""Sends a plain query as a copy of the last one, past the SDK, which takes most of a query's CPU.

No provider's rule is repeated here. The SDK built the request that is copied, and it reads
whatever comes back that is not plain text.
"""

import json
import logging
import re
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import anyio
import httpx2
from pydantic_ai import messages as wire
from pydantic_ai.models import Model
from pydantic_ai.usage import RequestUsage

from rlm.agent.compatible import Connection, Exchange
from rlm.agent.replies import RequestOptions

_log = logging.getLogger(__name__)
_MADE_ANEW = ("content-length", "cookie")
# pydantic-ai puts one into a prompt's control tokens, and takes it out of the reply again.
_INVISIBLE = re.compile("[\u200b-\u200d\u2060\ufeff]")
_COUNTS = {"prompt_tokens", "completion_tokens", "total_tokens"}
_DETAILS = {"prompt_tokens_details", "completion_tokens_details"}


class _Pattern(NamedTuple):
    options: RequestOptions
    request: httpx2.Request
    body: dict[str, Any]
    headers: dict[str, str]


class Shortcut:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._last: _Pattern | None = None

    async def respond(
        self,
        model: Model[Any],
        turns: list[wire.ModelMessage],
        options: RequestOptions,
        through_the_sdk: Callable[[], Awaitable[wire.ModelResponse]],
    ) -> wire.ModelResponse:
        if (messages := _as_sent(model, turns)) is None:
            return await through_the_sdk()
        exchange = Exchange()
        if (last := self._last) and last.options == options:
            exchange.outcome = await self._send(last, messages)
            if response := _plain_reply(exchange.outcome):
                return response
        self._last = None
        with self._connection.within(exchange):
            response = await through_the_sdk()
        if (request := exchange.request) and _plain_reply(exchange.outcome):
            body = json.loads(request.content)
            headers = {k: v for k, v in request.headers.items() if k not in _MADE_ANEW}
            if body["messages"] == messages:
                self._last = _Pattern(options, request, body, headers)
        return response

    async def _send(
        self, like: _Pattern, messages: list[dict[str, str]]
    ) -> httpx2.Response | httpx2.RequestError:
        request = httpx2.Request(
            "POST",
            like.request.url,
            headers=like.headers,
            cookies=self._connection.cookies,
            json=like.body | {"messages": messages},
            extensions=like.request.extensions,
        )
        with anyio.move_on_after(request.extensions["timeout"]["read"]):
            try:
                return await self._connection.send(request)
            except httpx2.RequestError as error:
                return error
        return httpx2.ReadTimeout("timed out", request=request)


def _as_sent(model: Model[Any], turns: list[wire.ModelMessage]) -> list[dict[str, str]] | None:
    """Only if they are one text of the user's, in which pydantic-ai would change nothing."""
    match turns:
        case [wire.ModelRequest(parts=[wire.UserPromptPart(content=str(prompt))])]:
            if model.prepare_messages(turns) == turns:
                return [{"role": "user", "content": prompt}]
    return None


def _plain_reply(outcome: object) -> wire.ModelResponse | None:
    """Only if it is one finished text, with the usual counts."""
    if not isinstance(outcome, httpx2.Response) or outcome.status_code != 200:
        return None
    try:
        body = outcome.json()
    except ValueError as error:
        _log.debug("the SDK is left to read a reply: %s", error)
        return None
    match body:
        case {
            "choices": [
                {"finish_reason": "stop", "message": {"role": _, "content": str(text), **more}}
            ],
            "usage": dict(counts),
        } if text and not (any(more.values()) or body.get("error") or _INVISIBLE.search(text)):
            if usage := _usual_usage(counts):
                return wire.ModelResponse(
                    [wire.TextPart(text)],
                    usage=usage,
                    finish_reason="stop",
                    provider_details={"finish_reason": "stop"},
                )
    return None


def _usual_usage(counts: dict[str, Any]) -> RequestUsage | None:
    stated = {name: value for name, value in counts.items() if value is not None}
    if stated.keys() - _DETAILS != _COUNTS:
        return None
    match {"prompt_tokens_details": {}} | stated:
        case {
            "prompt_tokens": int(read),
            "completion_tokens": int(written),
            "total_tokens": int(total),
            "prompt_tokens_details": dict(details),
        } if total == read + written:
            cached = details.pop("cached_tokens", 0) or 0
            if isinstance(cached, int) and not any(details.values()):
                return RequestUsage(
                    input_tokens=read, output_tokens=written, cache_read_tokens=cached
                )
    return None
