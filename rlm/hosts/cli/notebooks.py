"""Commands that turn a session into something to read."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from rlm.hosts.cli import display
from rlm.hosts.cli.history import At
from rlm.hosts.cli.options import Continue, Exit, Name, Trust, looked_at, reading


def export(
    output: Annotated[
        Path, Option("-o", "--output", metavar="FILE", help="Ends in .ipynb, .html or .py.")
    ],
    session: Name = None,
    latest: Continue = False,
    variable: Annotated[
        str | None, Option("--for", metavar="VAR", help="Keep only the cells that made this.")
    ] = None,
) -> None:
    """Write a session as a notebook, a web page or a script."""
    from rlm.hosts.jupyter.export import export as write

    with reading(looked_at(session)) as store:
        first, *children = write(store, output, variable)
    more = f", and its children's notebooks in {children[0].parent}" if children else ""
    display.say(f"Wrote {first}{more}.")


def notebook(
    session: Name = None,
    latest: Continue = False,
    at: At = None,
    port: Annotated[
        int | None, Option(metavar="N", min=0, max=65535, help="JupyterLab's port on 127.0.0.1.")
    ] = None,
    no_browser: Annotated[bool, Option("--no-browser", help="Only print the address.")] = False,
    trust: Trust = False,
) -> None:
    """Open a session in JupyterLab, on a fork of its variables."""
    from rlm.hosts.jupyter import lab

    with reading(looked_at(session)) as store:
        lab.check_installed()
        path = lab.prepare(store, at, Path.cwd(), trust=trust)
    display.say(f"Forked {store.name} into {path.stem}, and wrote {path.name}. Ctrl-C stops.")
    if lab.serve(store.root, path, port=port, browser=not no_browser, trust=trust):
        raise typer.Exit(Exit.FAILED)
