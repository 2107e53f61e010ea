"""The input line and its keys, with the live part above it and the status line below."""

import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Protocol, cast

from prompt_toolkit import PromptSession
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import Completer, Completion, ThreadedCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, has_completions, is_searching, to_filter
from prompt_toolkit.formatted_text import ANSI, StyleAndTextTuples, to_formatted_text
from prompt_toolkit.history import FileHistory
from prompt_toolkit.input.ansi_escape_sequences import ANSI_SEQUENCES
from prompt_toolkit.key_binding import ConditionalKeyBindings, KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout import FormattedTextControl, HSplit, Window
from prompt_toolkit.output import Output
from prompt_toolkit.styles import Style

from rlm import commands
from rlm.hosts.terminal import editing, wrapping
from rlm.hosts.terminal.completion import COMMAND, MENTION
from rlm.hosts.terminal.editing import Line
from rlm_namespace.base.masking import mask

_log = logging.getLogger(__name__)
KEYS = """\
>>> CODE  run a cell      !COMMAND     run a command
@FILE     attach a file   Shift-Enter  new line (Ctrl-J)
Esc       stop the work   Ctrl-O       open or fold cells
Ctrl-R    search input    Ctrl-G       write in $EDITOR
Alt-Up    edit the queue  Alt-Enter    send after this turn
Ctrl-Z    suspend         Shift-Tab    change the thinking
Ctrl-D    leave"""
_TWICE_SECONDS = 1
_MENU_ROWS = 8
_STYLE = Style.from_dict(
    {
        "completion-menu": "bg:default fg:default",
        "completion-menu.completion.current": "noreverse bold bg:default fg:ansicyan",
        "completion-menu.meta.completion": "dim bg:default fg:default",
        "completion-menu.meta.completion.current": "bg:default fg:default",
    }
)
# Shift-Enter, as kitty's protocol and xterm's encode it.
ANSI_SEQUENCES.update(dict.fromkeys(("\x1b[13;2u", "\x1b[27;2;13~"), Keys.ControlJ))


class Owner(Protocol):
    """Whom the keys act on."""

    def above_input(self) -> str: ...

    def status(self) -> str: ...

    def lead_width(self) -> int:
        """The columns that stand before the input's first line."""

    def command_names(self) -> Collection[str]: ...

    def answer(self, line: Line) -> bool:
        """Whether an open question took it."""

    def submit(self, line: Line) -> None: ...

    def follow_up(self, line: Line) -> bool:
        """Whether there was a turn for it to follow."""

    def think_harder(self) -> None: ...

    def stop(self) -> bool:
        """Whether there was anything to stop."""

    def take_back_queued(self) -> None: ...

    def leave(self) -> None: ...

    def toggle(self) -> None: ...

    def remark(self, words: str) -> None: ...


def _in_runs(ansi: str) -> StyleAndTextTuples:
    runs = groupby(to_formatted_text(ANSI(ansi)), itemgetter(0))
    return [(style, "".join(one[1] for one in run)) for style, run in runs]


class _History(FileHistory):
    def __init__(self, file: Path, pastes: editing.Pastes) -> None:
        super().__init__(file)
        self._pastes = pastes

    def load_history_strings(self) -> Iterable[str]:
        return map(self._pastes.from_history, super().load_history_strings())

    def store_string(self, string: str) -> None:
        try:
            super().store_string(mask(self._pastes.for_history(string)))
        except OSError as error:  # The line must still run: it may bring the folder back.
            _log.info("the line is not kept in the history: %s", error)


class Editor:
    def __init__(self, owner: Owner, history: Path, completer: Completer, output: Output) -> None:
        self._owner, self._pastes = owner, editing.Pastes()
        self._leaves_until = 0.0
        self._before = ""
        """The input before the latest edit."""
        # One drawing asks for it many times, and goes through its fragments each time.
        above = lru_cache(1)(lambda drawing: _in_runs(owner.above_input()))
        self._prompt = PromptSession[str](
            lambda: above(self.app.render_counter),
            multiline=True,
            prompt_continuation="  ",
            input_processors=[wrapping.WordWrap(self._room)],
            output=output,
            history=_History(history, self._pastes),
            completer=ThreadedCompleter(completer),
            # The menu needs room below the input, which is kept only while it may open.
            complete_while_typing=Condition(self._wants_a_menu),
            key_bindings=ConditionalKeyBindings(self._bindings(), ~is_searching),
            enable_suspend=True,
            tempfile_suffix=".md",
            erase_when_done=True,
            style=_STYLE,
            refresh_interval=1,  # Other processes change what the status line tells.
        )
        self.app, self._buffer = self._prompt.app, self._prompt.default_buffer
        self.app.layout.current_window.dont_extend_height = to_filter(True)
        # Its own toolbar would be drawn only once the terminal had said where the cursor is.
        status = Window(FormattedTextControl(owner.status), height=1, style="dim")
        cast(HSplit, self.app.layout.container).children.append(status)
        self._buffer.on_text_changed += self._keep_markers_whole
        self.app.before_render += self._fit_the_menu
        self.app.terminal_size_polling_interval = None  # It would erase an open dialog.
        # Esc also begins the Alt keys, so this is how long it takes to act.
        self.app.ttimeoutlen = self.app.timeoutlen = 0.05

    async def run(self) -> None:
        await self._prompt.prompt_async()

    def rows_above(self) -> int:
        """What the input, its menu and the status line leave of the window."""
        rows = shutil.get_terminal_size().lines
        lines = enumerate(self._buffer.document.lines[:rows])
        # The cursor may stand on a row of its own.
        typed = 1 + sum(len(wrapping.folds(line, *self._room(n))) + 1 for n, line in lines)
        has_menu = self._buffer.complete_state or self._wants_a_menu()
        return rows - 1 - max(typed, self._prompt.reserve_space_for_menu if has_menu else 0)

    def _fit_the_menu(self, app: object) -> None:
        rows = shutil.get_terminal_size().lines
        self._prompt.reserve_space_for_menu = max(min(_MENU_ROWS, rows - 3), 0)

    def _room(self, line: int) -> tuple[int, int]:
        return wrapping.room_after(self._owner.lead_width(), line)

    def put_back(self, lines: list[Line]) -> None:
        typed = "\n\n".join(filter(None, [*(line.typed for line in lines), self._buffer.text]))
        self._buffer.document = Document(typed)

    def _wants_a_menu(self) -> bool:
        before = self._buffer.document.text_before_cursor
        return bool(COMMAND.fullmatch(before) or MENTION.search(before[-300:]))

    def _bindings(self) -> KeyBindings:
        keys = KeyBindings()
        table: dict[tuple[str, ...], Callable[[KeyPressEvent], object]] = {
            ("enter",): self._enter,
            ("escape", "enter"): self._follow_up,
            ("c-j",): lambda event: self._buffer.newline(),
            ("escape",): lambda event: self._owner.stop(),
            ("c-c",): self._stop_or_clear,
            ("<sigint>",): self._stop_or_clear,
            ("c-d",): lambda event: (
                self._buffer.delete() if self._buffer.text else self._owner.leave()
            ),
            ("c-o",): lambda event: self._owner.toggle(),
            ("c-g",): self._edit_outside,
            # It approves in the review editor, and once too often it would begin a search here.
            ("c-s",): lambda event: None,
            ("escape", "up"): lambda event: self._owner.take_back_queued(),
            ("<bracketed-paste>",): lambda event: self._paste(event.data),
        }
        for chord, handler in table.items():
            keys.add(*chord)(handler)
        keys.add("escape", filter=has_completions)(lambda event: self._buffer.cancel_completion())
        keys.add("s-tab", filter=~has_completions)(lambda event: self._owner.think_harder())
        for key, step in {"up": -1, "down": 1}.items():
            keys.add(key, filter=~has_completions)(
                lambda event, step=step: wrapping.change_row(self._buffer, step, self._room)
            )
        return keys

    def _line(self) -> Line:
        typed = self._buffer.text.strip()
        return Line(typed, self._pastes.unfolded(typed).strip())

    def _clear(self, *, to_history: bool = False) -> None:
        self._buffer.text = self._buffer.text.strip()
        self._buffer.reset(append_to_history=to_history)
        self._before = ""

    def _follow_up(self, event: KeyPressEvent) -> None:
        if (line := self._line()).text and line.is_task and self._owner.follow_up(line):
            self._clear(to_history=True)
        else:
            self._buffer.newline()

    def _enter(self, event: KeyPressEvent) -> None:
        if self._offers_a_command():
            return
        buffer, line = self._buffer, self._line()
        menu = buffer.complete_state
        if menu and menu.current_completion and not commands.is_one(line.typed):
            buffer.complete_state = None
        elif menu and self._is_half_a_path(menu.completions):
            buffer.apply_completion(menu.completions[0])
        elif self._owner.answer(line):
            self._clear()
        elif more := editing.continuation(buffer.text):
            buffer.cursor_position = len(buffer.text)
            buffer.insert_text(more)
        elif line.text:
            self._clear(to_history=True)
            self._owner.submit(line)

    def _offers_a_command(self) -> bool:
        """The start of one command's name stands for it. Of several, the first is offered."""
        names, (word, *rest) = self._owner.command_names(), re.split(r"(\s)", self._buffer.text)
        if not commands.is_one(word) or word[1:] in names:
            return False
        if begun := [name for name in names if name.startswith(word[1:])]:
            self._buffer.document = Document("".join([f"/{begun[0]}", *rest]))
        return len(begun) > 1

    def _is_half_a_path(self, offered: Sequence[Completion]) -> bool:
        mention = MENTION.search(self._buffer.document.text_before_cursor)
        return bool(mention and offered and not os.path.lexists(os.path.expanduser(mention[1])))

    def _stop_or_clear(self, event: KeyPressEvent) -> None:
        if self._owner.stop():
            return
        if self._buffer.text:
            self._clear()
        elif time.monotonic() < self._leaves_until:
            self._owner.leave()
        else:
            self._leaves_until = time.monotonic() + _TWICE_SECONDS
            self._owner.remark("Ctrl-C twice, or Ctrl-D, leaves.")

    def _paste(self, pasted: str) -> None:
        self._buffer.insert_text(self._pastes.add(pasted), fire_event=False)

    def _keep_markers_whole(self, buffer: Buffer) -> None:
        edited = buffer.text, buffer.cursor_position
        self._before, cursor = self._pastes.kept_whole(self._before, *edited)
        if self._before != buffer.text:
            buffer.document = Document(self._before, cursor)

    def _edit_outside(self, event: KeyPressEvent) -> None:
        self._buffer.document = Document(self._pastes.unfolded(self._buffer.text))
        self._buffer.open_in_editor()
