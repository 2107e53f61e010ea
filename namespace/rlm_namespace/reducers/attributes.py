"""Keeps the public attributes that a library's pickling hook leaves out.

One that the library's own code never mentions was set by the user, and is always kept. One that it
drops on purpose is kept only if another value holds a part of it, as a tag holds its tree.
"""

import types
from itertools import islice
from typing import Any

from rlm_namespace import reach, rebuild
from rlm_namespace.immutable import significant
from rlm_namespace.installed import is_library
from rlm_namespace.reducers.protocol import Context, Reducer

_PARTS = 1000


def keeping(hook: Reducer, cls: type) -> Reducer:
    if not cls.__dictoffset__:
        return hook

    def reduce(value: Any, context: Context) -> Any:
        reduction = hook(value, context)
        own = object.__getattribute__(value, "__dict__")
        if own and type(reduction) is tuple and (kept := _kept(value, own, reduction, context)):
            maker, args, state, items, pairs, setter = (*reduction, None, None, None, None)[:6]
            return maker, args, (state, setter, kept), items, pairs, rebuild.set_state_and_more
        return reduction

    return reduce


def _kept(value: Any, own: dict[str, Any], reduction: Any, context: Context) -> dict[str, Any]:
    state = reduction[2] if len(reduction) > 2 else None
    passed = [state, *reduction[1], *_parts(state)]
    if id(own) in map(id, passed):
        return {}
    cls = type(value)
    public = {k: v for k, v in own.items() if type(k) is str and k[:1] != "_"}
    if id(value) in context.links.whole:
        return public
    stored = next((one for one in passed if type(one) is dict), {})
    kept = {}
    for name, attribute in public.items():
        if stored.get(name, stored) is attribute:
            continue
        if not (hasattr(cls, name) or name in stored or _mentions(cls, name)):
            kept[name] = attribute
        elif not any(attribute is one for one in passed):
            copied = set(map(id, _parts(stored.get(name))))
            parts = significant([attribute, *_parts(attribute)])
            context.dropped.update((id(p), id(value)) for p in parts if id(p) not in copied)
    return kept


def _parts(value: Any) -> list[Any]:
    if type(value) not in (list, tuple, dict):
        return []
    return list(islice(value.values() if type(value) is dict else value, _PARTS))


def _mentions(cls: type, name: str) -> bool:
    libraries = (base for base in cls.__mro__ if is_library(str(base.__module__)))
    members = (member for base in libraries for member in vars(base).values())
    methods = (m for m in members if type(m) is types.FunctionType)
    return any(reach.SETS + name in reach.names_in_code(method.__code__) for method in methods)
