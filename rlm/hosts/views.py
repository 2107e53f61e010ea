"""A session as text. Subcommands and slash commands both show these."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rlm import text
from rlm.session import reports
from rlm.session.cells import CellRecord, Changes
from rlm.session.reader import Reader
from rlm.session.writer import Writer
from rlm.settings import Settings
from rlm.snapshots import diffs
from rlm.snapshots.entries import IGNORED, combined
from rlm.wording import counted, dollars, listing, spend
from rlm_kernel.results import CellResult, FileChange
from rlm_kernel.toolbox.records import Variable
from rlm_kernel.toolbox.session import variable
from rlm_namespace.base.masking import COLOUR
from rlm_namespace.errors import StoreError, UsageError
from rlm_subagents.frames import Frame
from rlm_subagents.usage import Usage

FILES_STAY = "Files, and all else outside the session, stay as they are."
_MARKS = dict(zip(Changes._fields, "+~-", strict=True))
_RUNS_A_COMMAND = re.compile(r"\bsh\(|^\s*(!|%%(ba)?sh)", re.MULTILINE)


class Difference(NamedTuple):
    change: str
    name: str
    before: Variable | None
    after: Variable | None
    where: str
    """The first place at which a changed value differs."""


def variables(found: Sequence[Variable], width: int | None) -> str:
    rows = []
    for v in found:
        value = f"lost: {v.lost}" if v.state == "lost" else v.preview
        value = f"{value} (lost: its {v.lost})" if v.lost and v.state != "lost" else value
        rows.append((v.name, v.type, text.size(v.size), v.cell or "", value))
    return text.table(("NAME", "TYPE", "SIZE", "CELL", "VALUE"), rows, width)


def log(store: Reader, width: int | None, path: str | None = None) -> str:
    rows = []
    for r in cells_that_changed(store, path):
        effects = [] if r.parent == r.cell - 1 else [f"(from cell {r.parent})"]
        effects += [mark + name for kind, mark in _MARKS.items() for name in getattr(r, kind)]
        if not r.saved and r.status != "running":
            effects.append("(not saved)")
        took, code = text.duration(r.duration), text.telling_line(r.code, 50)
        files = "(no record)" if r.files is None else listing(map(file_line, r.files))
        rows.append((r.cell, r.status, took, code, listing(effects).replace(",", ""), files))
    return text.table(("CELL", "STATUS", "TIME", "CODE", "VARIABLES", "FILES"), rows, width)


def cells_that_changed(store: Reader, path: str | None) -> list[CellRecord]:
    """A file, or any in a folder. With no `path`, these are all the cells."""
    if path is None:
        return store.log()
    start = "" if path == "." else f"{diffs.shown(path)}/"
    narrowed = (
        replace(r, files=[one for one in r.files or () if f"{one.path}/".startswith(start)])
        for r in store.log()
    )
    return [record for record in narrowed if record.files]


def file_line(file: FileChange) -> str:
    """As in `src/a.py +3 -1`."""
    facts = [f"+{file.added:,}"] if file.added else []
    facts += [f"-{file.removed:,}"] if file.removed else []
    facts += [] if file.change == "changed" else [f"({file.change})"]
    return " ".join([file.path, *facts, *(["(uncertain)"] if file.uncertain else [])])


def file_lines(files: Sequence[FileChange], most: int = 8) -> list[str]:
    more = [f"and {len(files) - most:,} more files"] if len(files) > most + 1 else []
    return [*map(file_line, files[:most] if more else files), *more]


def brief_edits(files: Sequence[FileChange], most: int = 12) -> list[list[str]]:
    """For each of `file_lines`, the changed lines that show while the cell is folded."""
    found = []
    for file, line in zip(files, file_lines(files), strict=False):
        is_an_edit = file.change == "changed" and not file.uncertain and line == file_line(file)
        hunks = file.diff.partition("\n@@")[2].split("\n") if is_an_edit and most else []
        lines = [one for one in hunks if one.startswith(("+", "-"))]
        shown = [text.inert(one[:400].rstrip().expandtabs(4)) for one in lines[:most]]
        found.append(shown + ["… Ctrl-O shows the rest"] * (len(lines) > most))
        most -= len(shown)
    return found


def cell(store: Reader, number: int) -> str:
    row = store.cells.get(number)
    changes = "".join(one.diff for one in store.file_changes(number))
    parts = row.code.rstrip(), store.output(number).rstrip(), *filter(None, [changes.rstrip()])
    return text.inert(f"\n{'─' * 40}\n".join(parts))


def request(messages: Sequence[Mapping[str, Any]]) -> str:
    lines: list[str] = []
    for one in messages:
        lines += f"── {one['role']} ".ljust(40, "─"), one["text"]
        lines += (f"execute({arguments})" for arguments in one["calls"])
        lines.append(f"({counted(one['images'], 'image')})" if one["images"] else "")
    return text.inert("\n".join(filter(None, lines)))


def file_differences(store: Reader, old: int, new: int | None) -> list[FileChange]:
    """What the session's cells did to files, on the way from one cell to the other."""
    history, ends = store.files, (old, store.field("cell") if new is None else new)
    if lacking := [one for one in store.cells.between(*ends) if not history.has(one)]:
        raise UsageError(f"there is no record of files for cell {lacking[-1]}")
    route = history.route(*(history.as_of(store.cells.get(one).number) for one in ends))
    chunks = store.root.chunks
    return diffs.described(
        diffs.counted(combined(one for one in route if IGNORED not in one[1:3]), chunks), chunks
    )


def linked(paths: Sequence[str], *, read_only: bool) -> str:
    """For a copy of the project."""
    how = "which cells can only read" if read_only else "and a write to one changes the original"
    names = listing(map(diffs.shown, paths))
    return f"These are links to the project as it is now, {how}: {names}." if paths else ""


def rewound(cell: int, report: reports.RewindReport, how: str | None) -> str:
    """`how` would ask for the files too, unless it was asked for."""
    cure = f"{how} restores them." if report.ahead else ""
    return " ".join(filter(None, [f"to cell {cell}.", how and FILES_STAY, str(report), cure]))


def unfinished(store: Writer) -> str:
    """What the user should know of the last turn or cell, if it never ended."""
    said = []
    if (row := store.cells.get(store.cell)).number and not row.details:
        said.append(
            f"The session was killed while cell {row.number} ran. That cell's changes to "
            "variables are missing, but it may have changed files."
        )
    elif missing := store.missing_cells():
        said.append(f"The last {counted(len(missing), 'cell')} could not be saved.")
    children = (one for one in store.descendants() if one.parent == store.name)
    if lost := [one.name for one in children if one.status == "lost" and not one.told]:
        said.append(f"These children were stopped with it, and can be resumed: {listing(lost)}.")
    messages = store.transcript.along(store.transcript.line(), backwards=True)
    last = next((one for one in messages if one.text or one.role != "user"), None)
    if last and last.role != "system" and not (last.is_an_answer or last.data.get("answer")):
        said.append("The last task has no answer. Tell the model to carry on, or give a new task.")
    return " ".join(said)


def cell_facts(code: str, result: CellResult) -> list[str]:
    """Lines in and out, and the time that it took."""
    outputs = filter(None, (result.stdout, result.stderr, result.result))
    printed = sum(one.removesuffix("\n").count("\n") + 1 for one in outputs)  # Not at a `\r`.
    return [f"{len(code.splitlines())}↑ {printed:,}↓", text.duration(result.duration)]


def last_states(output: str) -> list[str]:
    """Its lines as a terminal would leave them: a progress bar rewrites its own."""
    lines = COLOUR.sub("", output).split("\n")
    return [line.rstrip("\r").rpartition("\r")[2] for line in lines if line.strip()]


def ending(code: str, result: CellResult) -> list[str]:
    """How a cell's command came out. The cell itself is `ok` even when the tests have failed."""
    if result.status != "ok" or not _RUNS_A_COMMAND.search(code):
        return []
    output = "\n".join([result.stderr, result.stdout, result.result or ""])
    return last_states(output[-4000:])[-2:]


def differences(store: Reader, old: int, new: int | None) -> list[Difference]:
    was, now = (store.state(number).records for number in (old, new))
    before, after = reports.bindings_in(was), reports.bindings_in(now)

    def where(name: str) -> str:
        try:
            return reports.where_they_part(name, was, now, store.root.chunks)
        except StoreError as error:
            return f"{name} cannot be compared: {error}"

    return [
        Difference(
            change,
            name,
            variable(before[name], "saved") if name in before else None,
            variable(after[name], "saved") if name in after else None,
            where(name) if change == "changed" else "",
        )
        for change, names in reports.compare(before, after)._asdict().items()
        for name in names
    ]


def diff(store: Reader, old: int, new: int | None) -> str:
    lines = []
    for change, name, before, after, where in differences(store, old, new):
        sides = before, after
        shown = (f"{v.preview} ({v.type}, {text.size(v.size)})" for v in sides if v)
        lines.append(f"{_MARKS[change]} {name}: {' → '.join(shown)}")
        # A whole number, say, is already in full view.
        if where and before and after and where != f"{name}: {before.preview} → {after.preview}":
            lines.append(f"    {where}")
    return text.inert("\n".join(lines))


def stack(store: Reader, width: int | None) -> str:
    state = "in use" if store.root.in_use(store.name) else "idle"
    rows = [(store.name, state, "", spend(store.spent), "", "", "")]
    found = store.descendants()
    for branch, frame in tree(found, store.name):
        rows.append(
            (
                branch + text.one_line(frame.name, 30),
                frame.status,
                age(frame),
                spend(frame.usage),
                f"cell {frame.cell}, line {frame.line}" if frame.cell else "script",
                frame.id if width is None or width >= 100 else "",
                text.one_line(frame.error, 200),
            )
        )
    return text.table(("NAME", "STATE", "AGE", "SPEND", "SPAWNED", "SESSION", "ERROR"), rows, width)


def cost(total: Usage, children: Usage, settings: Settings, width: int | None) -> str:
    shares = {"in all": total} | ({"by children": children} if children.requests else {})
    counts = "requests", "input_tokens", "cached_tokens", "output_tokens"
    rows = [
        (whose, *(f"{getattr(usage, name):,}" for name in counts), dollars(usage))
        for whose, usage in shares.items()
    ]
    table = text.table(("SPENT", "REQUESTS", "TOKENS IN", "CACHED", "OUT", "COST"), rows, width)
    caps = [f"${settings.max_cost:g}"] if settings.max_cost else []
    caps += [counted(settings.max_tokens, "token")] if settings.max_tokens else []
    return f"{table}\nThe session is capped at {' and '.join(caps)}." if caps else table


def tree(found: Sequence[Frame], root: str) -> Iterator[tuple[str, Frame]]:
    """Each frame after its parent, with the lines that lead to it."""
    families: dict[str, list[Frame]] = {}
    for frame in found:
        families.setdefault(frame.parent, []).append(frame)
    return _branches(families, root, "")


def _branches(
    families: Mapping[str, Sequence[Frame]], parent: str, margin: str
) -> Iterator[tuple[str, Frame]]:
    for frame in (children := families.get(parent, ())):
        branch, below = ("└─ ", "   ") if frame is children[-1] else ("├─ ", "│  ")
        yield margin + branch, frame
        yield from _branches(families, frame.id, margin + below)


def age(frame: Frame) -> str:
    until = time.time() if frame.active else frame.ended
    return text.duration(until - frame.created) if until else ""
