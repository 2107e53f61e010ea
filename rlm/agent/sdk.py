"""All that touches pydantic-ai, which takes two seconds to import and so is imported late."""

import json
import re
import warnings
from collections.abc import Sequence
from typing import Any

from pydantic_ai import exceptions as errors
from pydantic_ai import messages as wire
from pydantic_ai.direct import model_request_stream
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.usage import RequestUsage

from rlm.agent.events import OnEvent
from rlm.agent.providers import Choice, connect
from rlm.agent.replies import DESCRIPTION, PARAMETERS, Call, Failure, Reply
from rlm.session.transcript import Message
from rlm_subagents.usage import Usage

_EXECUTE = ToolDefinition(
    name="execute", description=DESCRIPTION, parameters_json_schema=PARAMETERS, strict=False
)
# Sending the same request again would get the same refusal.
_LASTING = (errors.ModelRequestRejectedError, errors.ModelQuotaExceededError, errors.UserError)
# As llama.cpp, LM Studio and other local servers word it.
_TOO_LONG = re.compile(r"context[ _](size|length|window)|(prompt|input) is too long", re.I)
# Memory's passes ask for a temperature, which models that reason do without.
warnings.filterwarnings("ignore", r"Sampling parameters \['temperature'\]")


class Client:
    def __init__(self, choice: Choice) -> None:
        self.choice = choice
        self.model = connect(choice)
        self.window = self.model.context_window
        self._unpriced = False
        self.price(1, 1)  # The first look at the price list is slow.

    async def request(
        self,
        messages: Sequence[Message],
        *,
        tool: bool,
        max_tokens: int,
        temperature: float | None,
        emit: OnEvent,
    ) -> Reply:
        """One attempt. Raises `Failure`."""
        settings = ModelSettings(max_retries=0, cache=tool)
        if max_tokens:
            settings["max_tokens"] = max_tokens
        if temperature is not None:
            settings["temperature"] = temperature
        parameters = ModelRequestParameters(function_tools=[_EXECUTE] if tool else [])
        history = _history(messages)
        try:
            async with model_request_stream(
                self.model, history, model_settings=settings, model_request_parameters=parameters
            ) as stream:
                async for event in stream:
                    _announce(event, emit)
                response = stream.get()
            if response.state != "complete":
                raise errors.ModelAPIError(self.choice.name, "the stream ended early")
            return self._reply(response, kept=tool)
        except (errors.AgentRunError, errors.UserError) as error:
            raise self._failure(error) from error

    def price(
        self, input_tokens: int, output_tokens: int, cache_reads: int = 0, cache_writes: int = 0
    ) -> float | None:
        """In dollars, if this model's price is known."""
        if self._unpriced:
            return None
        usage = RequestUsage(
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            cache_read_tokens=cache_reads,
            cache_write_tokens=cache_writes,
        )
        response = wire.ModelResponse(
            [], usage=usage, model_name=self.choice.name, provider_name=self.choice.provider
        )
        try:
            return float(response.cost().total_price)
        except LookupError:
            self._unpriced = True
        except ValueError:
            pass  # The server's counts contradict each other.
        return None

    def _reply(self, response: wire.ModelResponse, *, kept: bool) -> Reply:
        for part in response.parts:
            # Half a surrogate pair, as at a cut, can be neither stored nor sent back.
            for name, text in vars(part).items():
                if isinstance(text, str) and not text.isascii():
                    setattr(
                        part,
                        name,
                        text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"),
                    )
        used = response.usage
        counts = used.input_tokens, used.output_tokens, used.cache_read_tokens
        return Reply(
            text=response.text or "",
            calls=[
                Call(c.tool_call_id, c.tool_name, _as_json(c.args)) for c in response.tool_calls
            ],
            finish=response.finish_reason or "stop",
            usage=Usage(1, *counts, self.price(*counts, used.cache_write_tokens) or 0.0),
            model=str(self.choice),
            native=wire.ModelMessagesTypeAdapter.dump_json([response]) if kept else b"",
        )

    def _failure(self, error: Exception) -> Failure:
        choice, status = self.choice, getattr(error, "status_code", 0)
        said = _server_message(getattr(error, "body", None)) or _server_message(str(error))
        said = said.replace(choice.key, "…") if len(choice.key) > 8 else said
        where = f"{choice} at {choice.base_url}" if choice.base_url else str(choice)
        unsent = getattr(error, "phase", None) in ("pool", "connect")
        too_long = isinstance(error, errors.ModelContextWindowExceededError) or (
            status in (400, 413) and bool(_TOO_LONG.search(said))
        )
        if isinstance(error, errors.ModelAuthenticationError) or status == 401:
            text = f"{where} refused the key ({said}). Check {choice.key_variable}."
        elif unsent:
            text = f"cannot reach {where}. Check the address, and that the server is running."
        elif too_long:
            text = f"the request is too long for {where} ({said}). Rewind, or use a larger model."
        elif isinstance(error, errors.ModelNotFoundError) or status == 404:
            text = f"{where} was not found ({said}). Check the model's name and the base URL."
        elif status:
            text = f"{where} answered with status {status} ({said})"
        else:
            text = f"{where} gave a broken reply ({said})"
        refused = 300 <= status < 500 and status not in (408, 409, 429)
        return Failure(
            text,
            passing=not refused and not isinstance(error, _LASTING),
            unreachable=unsent,
            free=unsent or (status >= 400 and not getattr(error, "in_stream", False)),
            retry_after=getattr(error, "retry_after", None),
            too_long=too_long,
        )


def _as_json(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments or {})


def _server_message(body: Any) -> str:
    while isinstance(body, dict):
        body = body.get("message") or body.get("error")
    return " ".join(str(body or "").split())[:300]


def _announce(event: Any, emit: OnEvent) -> None:
    match event:
        case (
            wire.PartStartEvent(part=wire.TextPart(content=text))
            | wire.PartDeltaEvent(delta=wire.TextPartDelta(content_delta=text))
        ) if text:
            emit({"type": "text", "text": text})
        case (
            wire.PartStartEvent(part=wire.ThinkingPart(content=thought))
            | wire.PartDeltaEvent(delta=wire.ThinkingPartDelta(content_delta=str(thought)))
        ) if thought:
            emit({"type": "thinking", "text": thought})


def _history(messages: Sequence[Message]) -> list[wire.ModelMessage]:
    history: list[wire.ModelMessage] = []
    before = None
    for message in messages:
        if message.rendered is None:
            message.rendered = _render(message)
        if message.role == "assistant":
            # Providers refuse a message with nothing in it.
            history += message.rendered if message.text.strip() or message.data.get("calls") else []
        elif before == "system" or before == message.role == "tool":
            history[-1] = wire.ModelRequest([*history[-1].parts, message.rendered])
        else:
            history.append(wire.ModelRequest([message.rendered]))
        before = message.role
    return history


def _render(message: Message) -> Any:
    data = message.data
    if message.role == "assistant" and "native" not in data:
        return [wire.ModelResponse([wire.TextPart(message.text)])]
    if message.role == "assistant":
        return wire.ModelMessagesTypeAdapter.validate_json(data["native"])
    if message.role == "system":
        return wire.SystemPromptPart(message.text)
    text = message.content.encode(errors="replace").decode()
    images = [wire.BinaryContent(body, media_type=kind) for kind, body in data.get("images", ())]
    content: Any = [*filter(None, [text]), *images] if images else text
    if message.role == "user":
        return wire.UserPromptPart(content)
    return wire.ToolReturnPart(data["name"], content, data["id"])
