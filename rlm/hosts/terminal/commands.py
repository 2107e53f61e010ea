"""The slash commands that only our terminal has, or that open a picker here."""

import base64
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import anyio

from rlm import text
from rlm.agent.providers import default_models, provider_of
from rlm.commands import ABSENT, Keyword, Rest, command
from rlm.hosts import commands, exports, views
from rlm.hosts.terminal.picker import Choice
from rlm.hosts.terminal.ui import TerminalUI
from rlm.runtime.hosting import open_in_host
from rlm.runtime.tree import Tree
from rlm.session import catalog
from rlm.session.threads import offload
from rlm.session.turns import Turn, turns_of
from rlm.wording import counted
from rlm_namespace.errors import UsageError

_log = logging.getLogger(__name__)


class TerminalHost(commands.CommandHost):
    """What these commands need of the terminal."""

    ui: TerminalUI
    flags: dict[str, Any]
    """As they were given to `rlm`."""
    title: str
    unnamed: set[str]
    """The sessions that nobody asked for by name, and that are not kept if they stay empty."""

    async def greet(self) -> None:
        raise NotImplementedError

    def leave(self) -> None:
        raise NotImplementedError


def session_choices(found: Sequence[catalog.Summary]) -> list[Choice]:
    def facts(one: catalog.Summary) -> str:
        state = "" if one.state == "idle" else one.state
        parts = state, counted(one.cells, "cell"), text.ago(one.used), one.name
        return " · ".join(filter(None, parts))

    return [(one.title or one.task or "(no conversation)", facts(one)) for one in found]


@command("new", changes_session=True)
async def _new(host: TerminalHost) -> str:
    """Start a new session, with no variables. This one is kept."""
    host.refuse_to_leave_children()
    host.unnamed.add(name := catalog.fresh_name())
    await host.go_on_in(await Tree.open(host.tree.store.root, name, host.tree.options))
    await host.greet()
    return ""


@command("clear", changes_session=True)
async def _clear(host: TerminalHost) -> str:
    """The same as /new."""
    return await _new.run(host)


@command("resume", changes_session=True)
async def _resume(host: TerminalHost, name: Rest = Rest("")) -> str:  # noqa: B008
    """Go on in another session."""
    host.refuse_to_leave_children()
    here, root = host.tree, host.tree.store.root
    if name:
        chosen = await offload(catalog.called, root, name)
    else:
        found = [s for s in await offload(catalog.conversations, root) if s.name != here.name]
        if not found:
            return "There is no other session."
        if (index := await host.ui.pick("Resume:", session_choices(found))) is None:
            return ""
        chosen = found[index].name
    if chosen == here.name:
        return "You are in that session."
    await host.go_on_in(
        await open_in_host(chosen, cwd=here.options.cwd, create=False, **host.flags)
    )
    await host.greet()
    return ""


@command("name")
async def _name(host: TerminalHost, title: Rest = Rest("")) -> str:  # noqa: B008
    """Show this session's title, or give it one."""
    root, name = host.tree.store.root, host.tree.name
    if title:
        await offload(catalog.give_title, root, name, title)
        host.unnamed.discard(name)
    host.title = found = catalog.title_of(root, name)
    return f"This session is called “{found}”." if found else f"Session {name} has no title."


@command("model", changes_session=True)
async def _model(host: TerminalHost, name: str = "") -> str:
    """Change the model. With no name, pick one."""
    if not name:
        tree, now = host.tree, host.tree.options.choose()
        with host.ui.waiting("Asking for the models."):
            served = await tree.session.models.names_beside(now)
        others = (one for one in default_models() if provider_of(one) != now.provider)
        names = list(dict.fromkeys([str(now), *others, *served]))
        choices = [(one, "in use" if one == str(now) else "") for one in names]
        if (index := await host.ui.pick("Model:", choices) if names[1:] else 0) is None:
            return ""
        name = names[index] if index else ""
    return await commands.model.run(host, name)


@command("copy")
async def _copy(host: TerminalHost) -> str:
    """Copy the model's last reply."""
    import pyperclip  # type: ignore[import-untyped]

    transcript = host.tree.store.transcript
    replies = (m for m in transcript.along(transcript.line(), backwards=True))
    if not (last := next((m.text for m in replies if m.role == "assistant" and m.text), "")):
        return "There is no reply to copy."
    try:
        await anyio.to_thread.run_sync(pyperclip.copy, last)
    except pyperclip.PyperclipException as error:  # As over SSH.
        _log.debug("there is no clipboard here: %s", error)
        sys.stdout.write(f"\x1b]52;c;{base64.b64encode(last.encode()).decode()}\a")
        sys.stdout.flush()
        return "Sent the last reply to your terminal's clipboard, if it has one (OSC 52)."
    return "Copied the last reply."


@command("export")
async def _export(host: TerminalHost, file: Rest = Rest("")) -> str:  # noqa: B008
    """Write this session as .html (the default), .ipynb, .py or .rlm."""
    tree = host.tree
    path = Path(file.strip("'\"") or f"rlm-{tree.name}.html").expanduser()
    return await tree.look(lambda store: exports.write(store, path, tree.options.cwd))


@command("quit")
async def _quit(host: TerminalHost) -> str:
    """Leave."""
    host.leave()
    return ""


async def _pick_a_turn(host: TerminalHost, title: str) -> Turn | None:
    await host.tree.cells.caught_up()
    if not (turns := (await offload(turns_of, host.tree.cells.store))[::-1]):
        raise UsageError("there is no turn to choose; name a cell instead, as /log numbers them")
    choices = [
        (one.task.text, f"turn {len(turns) - back} · {text.ago(one.task.time)}")
        for back, one in enumerate(turns)
    ]
    return None if (index := await host.ui.pick(title, choices)) is None else turns[index]


@command("rewind", changes_session=True)
async def _rewind(
    host: TerminalHost, cell: str = "", files: Keyword = ABSENT, force: Keyword = ABSENT
) -> str:
    """Go back to the end of a turn, or of a cell. The word `files` restores those too."""
    if cell.isdecimal():
        return await commands.rewind.run(host, int(cell), files, force)
    files, force = Keyword(cell), Keyword(files + force)
    commands.check_rewind(files, force)
    if not (turn := await _pick_a_turn(host, "Go back to the end of:")):
        return ""
    report = await host.tree.rewind(
        turn.end.cell, files=bool(files), force=bool(force), to=turn.end
    )
    await host.greet()
    return f"Rewound {views.rewound(turn.end.cell, report, None if files else '/rewind files')}"


@command("fork", changes_session=True)
async def _fork(host: TerminalHost, name: str = "", cell: int | None = None) -> str:
    """Go on in a copy of this session, as of a turn or a cell. With a name alone, as of now."""
    if name or not host.tree.store.transcript.head:
        return await commands.fork.run(host, name, cell)
    host.refuse_to_leave_children()
    if not (turn := await _pick_a_turn(host, "Fork at the end of:")):
        return ""
    said = await commands.fork.run(host)
    await host.tree.rewind(turn.end.cell, to=turn.end)
    await host.greet()
    return said


OWN = _rewind, _fork, _model, _new, _clear, _resume, _name, _copy, _export, _quit
