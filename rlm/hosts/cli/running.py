"""`rlm run` and `rlm exec`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from rlm.hosts.cli import display
from rlm.hosts.cli.options import (
    BaseUrl,
    Continue,
    Exit,
    Json,
    Model,
    Name,
    PassEnv,
    Trust,
    named,
    state_root,
)
from rlm_namespace.errors import UsageError

_EXITS = {"completed": Exit.DONE, "halted": Exit.HALTED, "cancelled": Exit.INTERRUPTED}


def run(
    task: Annotated[str | None, Argument(help="Leave it out to carry on a session.")] = None,
    session: Name = None,
    latest: Continue = False,
    model: Model = None,
    base_url: BaseUrl = None,
    max_steps: Annotated[
        int | None, Option(min=1, metavar="N", help="Halt after N model replies. [default: 200]")
    ] = None,
    pass_env: PassEnv = None,
    trust: Trust = False,
    json: Annotated[bool, Option("--json", help="Print one event a line.")] = False,
) -> None:
    """Run the agent. The answer goes to stdout, and progress to stderr."""
    from rlm.agent.providers import choose
    from rlm.api.blocking import Session
    from rlm.hosts.cli.progress import Progress
    from rlm.session.catalog import fresh_name
    from rlm.settings import load_settings

    name = named(session, latest)
    if not (task or "").strip() and (task is not None or name is None):
        raise UsageError('give a task, as in rlm run "count the lines", or -c to carry on')
    # A run that cannot begin should leave no empty session behind.
    root, name = state_root(), fresh_name() if name is None else name
    root.folder(name)
    settings = load_settings(root.path, {"model": model, "base_url": base_url}, trust=trust)
    choice = choose(settings.model, settings.base_url)

    progress = Progress()
    with Session.open(
        name, model=model, base_url=base_url, pass_env=pass_env, trust=trust, create=bool(task)
    ) as live:
        if json:
            display.print_json({"type": "session", "name": live.name, "model": str(choice)})
        elif session is None and not latest:
            display.say(f"[session {live.name}]")
        answer = live.ask(
            task, max_steps=max_steps, on_event=display.print_json if json else progress
        )
    if json:
        display.print_json({"type": "answer", **vars(answer)})
    elif answer.status == "completed":
        shown = progress.streams_answer and progress.streamed
        print("" if shown else display.inert(answer.text) if sys.stdout.isatty() else answer.text)
    if answer.status == "halted":
        display.say(f"rlm: halted at the step limit. Carry on with: rlm run -s {name}")
    raise typer.Exit(_EXITS[answer.status])


def exec_(
    code: Annotated[str | None, Argument(help="Python, or - to read it from stdin.")] = None,
    file: Annotated[
        Path | None, Option("-f", "--file", metavar="FILE", help="Run this file as one cell.")
    ] = None,
    session: Name = None,
    latest: Continue = False,
    timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="Stop the cell after this. [default: 300]")
    ] = None,
    model: Model = None,
    base_url: BaseUrl = None,
    pass_env: PassEnv = None,
    trust: Trust = False,
    json: Json = False,
) -> None:
    """Run one cell, in the session `default` unless another is named."""
    from rlm.agent.events import cell_event
    from rlm.api.blocking import Session

    source, name = _source(code, file), named(session, latest)
    ends_line = True

    def echo(stream: str, text: str) -> None:
        nonlocal ends_line
        ends_line = text.endswith("\n") if stream == "stdout" else ends_line
        print(text, end="", file=getattr(sys, stream), flush=True)

    with Session.open(
        "default" if name is None else name,
        model=model,
        base_url=base_url,
        pass_env=pass_env,
        trust=trust,
    ) as live:
        result = live.execute(source, timeout=timeout, on_output=None if json else echo)
        if json:
            display.print_json(cell_event(result))
        else:
            if result.result is not None:
                print("\n" * (not ends_line) + result.result, flush=True)
            if result.error:
                display.say(result.error.traceback)
            for remark in (*map(repr, result.images), *result.notices):
                display.say(f"[{remark}]")
    raise typer.Exit(Exit.DONE if result.status == "ok" else Exit.FAILED)


def _source(code: str | None, file: Path | None) -> str:
    from importlib.util import decode_source

    if (code is None) == (file is None):
        raise UsageError("give the code, or - for stdin, or -f FILE: one of the three")
    if code is not None and code != "-":
        return code
    try:
        return decode_source(file.read_bytes() if file else sys.stdin.buffer.read())
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None
    except (SyntaxError, UnicodeDecodeError):
        raise UsageError(f"{file or 'stdin'} is not UTF-8 text; save it as UTF-8") from None
