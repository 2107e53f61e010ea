"""`rlm` with no command."""

import os
import sys
from typing import Annotated, Any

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
    resume: Annotated[bool, typer.Option("-r", "--resume", help="Pick a session.")] = False,
    trust: flags.Trust = False,
) -> None:
    """A one-tool agent on a Python kernel whose variables survive crashes, restarts and time.

    With no command, it opens a conversation, and `rlm "fix the bug"` begins one with that task.
    `rlm -p TASK` is short for `rlm run TASK`, and `rlm --verbose COMMAND` prints the log.
    """
    if invocation.invoked_subcommand:
        return
    if invocation.args and invocation.args[0] in invocation.obj:
        raise UsageError(f"flags go after the command, as in rlm {invocation.args[0]} -s NAME")
    if os.environ.get("TERM") == "dumb" and sys.stdout.isatty():
        raise UsageError('this terminal cannot move its cursor (TERM=dumb); use rlm run "TASK"')
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise UsageError('this is no terminal; use rlm run "TASK", or see rlm --help')
    import anyio

    name = flags.named(session, latest)
    if resume and name is None and (name := anyio.run(_picked)) is None:
        return
    if anyio.run(_converse, name, " ".join(invocation.args).strip(), given | {"trust": trust}):
        raise typer.Exit(flags.Exit.INTERRUPTED)


async def _picked() -> str | None:
    from rlm.hosts.terminal.commands import session_choices
    from rlm.hosts.terminal.picker import pick
    from rlm.session.catalog import conversations

    project.search_upward()
    found = conversations(flags.state_root())
    return None if (at := await pick("Resume:", session_choices(found))) is None else found[at].name


async def _converse(name: str | None, task: str, given: dict[str, Any]) -> bool:
    """Returns whether a signal or a closed terminal ended it."""
    import anyio

    from rlm import signals
    from rlm.hosts.terminal.app import Terminal
    from rlm.runtime.hosting import open_in_host
    from rlm.session import catalog
    from rlm.session.root import StateRoot

    StateRoot.host = "rlm's terminal"
    chosen = catalog.fresh_name() if name is None else name
    tree = await open_in_host(chosen, cwd=project.folder(), **given)
    terminal = Terminal(tree, given, is_named=name is not None)
    # Open until the session has closed, so that a second signal cannot cut the save short.
    with anyio.open_signal_receiver(*signals.ending()) as received:
        try:
            stopped = await terminal.run(received, task)
        finally:
            is_kept = await terminal.close()
    if is_kept:
        display.say(f"Come back with: {project.command('-s', terminal.tree.name)}")
    return stopped
