"""What cells find preloaded: our mounts, and the user's own functions."""

import builtins
import inspect
import keyword
from collections.abc import Mapping

from rlm.api.systems.esr import EsrSystem
from rlm.api.systems.goal import GoalSystem
from rlm.api.systems.memory import MemorySystem
from rlm.api.systems.plan import PlanSystem
from rlm_kernel.mounts import AnyFunction, Mount
from rlm_kernel.toolbox import TOOLBOX
from rlm_namespace.errors import UsageError
from rlm_subagents.guest.children import Children
from rlm_subagents.guest.queries import Queries

BUILT_IN = (
    *TOOLBOX,
    Mount("", guest=Queries, featured=("llm_query", "llm_query_batched")),
    Mount("rlm", guest=Children, featured=("run", "answer")),
    *EsrSystem.mounts,
    *MemorySystem.mounts,
    *PlanSystem.mounts,
    *GoalSystem.mounts,
)


def user_mounts(functions: Mapping[str, AnyFunction]) -> tuple[Mount, ...]:
    """`search` is preloaded under that name, and `db.query` as a function of `db`."""
    if not functions:
        return ()
    # Mounts live in `builtins`, so one called `open` would replace it for every library.
    ours = {path.partition(".")[0] for mount in BUILT_IN for path, _, _ in mount.signatures()}
    taken = ours | vars(builtins).keys() | {"display", "get_ipython"}
    owners: dict[str, dict[str, AnyFunction]] = {}
    for path, function in functions.items():
        parts = str(path).split(".")
        if len(parts) > 2 or not all(map(_is_public_name, parts)):
            raise UsageError(f"{path!r} cannot name a function; use `name` or `group.name`")
        if parts[0] in taken or (len(parts) == 2 and parts[0] in functions):
            raise UsageError(f"the name {parts[0]!r} is taken; mount the function under another")
        try:
            inspect.signature(function)
        except (TypeError, ValueError):
            raise UsageError(f"functions[{path!r}] must be a function with a signature") from None
        owners.setdefault("".join(parts[:-1]), {})[parts[-1]] = function
    return tuple(Mount(owner, members) for owner, members in owners.items())


def _is_public_name(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name) and not name.startswith("_")
