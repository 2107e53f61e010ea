"""`rlm` with no command."""

import sys
from typing import Any

import typer

from rlm.hosts.cli import display
from rlm.hosts.cli import options as flags
from rlm_namespace.errors import UsageError


def terminal(
    invocation: typer.Context,
    session: flags.Name = None,
    latest: flags.Continue = False,
    model: flags.Model = None,
    base_url: flags.BaseUrl = None,
    context_window: flags.ContextWindow = None,
    max_cost: flags.MaxCost = None,
    max_tokens: flags.MaxTokens = None,
    max_time: flags.MaxTime = None,
    concurrency: flags.Concurrency = None,
    cluster: flags.Cluster = None,
    pass_env: flags.PassEnv = None,
    trust: flags.Trust = False,
) -> None:
    """A one-tool agent on a Python kernel whose variables survive crashes, restarts and time.

    With no command, it opens a conversation. `rlm -p TASK` is short for `rlm run TASK`.
    """
    given = flags.settings(locals())
    if command := invocation.invoked_subcommand:
        if any(invocation.params.values()):
            raise UsageError(f"flags go after the command, as in rlm {command} -s NAME")
        return
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise UsageError('this is no terminal; use rlm run "TASK", or see rlm --help')
    import anyio

    anyio.run(_converse, flags.named(session, latest), trust, given)


async def _converse(name: str | None, trust: bool, settings: dict[str, Any]) -> None:
    from rlm.api.asynchronous import AsyncSession
    from rlm.hosts.terminal.app import Terminal
    from rlm.session import catalog, upkeep

    chosen = catalog.fresh_name() if name is None else name
    terminal = Terminal(await AsyncSession.open(chosen, trust=trust, **settings))
    try:
        await terminal.run()
        store = terminal.session._store
        used = store.cells.highest or store.transcript.head or terminal.session.name != chosen
    finally:
        await terminal.session.close()
    if name is None and not used:
        upkeep.remove(store.root, chosen)
    else:
        display.say(f"Come back with: rlm -s {terminal.session.name}")
