"""Builds one live session from its parts, and takes it down again."""

import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import TaskGroup

from rlm._exports import EXPORTS
from rlm.agent.events import OnEvent
from rlm.agent.loop import Agent, Stop
from rlm.agent.models import Models
from rlm.agent.providers import Choice
from rlm.api.delegation import Delegation
from rlm.api.options import BUILT_IN, Options, Seat
from rlm.session.calls import Recorder
from rlm.session.evaluator import Evaluator
from rlm.session.writer import Writer
from rlm_kernel.host.kernel import Blueprint
from rlm_kernel.mounts import Mount
from rlm_namespace.records import Group
from rlm_subagents.guest import OUTBOX
from rlm_subagents.parcel import Packer


class Live:
    """A session that is open for writing."""

    def __init__(self, store: Writer, options: Options, seat: Seat, tasks: TaskGroup) -> None:
        self.options = options
        self.link = seat.link
        self.talking = anyio.Lock()
        self.models = Models(
            seat.clients, seat.link, seat.limits, options.settings.max_output_tokens
        )
        self.delegation = Delegation(
            store, options, seat, self.models, lambda text: self.evaluator.progress(text)
        )

        tape = options.playback or Recorder(store.database)
        hidden = {
            f"_{name}": function if name == "answer" else tape.wrap(name, function)
            for name, function in self.delegation.functions(store.folder / OUTBOX).items()
        }
        ours = Mount("rlm", {"_output": store.output} | hidden)
        mounts = self.mounts = (*BUILT_IN, ours, *options.mounts)
        blueprint = Blueprint(
            cwd=options.cwd,
            chunks=store.root.chunks.folder,
            outbox=store.outbox,
            hash_seed=store.field("hash_seed"),
            mounts=mounts,
            package=[str(Path(__file__).parents[1])],
            exports=EXPORTS,
            pass_env=options.settings.pass_env,
            environment={"RLM_DEPTH": str(seat.depth)} if seat.depth else {},
            launch=seat.launch,
        )
        self.evaluator: Evaluator = Evaluator(store, blueprint, tasks)
        self.agent = Agent(self.evaluator, self.models, seat.link, mounts, options.cwd)

    async def ask(
        self,
        task: str | None,
        notes: Sequence[str],
        model: Choice,
        steps: int | None,
        emit: OnEvent,
    ) -> Stop:
        """Hold `talking`."""
        stop = await self.agent.ask(
            task, notes, model, steps or self.options.settings.max_steps, emit
        )
        if stop.status == "cancelled" and (reason := (await self.link("budget"))["ran_out"]):
            return Stop("out_of_budget", reason)
        return stop

    async def bind(self, values: Mapping[str, Any]) -> None:
        store = self.evaluator.store
        await self.evaluator.bind(
            lambda: Packer(store.root.chunks, store.outbox).send(values, _groups)
        )

    def use_model(self, name: str) -> None:
        choice = self.options.choose(name)
        settings = replace(self.options.settings, model=str(choice), base_url=choice.base_url)
        self.options = self.delegation.options = replace(self.options, settings=settings)

    def interrupt(self) -> None:
        self.agent.interrupt()
        self.evaluator.interrupt()

    async def close(self) -> None:
        self.agent.interrupt()
        try:
            await self.evaluator.close()
        finally:
            async with self.talking:  # The agent records how its last cell ended.
                pass


def _groups(records: Sequence[bytes]) -> list[Group]:
    return list(map(Group.unpack, records))


@contextlib.asynccontextmanager
async def assemble(store: Writer, options: Options, seat: Seat) -> AsyncIterator[Live]:
    """Owns every task of the session. Leaving it ends the kernel."""
    async with anyio.create_task_group() as tasks:
        live = Live(store, options, seat, tasks)
        try:
            yield live
        finally:
            tasks.cancel_scope.cancel()
            with anyio.CancelScope(shield=True):
                await live.evaluator.abort()
