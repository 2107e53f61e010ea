"""Commands of the state graph and entity memory."""

from rlm.esr import views
from rlm.esr.service import GraphService
from rlm.plugin import Host, Rest, command
from rlm_esr.drawing import Drawing

_SHOWN = 500


@command("esr")
async def show(host: Host, entity: Rest = Rest("")) -> str:  # noqa: B008
    """Show the state graph, or an entity's neighbours."""
    snapshot = await host.service(GraphService).call(
        "snapshot", entity_id=entity or None, limit=_SHOWN
    )
    return views.folded(Drawing(snapshot).tree(), host.ui.width)


@command("esr-clear")
async def clear(host: Host) -> str:
    """Empty the state graph."""
    if not await host.ui.confirm(views.CLEAR_QUESTION):
        return "Nothing changed."
    await host.service(GraphService).call("clear")
    return views.CLEARED


@command("esr-mem")
async def notes(host: Host, query: Rest = Rest("")) -> str:  # noqa: B008
    """Sum up the notes on entities, or search them."""
    esr = host.service(GraphService)
    if query:
        return views.notes(await esr.call("memory.recall", query=query), host.ui.width)
    return views.overview(await esr.call("notes_overview"), await esr.provider(), host.ui.width)
