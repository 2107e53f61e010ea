"""`rlm memory`."""

import contextlib
import sys
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from rlm.hosts.cli import display, notes, project
from rlm.hosts.cli import options as flags
from rlm.hosts.cli.settings import MODEL, Given, taking
from rlm.hosts.text import inert, one_line

if TYPE_CHECKING:
    from rlm.api.systems.memory import MemorySystem
    from rlm.memory.records import MemoryStatus
    from rlm.memory.store import Store
    from rlm.memory.view import View

Limit = Annotated[int, Option(metavar="N", help="Show at most this many.")]


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="Observations, raw history and notes.", no_args_is_help=True)
    for command in (status, panel, observe, reflect, compact, enable, disable, search, raw, export):
        group.command()(command)
    group.command("memory", hidden=True)(panel)  # As /om-memory is spelt.
    notes.register(group)
    app.add_typer(group, name="memory")


@contextlib.contextmanager
def _stored(session: str | None) -> Iterator["Store"]:
    from rlm.memory.store import Store

    with flags.reading(flags.looked_at(session)) as reader:
        yield Store(reader)


def _state(store: "Store") -> "tuple[View, MemoryStatus]":
    from rlm.memory import reports
    from rlm.memory.settings import MemorySettings
    from rlm.settings import config_table
    from rlm_esr import providers

    # Looking runs no program that the project's config names.
    table = config_table(store.session.root.path, {}, trust=False, cwd=project.folder())
    settings = table.below("memory").read(MemorySettings)
    view = reports.stored_view(store, settings)
    choice = providers.choose(settings.provider)
    return view, reports.status(store, view, (choice.name, choice.why))


def status(
    session: flags.Name = None, latest: flags.Continue = False, json: flags.Json = False
) -> None:
    """Show token counts, thresholds and the latest passes."""
    from rlm.hosts import memory_views

    with _stored(session) as store:
        _, found = _state(store)
    if json:
        display.print_json(asdict(found))
    else:
        print(memory_views.status(found, display.width()))


def panel(session: flags.Name = None, latest: flags.Continue = False) -> None:
    """Inspect the observations, in three tabs."""
    import anyio

    from rlm.hosts import memory_views
    from rlm.hosts.terminal.panel import browse

    with _stored(session) as store:

        def tabs(width: int | None) -> dict[str, str]:
            view, found = _state(store)
            return memory_views.tabs(store, view.log.observations, found, width)

        if sys.stdin.isatty() and sys.stdout.isatty():
            anyio.run(browse, tabs)
        else:
            print(memory_views.flattened(tabs(None)))


def _change(
    session: str | None,
    latest: bool,
    work: "Callable[[MemorySystem], Awaitable[str]]",
    **options: Any,
) -> None:
    from rlm.api.core import core_of

    name = flags.changed(session, latest)
    flags.print_change(
        name, lambda opened: work(core_of(opened).live.memory), create=False, **options
    )


@taking(MODEL)
def observe(
    given: Given,
    session: flags.Name = None,
    latest: flags.Continue = False,
    trust: flags.Trust = False,
) -> None:
    """Observe every pending message now."""
    from rlm.hosts.commands import memory as shared

    _change(session, latest, shared.observe, trust=trust, **given)


@taking(MODEL)
def reflect(
    given: Given,
    guidance: Annotated[str, Argument(help="What to favour.", show_default=False)] = "",
    session: flags.Name = None,
    latest: flags.Continue = False,
    trust: flags.Trust = False,
) -> None:
    """Condense the observations now."""
    from rlm.hosts.commands import memory as shared

    _change(session, latest, lambda memory: shared.reflect(memory, guidance), trust=trust, **given)


@taking(MODEL)
def compact(
    given: Given,
    session: flags.Name = None,
    latest: flags.Continue = False,
    trust: flags.Trust = False,
) -> None:
    """Replace all but the recent messages with observations."""
    from rlm.hosts.commands import memory as shared

    _change(session, latest, shared.compact, trust=trust, **given)


def enable(
    session: flags.Name = None, latest: flags.Continue = False, trust: flags.Trust = False
) -> None:
    """Switch observation on for a session."""
    from rlm.hosts.commands import memory as shared

    _change(session, latest, lambda memory: shared.switch(memory, on=True), trust=trust)


def disable(
    session: flags.Name = None, latest: flags.Continue = False, trust: flags.Trust = False
) -> None:
    """Switch observation off for a session."""
    from rlm.hosts.commands import memory as shared

    _change(session, latest, lambda memory: shared.switch(memory, on=False), trust=trust)


def search(
    query: str,
    session: flags.Name = None,
    latest: flags.Continue = False,
    everywhere: Annotated[bool, Option("--all", help="Search every session.")] = False,
    regex: Annotated[bool, Option("--regex", help="The query is a pattern.")] = False,
    limit: Limit = 10,
    json: flags.Json = False,
) -> None:
    """Find messages and observations that hold all these words."""
    from rlm.memory.search import Search

    project.search_upward()

    def each() -> Iterator["Store"]:
        for name in flags.state_root().names() if everywhere else [session]:
            with _stored(name) as store:
                yield store

    hits = Search(query, limit, regex, None, None).run(each())
    if json:
        display.print_json(hits)
        return
    if not hits:
        display.say("Nothing was found.")
    for hit in hits:
        where = f"{hit.session} " if everywhere else ""
        print(one_line(f"{where}[{hit.id}] {hit.role}: {hit.snippet}", display.width() or 400))


def raw(
    cursor: Annotated[str | None, Argument(help="A message's id, or FIRST:LAST.")] = None,
    session: flags.Name = None,
    latest: flags.Continue = False,
    page: Annotated[int, Option(metavar="N", help="Negative pages go back.")] = 1,
    limit: Limit = 20,
    json: flags.Json = False,
) -> None:
    """Print original messages, whole."""
    from rlm.memory import recall

    with _stored(session) as store:
        found = recall.page(store.session.transcript, cursor, page, limit, "high", None, None)
    if json:
        display.print_json(found)
        return
    for message in found.messages:
        print(inert(f"[{message.id}] {message.role}, {message.time}\n{message.text}\n"))
    if found.has_next:
        display.say(f"[more follows on page {page + 1 or 1}]")


def export(
    path: Path,
    session: flags.Name = None,
    latest: flags.Continue = False,
    force: flags.Force = False,
) -> None:
    """Write the observations, their originals and their ranges as JSON."""
    from rlm.memory import reports
    from rlm.memory.guest import write_export

    with _stored(session) as store:
        write_export(path, reports.export(store), force=force)
