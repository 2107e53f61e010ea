"""Commands that look at a session's past or go back to it. None starts a kernel or unpickles."""

import contextlib
from typing import Annotated

from typer import Argument, Option

from rlm.hosts.cli import display
from rlm.hosts.cli.options import (
    Continue,
    Json,
    Name,
    Trust,
    changed,
    looked_at,
    reading,
    state_root,
)

At = Annotated[int | None, Option("--at", metavar="CELL", help="As this cell left things.")]
_FILES_STAY = "Files, and all else outside the session, stay as they are."


def sessions(
    all_: Annotated[bool, Option("--all", help="Include children.")] = False, json: Json = False
) -> None:
    """List the sessions, the last used first."""
    from rlm.session.catalog import summaries

    found = summaries(root := state_root(), children=all_)
    if json:
        display.print_json([summary._asdict() for summary in found])
    elif not found:
        display.say(f"There are no sessions in {root.path} yet.")
    else:
        rows = [
            (s.name, s.state, display.moment(s.used), s.cells, s.variables, s.task[:200])
            if s.used
            else (s.name, "unreadable", "", "", "", s.state)
            for s in found
        ]
        display.table(("SESSION", "STATE", "USED", "CELLS", "VARIABLES", "TASK"), rows)


def log(
    cell: Annotated[int | None, Argument(help="Show this cell's code and output in full.")] = None,
    session: Name = None,
    latest: Continue = False,
    json: Json = False,
) -> None:
    """List a session's cells, with what each bound (+), changed (~) and removed (-)."""
    with reading(looked_at(session)) as store:
        records = [record for record in store.log() if cell in (None, record.cell)]
        output = "" if cell is None else store.output(cell)
    if json:
        display.print_json(records)
    elif cell:
        print(display.inert(f"{records[0].code.rstrip()}\n{'─' * 40}\n{output.rstrip()}"))
    else:
        rows = []
        for r in records:
            marks = zip("+~-", (r.bound, r.changed, r.removed), strict=True)
            effects = [mark + name for mark, names in marks for name in names]
            effects[:0] = [f"(from cell {r.parent})"] * (r.parent != r.cell - 1)
            effects += ["(not saved)"] * (not r.saved and r.status != "running")
            took, code = display.duration(r.duration), display.first_line(r.code, 40)
            rows.append((r.cell, r.status, took, code, " ".join(effects)))
        display.table(("CELL", "STATUS", "TIME", "CODE", "VARIABLES"), rows)


def vars_(
    session: Name = None, latest: Continue = False, at: At = None, json: Json = False
) -> None:
    """List a session's variables."""
    from rlm.session.reports import variables_in

    with reading(looked_at(session)) as store:
        found = variables_in(store.state(at), {})
    if json:
        display.print_json(found)
        return
    rows = []
    for v in found:
        value = f"lost: {v.lost}" if v.state == "lost" else v.preview
        value = f"{value} (lost: its {v.lost})" if v.lost and v.state != "lost" else value
        rows.append((v.name, v.type, display.size(v.size), v.cell or "", value))
    display.table(("NAME", "TYPE", "SIZE", "CELL", "VALUE"), rows)


def diff(
    old: Annotated[int, Argument(help="A cell; 0 is the empty session.")],
    new: Annotated[int | None, Argument(help="Another cell; the present if left out.")] = None,
    session: Name = None,
    latest: Continue = False,
    json: Json = False,
) -> None:
    """Show how the variables differ between two cells."""
    from rlm.session.cells import Changes
    from rlm.session.reports import bindings_in, compare
    from rlm_kernel.toolbox.session import variable

    with reading(looked_at(session)) as store:
        before, after = (bindings_in(store.state(cell).records) for cell in (old, new))
    entries = []
    for change, mark, names in zip(Changes._fields, "+~-", compare(before, after), strict=True):
        for name in names:
            was, now = (variable(s[name], "saved") if name in s else None for s in (before, after))
            entries.append({"change": change, "name": name, "before": was, "after": now})
            sides = (f"{v.preview} ({v.type}, {display.size(v.size)})" for v in (was, now) if v)
            if not json:
                print(display.inert(f"{mark} {name}: {' → '.join(sides)}"))
    if json:
        display.print_json(entries)


def fork(
    name: Annotated[str, Argument(help="The new session.")],
    session: Name = None,
    latest: Continue = False,
    at: At = None,
) -> None:
    """Start a new session from another's variables and conversation. No value is copied."""
    with reading(changed(session, latest)) as store:
        store.fork(name, at)
    where = "" if at is None else f" at cell {at}"
    display.say(f"Forked {store.name}{where} into {name}. {_FILES_STAY}")


def rewind(
    cell: Annotated[int, Argument(help="Go back to just after this cell; 0 is the start.")],
    session: Name = None,
    latest: Continue = False,
    trust: Trust = False,
) -> None:
    """Take the variables and the conversation back. Later cells stay in the log."""
    from rlm.session.writer import Writer

    name = changed(session, latest)
    with contextlib.closing(Writer(state_root(), name, create=False, trust=trust)) as store:
        store.rewind(cell)
    display.say(f"Rewound {name} to cell {cell}. {_FILES_STAY}")
