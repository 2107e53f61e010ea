"""Runs a child's session, in the root's process or on a worker of a cluster."""

import contextlib
import dataclasses
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path

import anyio

from rlm.agent.events import ignore
from rlm.api import stored_settings
from rlm.api.assembly import Live, assemble
from rlm.api.options import Options, Seat
from rlm.session import parcels
from rlm.session.root import StateRoot
from rlm.session.threads import offload
from rlm.session.writer import Writer
from rlm_kernel.host.process import Launcher
from rlm_subagents import frames
from rlm_subagents.errors import BudgetError, ChildError
from rlm_subagents.link import Ending, Job


async def run_child(
    job: Job, seat: Seat, options: Options, open_store: Callable[[str], Writer]
) -> Ending:
    """Cancelling this stops the child as Ctrl-C would, so that its last cell is saved."""
    working, outcome = anyio.CancelScope(), list[Ending | Exception]()
    options = dataclasses.replace(options, cwd=Path(job.cwd), started_in=options.workspace)
    if variables := options.environment_of(job.id):
        seat = dataclasses.replace(seat, launch=_with_variables(seat.launch, variables))

    async def live_and_close() -> None:
        with contextlib.closing(await offload(open_store, job.id)) as store:
            async with assemble(store, options, seat) as live:
                with working:
                    await _noting(outcome, partial(_work, live, job))
                await _noting(outcome, live.close)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(_relay_cancellation, working)
        with anyio.CancelScope(shield=True):
            await _noting(outcome, live_and_close)
        tasks.cancel_scope.cancel()
    await anyio.lowlevel.checkpoint()
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


def _with_variables(launch: Launcher, variables: Mapping[str, str]) -> Launcher:
    return lambda birth: launch(
        dataclasses.replace(birth, environment={**birth.environment, **variables})
    )


async def _noting(
    outcome: list[Ending | Exception], work: Callable[[], Awaitable[Ending | None]]
) -> None:
    """Raised inside a task group, an error would come out wrapped."""
    try:
        if ending := await work():
            outcome.append(ending)
    except Exception as error:
        outcome.append(error)


async def _relay_cancellation(scope: anyio.CancelScope) -> None:
    try:
        await anyio.sleep_forever()
    finally:
        scope.cancel()


async def _work(live: Live, job: Job) -> Ending:
    await live.link("started")
    store = live.store
    if (inputs := store.folder / parcels.INPUTS).exists():
        await live.evaluator.bind(lambda: store.bind_records(live.read_parcel(inputs).records))
        with store.root.chunks.lock():  # `gc` may be reading it.
            inputs.unlink()
    begun = bool(store.transcript.first_task())
    task = None if begun else (store.folder / frames.TASK).read_bytes().decode()
    model = live.options.choose(job.model)
    settings = live.options.settings
    addresses = {**settings.addresses, model.provider: model.address}
    own = dataclasses.replace(settings, model=job.model, base_url=None, addresses=addresses)
    # Whoever opens the child's session later goes on with the child's model.
    stored_settings.keep_models(dataclasses.replace(live.options, settings=own), store, model)
    stop = await live.ask(task, (), model, None, ignore)
    if stop.status != "completed":
        raise (BudgetError if stop.status == "out_of_budget" else ChildError)(stop.text)
    if stop.parcel is None:
        return Ending(stop.text)
    return Ending((await offload(parcels.read, stop.parcel, None)).text, stop.parcel.name)


def store_opener(
    root: StateRoot, trust: bool, hash_seed: int, *, shared_disk: bool = False
) -> Callable[[str], Writer]:
    """Children take their root's hash seed, so that one warm template serves them all."""
    return partial(Writer, root, trust=trust, hash_seed=hash_seed, shared_disk=shared_disk)
