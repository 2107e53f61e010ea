"""Text that changes when a function does, for the key of a node's output."""

import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any

_CONSTANT = (str, bytes, int, float, type(None), range, PurePath)


def of(function: Callable[..., Any]) -> str:
    """Its source, with the constants and functions that it was made from."""
    return "\n".join(_parts(function, ()))


def _parts(function: Any, outer: tuple[Any, ...]) -> Iterator[str]:
    if isinstance(function, functools.partial):
        yield from _parts(function.func, outer)
        yield repr((function.args, sorted(function.keywords.items())))
        return
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function):
        call = type(function).__call__
        yield from _parts(call, outer) if inspect.isfunction(call) else [repr(function)]
        return
    code = function.__code__
    yield from _compiled(code)
    if code.co_name != "<lambda>":  # A lambda's source is the whole statement around it.
        with contextlib.suppress(OSError, SyntaxError):
            yield inspect.getsource(code)
    for value in _captured(function):
        if _is_constant(value):
            yield repr(value)
        elif inspect.isfunction(value) and value not in (*outer, function):
            yield from _parts(value, (*outer, function))


def _captured(function: types.FunctionType) -> Iterator[Any]:
    """Its defaults, and what it closes over but does not assign, as it would a counter."""
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    code = function.__code__
    assigned = {one.argval for one in dis.get_instructions(code) if one.opname == "STORE_DEREF"}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if name not in assigned:
            with contextlib.suppress(ValueError):  # It is not bound yet.
                yield cell.cell_contents


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else isinstance(value, _CONSTANT)


def _compiled(code: types.CodeType) -> Iterator[str]:
    yield repr((code.co_code, code.co_names, code.co_varnames))
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _compiled(constant)
        else:
            yield repr(sorted(map(repr, constant)) if type(constant) is frozenset else constant)
