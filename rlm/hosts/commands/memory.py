"""Commands of observational memory. `rlm memory` calls the public functions too."""

from rlm.api.systems.memory import MemorySystem
from rlm.hosts import memory_views
from rlm.hosts.commands.table import Desk, Rest, command
from rlm.memory import reports


async def compact(memory: MemorySystem) -> str:
    return memory_views.change(await memory.report(), await memory.compact())


async def observe(memory: MemorySystem) -> str:
    return memory_views.change(await memory.report(), await memory.observe())


async def reflect(memory: MemorySystem, guidance: str) -> str:
    return memory_views.change(await memory.report(), await memory.reflect(guidance or None))


async def switch(memory: MemorySystem, *, on: bool) -> str:
    await memory.switch(on)
    return "Observation is " + ("on." if on else "off. Compaction will write a plain summary.")


def _memory(desk: Desk) -> MemorySystem:
    return desk.core.live.memory


@command("compact", changes_session=True)
async def _compact(desk: Desk) -> str:
    """Replace all but the recent messages with observations."""
    return await compact(_memory(desk))


@command("om-compact", changes_session=True)
async def _om_compact(desk: Desk) -> str:
    """The same as /compact."""
    return await compact(_memory(desk))


@command("om-observe", changes_session=True)
async def _observe(desk: Desk) -> str:
    """Observe every pending message now."""
    return await observe(_memory(desk))


@command("om-reflect", changes_session=True)
async def _reflect(desk: Desk, guidance: Rest = Rest("")) -> str:  # noqa: B008
    """Condense the observations now."""
    return await reflect(_memory(desk), guidance)


@command("om-status")
async def _status(desk: Desk) -> str:
    """Show memory's token counts and latest passes."""
    return memory_views.status(await _memory(desk).report(), desk.width)


@command("om-memory")
async def _panel(desk: Desk) -> str:
    """Inspect the observations."""
    memory = _memory(desk)
    provider = await memory.live.esr.provider()

    def tabs(width: int | None) -> dict[str, str]:
        view = memory.policy.view()
        found = reports.status(memory.store, view, provider)
        return memory_views.tabs(memory.store, view.log.observations, found, width)

    return "" if await desk.user.browse(tabs) else memory_views.flattened(tabs(desk.width))


@command("om-enable")
async def _enable(desk: Desk) -> str:
    """Switch observation on for this session."""
    return await switch(_memory(desk), on=True)


@command("om-disable")
async def _disable(desk: Desk) -> str:
    """Switch observation off for this session."""
    return await switch(_memory(desk), on=False)
