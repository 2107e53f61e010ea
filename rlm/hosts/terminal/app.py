"""Binds the keyboard and the screen to a session."""

import logging
import shutil
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

import anyio
from anyio.abc import TaskGroup
from prompt_toolkit import PromptSession
from prompt_toolkit.application import in_terminal
from prompt_toolkit.filters import Condition
from prompt_toolkit.formatted_text import ANSI
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.patch_stdout import StdoutProxy
from prompt_toolkit.styles import Style
from rich.text import Text

from rlm import signals
from rlm.agent.answer import Answer
from rlm.api.asynchronous import AsyncSession
from rlm.api.systems.plan.driver import Driver
from rlm.api.systems.plan.stage import TurnFailure
from rlm.api.tree import Tree
from rlm.hosts import commands, text
from rlm.hosts.commands import Desk
from rlm.hosts.commands.table import Tabs
from rlm.hosts.terminal import editing, layout, panel
from rlm.hosts.terminal.screen import Screen
from rlm.hosts.terminal.stage import TerminalStage
from rlm.wording import counted
from rlm_namespace.errors import RLMError
from rlm_subagents.allowance import Allowance, granted
from rlm_subagents.frames import Frame

_log = logging.getLogger(__name__)
_KEYS = """\
>>> CODE   runs a cell in the agent's own namespace
Alt-Enter  new line       Ctrl-O  open or fold cells
Ctrl-C     stop the cell  Ctrl-D  leave"""
_STYLE = Style.from_dict({"bottom-toolbar": "noreverse dim"})


class Terminal:
    def __init__(self, session: AsyncSession) -> None:
        self._desk = Desk(session, self)
        self._reply: Callable[[str], None] | None = None
        self._screen = Screen(lambda words: sys.stdout.write(words), _width)
        self.stage = TerminalStage(self._desk, self._screen, self._turn)
        self._waiting: deque[str] = deque()
        self._working = self._asking = self._warned = self._stopped = False
        self._children: list[Frame] = []
        self._tasks: TaskGroup
        self._prompt: PromptSession[str] = PromptSession(
            self._above_input,
            multiline=True,
            prompt_continuation="  ",
            bottom_toolbar=self._status,
            history=editing.MaskedHistory(self._desk.core.store.root.path / "history"),
            completer=editing.Completions(self._names),
            # The menu needs room below the input, which is kept only while it may open.
            complete_while_typing=Condition(lambda: self._prompt.default_buffer.text[:1] == "/"),
            key_bindings=self._bindings(),
            erase_when_done=True,
            style=_STYLE,
            refresh_interval=1,  # Other processes change what the status line tells.
        )

    @property
    def session(self) -> AsyncSession:
        """A command may have replaced the first."""
        return self._desk.session

    @property
    def _tree(self) -> Tree:
        return self._desk.core.tree

    async def confirm(self, question: str) -> bool:
        answered, answer = anyio.Event(), list[str]()

        def reply(line: str) -> None:
            self._reply = None
            answer.append(line.lower())
            answered.set()

        self._screen.remark(f"{question} [y/N]", "yellow")
        self._reply = reply
        try:
            await answered.wait()
        finally:
            self._reply = None
        return answer[0] in ("y", "yes")

    async def browse(self, tabs: Tabs) -> bool:
        async with in_terminal():
            await panel.browse(tabs)
        return True

    async def run(self, received: AsyncIterator[int]) -> bool:
        """Returns whether one of the signals `received`, or a closed terminal, ended it."""
        # It prints above the input. Its usual pause would leave a gap where a finished line goes.
        above: Any = StdoutProxy(sleep_between_writes=0.01, raw=True)
        with above, redirect_stdout(above), redirect_stderr(above):
            async with anyio.create_task_group() as self._tasks:
                await self._greet()
                self._tasks.start_soon(self._tick)
                self._tasks.start_soon(self._end_on_signal, received)
                try:
                    await self._prompt.prompt_async()
                except (EOFError, OSError) as error:  # Either may come before the SIGHUP does.
                    if sys.stdin.isatty():
                        raise
                    _log.debug("the terminal has closed: %r", error)
                    self._end()
                self._tasks.cancel_scope.cancel()
        return self._stopped

    async def _end_on_signal(self, received: AsyncIterator[int]) -> None:
        await anext(received)
        self._end()

    def _end(self) -> None:
        signals.leave_a_closed_terminal()
        self._stopped = True
        self._tasks.cancel_scope.cancel()

    async def _greet(self) -> None:
        session, screen = self.session, self._screen
        facts = [session.name]
        if count := len(await session.variables()):
            facts.append(counted(count, "variable"))
        if self._tree.live.options.settings.sandbox:
            facts.append("sandbox")
        screen.show(Text.assemble(("rlm", "bold"), (f" · {' · '.join(facts)} · /help", "dim")))
        messages = self._desk.core.store.transcript.read()
        if task := next((m for m in reversed(messages) if m.role == "user" and m.text), None):
            screen.said(text.one_line(task.text, 400))
            if messages[-1].role == "assistant":
                screen.show(layout.markdown(messages[-1].text))

    async def _tick(self) -> None:
        while True:
            if self._working or self._children:
                self._watch_children()
                self._prompt.app.invalidate()
            await anyio.sleep(0.1)

    def _watch_children(self) -> None:
        session = self.session
        found = self._tree.registry.descendants(session.name)
        self._children = self._screen.watch(found, session.name)

    # What is drawn

    def _above_input(self) -> ANSI:
        live = self._screen.live(self._children, self.session.name)
        return ANSI(live + self._screen.render("", Text("› ", "bold cyan")).removesuffix("\n"))

    def _status(self) -> str:
        session = self.session
        tree = self._tree
        try:
            model = str(tree.live.options.choose())
        except RLMError:
            model = "no model"
        about = tree.live.agent.context_tokens, tree.budget.spent, tree.registry.active
        work = [system.status() for system in tree.live.systems]
        return layout.status(model, *about, work, session.name, _width())

    def _names(self) -> Iterator[str]:
        live = self._tree.live
        yield from live.evaluator.store.history.names()
        yield from (path for mount in live.mounts for path, _, _ in mount.signatures())

    # What is typed

    def _bindings(self) -> KeyBindings:
        keys = KeyBindings()
        keys.add("enter")(self._enter)
        for chord in (("escape", "enter"), ("c-j",)):
            keys.add(*chord)(lambda event: event.current_buffer.newline())
        keys.add("c-o")(lambda event: self._screen.toggle())
        keys.add("c-d")(self._leave)
        for key in ("c-c", "<sigint>"):
            keys.add(key)(self._stop)
        return keys

    def _enter(self, event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if self._reply:
            self._screen.said(buffer.text)
            self._reply(buffer.text.strip())
            buffer.reset()
        elif more := editing.continuation(buffer.text):
            buffer.cursor_position = len(buffer.text)
            buffer.insert_text(more)
        elif line := buffer.text.strip():
            buffer.reset(append_to_history=True)
            self._submit(line)

    def _stop(self, event: KeyPressEvent) -> None:
        if self._reply:
            self._reply("")
        elif self._working:
            for line in (*self._tree.member.inbox, *self._waiting):
                self._screen.remark(f"Not sent: {line}", "yellow")
            self._waiting.clear()
            self._tree.member.inbox.clear()
            self.session.interrupt()
        elif event.current_buffer.text:
            event.current_buffer.reset()
        else:
            self._screen.remark("Ctrl-D leaves.")

    def _leave(self, event: KeyPressEvent) -> None:
        if event.current_buffer.text:
            event.current_buffer.delete()
        elif (self._working or self._children) and not self._warned:
            self._warned = True
            self._screen.remark("Work is under way. Ctrl-D again stops it and leaves.")
        else:
            event.app.exit(result="")

    def _submit(self, line: str) -> None:
        self._warned = False
        if self._screen.busy and not self._waiting and _only_looks(line):
            self._tasks.start_soon(self._handle, line)
        elif self._asking and _is_task(line):
            self._screen.said(line)
            self._tree.member.inbox.append(line)
        else:
            self._waiting.append(line)
            if self._screen.busy:
                self._screen.remark(f"Waiting: {line}")
            if not self._working:
                self._working = True
                self._tasks.start_soon(self._work)

    async def _work(self) -> None:
        while self._waiting:
            await self._handle(self._waiting.popleft())
            self._screen.end_turn()
            self._watch_children()
        self._working = False
        self._prompt.app.invalidate()

    async def _handle(self, line: str) -> None:
        self._screen.said(line)
        ending: Answer | RLMError | None = None
        try:
            if line.startswith(editing.CELL):
                await self._run_cell(editing.code_in(line))
            elif editing.is_command(line):
                await self._run_command(line)
            else:
                ending = await self._ask(line)
        except RLMError as error:
            ending = error if _is_task(line) else None
            self._screen.remark(str(error), "red")
        await Driver(self.stage).settled(TurnFailure.of(ending), turn=ending is not None)

    async def _run_cell(self, code: str) -> None:
        screen = self._screen
        screen.begin_cell(code, typed=True)
        with granted(Allowance(self.confirm)):
            screen.end_cell(await self.session.execute(code, on_output=screen.on_output))

    async def _run_command(self, line: str) -> None:
        command, arguments = commands.find(line)
        self._desk.width = _width()
        if said := await command(self._desk, arguments):
            self._screen.remark(f"{said}\n\n{_KEYS}" if command.name == "help" else said, "")

    async def _ask(self, task: str) -> Answer:
        answer = await self._turn(task)
        if answer.status != "completed":
            self._screen.remark(f"Stopped: {answer.reason}.", "yellow")
        return answer

    async def _turn(self, task: str) -> Answer:
        session, screen = self.session, self._screen

        def on_event(event: dict[str, object]) -> None:
            screen.on_event(event)
            if event["type"] == "cell":
                self._watch_children()

        screen.busy_since, self._asking = time.monotonic(), True
        try:
            with granted(Allowance(self.confirm)):
                answer = await session.ask(task, on_event=on_event)
                while answer.status == "completed" and self._tree.member.inbox:
                    answer = await session.ask(on_event=on_event)
        finally:
            self._asking = False
            screen.end_turn()
        if answer._load:
            screen.remark(answer.text[:4000], "")
        return answer


def _is_task(line: str) -> bool:
    return not (line.startswith(editing.CELL) or editing.is_command(line))


def _only_looks(line: str) -> bool:
    found = editing.is_command(line) and commands.COMMANDS.get(line[1:].split()[0])
    return bool(found and not found.changes_session)


def _width() -> int:
    return shutil.get_terminal_size().columns
