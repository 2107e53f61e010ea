"""The session that a user opens is the root of a tree: it holds the budget and the registry."""

import contextlib
import math
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import cached_property, partial

import anyio

from rlm.agent.clients import Clients
from rlm.api.assembly import Live, assemble
from rlm.api.children import run_child, store_opener
from rlm.api.delegation import ledger_of
from rlm.api.mounts import BUILT_IN
from rlm.api.options import Options, Seat
from rlm.session import upkeep
from rlm.session.visits import answer_knocks
from rlm.session.writer import Writer
from rlm_kernel.host.process import Launcher, kernel_environment, launch_plain
from rlm_kernel.host.template import Template
from rlm_subagents.budget import Budget, Limits
from rlm_subagents.link import Ending, Job, Link, Runner
from rlm_subagents.member import Member
from rlm_subagents.registry import Home, Registry


@dataclass(frozen=True)
class Tree:
    live: Live
    member: Member
    registry: Registry
    budget: Budget

    async def close(self) -> None:
        try:
            await self.live.close()
        finally:
            await self.registry.close()


@contextlib.asynccontextmanager
async def grow(
    store: Writer, options: Options, clients: Clients | None = None
) -> AsyncIterator[Tree]:
    settings = options.settings
    caps = settings.max_tokens, settings.max_cost, settings.max_time
    limits = Limits(*(math.inf if cap is None else cap for cap in caps))
    async with contextlib.AsyncExitStack() as resources:
        resources.callback(store.close)
        ledger, clients = ledger_of(store), clients or Clients(options.lender)
        resources.push_async_callback(clients.aclose)
        runner: Runner = _Local(store, options, clients, resources)
        if settings.cluster:
            from rlm.api.remote import cluster_runner

            runner = await cluster_runner(store, options, resources)
        budget = Budget(
            limits, ledger.spent, ledger.record_spend, stops_tasks=not settings.capped_by_user
        )
        async with anyio.create_task_group() as tasks:
            home = Home(
                name=store.name,
                budget=budget,
                folder=store.root.folder,
                remove=partial(upkeep.remove, store.root),
                runner=runner,
                link=lambda id, share: Member.of_child(id, share, registry),
                concurrency=settings.concurrency,
            )
            registry: Registry = Registry(home, tasks)
            member = Member(store.name, budget, registry, root=True)
            seat = Seat(member, limits, _inherited_depth(), clients, launch_plain)
            async with assemble(store, options, seat) as live:
                tasks.start_soon(_stop_on_time, limits.seconds, live, registry)
                tasks.start_soon(answer_knocks, live.evaluator, tasks)
                yield Tree(live, member, registry, budget)
            tasks.cancel_scope.cancel()


def _inherited_depth() -> int:
    """A child's cell may run `rlm` itself, which must not begin the count again."""
    depth = os.environ.get("RLM_DEPTH", "")
    return int(depth) if depth.isdecimal() else 0


async def _stop_on_time(seconds: float, live: Live, registry: Registry) -> None:
    await anyio.sleep(seconds + 0.001)
    live.interrupt()
    await registry.stop_for_budget()


class _Local:
    """Runs children in this process, with kernels forked from one template."""

    def __init__(
        self,
        store: Writer,
        options: Options,
        clients: Clients,
        resources: contextlib.AsyncExitStack,
    ) -> None:
        self._options = options
        self._clients = clients
        self._seed = store.field("hash_seed")
        self._open = store_opener(store.root, options.trust, self._seed)
        self._resources = resources

    @cached_property
    def _launch(self) -> Launcher:
        settings = self._options.settings
        if settings.sandbox or settings.python:  # Their kernels cannot be forked from ours.
            return launch_plain
        environment = kernel_environment(()) | {"PYTHONHASHSEED": str(self._seed)}
        template = Template(environment, [mount.guest.__module__ for mount in BUILT_IN])
        self._resources.callback(template.close)
        return template

    async def __call__(self, job: Job, link: Link) -> Ending:
        seat = Seat(link, job.limits, job.depth, self._clients, self._launch)
        return await run_child(job, seat, self._options, self._open)
