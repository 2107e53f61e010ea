"""The `rlm` command. Each command imports what it needs, so that `--help` is instant."""

import os
import signal
import sys
import warnings

import typer

from rlm.hosts.cli import history, interactive, notebooks, running, upkeep
from rlm.hosts.cli.options import Exit
from rlm_namespace.errors import RLMError, UsageError

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.callback(invoke_without_command=True)(interactive.terminal)
for _command in (
    *(running.run, running.exec_, history.stack),
    *(history.sessions, history.log, history.vars_, history.diff, history.fork, history.rewind),
    *(notebooks.export, notebooks.notebook),
    *(upkeep.verify, upkeep.gc, upkeep.rm),
):
    app.command(_command.__name__.rstrip("_"))(_command)


def main() -> None:
    arguments = sys.argv[1:]
    if arguments == ["--version"]:
        from importlib.metadata import version

        print(version("rlm-kernel"))
        return
    if "-p" in arguments and arguments[0].startswith("-"):
        arguments.remove("-p")
        arguments.insert(0, "run")
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    warnings.showwarning = lambda message, *where: print(f"[{message}]", file=sys.stderr)
    # Whoever asks politely gets the same clean stop as Ctrl-C.
    signal.signal(signal.SIGTERM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
    try:
        app(arguments, prog_name="rlm")
    except RLMError as error:
        print(f"rlm: {error}", file=sys.stderr)
        sys.exit(Exit.USAGE if isinstance(error, UsageError) else Exit.FAILED)
