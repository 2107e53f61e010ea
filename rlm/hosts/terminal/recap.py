"""Draws a session that has just been opened, with its conversation as it looked at the time."""

from rich.text import Text

from rlm import text
from rlm.agent import project
from rlm.hosts import views
from rlm.hosts.terminal.screen import Screen
from rlm.runtime.tree import Tree
from rlm.session import bundles
from rlm.session.cells import Row
from rlm.session.transcript import Message
from rlm.session.turns import happenings
from rlm.session.writer import Writer
from rlm.wording import counted

_MOST = 150
"""Of messages, and of cells."""
_LONGEST_TASK = 2000


async def greet(tree: Tree, title: str, screen: Screen) -> None:
    facts, options = [title, tree.name], tree.options
    if count := len(await tree.variables()):
        facts.append(counted(count, "variable"))
    facts += (name for name in ("sandbox", "approve") if getattr(options.settings, name))
    for file in project.instruction_files(options.cwd):
        if project.may_be_read(file, options.links):
            facts.append(file.name if file.parent == options.cwd else text.from_home(file))
    about = text.inert(" · ".join(filter(None, [*facts, "/help"])))
    screen.show("", Text.assemble(("rlm", "bold"), (f" · {about}", "dim")))
    _conversation(tree.cells.store, screen)
    if unfinished := views.unfinished(tree.cells.store):
        screen.remark(unfinished, "yellow")


def _conversation(store: Writer, screen: Screen) -> None:
    entries, is_cut = happenings(store, _MOST)
    if is_cut:
        screen.remark("The beginning is left out. /log lists every cell, and /export has it all.")
    for one in entries:
        if isinstance(one, Message):
            _message(store, one, screen)
        else:
            _cell(store, one, screen)


def _message(store: Writer, message: Message, screen: Screen) -> None:
    if message.role == "user" and message.text:
        screen.said(message.text[:_LONGEST_TASK] + "…" * (len(message.text) > _LONGEST_TASK))
    elif message.role == "assistant" and "fault" not in message.data:
        screen.replied(message.text)
    elif (name := message.data.get("answer")) and (store.folder / name).exists():
        screen.remark(bundles.read(store.folder / name, None).text[:4000], "")


def _cell(store: Writer, row: Row, screen: Screen) -> None:
    screen.begin_cell(row.code)
    screen.end_cell(store.result_of(row))
