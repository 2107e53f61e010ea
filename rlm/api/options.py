"""What a live session is made from."""

import builtins
import inspect
import keyword
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rlm.agent.models import Clients, Lender
from rlm.agent.providers import Choice, choose
from rlm.session.calls import Playback
from rlm.settings import Settings
from rlm_kernel.host.process import Launcher, launch_plain
from rlm_kernel.mounts import AnyFunction, Mount
from rlm_kernel.toolbox import TOOLBOX
from rlm_namespace.errors import UsageError
from rlm_subagents.budget import Limits
from rlm_subagents.guest import Children, Queries
from rlm_subagents.link import Link

BUILT_IN = (*TOOLBOX, Mount("", guest=Queries), Mount("rlm", guest=Children))


@dataclass(frozen=True)
class Options:
    """What the user chose. Children inherit it."""

    cwd: Path
    settings: Settings
    mounts: tuple[Mount, ...]
    trust: bool
    playback: Playback | None = None
    lender: Lender | None = None

    def choose(self, model: str | None = None, *, for_child: bool = False) -> Choice:
        settings = self.settings
        if not isinstance(model, str | None):
            raise UsageError(f"a model is named with text, as provider/model, not {model!r}")
        model = model or (settings.subagent_model if for_child else None) or settings.model
        if self.lender:
            return self.lender.choose(model)
        return choose(model, settings.base_url, served=settings.model)


@dataclass(frozen=True)
class Seat:
    """A session's place in its tree."""

    link: Link
    limits: Limits
    depth: int
    clients: Clients
    launch: Launcher = launch_plain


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
