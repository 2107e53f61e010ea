"""What cells find preloaded: the toolbox, the systems' functions, and the user's own."""

import builtins
import inspect
import keyword
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any

from rlm import systems
from rlm.plugin import System
from rlm.session.calls import Playback, Recorder
from rlm_kernel.host.bridge import invoke
from rlm_kernel.mounts import AnyFunction, Mount, check_call
from rlm_kernel.toolbox import TOOLBOX
from rlm_namespace.errors import UsageError
from rlm_subagents.guest.children import Children
from rlm_subagents.guest.queries import Queries

CORE = (
    *TOOLBOX,
    Mount("", guest=Queries, featured=("llm_query", "llm_query_batched")),
    Mount("rlm", guest=Children, featured=("run", "answer")),
)
# Mounts live in `builtins`, so one called `open` would replace it for every library.
RESERVED = {
    *(path.partition(".")[0] for mount in CORE for path, _, _ in mount.signatures()),
    *vars(builtins),
    *("display", "get_ipython"),
}


def of_system(system: System, hooks: object = ...) -> Iterator[Mount]:
    """Without its `hooks`, they can be described but not called."""
    names = (one.__name__ for one in system.functions)
    functions = {name: MethodType(getattr(system.hooks, name), hooks) for name in names}
    mounts = {mount.name: mount for mount in system.mounts}
    if functions:
        mounts[system.name] = replace(mounts.get(system.name, Mount(system.name)), host=functions)
    yield from mounts.values()


def described(found: Iterable[System] | None = None) -> list[Mount]:
    """With the built-in systems, unless others are given."""
    found = map(systems.load, systems.BUILT_IN) if found is None else found
    return [*CORE, *(mount for system in found for mount in of_system(system))]


def guest_modules() -> list[str]:
    return [mount.guest.__module__ for mount in described() if mount.guest]


def recorded(mount: Mount, log: Recorder | Playback) -> Mount:
    return replace(mount, host={n: _recorded(mount, n, log) for n in mount.host})


def _recorded(mount: Mount, name: str, log: Recorder | Playback) -> AnyFunction:
    """Stored calls are known by their name and all of their arguments, as those arrived."""
    function, path = mount.host[name], mount.path(name)
    signature = inspect.signature(function)

    async def call(*args: Any, **kwargs: Any) -> Any:
        bound = check_call(path, signature, args, kwargs)
        bound.apply_defaults()
        serve = partial(invoke, path, function, args, kwargs)
        logged = log.wrap(mount.path(name.strip("_")), lambda *_: serve())
        return await logged(*bound.arguments.values())

    vars(call).update(
        getattr(function, "__dict__", {}), __signature__=signature, checks_itself=True
    )
    call.__doc__ = function.__doc__
    return call


def of_user(functions: Mapping[str, AnyFunction]) -> tuple[Mount, ...]:
    """`search` is preloaded under that name, and `db.query` as a function of `db`.

    Such a name wins over a system's.
    """
    owners: dict[str, dict[str, AnyFunction]] = {}
    for path, function in functions.items():
        parts = str(path).split(".")
        if len(parts) > 2 or not all(map(is_public_name, parts)):
            raise UsageError(f"{path!r} cannot name a function; use `name` or `group.name`")
        if parts[0] in RESERVED or (len(parts) == 2 and parts[0] in functions):
            raise UsageError(f"the name {parts[0]!r} is taken; mount the function under another")
        try:
            inspect.signature(function)
        except (TypeError, ValueError):
            raise UsageError(f"functions[{path!r}] must be a function with a signature") from None
        owners.setdefault("".join(parts[:-1]), {})[parts[-1]] = function
    return tuple(Mount(owner, members) for owner, members in owners.items())


def is_public_name(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name) and not name.startswith("_")
