"""Commands of the state graph and entity memory."""

from rlm.api.systems.esr import EsrSystem
from rlm.hosts import esr_views
from rlm.hosts.commands.table import Desk, Rest, command
from rlm_esr.drawing import Drawing

_SHOWN = 500


def _esr(desk: Desk) -> EsrSystem:
    return desk.core.live.esr


@command("esr")
async def _show(desk: Desk, entity: Rest = Rest("")) -> str:  # noqa: B008
    """Show the state graph, or an entity's neighbours."""
    snapshot = await _esr(desk).call("snapshot", entity_id=entity or None, limit=_SHOWN)
    return esr_views.folded(Drawing(snapshot).tree(), desk.width)


@command("esr-clear")
async def _clear(desk: Desk) -> str:
    """Empty the state graph."""
    if not await desk.user.confirm(esr_views.CLEAR_QUESTION):
        return "Nothing changed."
    await _esr(desk).call("clear")
    return esr_views.CLEARED


@command("esr-mem")
async def _notes(desk: Desk, query: Rest = Rest("")) -> str:  # noqa: B008
    """Sum up the notes on entities, or search them."""
    esr = _esr(desk)
    if query:
        return esr_views.notes(await esr.call("memory.recall", query=query), desk.width)
    return esr_views.overview(await esr.call("notes_overview"), await esr.provider(), desk.width)
