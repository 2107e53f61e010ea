"""`rlm plan`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from rlm.hosts.cli import display, project
from rlm.hosts.cli import options as flags
from rlm.hosts.cli.options import Exit
from rlm.hosts.cli.settings import ALL, Given, taking
from rlm.hosts.text import inert

if TYPE_CHECKING:
    from rlm.api.asynchronous import AsyncSession
    from rlm.api.systems.plan.driver import Driver
    from rlm.api.systems.plan.stage import Stage
    from rlm.plan.records import Status

_EXITS = {
    "": Exit.DONE,
    "halted": Exit.HALTED,
    "out_of_budget": Exit.OUT_OF_BUDGET,
    "cancelled": Exit.INTERRUPTED,
}


def register(app: typer.Typer) -> None:
    group = typer.Typer(
        help="Plan once, and run the plan batch by batch.",
        no_args_is_help=True,
        rich_markup_mode=None,
    )
    for command in (start, run, status, todos, reset, check):
        group.command()(command)
    app.add_typer(group, name="plan")


def start(
    session: flags.Name = None, latest: flags.Continue = False, trust: flags.Trust = False
) -> None:
    """Record the checkpoint, and enter planning."""
    name = session if session is not None else flags.changed(session, latest)
    flags.print_change(name, lambda opened: _driver(opened).start(), trust=trust)


def reset(
    session: flags.Name = None, latest: flags.Continue = False, trust: flags.Trust = False
) -> None:
    """Drop the binding and the run's state. The plan's file is kept."""
    name = flags.changed(session, latest, deletes=True)
    flags.print_change(name, lambda opened: _driver(opened).reset(), trust=trust, create=False)


def _driver(session: "AsyncSession") -> "Driver":
    from rlm.api.systems.plan.driver import Driver
    from rlm.api.systems.plan.stage import Stage

    return Driver(Stage(session))


@taking(ALL)
def run(
    given: Given,
    session: flags.Name = None,
    latest: flags.Continue = False,
    review: Annotated[
        Literal["editor", "auto"], Option(help="Who approves each batch's summary.")
    ] = "editor",
    trust: flags.Trust = False,
    json: Annotated[bool, Option("--json", help="Print one event a line.")] = False,
) -> None:
    """Fork a planning session and run its plan, or resume a fork."""
    import anyio

    from rlm.api.asynchronous import open_in_host
    from rlm.api.systems.plan.stage import Stage
    from rlm.hosts.cli.progress import Progress
    from rlm.hosts.plan_views import described
    from rlm.hosts.terminal.review import edit

    name = flags.changed(session, latest)
    editor = edit if sys.stdin.isatty() and sys.stderr.isatty() and not json else None

    async def open_and_drive() -> "Status":
        opened = await open_in_host(name, cwd=project.folder(), create=False, trust=trust, **given)
        stage = Stage(opened, display.print_json if json else Progress(), editor)
        try:
            return await _drive(stage, auto=review == "auto")
        finally:
            await stage.session.close()

    ended = anyio.run(open_and_drive)
    if json:
        display.print_json({"type": "status", **vars(ended)})
    else:
        print(inert(described(ended)))
    if ended.phase in ("review", "stopped"):
        cure = " --review=auto" if review == "auto" or not editor else ""
        display.say(f"Carry on with: rlm plan run -s {ended.session}{cure}")
    code = Exit.HALTED if ended.phase == "review" else _EXITS.get(ended.code, Exit.FAILED)
    raise typer.Exit(code)


async def _drive(stage: "Stage", *, auto: bool) -> "Status":
    import asyncio
    import signal

    from rlm import signals
    from rlm.api.systems.plan.driver import Driver

    driver = Driver(stage, auto=auto)

    def stop() -> None:
        signals.leave_a_closed_terminal()
        driver.interrupt()

    for number in (signal.SIGINT, *signals.ending()):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    await driver.run()
    return await stage.live.plan.report()


def status(
    session: flags.Name = None, latest: flags.Continue = False, json: flags.Json = False
) -> None:
    """Show the phase, the progress, and the reason for any stop."""
    from rlm.hosts.plan_views import described
    from rlm.plan.workstream import Workstream

    with flags.reading(flags.looked_at(session)) as store:
        found = Workstream(store).status()
    if json:
        display.print_json(found)
    else:
        print(inert(described(found)))


def todos(session: flags.Name = None, latest: flags.Continue = False) -> None:
    """Show the whole plan."""
    from rlm.plan.workstream import Workstream

    with flags.reading(flags.looked_at(session)) as store:
        print(inert(Workstream(store).whole_text().rstrip()))


def check(
    file: Annotated[Path, Argument(metavar="FILE", help="A plan, in Markdown.")],
    json: flags.Json = False,
) -> None:
    """List a plan's batches, or else its problems."""
    from rlm.plan import grammar, shelf

    plan, problems = grammar.examine(shelf.load(file.expanduser()))
    sections = () if problems else plan.sections
    if json:
        batches = [{"heading": one.name, "tasks": plan.batch(one).tasks} for one in sections]
        display.print_json({"title": plan.title, "batches": batches, "problems": problems})
    elif problems:
        for problem in problems:
            print(inert(f"{file}:{problem.line}: {problem.message} ({problem.code})"))
    else:
        print(inert(plan.title))
        for number, section in enumerate(sections, 1):
            done = f"{sum(box.task.done for box in section.boxes)} of {len(section.boxes)} done"
            print(inert(f"{number:3}. {section.name} ({done})"))
    raise typer.Exit(Exit.FAILED if problems else Exit.DONE)
