"""The table of subcommands. Building them all would take as long as the rest of a start."""

from collections.abc import Container
from importlib import import_module

import typer

from rlm.hosts.cli import interactive

# Each is the module and function that is the command, or that registers it, and a summary.
COMMANDS = {
    "run": ("running", "run", "Run the agent on a task."),
    "exec": ("running", "exec_", "Run one cell, with no model."),
    "sessions": ("history", "sessions", "List the sessions."),
    "log": ("history", "log", "List a session's cells."),
    "vars": ("history", "vars_", "List its variables."),
    "diff": ("history", "diff", "Compare its variables at two cells."),
    "stack": ("history", "stack", "Draw its tree of children."),
    "fork": ("history", "fork", "Copy it, as of any cell."),
    "rewind": ("history", "rewind", "Take it back to a cell."),
    "replay": ("replay", "replay", "Run its cells again, and find the first that differs."),
    "export": ("notebooks", "export", "Write it as a notebook, a web page or a script."),
    "notebook": ("notebooks", "notebook", "Open it in JupyterLab."),
    "esr": ("esr", "register", "The project's graph of work, gates and evidence."),
    "memory": ("memory", "register", "Observations, raw history and notes."),
    "plan": ("plan", "register", "Plan once, and run the plan batch by batch."),
    "goal": ("goal", "register", "Have agents work unattended until a condition holds."),
    "mcp": ("hosting", "mcp", "Serve `execute` to an MCP client."),
    "setup": ("hosting", "setup", "Add rlm to another program."),
    "verify": ("upkeep", "verify", "Check all that is stored."),
    "gc": ("upkeep", "gc", "Free the values that no session refers to."),
    "rm": ("upkeep", "rm", "Delete sessions."),
    "doctor": ("upkeep", "doctor", "Check the settings, the kernel and the sandbox."),
}


def application(wanted: Container[str] = COMMANDS) -> typer.Typer:
    """Commands that are not `wanted` are only listed."""
    app = typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback(invoke_without_command=True)(interactive.terminal)
    for name, (module, function, summary) in COMMANDS.items():
        if name not in wanted:
            app.command(name, short_help=summary)(lambda: None)
        elif function == "register":
            import_module(f"{__package__}.{module}").register(app)
        else:
            app.command(name)(getattr(import_module(f"{__package__}.{module}"), function))
    return app
