"""A scripted model on loopback, which speaks OpenAI's and Anthropic's streaming formats."""

import contextlib
import itertools
import json
import threading
from collections import deque
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_ids = itertools.count(1)


@dataclass
class Reply:
    text: str = ""
    calls: list = field(default_factory=list)
    """Pairs of a tool's name and its arguments as JSON text."""
    thinking: str = ""
    cut_off: bool = False
    """Ends at the length limit."""
    status: int = 200
    headers: dict = field(default_factory=dict)
    broken: str = ""
    """`dropped` (the connection), `unfinished` (the stream), `garbage`, `html`, or `verbatim`
    (the text is the whole body)."""


def cell(*codes, **options):
    return Reply(calls=[("execute", json.dumps({"code": code})) for code in codes], **options)


@dataclass
class Request:
    path: str
    headers: dict
    body: dict
    tokens: int

    @property
    def messages(self):
        """Role and text, the same for both formats."""
        found = [("system", _text(self.body["system"]))] if "system" in self.body else []
        for message in self.body["messages"]:
            content = message.get("content") or ""
            results = [b for b in content if isinstance(b, dict) and b["type"] == "tool_result"]
            found += [("tool", _text(block["content"])) for block in results]
            if not results:
                found.append((message["role"], _text(content)))
        return found

    @property
    def last(self):
        return self.messages[-1][1]

    @property
    def task(self):
        return next(text for role, text in self.messages if role == "user")

    @property
    def step(self):
        """How many replies the model has given in this conversation."""
        return sum(role == "assistant" for role, _ in self.messages)

    @property
    def tools(self):
        return [tool.get("function", tool)["name"] for tool in self.body.get("tools", [])]

    def extends(self, earlier):
        mine, theirs = (_without_cache_markers(request.body) for request in (self, earlier))
        count = len(theirs["messages"])
        same = all(mine.get(key) == theirs.get(key) for key in ("system", "tools"))
        return same and mine["messages"][:count] == theirs["messages"]


def _text(content):
    return content if isinstance(content, str) else "".join(b.get("text", "") for b in content)


def _without_cache_markers(value):
    if isinstance(value, dict):
        return {k: _without_cache_markers(v) for k, v in value.items() if k != "cache_control"}
    return list(map(_without_cache_markers, value)) if isinstance(value, list) else value


class ModelServer(ThreadingHTTPServer):
    """Answers from `script` in order, or else by calling `respond`. Text stands for a `Reply`."""

    request_queue_size = 256

    def __init__(self, respond=None, keep_requests=True):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script = []
        self.respond = respond or (lambda request: Reply("the script has run out", status=400))
        self.requests = [] if keep_requests else deque(maxlen=0)
        self.tokens = 0
        """All that it would bill, in and out."""
        self.lock = threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def options(self, wire="openai"):
        """For `Session.open`."""
        base_url = self.url + "/v1" * (wire != "anthropic")
        name = {"anthropic": "claude-sonnet-5-5", "openrouter": "lab/scripted"}.get(
            wire, "scripted"
        )
        return {"model": f"{wire}/{name}", "base_url": base_url}

    def flags(self, wire="openai"):
        options = self.options(wire)
        return ["--model", options["model"], "--base-url", options["base_url"]]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):  # Tests kill clients.
            super().handle()

    def do_POST(self):
        size, server = int(self.headers["content-length"]), self.server
        if len(raw := self.rfile.read(size)) < size:
            return None
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.path, headers, json.loads(raw), len(raw) // 4)
        with server.lock:
            server.requests.append(request)
            reply = server.script.pop(0) if server.script else server.respond
        reply = reply(request) if callable(reply) else reply
        reply = Reply(reply) if isinstance(reply, str) else reply
        if reply.broken == "verbatim":
            kind = "text/event-stream" if reply.status == 200 else "application/json"
            return self._send(reply, kind, reply.text)
        if reply.status != 200:
            error = {"type": "error", "error": {"type": "scripted", "message": reply.text}}
            return self._send(reply, "application/json", json.dumps(error))
        if reply.broken == "html":
            return self._send(reply, "text/html", "<html>Sign in to this network</html>")

        limit = request.body.get("max_completion_tokens") or request.body.get("max_tokens")
        written = 1 + len(reply.text + reply.thinking + "".join(a for _, a in reply.calls)) // 4
        if limit and written > limit:
            reply, written = Reply(reply.text[: limit * 4], cut_off=True), limit
        with server.lock:
            server.tokens += request.tokens + written
        if not request.body.get("stream"):
            return self._send(reply, "application/json", _openai_whole(request, reply, written))
        wire = _anthropic if "/messages" in self.path else _openai
        events = list(wire(request, reply, written))
        if reply.broken:
            events = events[:3] + ["data: {not json\n\n"] * (reply.broken == "garbage")
        return self._send(reply, "text/event-stream", "".join(events))

    def _send(self, reply, kind, text):
        body, dropped = text.encode(), reply.broken == "dropped"
        self.send_response(reply.status)
        sized = {"content-type": kind, "content-length": len(body) + dropped}
        for name, value in (sized | reply.headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)
        self.close_connection |= dropped

    def log_message(self, *arguments):
        pass


def _halves(text):
    return filter(None, (text[: len(text) // 2], text[len(text) // 2 :]))


def _openai(request, reply, written):
    def chunk(delta=None, finish=None, **more):
        choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
        head = {"id": "c", "object": "chat.completion.chunk", "created": 1, "provider": "lab"}
        body = head | {"model": request.body["model"], "choices": choices, **more}
        return f"data: {json.dumps(body)}\n\n"

    yield chunk({"role": "assistant"})
    yield from (chunk({"reasoning_content": piece}) for piece in _halves(reply.thinking))
    yield from (chunk({"content": piece}) for piece in _halves(reply.text))
    for index, (name, arguments) in enumerate(reply.calls):
        start = {"index": index, "id": f"call_{next(_ids)}", "type": "function"}
        yield chunk({"tool_calls": [start | {"function": {"name": name, "arguments": ""}}]})
        for piece in _halves(arguments):
            yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    yield chunk({}, "length" if reply.cut_off else "tool_calls" if reply.calls else "stop")
    counts = {"prompt_tokens": request.tokens, "completion_tokens": written}
    yield chunk(usage=counts | {"total_tokens": request.tokens + written})
    yield "data: [DONE]\n\n"


def _openai_whole(request, reply, written):
    choice = {"index": 0, "finish_reason": "stop"}
    choice["message"] = {"role": "assistant", "content": reply.text}
    usage = {"prompt_tokens": request.tokens, "completion_tokens": written}
    usage["total_tokens"] = request.tokens + written
    head = {"id": "c", "object": "chat.completion", "created": 1, "model": request.body["model"]}
    return json.dumps(head | {"choices": [choice], "usage": usage})


def _anthropic(request, reply, written):
    def event(kind, **body):
        return f"event: {kind}\ndata: {json.dumps({'type': kind, **body})}\n\n"

    blocks = []
    if reply.thinking:
        deltas = [{"type": "thinking_delta", "thinking": p} for p in _halves(reply.thinking)]
        deltas.append({"type": "signature_delta", "signature": f"signed:{reply.thinking}"})
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
    if reply.text:
        deltas = [{"type": "text_delta", "text": piece} for piece in _halves(reply.text)]
        blocks.append(({"type": "text", "text": ""}, deltas))
    for name, arguments in reply.calls:
        deltas = [{"type": "input_json_delta", "partial_json": p} for p in _halves(arguments)]
        start = {"type": "tool_use", "id": f"toolu_{next(_ids)}", "name": name, "input": {}}
        blocks.append((start, deltas))

    message = {"id": "m", "type": "message", "role": "assistant", "content": []}
    usage = {"input_tokens": request.tokens, "output_tokens": 0}
    yield event("message_start", message=message | {"model": request.body["model"], "usage": usage})
    for index, (start, deltas) in enumerate(blocks):
        yield event("content_block_start", index=index, content_block=start)
        yield from (event("content_block_delta", index=index, delta=delta) for delta in deltas)
        yield event("content_block_stop", index=index)
    stop = "max_tokens" if reply.cut_off else "tool_use" if reply.calls else "end_turn"
    yield event("message_delta", delta={"stop_reason": stop}, usage={"output_tokens": written})
    yield event("message_stop")
