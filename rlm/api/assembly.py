"""Builds a live session from its parts, and takes it down again."""

import builtins
import contextlib
import inspect
import keyword
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import anyio

from rlm._exports import EXPORTS
from rlm.agent.events import OnEvent
from rlm.agent.loop import Agent, Answer
from rlm.agent.models import Models
from rlm.agent.providers import choose
from rlm.session.evaluator import Evaluator
from rlm.session.writer import Writer
from rlm.settings import Settings
from rlm_kernel.host.kernel import Blueprint
from rlm_kernel.mounts import AnyFunction, Mount
from rlm_kernel.toolbox import TOOLBOX
from rlm_namespace.errors import UsageError


@dataclass(frozen=True)
class Options:
    cwd: Path
    settings: Settings
    mounts: tuple[Mount, ...]


class Live:
    """A session that is open for writing."""

    def __init__(self, evaluator: Evaluator, agent: Agent, settings: Settings) -> None:
        self.evaluator = evaluator
        self._agent = agent
        self._settings = settings
        self.talking = anyio.Lock()

    async def ask(self, task: str | None, max_steps: int | None, emit: OnEvent) -> Answer:
        settings = self._settings
        model = choose(settings.model, settings.base_url)
        async with self.talking:
            self.evaluator.warm()
            return await self._agent.ask(task, model, max_steps or settings.max_steps, emit)

    def interrupt(self) -> None:
        self._agent.interrupt()
        self.evaluator.interrupt()

    async def close(self) -> None:
        self._agent.interrupt()
        try:
            await self.evaluator.close()
        finally:
            async with self.talking:  # The agent records how its last cell ended.
                pass


@contextlib.asynccontextmanager
async def assemble(store: Writer, options: Options) -> AsyncIterator[Live]:
    """Owns every task of the session. Leaving it ends the kernel and frees the lock."""
    mounts = (*TOOLBOX, _history_mount(store), *options.mounts)
    blueprint = Blueprint(
        cwd=options.cwd,
        chunks=store.root.chunks.folder,
        outbox=store.outbox,
        hash_seed=store.field("hash_seed"),
        mounts=mounts,
        package=[str(Path(__file__).parents[1])],
        exports=EXPORTS,
        pass_env=options.settings.pass_env,
    )
    with contextlib.closing(store):
        async with anyio.create_task_group() as tasks:
            evaluator, models = Evaluator(store, blueprint, tasks), Models()
            try:
                yield Live(
                    evaluator, Agent(evaluator, models, mounts, options.cwd), options.settings
                )
            finally:
                tasks.cancel_scope.cancel()
                with anyio.CancelScope(shield=True):
                    await evaluator.abort()
                    await models.close()


def _history_mount(store: Writer) -> Mount:
    def output(cell: int) -> str:
        """The full output of an earlier cell, of which you may have seen only a part."""
        return store.output(cell)

    return Mount("rlm", {"output": output})


def user_mounts(functions: Mapping[str, AnyFunction]) -> tuple[Mount, ...]:
    """`search` is preloaded under that name, and `db.query` as a function of `db`."""
    # Mounts live in `builtins`, so one called `open` would replace it for every library.
    ours = {"rlm", "sh", "tools", *vars(builtins)}
    owners: dict[str, dict[str, AnyFunction]] = {}
    for path, function in functions.items():
        parts = str(path).split(".")
        if len(parts) > 2 or not all(map(_is_public_name, parts)):
            raise UsageError(f"{path!r} cannot name a function; use `name` or `group.name`")
        if parts[0] in ours or (len(parts) == 2 and parts[0] in functions):
            raise UsageError(f"the name {parts[0]!r} is taken; mount the function under another")
        try:
            inspect.signature(function)
        except (TypeError, ValueError):
            raise UsageError(f"functions[{path!r}] must be a function with a signature") from None
        owners.setdefault("".join(parts[:-1]), {})[parts[-1]] = function
    return tuple(Mount(owner, members) for owner, members in owners.items())


def _is_public_name(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name) and not name.startswith("_")
