"""A scripted model on loopback, which speaks OpenAI's, Anthropic's and Google's formats."""

import contextlib
import json
import threading
from collections import defaultdict, deque
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests import provider_rules, wires

_SYSTEM_KEYS = ("system", "instructions", "systemInstruction")
_CACHE_MARKERS = ("cache_control", "prompt_cache_breakpoint")
_NAMES = {
    "anthropic": "claude-sonnet-5-5",
    "google": "gemini-3.1-pro-preview",
    "openrouter": "lab/scripted",
}
_LIMIT_KEYS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "maxOutputTokens")
_STREAMS = {
    "/chat/completions": wires.chat_completions,
    "/messages": wires.anthropic,
    "/responses": wires.responses,
    "enerateContent": wires.google,
}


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
    """`dropped` (the connection), `unfinished` (the stream), `failed` (as the stream's end says),
    `garbage`, `html`, or `verbatim` (the text is the whole body)."""


def cell(*codes, **options):
    return Reply(calls=[("execute", json.dumps({"code": code})) for code in codes], **options)


@dataclass
class Request:
    path: str
    headers: dict
    body: dict
    tokens: int

    @property
    def turns(self):
        """As they were sent."""
        return next(self.body[key] for key in ("messages", "input", "contents") if key in self.body)

    @property
    def messages(self):
        """Role and text, the same for every format."""
        system = [self.body[key] for key in _SYSTEM_KEYS if key in self.body]
        return [("system", _text(one)) for one in system] + [
            message for turn in self.turns for message in _messages_in(turn)
        ]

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
        sent = self.body.get("tools", [])
        tools = [one for tool in sent for one in tool.get("functionDeclarations", [tool])]
        return [tool.get("function", tool)["name"] for tool in tools]

    def extends(self, earlier):
        mine, theirs = (
            _without_cache_markers([*map(one.body.get, (*_SYSTEM_KEYS, "tools")), *one.turns])
            for one in (self, earlier)
        )
        return mine[: len(theirs)] == theirs


def _messages_in(turn):
    blocks = turn.get("content") or turn.get("parts") or ""
    results = [
        block.get("content", block.get("output") or block.get("functionResponse"))
        for block in ([turn] if isinstance(blocks, str) else blocks)
        if block.get("type") in ("tool_result", "function_call_output")
        or "functionResponse" in block
    ]
    role = turn.get("role", "assistant").replace("model", "assistant")
    return [("tool", _text(result)) for result in results] or [(role, _text(blocks))]


def _text(content):
    match content:
        case {"parts": inner} | {"response": {"return_value": inner}}:
            return _text(inner)
        case {"text": text}:
            return text
        case list():
            return "".join(map(_text, content))
    return content if isinstance(content, str) else ""


def _without_cache_markers(value):
    if isinstance(value, dict):
        return {k: _without_cache_markers(v) for k, v in value.items() if k not in _CACHE_MARKERS}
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
        self.ollama = None
        """The models that Ollama's own API tells of, once loaded, with their windows."""
        self.loaded = set()
        self.models = []
        """Those that it lists."""
        self.refuse = lambda request: None
        """This server's own rules. It gives a `Reply`, and the script is then not used."""
        self.violations = []
        """The provider's rules that our client has broken."""
        self.thoughts = defaultdict(set)
        self.lock = threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def options(self, wire="openai"):
        """For `Session.open`."""
        base_url = self.url if wire in ("anthropic", "google") else f"{self.url}/v1"
        name = _NAMES.get(wire, "scripted")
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

    def do_GET(self):
        server = self.server
        if self.path.partition("?")[0].endswith("/models") and server.models:
            listed = {"data": [{"id": name} for name in server.models]}
            listed["models"] = [{"name": f"models/{name}"} for name in server.models]  # Google's.
            return self._send(Reply(), "application/json", json.dumps(listed))
        if self.path != "/api/ps" or server.ollama is None:
            return self._send(Reply(status=404), "text/plain", "not found")
        models = [{"name": name, "context_length": server.ollama[name]} for name in server.loaded]
        return self._send(Reply(), "application/json", json.dumps({"models": models}))

    def do_POST(self):
        size, server = int(self.headers["content-length"]), self.server
        if len(raw := self.rfile.read(size)) < size:
            return None
        if self.path == "/api/generate":
            server.loaded |= {f"{json.loads(raw)['model']}:latest"} & server.ollama.keys()
            return self._send(Reply(), "application/json", "{}")
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.path, headers, json.loads(raw), len(raw) // 4)
        wire = next(wire for end, wire in _STREAMS.items() if end in self.path)
        reply = server.refuse(request) or self._against_the_rules(request, wire, size)
        with server.lock:
            server.requests.append(request)
            reply = reply or (server.script.pop(0) if server.script else server.respond)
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

        options = request.body | request.body.get("generationConfig", {})
        limit = next(filter(None, map(options.get, _LIMIT_KEYS)), None)
        written = 1 + len(reply.text + reply.thinking + "".join(a for _, a in reply.calls)) // 4
        if limit and written > limit:
            reply, written = Reply(reply.text[: limit * 4], cut_off=True), limit
        with server.lock:
            server.tokens += request.tokens + written
        if reply.thinking and wire is wires.anthropic:
            server.thoughts[reply.thinking].add(
                provider_rules.prefix_of(request.body, request.turns)
            )
        if not (request.body.get("stream") or ":stream" in self.path):
            whole = json.dumps(wires.whole(wire, request, reply, written))
            is_cut = reply.broken in ("unfinished", "garbage")
            return self._send(reply, "application/json", whole[:40] if is_cut else whole)
        events = list(wire(request, reply, written))
        if reply.broken not in ("", "failed"):
            events = events[:-1][:3] + ["data: {not json\n\n"] * (reply.broken == "garbage")
        return self._send(reply, "text/event-stream", "".join(events))

    def _against_the_rules(self, request, wire, size):
        """pi and the peers have clients of their own, which are not ours to judge."""
        if "pydantic-ai" not in request.headers.get("user-agent", ""):
            return None
        rules = getattr(provider_rules, wire.__name__)
        is_large = size > provider_rules.LARGEST_REQUEST.get(rules, size)
        broken = "request_too_large" if is_large else next(rules(request, self.server.thoughts), "")
        self.server.violations += [broken] * bool(broken)
        return broken and Reply(broken, status=413 if is_large else 400)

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
