"""The connection to a chat-completions server, which evens out the ways in which those differ."""

import json
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import httpx2

_STREAM = {"content-type": "text/event-stream; charset=utf-8"}
UNSTATED = "unstated"
"""The finish reason that stands in where a server gave none."""
_LAST_CHUNK = {"choices": [{"index": 0, "delta": {}, "finish_reason": UNSTATED}]}
_STOP = f"data: {json.dumps(_LAST_CHUNK)}\n\n".encode()


@dataclass
class Exchange:
    """One request of the SDK's. If its outcome is known beforehand, it is not sent."""

    request: httpx2.Request | None = None
    outcome: httpx2.Response | httpx2.RequestError | None = None


_exchange = ContextVar[Exchange | None]("exchange", default=None)


class Connection(httpx2.AsyncClient):
    """A request to stream that succeeds always gets a stream of events."""

    def __init__(self, base_url: str | None) -> None:
        super().__init__(
            timeout=httpx2.Timeout(600, connect=5),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=100),
            follow_redirects=True,
        )
        # A request's path belongs between the two.
        self.root, _, self._query = f"{base_url}".partition("?")

    @contextmanager
    def within(self, exchange: Exchange) -> Iterator[None]:
        token = _exchange.set(exchange)
        try:
            yield
        finally:
            _exchange.reset(token)

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        exchange = _exchange.get() or Exchange()
        if isinstance(exchange.outcome, httpx2.RequestError):
            raise exchange.outcome
        if exchange.outcome is None:
            exchange.request, exchange.outcome = request, await self._send(request, options)
        return exchange.outcome

    async def _send(self, request: httpx2.Request, options: dict[str, Any]) -> httpx2.Response:
        if self._query:
            request.url = request.url.copy_merge_params(self._query)
        response = await super().send(request, **options)
        kind = response.headers.get("content-type", "")
        if response.request.method != request.method:  # A 301 or 302 loses the request.
            await response.aclose()
            moved = response.url.copy_with(query=None, userinfo=b"")
            error = {"message": f"it redirects to {moved}; correct the base URL"}
            return httpx2.Response(405, json={"error": error}, request=request)
        is_chat = request.url.path.endswith("/chat/completions")
        if not (response.is_success and options.get("stream") and is_chat):
            return response
        if "html" in kind:
            await response.aclose()
            return _stream_of({"error": {"message": "a web page; check the base URL"}}, request)
        if "json" in kind and (await response.aread()).lstrip().startswith(b"{"):
            try:
                return _stream_of(_as_chunk(response.json()), request)
            except (ValueError, TypeError, AttributeError) as error:
                raise httpx2.DecodingError(str(error), request=request) from error
        # Servers that are written by hand often mislabel it.
        return httpx2.Response(200, headers=_STREAM, stream=_Events(response), request=request)


class _Events(httpx2.AsyncByteStream):
    """Some servers give no finish reason. Their `[DONE]` still shows that the reply is whole."""

    def __init__(self, response: httpx2.Response) -> None:
        self._response = response
        self._begun = self._finished = False

    async def __aiter__(self) -> AsyncIterator[bytes]:
        rest = b""
        async for data in self._response.aiter_bytes():
            *lines, rest = (rest + data).split(b"\n")
            yield b"".join(self._checked(line) + b"\n" for line in lines)
        yield self._checked(rest)

    def _checked(self, line: bytes) -> bytes:
        """The SDK would stumble over a chunk of another shape, or pass over its text."""
        data = line.removeprefix(b"data:").strip() if line.startswith(b"data:") else b""
        if data.startswith(b"[DONE]"):
            return _STOP + line if self._begun and not self._finished else line
        try:
            for choice in json.loads(data or b"{}").get("choices") or ():
                self._finished |= bool(choice.get("finish_reason"))
                delta = choice.get("delta") or {}
                self._begun |= bool(delta.get("content") or delta.get("tool_calls"))
                if not isinstance(delta.get("content"), str | list | None):
                    raise TypeError
        except ValueError:
            pass  # It may go on in the next line. If not, the SDK says what is wrong.
        except (AttributeError, TypeError):
            said = {"message": f"no chunk of a reply: {data[:100].decode(errors='replace')}"}
            return f"data: {json.dumps({'error': said})}".encode()
        return line

    async def aclose(self) -> None:
        await self._response.aclose()


def _as_chunk(whole: dict[str, Any]) -> dict[str, Any]:
    """Some servers ignore the request to stream."""
    for choice in whole.get("choices") or ():
        choice["delta"] = choice.pop("message", None) or {}
        choice["finish_reason"] = choice.get("finish_reason") or UNSTATED
        for index, call in enumerate(choice["delta"].get("tool_calls") or ()):
            call["index"] = index
    return whole | {"object": "chat.completion.chunk"}


def _stream_of(chunk: dict[str, Any], request: httpx2.Request) -> httpx2.Response:
    events = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
    return httpx2.Response(200, headers=_STREAM, text=events, request=request)
