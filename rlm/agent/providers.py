"""Settles which model a name means, where it is served, and which key may go there."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from rlm_namespace.errors import UsageError
from rlm_subagents.errors import ModelError


class _Provider(NamedTuple):
    keys: tuple[str, ...]
    default: str | None
    url: str
    base_url_variable: str = ""


_LOCAL_OLLAMA = "http://127.0.0.1:11434/v1"
_PROVIDERS = {
    "anthropic": _Provider(
        ("ANTHROPIC_API_KEY",),
        "claude-sonnet-5-5",
        "https://api.anthropic.com",
        "ANTHROPIC_BASE_URL",
    ),
    "openai": _Provider(
        ("OPENAI_API_KEY",), "gpt-5.5", "https://api.openai.com/v1", "OPENAI_BASE_URL"
    ),
    "google": _Provider(
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        "gemini-3.1-pro-preview",
        "https://generativelanguage.googleapis.com",
        "GOOGLE_GEMINI_BASE_URL",
    ),
    "openrouter": _Provider(
        ("OPENROUTER_API_KEY",), "openai/gpt-5.5", "https://openrouter.ai/api/v1"
    ),
    "ollama": _Provider(("OLLAMA_API_KEY",), None, "https://ollama.com/v1", "OLLAMA_BASE_URL"),
}
_OUR_KEY = "RLM_API_KEY"


class Address(NamedTuple):
    url: str | None
    """`None` stands for the provider's own."""
    takes_our_key: bool
    """Whether it is the base URL, for which RLM_API_KEY is meant."""


class Secret(str):
    def __repr__(self) -> str:
        return "'…'" if self else "''"


class ModelRef(NamedTuple):
    provider: str
    name: str
    base_url: str | None
    takes_our_key: bool = False
    given_key: Secret = Secret()

    def __str__(self) -> str:
        return f"{self.provider}/{self.name}"

    @property
    def address(self) -> Address:
        return Address(self.base_url, self.takes_our_key)

    @property
    def url(self) -> str:
        return self.base_url or _PROVIDERS[self.provider].url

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
    def is_ollama(self) -> bool:
        """Also if it is named `openai/NAME`."""
        on_its_port = urlsplit(self.base_url or "").port == urlsplit(_LOCAL_OLLAMA).port
        return self.is_compatible and (self.provider == "ollama" or on_its_port)

    @property
    def key_variable(self) -> str:
        """A provider's key goes only to that provider, or to the address in its own variable."""
        provider, url = _PROVIDERS[self.provider], self.base_url
        its_own = os.environ.get(provider.base_url_variable, "").strip().rstrip("/")
        if not url or same_host(url, provider.url) or url.rstrip("/") == its_own:
            keys = (*provider.keys, _OUR_KEY) if self.takes_our_key else provider.keys
            return next(filter(os.environ.get, keys), keys[0])
        return _OUR_KEY if self.takes_our_key else ""

    @property
    def key(self) -> str:
        return self.given_key[:] or os.environ.get(self.key_variable, "").strip()

    @property
    def advice_on_keys(self) -> str:
        """For a server that has refused the key."""
        if self.given_key:
            return "Check api_key."
        if self.key_variable not in ("", _OUR_KEY):
            return f"Check {self.key_variable}."
        own = _PROVIDERS[self.provider].keys[0]
        advice = "Check" if self.key else "Set" if self.key_variable else "Pass --base-url, and set"
        return f"{advice} {_OUR_KEY}, which is the key for a base URL; {own} is not sent there."


def choose(
    model: str | None,
    base_url: str | None,
    served: str | None = None,
    addresses: Mapping[str, Address] | None = None,
    key: Secret = Secret(),  # noqa: B008
) -> ModelRef:
    """Settle which model is meant, and refuse now if it could never be called."""
    model = model or default_model(base_url)
    choice = ModelRef(*_split(model), *address_of(model, base_url, served, addresses or {}), key)
    if not (choice.base_url or choice.key):
        raise ModelError(f"{choice} needs a key: set {choice.key_variable}")
    if not (choice.key.isascii() and choice.key.isprintable()):
        where = "api_key" if key else choice.key_variable
        raise ModelError(f"{where} holds characters that no key has; copy it again")
    return choice


def address_of(
    model: str, base_url: str | None, served: str | None, addresses: Mapping[str, Address]
) -> Address:
    """If `base_url` was given for the model `served`, it is for that model's provider alone."""
    provider = provider_of(model)
    if not is_a_model_name(model):
        raise UsageError(
            f"{model!r} is not a model name. Write provider/model, with one of "
            f"{', '.join(_PROVIDERS)}. For a compatible server, use openai/NAME with --base-url. "
            "A session that began in pi stays on that model until --model or /model moves it."
        )
    if provider in addresses:
        return Address(*addresses[provider])
    if served and provider_of(served) != provider:
        base_url = None
    url = base_url or os.environ.get(_PROVIDERS[provider].base_url_variable, "").strip()
    if url := url or (_LOCAL_OLLAMA if provider == "ollama" else ""):
        _check_url(url)
    return Address(url or None, bool(base_url))


def is_a_model_name(model: str | None) -> bool:
    provider, name = _split(model or "")
    return provider in _PROVIDERS and bool(name)


def provider_of(model: str) -> str:
    return _split(model)[0]


def same_host(one: str | None, other: str | None) -> bool:
    """The scheme and the port count."""
    hosts = [re.match(r"(\w+://)(?:[^/?#]*@)?([^/?#]*)", url or "") for url in (one, other)]
    found = [(host[1] + host[2]).lower() for host in hosts if host]
    return len(found) == 2 and found[0] == found[1]


def unless_default(provider: str, url: str | None) -> str | None:
    if provider == "ollama":
        return url or _LOCAL_OLLAMA
    return None if provider in _PROVIDERS and same_host(url, _PROVIDERS[provider].url) else url


def _split(model: str) -> tuple[str, str]:
    provider, name, *_ = *re.split("[/:]", model.strip(), maxsplit=1), ""
    return provider.lower(), name


def default_models() -> list[str]:
    """One for each provider whose key is set."""
    return [
        f"{name}/{provider.default}"
        for name, provider in _PROVIDERS.items()
        if provider.default and any(map(os.environ.get, provider.keys))
    ]


def default_model(base_url: str | None) -> str:
    if base_url:
        raise ModelError("name the model that the server has, as in --model openai/NAME")
    if found := default_models():
        return found[0]
    keys = ", ".join(provider.keys[0] for provider in _PROVIDERS.values() if provider.default)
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
