"""`rlm stack`."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from rlm.hosts.cli import display
from rlm.hosts.cli.options import Continue, Json, Name, looked_at, reading

if TYPE_CHECKING:
    from rlm_subagents.frames import Frame
    from rlm_subagents.usage import Usage


def stack(session: Name = None, latest: Continue = False, json: Json = False) -> None:
    """Draw a session's tree of children, live or after the fact."""
    from rlm_subagents import frames
    from rlm_subagents.ledger import spent_in

    with reading(looked_at(session)) as store:
        found, spent = frames.descendants(store.folder.parent, store.name), spent_in(store.database)
        state = "in use" if store.root.in_use(store.name) else "idle"
    if json:
        private = ("owner", "inbox", "told", "value")
        display.print_json([{k: v for k, v in f.data().items() if k not in private} for f in found])
        return
    families: dict[str, list[Frame]] = {}
    for frame in found:
        families.setdefault(frame.parent, []).append(frame)
    rows = [(store.name, state, "", _spend(spent), "", "", ""), *_rows(families, store.name, "")]
    display.table(("NAME", "STATE", "AGE", "SPEND", "SPAWNED", "SESSION", "ERROR"), rows)


def _rows(
    families: Mapping[str, Sequence["Frame"]], parent: str, margin: str
) -> Iterator[tuple[str, ...]]:
    for frame in (children := families.get(parent, ())):
        branch, below = ("└─ ", "   ") if frame is children[-1] else ("├─ ", "│  ")
        until = time.time() if frame.active else frame.ended
        yield (
            margin + branch + display.one_line(frame.name, 30),
            frame.status,
            display.duration(until - frame.created) if until else "",
            _spend(frame.usage),
            f"cell {frame.cell}, line {frame.line}" if frame.cell else "script",
            frame.id,
            display.one_line(frame.error, 200),
        )
        yield from _rows(families, frame.id, margin + below)


def _spend(usage: "Usage") -> str:
    return f"{usage.total_tokens:,} tokens" + f", ${usage.cost:.4f}" * bool(usage.cost)
