"""Builds the objects that cells find preloaded.

They live in `builtins`, so a variable of the same name shadows one and `del` brings it back.
"""

import builtins
import difflib
import functools
import importlib
import inspect
import pkgutil
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

from rlm_kernel.mounts import AnyFunction, Runtime, check_call, public_methods
from rlm_namespace.rebuild import AWAITABLE


def _suggest(owner: str, name: str, known: list[str]) -> NoReturn:
    public = sorted(one for one in known if not one.startswith("_"))
    close = difflib.get_close_matches(name, public, 1)
    hint = f"Did you mean {owner}.{close[0]}?" if close else f"It has: {', '.join(public)}."
    raise AttributeError(f"{owner} has no {name!r}. {hint}")


class Handle(types.ModuleType):
    """`rlm` in a cell, also after `import rlm`. It offers the library's public names too."""

    _exports: dict[str, str]

    def __getattr__(self, name: str) -> Any:
        if name not in self._exports:
            _suggest("rlm", name, [*vars(self), *self._exports])
        return getattr(importlib.import_module(self._exports[name]), name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the package `rlm.plan` would otherwise replace the mount of that name.
        if not isinstance(value, types.ModuleType):
            super().__setattr__(name, value)


class Toolset(types.ModuleType):
    """A named mount. Being a module gives it a useful `help()`."""

    def __getattr__(self, name: str) -> Any:
        _suggest(self.__name__, name, list(vars(self)))


class _Text(str):
    __repr__ = str.__str__


def _signature(parameters: Any) -> inspect.Signature:
    empty = inspect.Parameter.empty
    return inspect.Signature(
        [
            inspect.Parameter(
                name,
                kind,
                default=empty if default is None else _Text(default),
                annotation=empty if annotation is None else _Text(annotation),
            )
            for name, kind, default, annotation in parameters
        ]
    )


def _function(path: str, run: AnyFunction, signature: inspect.Signature, doc: str) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        check_call(path, signature, args, kwargs)
        return run(*args, **kwargs)

    # Under this name pickle finds it again, in whichever kernel loads it.
    call.__module__, call.__qualname__ = "rlm", path.removeprefix("rlm.")
    call.__name__, call.__doc__ = path.rpartition(".")[2], doc
    call.__signature__ = signature  # type: ignore[attr-defined]
    return call


def _awaitable(function: Any) -> Callable[..., Any]:
    if str(getattr(function, "__module__", "")).partition(".")[0] not in ("rlm", "rlm_subagents"):
        return function  # type: ignore[no-any-return]

    async def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return await result if inspect.isawaitable(result) else result

    return call


def preload(settings: dict[str, Any], runtime: Runtime) -> list[str]:
    """Install every mount, and return the preloaded names."""
    handle = Handle("rlm", "The live handle of this session. Try `help(rlm.vars)`.")
    vars(handle).update(__path__=list(settings["package"]), _exports=settings["exports"])
    preloaded: dict[str, Any] = {"rlm": handle}

    def install(path: str, *declaration: Any) -> None:
        owner, _, name = path.rpartition(".")
        function = _function(path, *declaration)
        if not owner:
            preloaded[name] = function
            return
        if owner not in preloaded:
            preloaded[owner] = Toolset(owner)
            vars(preloaded[owner])["__all__"] = []
        vars(preloaded[owner])[name] = function
        vars(preloaded[owner]).get("__all__", []).append(name)

    for prefix, reference in settings["guest_halves"]:
        half = pkgutil.resolve_name(reference)(runtime)
        for name, _ in public_methods(type(half)):
            method = getattr(half, name)
            install(prefix + name, method, inspect.signature(method), inspect.getdoc(method))
        for name, member in vars(type(half)).items():
            if isinstance(member, type) and not name.startswith("_"):
                vars(preloaded[prefix.rstrip(".")])[name] = member
        if draw := getattr(half, "_repr_mimebundle_", None):
            vars(preloaded[prefix.rstrip(".")])["_repr_mimebundle_"] = draw
    for path, parameters, doc in settings["host_functions"]:
        install(path, functools.partial(runtime.call, path), _signature(parameters), doc)

    vars(handle).update(preloaded)
    del vars(handle)["rlm"]
    vars(builtins).update(preloaded, **{AWAITABLE: _awaitable})
    sys.modules["rlm"] = handle
    return list(preloaded)
