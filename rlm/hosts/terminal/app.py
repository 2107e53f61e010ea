"""Binds the keyboard and the screen to a session."""

import logging
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

import anyio
from anyio.abc import TaskGroup

from rlm import commands, repository, signals, text
from rlm.agent.answer import Answer
from rlm.agent.events import Event
from rlm.hosts import attachments
from rlm.hosts.terminal import layout, recap
from rlm.hosts.terminal.commands import OWN, TerminalHost
from rlm.hosts.terminal.completion import Completions
from rlm.hosts.terminal.editing import Line
from rlm.hosts.terminal.editor import KEYS, Editor
from rlm.hosts.terminal.screen import Screen
from rlm.hosts.terminal.scrollback import Output, Scrollback
from rlm.hosts.terminal.status import Status
from rlm.hosts.terminal.ui import TerminalUI, width
from rlm.plugin import TurnFailure
from rlm.runtime.tree import Tree
from rlm.session import catalog, upkeep
from rlm.session.threads import offload
from rlm_namespace.errors import RLMError, ignoring
from rlm_subagents.allowance import Allowance, granted
from rlm_subagents.frames import Frame, Thinking

_log = logging.getLogger(__name__)
_BRANCH_SECONDS = 3
_HARDER: dict[Thinking | None, Thinking] = {
    None: "low",
    "off": "low",
    "low": "medium",
    "medium": "high",
    "high": "off",
}
_TYPED_SECONDS = 24 * 3600
"""Whoever typed a cell is there to stop it."""


class Terminal(TerminalHost):
    own = OWN

    def __init__(self, tree: Tree, flags: dict[str, Any], *, is_named: bool) -> None:
        self._screen = Screen(lambda words: sys.stdout.write(words), width)
        super().__init__(tree, TerminalUI(self._screen))
        self.flags, self.unnamed = flags, set() if is_named else {tree.name}
        self.toggle, self.remark = self._screen.toggle, self._screen.remark
        self._waiting: deque[Line] = deque()
        self._steering: list[Line] = []
        self._working = self._asking = self._warned = self._stopped = False
        self._children: list[Frame] = []
        self._branch = self._window_title = ""
        self._tasks: TaskGroup
        completions = Completions(self._names, lambda: self.commands, tree.options.cwd)
        self._output = Output.of_the_terminal()
        self._editor = Editor(self, tree.store.root.path / "history", completions, self._output)

    def attend_to(self, tree: Tree) -> None:
        super().attend_to(tree)
        self.title = catalog.title_of(tree.store.root, tree.name)
        self._screen.forget_children()

    async def _release(self, origin: Tree) -> None:
        await self._close(origin, interrupt=False)

    async def close(self) -> bool:
        """Returns whether the session is kept."""
        self._screen.figures.close()
        return await self._close(self.tree, interrupt=True)

    async def _close(self, tree: Tree, *, interrupt: bool) -> bool:
        store = tree.store
        try:
            is_kept = bool(
                tree.name not in self.unnamed or store.cells.highest or store.transcript.head
            )
        finally:
            await tree.close(interrupt=interrupt)
        if not is_kept:
            upkeep.remove(store.root, store.name)
        return is_kept

    @property
    def busy(self) -> bool:
        return self._screen.busy

    async def turn(self, task: str) -> TurnFailure | None:
        """It runs as the user's own do, so that typing steers it."""
        return TurnFailure.of(await self._turn(task, from_user=False))

    async def run(self, received: AsyncIterator[int], task: str = "") -> bool:
        """Returns whether one of the signals `received`, or a closed terminal, ended it."""
        above: Any = Scrollback(self._output)
        with (
            self._output.keeping_the_title(),
            above,
            redirect_stdout(above),
            redirect_stderr(above),
        ):
            async with anyio.create_task_group() as self._tasks:
                self._tasks.start_soon(above.keep_printing)
                await self.greet()
                above.print_now()  # Or the input would be drawn first, and erased.
                self._tasks.start_soon(self._tick)
                self._tasks.start_soon(self._watch_the_branch)
                self._tasks.start_soon(self._load_the_sdk)
                self._tasks.start_soon(self._end_on_signal, received)
                if task:
                    self.submit(Line(task, task))
                try:
                    await self._editor.run()
                except (EOFError, OSError) as error:  # Either may come before the SIGHUP does.
                    if sys.stdin.isatty():
                        raise
                    _log.debug("the terminal has closed: %r", error)
                    self._end()
                self._tasks.cancel_scope.cancel()
        return self._stopped

    async def _load_the_sdk(self) -> None:
        """While the user thinks of a first task. That task meets any error again, and tells it."""
        with ignoring(Exception):
            await self.tree.session.models.load(self.tree.options.choose())

    async def _end_on_signal(self, received: AsyncIterator[int]) -> None:
        await anext(received)
        self._end()

    def _end(self) -> None:
        signals.leave_a_closed_terminal()
        self._stopped = True
        self._tasks.cancel_scope.cancel()

    # What is drawn

    async def greet(self) -> None:
        self.tree.session.conversation.refresh()  # The status line has its size.
        await recap.greet(self.tree, self.title, self._screen)

    async def _tick(self) -> None:
        drawn = seen = width()
        while True:
            if self._working or self._children:
                self._watch_children()
                self._screen.preview = self.tree.cells.preview
                self._editor.app.invalidate()
            if drawn != seen == width():  # It has stopped changing.
                self._screen.redraw()
                drawn = seen
            seen = width()
            self._name_the_window()
            await anyio.sleep(0.1)

    def _name_the_window(self) -> None:
        """Among many tabs, it tells which one waits for the user."""
        state = "asks" if not self.ui.reply.done() else "working" if self._working else ""
        parts = "rlm", state, self.title or self.tree.options.cwd.name
        if (title := text.one_line(" · ".join(filter(None, parts)), 80)) != self._window_title:
            self._window_title = title
            self._output.set_title(title)
            self._output.flush()

    async def _watch_the_branch(self) -> None:
        while True:
            with ignoring(OSError):  # A cell may have made the folder unreadable.
                self._branch = await offload(repository.branch, self.tree.options.cwd)
            await anyio.sleep(_BRANCH_SECONDS)

    def _watch_children(self) -> None:
        found = self.tree.registry.descendants(self.tree.name)
        self._children = self._screen.watch(found, self.tree.name)

    def above_input(self) -> str:
        queued = self._screen.render(*layout.queued(self._steering, self._waiting, width()))
        lead = self._screen.render("", self.ui.lead()).removesuffix("\n")
        rows = self._editor.rows_above() - (queued + lead).count("\n")
        live = self._screen.live(self._children, self.tree.name, rows)
        return (live + queued if self.ui.reply.done() else queued + live) + lead

    def lead_width(self) -> int:
        return self.ui.lead().cell_len

    def status(self) -> str:
        if self.tree.closed:
            return ""
        return Status.of(self.tree, self.title, self._branch).line(width())

    def command_names(self) -> Collection[str]:
        return self.commands

    def _names(self) -> Iterator[str]:
        yield from self.tree.store.history.names()
        yield from (path for mount in self.tree.session.mounts for path, _, _ in mount.signatures())

    # What the keys do

    def answer(self, line: Line) -> bool:
        if self.ui.reply.done() or commands.is_one(line.typed):
            return False
        self.ui.answer(line)
        return True

    def follow_up(self, line: Line) -> bool:
        if is_due := self._asking and self.ui.reply.done():
            self._waiting.append(line)
        return is_due

    def think_harder(self) -> None:
        if self._working:  # A provider may refuse a change in the middle of a turn.
            self._screen.remark("The thinking can be changed once this work has ended.")
            return
        try:
            self.think(_HARDER[self.tree.session.models.thinking])
        except RLMError as error:
            self._screen.remark(str(error), "red")

    def stop(self) -> bool:
        ends_turn = self.ui.reviews and self._working
        if self.ui.withdraw() and not ends_turn:
            return True
        if self._working:
            self.take_back_queued()
            self.tree.interrupt()
        return self._working

    def take_back_queued(self) -> None:
        self._editor.put_back([*self._steering, *self._waiting])
        for queue in (self._steering, self._waiting, self.tree.member.inbox):
            queue.clear()

    def leave(self) -> None:
        if (self._screen.busy or self._children) and not self._warned:
            self._warned = True
            self._screen.remark("Work is under way. Ctrl-D again stops it and leaves.")
        else:
            self._editor.app.exit(result="")

    def submit(self, line: Line) -> None:
        self._warned &= line.text == "/quit"
        if self._screen.busy and self._only_looks(line):
            self._tasks.start_soon(self._handle, line)
        elif self._asking and line.is_task and not self._has_attachments(line):
            self._steering.append(line)
            self.tree.member.inbox.append(line.text)
        else:
            self._waiting.append(line)
            if not self._working:
                self._working = True
                self._tasks.start_soon(self._work)

    def _only_looks(self, line: Line) -> bool:
        found = commands.is_one(line.typed) and self.commands.get(line.typed[1:].split()[0])
        return bool(found and not found.changes_session)

    def _has_attachments(self, line: Line) -> bool:
        return any(attachments.mentioned(line.typed, self.tree.options.cwd).values())

    # Work

    async def _work(self) -> None:
        while self._waiting:
            await self._handle(self._waiting.popleft())
            self._screen.end_turn()
            self._watch_children()
        self._working = False
        self._editor.app.invalidate()

    async def _handle(self, line: Line) -> None:
        self._screen.said(line.typed)
        try:
            if (code := line.code) is not None:
                await self._run_cell(code, shared=not line.is_private)
            elif line.is_task:
                await self._run_task(line)
            else:
                await self._run_command(line.text)
        except RLMError as error:
            self._screen.remark(str(error), "red")
        await self.idle()

    async def _run_cell(self, code: str, *, shared: bool) -> None:
        screen = self._screen
        screen.begin_cell(code, typed=True)
        with granted(Allowance(self.ui.confirm)):
            result = await self.tree.cells.execute(code, _TYPED_SECONDS, screen.on_output)
        screen.end_cell(result)
        if shared:
            self.tree.session.notes.share(code, result)

    async def _run_command(self, line: str) -> None:
        command, arguments = commands.find(self.commands, line)
        self.ui.width = width()
        said = await command(self, arguments)
        if command.changes_session:  # The status line has the conversation's size.
            self.tree.session.conversation.refresh()
        if isinstance(said, commands.Task):
            await self._run_task(Line("", said))
        elif said:
            self._screen.remark(f"{said}\n\n{KEYS}" if command.name == "help" else said, "")

    async def _run_task(self, line: Line) -> None:
        options = self.tree.options
        named = attachments.mentioned(line.typed, options.cwd)
        found = await offload(attachments.attach, named, options.links)
        for remark in found.remarks:
            self._screen.remark(remark)
        answer = await self._turn(line.text, notes=found.notes, pictures=found.pictures)
        if answer.status != "completed":
            self._screen.remark(f"Stopped: {answer.reason}.", "yellow")

    async def _turn(self, task: str, **more: Any) -> Answer:
        turns, screen = self.tree.session.turns, self._screen
        screen.busy_since, self._asking = time.monotonic(), True
        try:
            with granted(Allowance(self.ui.confirm)):
                answer = await turns.ask(task, self._on_event, **more)
                while answer.status == "completed" and self.tree.member.inbox:
                    answer = await turns.ask(None, self._on_event)
        finally:
            self._asking = False
            screen.end_turn()
            if self._steering:  # The turn failed before the model read them.
                self.take_back_queued()
        if answer._load:
            screen.remark(answer.text[:4000], "")
        return answer

    def _on_event(self, event: Event) -> None:
        self._screen.on_event(event)
        if event["type"] == "cell":
            self._watch_children()
        while event["type"] == "steered" and len(self._steering) > len(self.tree.member.inbox):
            self._screen.said(self._steering.pop(0).typed)
