"""Turns the pieces of a reply, as pydantic-ai streams them, into our events."""

import logging
from typing import Any

from pydantic_ai import messages as wire
from pydantic_core import from_json

from rlm.agent.events import OnEvent

_log = logging.getLogger(__name__)


class Announcer:
    def __init__(self, emit: OnEvent) -> None:
        self._emit = emit
        self._arguments = self._code = ""

    def __call__(self, event: Any) -> None:
        match event:
            case (
                wire.PartStartEvent(part=wire.TextPart(content=text))
                | wire.PartDeltaEvent(delta=wire.TextPartDelta(content_delta=text))
            ) if text:
                self._emit({"type": "text", "text": text})
            case (
                wire.PartStartEvent(part=wire.ThinkingPart(content=thought))
                | wire.PartDeltaEvent(delta=wire.ThinkingPartDelta(content_delta=str(thought)))
            ) if thought:
                self._emit({"type": "thinking", "text": thought})
            case wire.PartStartEvent(part=wire.ToolCallPart(args=begun)):
                self._arguments, self._code = begun if isinstance(begun, str) else "", ""
            case wire.PartDeltaEvent(delta=wire.ToolCallPartDelta(args_delta=str(piece))) if piece:
                self._arguments += piece
                self._emit({"type": "writing", "characters": len(piece), "text": self._new_code()})

    def _new_code(self) -> str:
        try:
            arguments = from_json(self._arguments, allow_partial="trailing-strings")
        except ValueError as error:  # It may have stopped inside an escape.
            _log.debug("a call cannot be read yet: %s", error)
            return ""
        code = arguments.get("code") if isinstance(arguments, dict) else None
        if not isinstance(code, str) or not code.startswith(self._code):
            return ""
        new, self._code = code[len(self._code) :], code
        return new


def as_if_streamed(response: wire.ModelResponse, tags: tuple[str, str]) -> wire.ModelResponse:
    """Only a reply's start can be a thought. pydantic-ai would cut one from anywhere in it."""
    opening, closing = tags
    text = (response.text or "").lstrip()
    if text.startswith(opening) and (opening or closing in text):
        thought, _, answer = text.removeprefix(opening).partition(closing)
        response.parts = [wire.ThinkingPart(thought), wire.TextPart(answer)]
    return response
