"""A list to choose from, which typing narrows."""

import shutil
import sys
from collections.abc import Sequence

from prompt_toolkit.application import Application, create_app_session
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.input.typeahead import clear_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout import BufferControl, FormattedTextControl, HSplit, Layout, Window
from prompt_toolkit.layout.processors import BeforeInput
from prompt_toolkit.output import create_output
from rich.cells import cell_len, set_cell_size

from rlm import text

_HELP = "type to search · Enter chooses · Esc cancels"
_ROWS = 10
Choice = tuple[str, str]
"""What it is, and a few facts."""


class _Picker:
    def __init__(self, choices: Sequence[Choice]) -> None:
        self._choices, self._at = choices, 0
        self._matches = list(range(len(choices)))
        self.search = Buffer(multiline=False, on_text_changed=self._narrow)

    def _narrow(self, search: Buffer) -> None:
        words = search.text.casefold().split()
        texts = (" ".join(choice).casefold() for choice in self._choices)
        self._matches = [i for i, one in enumerate(texts) if all(word in one for word in words)]
        self._at = 0

    def move(self, step: int) -> None:
        count = len(self._matches) or 1
        self._at = (
            (self._at + step) % count if abs(step) == 1 else max(0, min(self._at + step, count - 1))
        )

    def choose(self, event: KeyPressEvent) -> None:
        if self._matches:
            event.app.exit(result=self._matches[self._at])

    def rows(self) -> StyleAndTextTuples:
        columns, lines = shutil.get_terminal_size()
        width, rows, shown = min(columns, 120), max(min(_ROWS, lines - 2), 1), StyleAndTextTuples()
        top = max(0, min(self._at - rows // 2, len(self._matches) - rows))
        for place, index in enumerate(self._matches[top : top + rows], top):
            label, facts = self._choices[index]
            facts = text.one_line(facts, width * 3 // 5)
            room = max(width - cell_len(facts) - 5, 8)
            mark, style = ("→", "bold ansicyan") if place == self._at else (" ", "")
            label = set_cell_size(text.one_line(label, room), room)
            shown += (style, f"{mark} {label}"), ("dim", f"  {facts}\n")
        where = f"{self._at + 1} of {len(self._matches)}" if self._matches else "no match"
        return [*shown, ("dim", text.one_line(f"{where} · {_HELP}", width))]


async def pick(title: str, choices: Sequence[Choice]) -> int | None:
    picker, keys = _Picker(choices), KeyBindings()
    for key, step in {"up": -1, "down": 1, "pageup": -_ROWS, "pagedown": _ROWS}.items():
        keys.add(key)(lambda event, step=step: picker.move(step))
    keys.add("enter")(picker.choose)
    for key in ("escape", "c-c", "c-d"):
        keys.add(key, eager=True)(lambda event: event.app.exit())
    search = BufferControl(picker.search, [BeforeInput(f"{title} ", "bold")])
    rows = Window(FormattedTextControl(picker.rows), dont_extend_height=True)
    # The conversation's own `sys.stdout` prints above its input line.
    with create_app_session(output=create_output(sys.__stdout__)):
        app = Application[int | None](
            Layout(HSplit([Window(search, height=1), rows])),
            key_bindings=keys,
            erase_when_done=True,
        )
        app.ttimeoutlen = 0.05
        clear_typeahead(app.input)  # What was typed as the last such dialog closed.
        return await app.run_async(handle_sigint=False)
