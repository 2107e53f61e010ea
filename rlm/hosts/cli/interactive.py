"""`rlm` with no command."""

import sys
from typing import Any

import typer

from rlm.commandline import display, flags, project
from rlm.commandline.settings import ALL, Given, taking
from rlm_namespace.errors import UsageError


@taking(ALL)
def terminal(
    given: Given,
    invocation: typer.Context,
    session: flags.Name = None,
    latest: flags.Continue = False,
    trust: flags.Trust = False,
) -> None:
    """A one-tool agent on a Python kernel whose variables survive crashes, restarts and time.

    With no command, it opens a conversation. `rlm -p TASK` is short for `rlm run TASK`, and
    `rlm --verbose COMMAND` prints the log.
    """
    if command := invocation.invoked_subcommand:
        if any(invocation.params.values()) or False in given.values():
            raise UsageError(f"flags go after the command, as in rlm {command} -s NAME")
        return
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise UsageError('this is no terminal; use rlm run "TASK", or see rlm --help')
    import anyio

    if anyio.run(_converse, flags.named(session, latest), trust, given):
        raise typer.Exit(flags.Exit.INTERRUPTED)


async def _converse(name: str | None, trust: bool, settings: dict[str, Any]) -> bool:
    """Returns whether a signal or a closed terminal ended it."""
    import anyio

    from rlm import signals
    from rlm.hosts.terminal.app import Terminal
    from rlm.runtime.hosting import open_in_host
    from rlm.session import catalog, upkeep

    chosen = catalog.fresh_name() if name is None else name
    terminal = Terminal(await open_in_host(chosen, cwd=project.folder(), trust=trust, **settings))
    # Open until the session has closed, so that a second signal cannot cut the save short.
    with anyio.open_signal_receiver(*signals.ending()) as received:
        try:
            stopped = await terminal.run(received)
            store = terminal.tree.store
            used = store.cells.highest or store.transcript.head or terminal.tree.name != chosen
        finally:
            await terminal.tree.close()
    if name is None and not used:
        upkeep.remove(store.root, chosen)
    else:
        display.say(f"Come back with: {project.command('-s', terminal.tree.name)}")
    return stopped
