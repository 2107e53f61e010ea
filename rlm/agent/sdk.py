"""All that touches pydantic-ai, which takes two seconds to import and so is imported late."""

import dataclasses
import json
import warnings
from collections.abc import Sequence
from typing import Any

from pydantic_ai import exceptions as errors
from pydantic_ai import messages as wire
from pydantic_ai.direct import model_request_stream
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from rlm.agent.compatible import Connection
from rlm.agent.events import OnEvent
from rlm.agent.failures import GAVE_UP, Failure, diagnose
from rlm.agent.prices import Price
from rlm.agent.providers import ModelRef, connect
from rlm.agent.replies import DESCRIPTION, PARAMETERS, Call, Reply, without_half_characters
from rlm.session.transcript import Message
from rlm_subagents.usage import Usage

_EXECUTE = ToolDefinition(
    name="execute", description=DESCRIPTION, parameters_json_schema=PARAMETERS, strict=False
)
# Sending the same request again would get the same refusal.
_LASTING = (errors.ModelRequestRejectedError, errors.ModelQuotaExceededError, errors.UserError)
# An error inside a stream has a kind, but no status.
_STATUSES = {errors.ModelAuthenticationError: 401, errors.ModelNotFoundError: 404}
# Memory's passes ask for a temperature, which models that reason do without.
warnings.filterwarnings("ignore", r"Sampling parameters \['temperature'\]")
# A reply with no count is charged its bound.
warnings.filterwarnings("ignore", "Failed to extract usage")


class Client:
    def __init__(self, choice: ModelRef) -> None:
        self.choice = choice
        ours = Connection(choice.base_url) if choice.is_compatible else None
        self._model = connect(choice, ours)
        self.connection = ours or self._model
        self.window = self._model.context_window
        self.price = Price(choice)
        # These formats have no images in a tool's result, and the SDK would make JSON of it all.
        self._images_apart = choice.is_compatible or choice.provider in ("google", "openrouter")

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
        conversation = tool or "protocol" in messages[0].data
        settings = ModelSettings(max_retries=0, cache=conversation)
        if max_tokens:
            settings["max_tokens"] = max_tokens
        if temperature is not None:
            settings["temperature"] = temperature
        parameters = ModelRequestParameters(function_tools=[_EXECUTE] if tool else [])
        history = _history(messages, images_apart=self._images_apart)
        try:
            async with model_request_stream(
                self._model,
                history,
                model_settings=settings,
                model_request_parameters=parameters,
            ) as stream:
                async for event in stream:
                    _announce(event, emit)
                response = stream.get()
            as_sent = (response.provider_details or {}).get("finish_reason")
            if response.state != "complete" or {response.finish_reason, as_sent} & {*GAVE_UP}:
                raise diagnose(self.choice, f"the stream ended early: {as_sent or 'no reason'}")
            return self._reply(response, kept=conversation)
        except (errors.AgentRunError, errors.UserError) as error:
            raise self._failure(error) from error

    def _reply(self, response: wire.ModelResponse, *, kept: bool) -> Reply:
        for part in response.parts:
            for name, text in vars(part).items():
                if isinstance(text, str) and not text.isascii():
                    setattr(part, name, without_half_characters(text))
        used = response.usage
        counts = used.input_tokens, used.output_tokens, used.cache_read_tokens
        text = response.text or ""
        return Reply(
            # Open models set their answer off from their thoughts with a blank line.
            text=text.lstrip("\r\n") if response.thinking else text,
            calls=[
                Call(c.tool_call_id, c.tool_name, _as_json(c.args)) for c in response.tool_calls
            ],
            finish=response.finish_reason or "stop",
            usage=Usage(1, *counts, self.price(*counts, used.cache_write_tokens) or 0.0),
            model=str(self.choice),
            native=wire.ModelMessagesTypeAdapter.dump_json([response]) if kept else b"",
        )

    def _failure(self, error: Exception) -> Failure:
        by_kind = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 0)
        return diagnose(
            self.choice,
            getattr(error, "body", None) or str(error),
            status=by_kind or getattr(error, "status_code", 0),
            unsent=getattr(error, "phase", None) in ("pool", "connect"),
            in_stream=getattr(error, "in_stream", False),
            lasting=isinstance(error, _LASTING),
            too_long=isinstance(error, errors.ModelContextWindowExceededError),
            retry_after=getattr(error, "retry_after", None),
        )


def _as_json(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments or {})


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


def _history(messages: Sequence[Message], *, images_apart: bool) -> list[wire.ModelMessage]:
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
    return list(map(_with_images_apart, history)) if images_apart else history


def _with_images_apart(message: wire.ModelMessage) -> wire.ModelMessage:
    results: list[Any] = [part for part in message.parts if isinstance(part, wire.ToolReturnPart)]
    if not (images := [image for part in results for image in part.files]):
        return message
    texts = (dataclasses.replace(part, content=part.model_response_str()) for part in results)
    return wire.ModelRequest([*texts, wire.UserPromptPart(["[That output's images]", *images])])


def _render(message: Message) -> Any:
    data = message.data
    if message.role == "assistant" and not data.get("native"):
        said = [wire.TextPart(message.text)] if message.text else []
        calls = (wire.ToolCallPart(name, code, id) for id, name, code in data.get("calls", ()))
        return [wire.ModelResponse([*said, *calls])]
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
