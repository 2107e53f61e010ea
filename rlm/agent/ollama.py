"""Learns the window that Ollama has given a model, which no request through `/v1` can set."""

import logging
import math
import re
import time
from typing import Any

import anyio

from rlm.agent.providers import ModelRef

_log = logging.getLogger(__name__)
_FRESH_SECONDS = 10
_LOADING_SECONDS = 600
_PIECE = re.compile(r"[^\W\d]+|\d{1,3}|[^\w\s]{1,4}")
_LONGEST_TOKEN = 4.5


def least_tokens(text: str) -> int:
    """It errs low, so that a request is refused only if it cannot fit."""
    return max(_PIECE.subn("", text)[1], int(len(text) / _LONGEST_TOKEN))


class Windows:
    def __init__(self) -> None:
        self._known: dict[ModelRef, tuple[float, int | None]] = {}
        self._asking = anyio.Lock()

    async def of(self, choice: ModelRef) -> int | None:
        """It is asked again now and then, since the server may load the model anew."""
        async with self._asking:
            asked, window = self._known.get(choice, (-math.inf, None))
            if window is None or time.monotonic() > asked + _FRESH_SECONDS:
                window = await _ask(choice, load=asked == -math.inf or bool(window)) or window
                self._known[choice] = time.monotonic(), window
            return window


async def _ask(choice: ModelRef, *, load: bool) -> int | None:
    import httpx2

    from rlm.agent.compatible import Connection

    async with Connection(choice.base_url) as connection:
        api = f"{connection.root.rstrip('/').removesuffix('/v1')}/api"
        if choice.key:
            connection.headers["Authorization"] = f"Bearer {choice.key}"
        try:
            window = _window_in(await connection.get(f"{api}/ps"), choice.name)
            if load and not window:  # With no prompt, this only loads the model.
                body = {"model": choice.name, "stream": False}
                await connection.post(f"{api}/generate", json=body, timeout=_LOADING_SECONDS)
                window = _window_in(await connection.get(f"{api}/ps"), choice.name)
        except (httpx2.HTTPError, ValueError, TypeError, KeyError) as error:
            _log.info("%s does not tell its window: %s", choice.where, error)
            return None
    return window


def _window_in(response: Any, name: str) -> int | None:
    names = name.lower(), f"{name.lower()}:latest"
    for model in response.raise_for_status().json()["models"] or ():
        if str(model.get("name") or model["model"]).lower() in names:
            return int(model.get("context_length") or 0) or None
    return None
