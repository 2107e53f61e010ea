"""Text in and text out, over chat completions with no SDK.

A server nearby can answer a query in 50 ms. At that pace pydantic-ai and the SDK, which take three
times this client's CPU for a request, would be what a batch waits for.
"""

import json
import re
import time
from collections.abc import Sequence
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import anyio
import httpx2

from rlm.agent.compatible import Connection
from rlm.agent.events import OnEvent
from rlm.agent.failures import GAVE_UP, Failure, diagnose
from rlm.agent.prices import Price
from rlm.agent.providers import ModelRef
from rlm.agent.replies import Reply, without_half_characters
from rlm.session.transcript import Message
from rlm_namespace.errors import ignoring
from rlm_subagents.usage import Usage

_LINGER = 0.2
_UNSENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)
# Open models that reason write their thoughts ahead of the answer.
_THOUGHTS = re.compile(r"\A\s*<think>.*?(</think>|\Z)", re.S)


class Client:
    window = None

    def __init__(self, choice: ModelRef) -> None:
        self.price = Price(choice)
        self._choice = choice
        self.connection = Connection(choice.base_url)
        self.connection.headers["Authorization"] = f"Bearer {choice.key or 'none'}"
        self._url = httpx2.URL(self.connection.root.rstrip("/") + "/chat/completions")

    async def request(
        self,
        messages: Sequence[Message],
        *,
        tool: bool,
        max_tokens: int,
        temperature: float | None,
        emit: OnEvent,
    ) -> Reply:
        """One attempt, at a request that `clients.is_plain` accepts. Raises `Failure`."""
        body = {
            "model": self._choice.name,
            "messages": [
                {"role": message.role, "content": message.content.encode(errors="replace").decode()}
                for message in messages
            ],
            # Streamed, since proxies drop a connection that is silent for long.
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if max_tokens:  # Ollama ignores the newer name.
            body["max_tokens" if self._choice.is_ollama else "max_completion_tokens"] = max_tokens
        try:
            async with self.connection.stream("POST", self._url, json=body) as response:
                if not response.is_success:
                    await response.aread()
                    raise self._refusal(response)
                return self._reply(await _chunks(response))
        except (httpx2.HTTPError, ValueError, TypeError, AttributeError) as error:
            said = str(error) or type(error).__name__
            raise diagnose(self._choice, said, unsent=isinstance(error, _UNSENT)) from error

    def _reply(self, chunks: Sequence[dict[str, Any]]) -> Reply:
        pieces, finish, used = [], "", dict[str, Any]()
        declined = reasoned = False
        for chunk in chunks:
            if error := chunk.get("error"):
                code = error.get("code") if isinstance(error, dict) else None
                status = code if isinstance(code, int) else 0
                raise diagnose(self._choice, error, status=status, in_stream=True)
            used = chunk.get("usage") or used
            for choice in chunk.get("choices") or ():
                delta = choice.get("delta") or {}
                pieces.append(_text(delta.get("content")))
                declined |= bool(delta.get("refusal"))
                reasoned |= bool(delta.get("reasoning_content") or delta.get("reasoning"))
                finish = choice.get("finish_reason") or finish
        if not finish or finish in GAVE_UP:
            raise diagnose(self._choice, f"the stream ended early: {finish or 'no reason'}")
        cached = (used.get("prompt_tokens_details") or {}).get("cached_tokens")
        read, written, cached = (
            int(count or 0)
            for count in (used.get("prompt_tokens"), used.get("completion_tokens"), cached)
        )
        text, tagged = _THOUGHTS.subn("", "".join(pieces))
        return Reply(
            text=without_half_characters(text.lstrip("\r\n") if tagged or reasoned else text),
            calls=[],
            finish="content_filter" if declined else finish,
            usage=Usage(1, read, written, cached, self.price(read, written, cached) or 0.0),
            model=str(self._choice),
            native=b"",
        )

    def _refusal(self, response: httpx2.Response) -> Failure:
        try:
            body = response.json()
        except ValueError:
            body = response.text
        return diagnose(
            self._choice,
            body,
            status=response.status_code,
            lasting="insufficient_quota" in response.text,
            too_long="context_length_exceeded" in response.text,
            retry_after=_seconds(response.headers.get("retry-after", "")),
        )


async def _chunks(response: httpx2.Response) -> list[dict[str, Any]]:
    chunks = []
    events = aiter(httpx2.EventSource(response, max_event_size=None))
    async for event in events:
        if event.data.startswith("[DONE]"):
            break
        if event.data:
            chunks.append(json.loads(event.data))
    # The answer is whole, but only a connection that is read to its end can be used again.
    with anyio.move_on_after(_LINGER), ignoring(httpx2.HTTPError):
        async for _ in events:
            pass
    return chunks


def _text(content: str | list[dict[str, Any]] | None) -> str:
    if isinstance(content, list):  # As Mistral sends it.
        return "".join(part.get("text") or "" for part in content if part.get("type") == "text")
    return content or ""


def _seconds(retry_after: str) -> float | None:
    """The header holds a number of seconds, or a date."""
    if re.fullmatch(r"\d+(\.\d*)?", retry_after):
        return float(retry_after)
    date = parsedate_tz(retry_after)
    return date and max(0, mktime_tz(date) - time.time())
