"""A full-screen panel of tabs."""

import shutil
import sys

from prompt_toolkit.application import Application, create_app_session
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.layout import FormattedTextControl, HSplit, Layout, Window
from prompt_toolkit.output import create_output

from rlm import text
from rlm.plugin import Tabs

_HELP = "←→ tab  ↑↓ scroll  Home End  q close"


class _Panel:
    def __init__(self, tabs: Tabs) -> None:
        self._tabs = tabs
        self._pages: dict[str, list[str]] = {}
        self._tab = self._top = self._width = self._rows = 0

    def measure(self) -> None:
        width, height = shutil.get_terminal_size()
        self._rows = max(height - 3, 1)
        if width != self._width:
            self._width = width
            self._pages = {t: text.wrapped(page, width) for t, page in self._tabs(width).items()}
        self.scroll(0)

    def turn(self, step: int) -> None:
        self._tab, self._top = (self._tab + step) % len(self._pages), 0
        self._width = 0  # Read the pages again, as a pass may have ended.
        self.measure()

    def scroll(self, lines: int, screens: int = 0) -> None:
        wanted = self._top + lines + screens * self._rows
        self._top = max(0, min(wanted, len(self._lines) - self._rows))

    @property
    def _lines(self) -> list[str]:
        return list(self._pages.values())[self._tab]

    def header(self) -> StyleAndTextTuples:
        return [
            ("reverse bold" if index == self._tab else "", f" {title} ")
            for index, title in enumerate(self._pages)
        ]

    def body(self) -> str:
        return "\n".join(self._lines[self._top : self._top + self._rows])

    def footer(self) -> str:
        total = len(self._lines)
        place = f"{min(self._top + 1, total)}–{min(self._top + self._rows, total)} of {total}"
        return text.one_line(f"{place} · {_HELP}", self._width)


async def browse(tabs: Tabs) -> None:
    panel, keys = _Panel(tabs), KeyBindings()
    panel.measure()
    for key, move in {
        "left": lambda event: panel.turn(-1),
        "right": lambda event: panel.turn(1),
        "up": lambda event: panel.scroll(-1),
        "down": lambda event: panel.scroll(1),
        "pageup": lambda event: panel.scroll(0, -1),
        "pagedown": lambda event: panel.scroll(0, 1),
        "home": lambda event: panel.scroll(-sys.maxsize),
        "end": lambda event: panel.scroll(sys.maxsize),
    }.items():
        keys.add(key)(move)
    for key in ("q", "escape", "c-c"):
        keys.add(key, eager=True)(lambda event: event.app.exit())
    rows = [
        Window(FormattedTextControl(panel.header), height=1, always_hide_cursor=True),
        Window(char="─", height=1, style="dim"),
        Window(FormattedTextControl(panel.body)),
        Window(FormattedTextControl(panel.footer), height=1, style="dim"),
    ]
    # The conversation's own `sys.stdout` prints above its input line.
    with create_app_session(output=create_output(sys.__stdout__)):
        app = Application[None](
            Layout(HSplit(rows)),
            key_bindings=keys,
            full_screen=True,
            before_render=lambda app: panel.measure(),
        )
        app.ttimeoutlen = 0.05
        await app.run_async()
