"""Turns a model's name into a client. Only `connect` imports an SDK."""

import os
import re
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

from rlm_namespace.errors import UsageError
from rlm_subagents.errors import ModelError

if TYPE_CHECKING:
    from pydantic_ai.models import Model

    from rlm.agent.compatible import Connection


class _Provider(NamedTuple):
    keys: tuple[str, ...]
    default: str | None
    base_url_variable: str = ""


_PROVIDERS = {
    "anthropic": _Provider(("ANTHROPIC_API_KEY",), "claude-sonnet-5-5", "ANTHROPIC_BASE_URL"),
    "openai": _Provider(("OPENAI_API_KEY",), "gpt-5.5", "OPENAI_BASE_URL"),
    "google": _Provider(("GOOGLE_API_KEY", "GEMINI_API_KEY"), "gemini-3.1-pro-preview"),
    "openrouter": _Provider(("OPENROUTER_API_KEY",), "openai/gpt-5.5"),
    "ollama": _Provider(("OLLAMA_API_KEY",), None, "OLLAMA_BASE_URL"),
}
_LOCAL_OLLAMA = "http://127.0.0.1:11434/v1"


class Choice(NamedTuple):
    provider: str
    name: str
    base_url: str | None

    def __str__(self) -> str:
        return f"{self.provider}/{self.name}"

    @property
    def where(self) -> str:
        """For messages, so without the parts of a URL that may hold a secret."""
        if not self.base_url:
            return str(self)
        url = urlsplit(self.base_url)
        return f"{self} at {url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"

    @property
    def is_compatible(self) -> bool:
        """Whether it is on a server that speaks OpenAI's chat completions."""
        return self.provider in ("openai", "ollama") and self.base_url is not None

    @property
    def key_variable(self) -> str:
        keys = _PROVIDERS[self.provider].keys
        return next(filter(os.environ.get, keys), keys[0])

    @property
    def key(self) -> str:
        return os.environ.get(self.key_variable, "").strip()


def choose(model: str | None, base_url: str | None, served: str | None = None) -> Choice:
    """Settle which model is meant, and refuse now if it could never be called.

    If `base_url` was given for the model `served`, it is for that model's provider alone.
    """
    if model is None and base_url:
        raise ModelError("name the model that the server has, as in --model openai/NAME")
    model = model or _default()
    provider, name = _split(model)
    if served and _split(served)[0] != provider:
        base_url = None
    if provider not in _PROVIDERS or not name:
        raise UsageError(
            f"{model!r} is not a model name. Write provider/model, with one of "
            f"{', '.join(_PROVIDERS)}. For a compatible server, use openai/NAME with --base-url."
        )
    base_url = base_url or os.environ.get(_PROVIDERS[provider].base_url_variable)
    choice = Choice(provider, name, base_url or (_LOCAL_OLLAMA if provider == "ollama" else None))
    if choice.base_url:
        _check_url(choice.base_url)
    elif not choice.key:
        raise ModelError(f"{choice} needs a key: set {choice.key_variable}")
    if not (choice.key.isascii() and choice.key.isprintable()):
        raise ModelError(f"{choice.key_variable} holds characters that no key has; copy it again")
    return choice


def _split(model: str) -> tuple[str, str]:
    provider, name, *_ = *re.split("[/:]", model.strip(), maxsplit=1), ""
    return provider.lower(), name


def _default() -> str:
    candidates = {name: provider for name, provider in _PROVIDERS.items() if provider.default}
    for name, provider in candidates.items():
        if any(map(os.environ.get, provider.keys)):
            return f"{name}/{provider.default}"
    keys = ", ".join(provider.keys[0] for provider in candidates.values())
    raise ModelError(
        f"no model is set. Set one of {keys}, or pass --model ollama/NAME, or --model openai/NAME "
        "with --base-url URL for any compatible server."
    )


def _check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise UsageError(f"the base URL {url!r} should look like http://127.0.0.1:8080/v1")


def connect(choice: Choice, over: "Connection | None" = None) -> "Model[Any]":
    options: dict[str, Any] = {"api_key": choice.key or "none", "base_url": choice.base_url}
    if over:
        options |= {"base_url": over.root, "http_client": over}
    # Without this, a stream that was cut off would pass for a whole reply.
    whole: Any = {"openai_chat_streaming_requires_finish_reason": True}
    match choice.provider:
        case "anthropic":
            from pydantic_ai.models.anthropic import AnthropicModel
            from pydantic_ai.providers.anthropic import AnthropicProvider

            return AnthropicModel(choice.name, provider=AnthropicProvider(**options))
        case "google":
            from pydantic_ai.models.google import GoogleModel
            from pydantic_ai.providers.google import GoogleProvider

            return GoogleModel(choice.name, provider=GoogleProvider(**options))
        case "openrouter":
            from pydantic_ai.models.openrouter import OpenRouterModel
            from pydantic_ai.providers.openrouter import OpenRouterProvider

            return OpenRouterModel(
                choice.name, provider=OpenRouterProvider(**options), profile=whole
            )
        case "ollama":
            from pydantic_ai.models.ollama import OllamaModel
            from pydantic_ai.providers.ollama import OllamaProvider

            return OllamaModel(choice.name, provider=OllamaProvider(**options), profile=whole)
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    if choice.base_url:
        return OpenAIChatModel(choice.name, provider=OpenAIProvider(**options), profile=whole)
    return OpenAIResponsesModel(choice.name, provider=OpenAIProvider(**options))
