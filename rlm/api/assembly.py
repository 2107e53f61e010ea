"""Builds one live session from its parts, and takes it down again."""

import contextlib
import logging
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import TaskGroup

from rlm._exports import EXPORTS
from rlm.agent import project, prompt
from rlm.agent.conversation import Conversation
from rlm.agent.events import OnEvent
from rlm.agent.loop import Agent, Stop
from rlm.agent.models import Models
from rlm.agent.news import News
from rlm.agent.providers import Choice
from rlm.api import confinement, environment, stored_settings
from rlm.api.delegation import Delegation
from rlm.api.kin import Kin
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
from rlm_namespace.errors import RLMError, StoreError
from rlm_subagents.guest.port import OUTBOX
from rlm_subagents.parcel import Packer

_log = logging.getLogger(__name__)
_DELEGATION = ("run", "wait", "list_subagents", "delete_subagent")


class Live:
    """A session that is open for writing."""

    def __init__(self, store: Writer, options: Options, seat: Seat, tasks: TaskGroup) -> None:
        self.store, self.options, self.seat, self.tasks = store, options, seat, tasks
        self.link = seat.link
        self.talking = anyio.Lock()
        self._kept: set[Choice] = set()
        sizes = options.settings.max_output_tokens, options.settings.context_window
        self.models = Models(seat.clients, seat.link, seat.limits, *sizes)
        self.conversation = Conversation(store)
        self.kin = Kin(store)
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
                confinement.confined(birth, self.options, store.root, store)
            ),
            prepare=self._prepare_launch,
            python_version=lambda: confinement.python_version(self.options),
        )
        self.evaluator: Evaluator = Evaluator(store, blueprint, tasks)
        self.prompt = prompt.Prompt(
            BUILT_IN, options.mounts, self._unusable(), self._about_the_project, self._instructions
        )
        self.news = News(self.evaluator, seat.link, self.prompt, self.briefing)
        protocol = options.settings.protocol
        self.agent = Agent(
            self.evaluator,
            self.models,
            seat.link,
            self.conversation,
            self.memory.policy,
            self.news,
            self.prompt,
            None if protocol == "auto" else protocol,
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

    async def _prepare_launch(self) -> None:
        before = self.options
        options = await offload(confinement.prepared, before)
        try:
            await offload(environment.keep, options, self.store)
        except StoreError as error:  # The cell may be the one that makes room on the disk.
            _log.warning("the session's interpreter is not stored: %s", error)
        if options.settings.sandbox:
            await offload(self.store.begin_showing_chunks)
        fell_back = options.settings.python != before.settings.python
        if options.python_note and (fell_back or not self.seat.depth):
            self.evaluator.add_notice(options.python_note)
        settings = replace(self.options.settings, python=options.settings.python)
        self.options = replace(
            self.options, settings=settings, python_is_found=False, python_note=""
        )

    def _unusable(self) -> set[str]:
        settings, depth, names = self.options.settings, self.seat.depth, set[str]()
        if depth:
            names |= {"plan", "goal"}
        elif self.options.lender:  # It ends a turn of our own loop, which that host does not run.
            names.add("rlm.answer")
        if depth >= settings.max_depth:
            names |= {"rlm_query", "rlm_query_batched", *(f"rlm.{one}" for one in _DELEGATION)}
        if settings.sandbox and not settings.allow_network:
            names.add("rlm.require")
        return names

    def _instructions(self) -> list[str]:
        return list(project.instructions(self.options.cwd, self.options.links))

    async def _about_the_project(self) -> str:
        options = self.options
        sandboxed = bool(options.settings.sandbox)

        def read() -> list[str]:
            python = confinement.python_version(options), environment.package_folders(options)
            return [*self._instructions(), *project.surroundings(options.cwd, *python)]

        own = "\n".join(prompt.function_lines(options.mounts))
        parts = [f"These are preloaded too:\n{own}\n"] if own else []
        parts += await offload(read)
        if sandboxed:
            offline = "" if options.settings.allow_network else ", with no network"
            parts.append(f"Cells run in a sandbox{offline}, and can write only here and in /tmp.")
            parts.append("The user's .git is read-only: you can look, but not stage or commit.")
        return "\n".join([*parts, *await self._about_the_sub_model(), *await self.esr.facts()])

    async def _about_the_sub_model(self) -> list[str]:
        try:
            choice = self.options.choose(for_child=True)
            window = await self.models.window(choice)
        except RLMError as error:  # The first query will say so.
            _log.info("the prompt names no sub-model: %s", error)
            return []
        size = f", whose window is {window:,} tokens" if window else ""
        return [f"llm_query asks {choice}{size}."]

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

    def choose(self, model: str | None = None, *, for_child: bool = False) -> Choice:
        """A model that is about to be called. From now on the session is held to its address."""
        choice = self.options.choose(model, for_child=for_child)
        if choice not in self._kept:
            try:
                stored_settings.keep_models(self.options, self.store, choice)
                self._kept.add(choice)
            except StoreError as error:  # The answer may be what makes room on the disk.
                _log.warning("the session's model is not stored: %s", error)
        return choice

    def use_model(self, name: str) -> None:
        """As if it had been given as a flag."""
        choice, old = self.options.choose(name), self.options
        addresses = {**old.settings.addresses, choice.provider: choice.address}
        try:
            left = old.choose()
            addresses.setdefault(left.provider, left.address)
        except RLMError as error:
            _log.debug("there was no model before %s: %s", name, error)
        window = old.settings.context_window if old.settings.model == str(choice) else None
        settings = replace(
            old.settings,
            model=str(choice),
            base_url=choice.base_url if choice.takes_our_key else None,
            addresses=addresses,
            context_window=window,
        )
        given = {k: v for k, v in old.given.items() if k not in ("base_url", "context_window")}
        self.options = replace(old, settings=settings, given=given | {"model": str(choice)})
        self.models.given_window = window
        stored_settings.keep_flags(self.options, self.store)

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
