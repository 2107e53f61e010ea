"""The bridge's messages: msgpack, signed, and numbered against replay."""

import builtins
import dataclasses
import hmac
import os
import sys
from collections.abc import Iterator, Mapping, Set
from typing import Any

import msgpack

from rlm_namespace.errors import RLMError

MAX_PAYLOAD = 1 << 30


def _as_data(value: Any) -> Any:
    if isinstance(value, int):
        raise TypeError("integers of more than 64 bits cannot cross to or from the host")
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set | Iterator | range):
        return list(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    for method in ("model_dump", "tolist", "isoformat"):  # pydantic, numpy, datetime
        if hasattr(type(value), method):
            return getattr(value, method)()
    raise TypeError(
        f"a {type(value).__name__} cannot cross to or from the host. Use plain data: text, "
        "numbers, bytes, lists and dicts."
    )


def seal(key: bytes, label: bytes, message: Any) -> list[bytes]:
    """`label` is signed but not sent, so a message is good only for its sender and direction."""
    payload = msgpack.packb(message, default=_as_data, unicode_errors="surrogatepass")
    if len(payload) > MAX_PAYLOAD:
        raise ValueError(f"{len(payload):,} bytes are too many for one host call (limit: 1 GiB)")
    return [_signature(key, label, payload), payload]


def unseal(key: bytes, label: bytes, frames: list[bytes]) -> Any:
    """The message, or `None` if it is not ours."""
    if len(frames) != 2 or not hmac.compare_digest(frames[0], _signature(key, label, frames[1])):
        return None
    return msgpack.unpackb(
        frames[1], object_pairs_hook=_as_dict, strict_map_key=False, unicode_errors="surrogatepass"
    )


def _as_dict(pairs: Any) -> dict[Any, Any]:
    return {_as_key(key): value for key, value in pairs}


def _as_key(key: Any) -> Any:
    return tuple(map(_as_key, key)) if type(key) is list else key


def _signature(key: bytes, label: bytes, payload: bytes) -> bytes:
    signer = hmac.new(key, label, "sha256")
    signer.update(payload)
    return signer.digest()


def encode_error(error: BaseException) -> dict[str, Any]:
    lineage = [(cls.__module__, cls.__name__) for cls in type(error).__mro__]
    simple = all(type(argument) in (str, int) for argument in error.args)
    return {"lineage": lineage, "message": str(error), "args": error.args if simple else None}


def decode_error(data: Mapping[str, Any]) -> BaseException:
    """An error of the same type, or else of the same name and the nearest type that we have."""
    name, message = data["lineage"][0][1], data["message"]
    for module_name, class_name in data["lineage"]:
        cls = getattr(sys.modules.get(module_name), class_name, None)
        ours = isinstance(cls, type) and issubclass(cls, RLMError)
        if not ours and cls is not getattr(builtins, class_name, RLMError):
            continue
        assert isinstance(cls, type) and issubclass(cls, BaseException)
        for args in (data["args"] or (), (message,)) if class_name == name else ():
            try:
                if str(error := cls(*args)) == message:
                    return error
            except TypeError:
                continue
        if not issubclass(cls, BaseExceptionGroup):
            body = {"__module__": "builtins", "__str__": lambda self: message}
            stand_in: Any = type(name, (cls,), body)
            return stand_in.__new__(stand_in, message)  # type: ignore[no-any-return]
    return RuntimeError(message)
