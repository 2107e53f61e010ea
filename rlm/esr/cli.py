"""`rlm esr`."""

import contextlib
import enum
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from rlm.commandline import display
from rlm.commandline.flags import Exit, Force, Json, state_root
from rlm.commandline.project import folder, search_upward
from rlm.esr import views
from rlm.text import inert, table
from rlm_namespace.errors import UsageError

if TYPE_CHECKING:
    from rlm.esr.project import Project
    from rlm_esr import Graph
    from rlm_esr.backend import Backend

File = Annotated[Path, Argument(metavar="FILE")]


class Format(enum.StrEnum):
    TREE = "tree"
    MERMAID = "mermaid"
    JSON = "json"
    SVG = "svg"
    CONTEXT = "context"


def _project() -> "Project":
    from rlm.esr.project import Project
    from rlm.settings import Settings, config_table

    root = state_root()
    # The settings that need trust, such as a server's address, are not used here.
    table = config_table(root.path, {}, trust=False, cwd=folder())
    return Project.of(
        root, folder(), Settings(tables={n: table.below(n) for n in ("esr", "memory")})
    )


@contextlib.contextmanager
def opened(
    *, writing: bool = False, inherit: bool = True, deletes: bool = False
) -> Iterator["Graph"]:
    """Looking makes no state folder where there is nothing to look at."""
    from rlm_esr import Graph

    if not (writing or deletes):
        search_upward()
    project = _project()
    if writing or project.has_state():
        graph = project.open("user", "cli", inherit=inherit)
    else:
        graph = Graph(provider=project.provider)
    with graph:
        yield graph


def backend(graph: "Graph") -> "Backend":
    from rlm_esr.graph import backend_of

    return backend_of(graph)


def show(
    entity: Annotated[str | None, Argument(help="Only this entity and its neighbours.")] = None,
    depth: Annotated[int, Option(min=0, metavar="N", help="How far from the entity.")] = 1,
    format: Annotated[Format, Option("--format", help="`context` is what a model sees.")] = (
        Format.TREE
    ),
    json: Json = False,
) -> None:
    """Print the graph."""
    from rlm_esr.drawing import Drawing

    with opened() as graph:
        if json or format == Format.JSON:
            display.print_json(backend(graph).snapshot(entity, depth))
        elif format == Format.CONTEXT:
            print(graph.get_context(entity_id=entity, depth=depth))
        elif format == Format.SVG:
            print(graph.show(entity, depth).svg())
        elif format == Format.MERMAID:
            print(Drawing(backend(graph).snapshot(entity, depth)).mermaid())
        else:
            tree = Drawing(backend(graph).snapshot(entity, depth)).tree()
            print(views.folded(tree, display.width()))


def clear(yes: Annotated[bool, Option("-y", "--yes", help="Do not ask first.")] = False) -> None:
    """Empty the graph."""
    if not yes and not sys.stdin.isatty():
        raise UsageError("this empties the project's graph for every session; pass --yes")
    if not yes and not typer.confirm(views.CLEAR_QUESTION, err=True):
        raise typer.Exit(Exit.FAILED)
    with opened(deletes=True) as graph:
        graph.clear()
    display.say(views.CLEARED)


def import_(
    file: File,
    replace: Annotated[bool, Option("--replace", help="Discard what the graph holds.")] = False,
    json: Json = False,
) -> None:
    """Read an esr-state.json, all or nothing."""
    from rlm_esr import interchange

    state = interchange.read(file)
    with opened(writing=True, inherit=False) as graph:
        report_import(backend(graph).load(state, replace), json)


def report(found: Any, json: bool, view: Callable[[Any, int | None], str]) -> None:
    if json:
        display.print_json(found)
    else:
        print(view(found, display.width()))


def report_import(counts: dict[str, int], json: bool) -> None:
    if json:
        display.print_json(counts)
    else:
        said = ", ".join(f"{part.replace('_', ' ')}: {n:,}" for part, n in counts.items())
        print(f"Imported {said}.")


def export(
    file: Annotated[Path | None, Argument(help="Standard output unless given.")] = None,
    force: Force = False,
) -> None:
    """Write the graph as an esr-state.json."""
    with opened() as graph:
        if file is None or str(file) == "-":
            display.print_json(backend(graph).dump())
        else:
            graph.export_state(file, force)


def mem(query: Annotated[list[str] | None, Argument()] = None, json: Json = False) -> None:
    """Sum up the notes on entities, or search them."""
    with opened() as graph:
        if query:
            report(graph.memory.recall(query=" ".join(query)), json, views.notes)
        elif json:
            display.print_json(backend(graph).notes_overview())
        else:
            held = backend(graph).notes_overview()
            choice = backend(graph).writer.choice
            print(inert(views.overview(held, (choice.name, choice.why), display.width())))


def packs(json: Json = False) -> None:
    """List the domain packs, and report any that are broken."""
    from rlm_esr.packs import discover

    found = [pack.info for pack in discover()]
    if json:
        display.print_json(found)
    else:
        rows = [(one.name, one.version, one.source, one.description) for one in found]
        print(table(("PACK", "VERSION", "FROM", "FOR"), rows, display.width()))


def mcp() -> None:
    """Serve the graph and its notes to an MCP client on stdio."""
    import anyio

    from rlm.esr.mcp import serve

    anyio.run(serve, _project())


def _default(context: typer.Context) -> None:
    """The project's graph of work, gates and evidence. Alone, it prints the graph."""
    if context.invoked_subcommand is None:
        show()


def register(app: typer.Typer) -> None:
    group = typer.Typer(rich_markup_mode=None)
    group.callback(invoke_without_command=True)(_default)
    for command in (show, clear, import_, export, mem, packs, mcp):
        group.command(command.__name__.rstrip("_"))(command)
    app.add_typer(group, name="esr")
