"""The client for every provider. pydantic-ai takes two seconds to import, so this comes late."""

import copy
import json
import re
import time
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

from pydantic_ai import exceptions as errors
from pydantic_ai import messages as wire
from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.tools import ToolDefinition

from rlm.agent import structured
from rlm.agent.compatible import UNSTATED, Connection
from rlm.agent.events import OnEvent
from rlm.agent.failures import GAVE_UP, Failure, diagnose
from rlm.agent.history import history
from rlm.agent.prices import Price
from rlm.agent.providers import ModelRef
from rlm.agent.quirks import Quirk
from rlm.agent.replies import (
    DESCRIPTION,
    PARAMETERS,
    Call,
    Reply,
    RequestOptions,
    without_half_characters,
)
from rlm.agent.sdk_models import connect
from rlm.agent.shortcut import Shortcut
from rlm.agent.streaming import Announcer, as_if_streamed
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
_QUICK_SECONDS, _WHOLE_SECONDS = 2, 590
_SILENCE = (0, 408, 502, 504, 524)
"""How a request may fail for want of a stream."""
_NO_TAGS = ("\0<think>", "\0</think>")
_ADAPTIVE = "anthropic_supports_adaptive_thinking"
_BUDGETS, _LEAST_BUDGET = {"low": 2048, "medium": 8192, "high": 16_384}, 1024
_GEMINIS_WINDOW = 1_048_576
# Gemini's and Z.AI's own reasons, which pydantic-ai takes for an error or does not know.
_FINISHES = {
    "MALFORMED_FUNCTION_CALL": "malformed",
    "UNEXPECTED_TOOL_CALL": "malformed",
    "sensitive": "content_filter",
    "model_context_window_exceeded": "length",
}
# Anthropic ties each thought to all that came before it, which a prune changes.
_DROP_STALE = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
_PROFILES: dict[str, dict[str, Any]] = {
    Quirk.NEW_LIMIT_NAME: {"openai_chat_supports_max_completion_tokens": True},
    # DeepSeek wants the field with each call, even one that came with no thought.
    Quirk.NEEDS_THOUGHTS: {
        "openai_chat_thinking_field": "reasoning_content",
        "openai_chat_send_back_thinking_parts": "field",
        "openai_chat_thinking_requires_field_on_tool_calls": True,
        "thinking_enabled_by_default": True,
    },
}


class Client:
    def __init__(self, choice: ModelRef) -> None:
        self.choice = choice
        self._over = Connection(choice.base_url) if choice.is_compatible else None
        self._shortcut = Shortcut(self._over) if self._over else None
        self._models: dict[tuple[str, frozenset[str], bool], Model[Any]] = {}
        usual = self._model_for(RequestOptions())
        self.connection = self._over or usual
        is_gemini = choice.provider == "google" and choice.name.startswith("gemini-")
        self.window = usual.context_window or (_GEMINIS_WINDOW if is_gemini else None)
        self.price = Price(choice)
        self._is_quick = self._must_stream = False

    async def request(
        self, messages: Sequence[Message], options: RequestOptions, emit: OnEvent
    ) -> Reply:
        """One attempt. Raises `Failure`.

        A stream costs most of a query's CPU, but proxies drop a connection that is silent for
        long. So a query is not streamed while this model's queries are answered quickly.
        """
        conversation = options.tool or "protocol" in messages[0].data
        whole = self._is_quick and not (conversation or self._must_stream)
        began = time.monotonic()
        try:
            response = await self._respond(messages, options, conversation, None if whole else emit)
        except (errors.AgentRunError, errors.UserError) as error:
            failure = self._failure(error, options)
            self._is_quick = False
            if whole and (failure.status in _SILENCE or re.search(r"\bstream", failure.said)):
                self._must_stream = failure.passing = True
            raise failure from error
        if not conversation:
            self._is_quick = time.monotonic() < began + _QUICK_SECONDS
        return self._reply(response, options, kept=conversation)

    async def model_names(self) -> list[str]:
        """Those that its provider, or its server, says that it has."""
        sdk = cast(Any, self._model_for(RequestOptions())).client
        if self.choice.provider == "google":
            return [one.name.removeprefix("models/") async for one in await sdk.aio.models.list()]
        return [one.id async for one in sdk.models.list()]

    async def _respond(
        self,
        messages: Sequence[Message],
        options: RequestOptions,
        conversation: bool,
        emit: OnEvent | None,
    ) -> wire.ModelResponse:
        model = self._model_for(options)
        is_chat = _is_chat(model)
        binds = bool(model.profile.get("anthropic_binds_thinking_blocks"))
        # With thinking off, Anthropic cannot be asked to drop those that are stale.
        forgets = Quirk.NO_THOUGHTS in options.quirks or (binds and options.thinking == "off")
        turns = history(
            messages,
            # These formats have no images in a result, and the SDK would make JSON of it all.
            images_apart=is_chat or self.choice.provider == "google",
            alternating=is_chat,
            thoughts=not forgets,
            short_ids=Quirk.SHORT_IDS in options.quirks,
        )
        settings = _settings(model, options, is_chat) | {"cache": conversation}
        if binds and conversation and not forgets:
            settings["anthropic_thinking"] = _DROP_STALE
        parameters = ModelRequestParameters(function_tools=[_EXECUTE] if options.tool else [])
        if schema := _schema(model, options):
            parameters.output_mode = "native"
            parameters.output_object = OutputObjectDefinition(copy.deepcopy(schema), "answer")
        how: dict[str, Any] = {"model_settings": settings, "model_request_parameters": parameters}
        if emit is None:
            # Without both of these, Anthropic's SDK streams all the same.
            settings.setdefault("timeout", _WHOLE_SECONDS)
            if longest := model.profile.get("anthropic_max_output_tokens"):
                settings.setdefault("max_tokens", longest)
            if not is_chat:
                return await model_request(model, turns, **how)
            request = partial(model_request, self._model_for(options, untagged=True), turns, **how)
            if self._shortcut:
                request = partial(self._shortcut.respond, model, turns, options, request)
            return as_if_streamed(await request(), model.profile["thinking_tags"])
        announce = Announcer(emit)
        async with model_request_stream(model, turns, **how) as stream:
            async for event in stream:
                announce(event)
            return stream.get()

    def _model_for(self, options: RequestOptions, *, untagged: bool = False) -> Model[Any]:
        learnt = options.api == "auto" and Quirk.RESPONSES in options.quirks
        api = "responses" if learnt else options.api
        quirks = options.quirks.intersection(_PROFILES)
        if (key := (api, quirks, untagged)) not in self._models:
            profile = {name: value for one in quirks for name, value in _PROFILES[one].items()}
            profile |= {"thinking_tags": _NO_TAGS} if untagged else {}
            model = self._models[key] = connect(self.choice, self._over, api, profile)
            if self.choice.provider != "google":  # The setting would copy the client each time.
                cast(Any, model).client.max_retries = 0
        return self._models[key]

    def _reply(self, response: wire.ModelResponse, options: RequestOptions, *, kept: bool) -> Reply:
        details, finish = response.provider_details or {}, str(response.finish_reason or "stop")
        if (as_sent := details.get("finish_reason")) in _FINISHES:
            finish = _FINISHES[as_sent]
        elif response.state != "complete" or {finish, as_sent} & {*GAVE_UP}:
            raise diagnose(self.choice, f"the stream ended early: {as_sent or 'no reason'}")
        for part in response.parts:
            for name, text in vars(part).items():
                if isinstance(text, str) and not text.isascii():
                    setattr(part, name, without_half_characters(text))
        used = response.usage
        if (
            self._over
            and finish == "stop"
            and _used_its_limit(used.output_tokens, options, as_sent)
        ):
            finish = "length"
        counts = used.input_tokens, used.output_tokens, used.cache_read_tokens
        listed = self.price(*counts, used.cache_write_tokens) or 0.0
        # A gateway says what it has charged, which depends on who served the request.
        charged = used.cost if "cost" in details or self.choice.provider == "openrouter" else None
        text, model = response.text or "", self._model_for(options)
        if options.schema and _schema(model, options):
            text = structured.unwrapped(text, options.schema)
        return Reply(
            # Open models set their answer off from their thoughts with a blank line.
            text=text.lstrip("\r\n") if response.thinking is not None else text,
            calls=[
                Call(c.tool_call_id, c.tool_name, _as_json(c.args)) for c in response.tool_calls
            ],
            finish=finish,
            usage=Usage(1, *counts, listed if charged is None else float(charged)),
            model=str(self.choice),
            native=wire.ModelMessagesTypeAdapter.dump_json([response]) if kept else b"",
            form={"alternating": _is_chat(model)},
        )

    def _failure(self, error: Exception, options: RequestOptions) -> Failure:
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
            headers=options.settings.get("extra_headers", {}).values(),
        )


def _used_its_limit(written: int, options: RequestOptions, finish: str | None) -> bool:
    limit = options.max_tokens or options.settings.get("extra_body", {}).get("max_tokens")
    if not limit:
        return False
    # A server that says it stopped, and has passed the limit, does not heed the limit.
    return bool(written >= limit if finish in (None, UNSTATED) else written == limit)


def _is_chat(model: Model[Any]) -> bool:
    return hasattr(model, "validate_completion")


def _schema(model: Model[Any], options: RequestOptions) -> dict[str, Any] | None:
    is_offered = (
        model.profile.get("supports_json_schema_output") and Quirk.NO_SCHEMA not in options.quirks
    )
    return structured.as_an_object(options.schema) if options.schema and is_offered else None


def _settings(model: Model[Any], options: RequestOptions, is_chat: bool) -> dict[str, Any]:
    settings: dict[str, Any] = {"max_retries": 0} if model.system.startswith("google") else {}
    settings |= options.settings
    if options.max_tokens:
        settings["max_tokens"] = options.max_tokens
    if options.temperature is not None:
        settings["temperature"] = options.temperature
    if is_chat and Quirk.NO_STREAM_OPTIONS in options.quirks:
        from openai import omit

        settings["extra_body"] = {**settings.get("extra_body", {}), "stream_options": omit}
    if options.thinking and Quirk.NO_EFFORT not in options.quirks:
        settings |= _thinking(model, options)
    return settings


def _thinking(model: Model[Any], options: RequestOptions) -> dict[str, Any]:
    level, profile = options.thinking, model.profile
    if level == "off" and Quirk.ALWAYS_THINKS in options.quirks:
        level = "low"
    if not profile.get("supports_thinking"):  # pydantic-ai would ignore it for an unknown model.
        return {"openai_reasoning_effort": "none" if level == "off" else level}
    has_a_budget = model.system == "anthropic" and not profile.get(_ADAPTIVE)
    if has_a_budget and level in _BUDGETS and options.max_tokens:
        # It is part of the reply, and Anthropic refuses one that leaves no room for the rest.
        budget = min(_BUDGETS[level], options.max_tokens // 2)
        enabled = {"anthropic_thinking": {"type": "enabled", "budget_tokens": budget}}
        return enabled if budget >= _LEAST_BUDGET else {}
    return {"thinking": level != "off" and level}


def _as_json(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments or {})
