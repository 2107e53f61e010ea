"""Builds one live session from its parts, and takes it down again."""

import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import TaskGroup

from rlm._exports import EXPORTS
from rlm.agent.conversation import Conversation
from rlm.agent.events import OnEvent
from rlm.agent.loop import Agent, Stop
from rlm.agent.models import Models
from rlm.agent.news import News
from rlm.agent.prompt import system_prompt
from rlm.agent.providers import Choice
from rlm.api import confinement
from rlm.api.delegation import Delegation
from rlm.api.mounts import BUILT_IN
from rlm.api.options import Options, Seat
from rlm.api.systems.base import System
from rlm.api.systems.esr import EsrSystem
from rlm.api.systems.goal import GoalSystem
from rlm.api.systems.memory import MemorySystem
from rlm.api.systems.plan import PlanSystem
from rlm.session import parcels
from rlm.session.calls import Recorder
from rlm.session.evaluator import Evaluator
from rlm.session.threads import offload
from rlm.session.writer import Writer
from rlm_kernel.host.kernel import Blueprint
from rlm_kernel.mounts import Mount
from rlm_subagents.guest.port import OUTBOX
from rlm_subagents.parcel import Packer


class Live:
    """A session that is open for writing."""

    def __init__(self, store: Writer, options: Options, seat: Seat, tasks: TaskGroup) -> None:
        self.store, self.options, self.seat, self.tasks = store, options, seat, tasks
        self.link = seat.link
        self.talking = anyio.Lock()
        sizes = options.settings.max_output_tokens, options.settings.context_window
        self.models = Models(seat.clients, seat.link, seat.limits, *sizes)
        self.conversation = Conversation(store)
        self.delegation = Delegation(self)
        self.esr, self.memory = EsrSystem(self), MemorySystem(self)
        self.plan, self.goal = PlanSystem(self), GoalSystem(self)
        self.systems: Sequence[System] = self.esr, self.memory, self.plan, self.goal

        mounts = self.mounts = (*BUILT_IN, *self._host_halves(), *options.mounts)
        blueprint = Blueprint(
            cwd=options.cwd,
            chunks=store.root.chunks.folder.resolve(),
            outbox=store.outbox.resolve(),
            hash_seed=store.field("hash_seed"),
            mounts=mounts,
            package=[str(Path(__file__).parents[1])],
            exports=EXPORTS,
            pass_env=options.settings.pass_env,
            environment={"RLM_DEPTH": str(seat.depth)} if seat.depth else {},
            launch=lambda birth: seat.launch(
                confinement.confined(birth, options, store.root, store)
            ),
            python_version=confinement.python_version(options),
        )
        self.evaluator: Evaluator = Evaluator(store, blueprint, tasks)
        self.news = News(self.evaluator, seat.link, mounts, self.briefing)
        self.agent = Agent(
            self.evaluator,
            self.models,
            seat.link,
            self.conversation,
            self.memory.policy,
            self.news,
            self.system_prompt,
        )

    def _host_halves(self) -> Iterator[Mount]:
        store = self.store
        tape = self.options.playback or Recorder(store.database)
        hidden = {
            f"_{name}": function if name == "answer" else tape.wrap(name, function)
            for name, function in self.delegation.functions(store.folder / OUTBOX).items()
        }
        yield Mount("rlm", {"_output": store.output} | hidden)
        for system in self.systems:
            owner, functions = system.name, system.functions().items()
            yield Mount(owner, {f"_{n}": tape.wrap(f"{owner}.{n}", f) for n, f in functions})

    def system_prompt(self) -> str:
        options = self.options
        return system_prompt(self.mounts, options.cwd, sandboxed=bool(options.settings.sandbox))

    async def briefing(self, told: Sequence[str]) -> list[str]:
        return [note for system in self.systems for note in await system.briefing(told)]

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
        packer = self.packer(self.store.outbox)
        await self.evaluator.bind(lambda: packer.send(values, self.store.bind_records))

    def packer(self, outbox: Path) -> Packer:
        inert = self.store.only_data_loads(trust=self.options.trust)
        return Packer(self.store.root.chunks, outbox, inert=inert)

    def read_parcel(self, path: Path) -> parcels.Parcel:
        """One whose values may be loaded. It blocks."""
        return parcels.read(path, None if self.options.trust else self.store.signer)

    def use_model(self, name: str) -> None:
        choice = self.options.choose(name)
        settings = replace(self.options.settings, model=str(choice), base_url=choice.base_url)
        self.options = replace(self.options, settings=settings)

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


@contextlib.asynccontextmanager
async def assemble(store: Writer, options: Options, seat: Seat) -> AsyncIterator[Live]:
    """Owns every task of the session. Leaving it ends the kernel."""
    if seat.depth:
        options = await offload(confinement.remembered, options, store)
    async with anyio.create_task_group() as tasks:
        live = Live(store, options, seat, tasks)
        try:
            yield live
        finally:
            tasks.cancel_scope.cancel()
            with anyio.CancelScope(shield=True):
                await live.evaluator.abort()
                for system in live.systems:
                    await system.close()
