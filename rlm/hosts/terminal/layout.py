"""How a conversation looks, at any width."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from typing import ClassVar

from markdown_it import MarkdownIt
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, JustifyMethod, RenderableType, RenderResult
from rich.markdown import CodeBlock, Heading, ListItem, Markdown, TableElement
from rich.padding import Padding
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text
from rich.theme import Theme

from rlm import text
from rlm.hosts import views
from rlm.hosts.terminal.editing import Line
from rlm.wording import counted
from rlm_kernel.results import CellResult, FileChange
from rlm_subagents.frames import Frame

_STATES = {
    "ok": ("✓", "green"),
    "error": ("✗", "red"),
    "crashed": ("✗", "red"),
    "timeout": ("■", "yellow"),
    "cancelled": ("■", "yellow"),
}
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_FENCE = re.compile(r"^ *(?:(?:[*+-]|\d+[.)]) +)?(`{3,}(?!.*`)|~{3,})(.*)", re.MULTILINE)
# What follows a blank line may still belong to a list, until its first characters show.
_GAP = re.compile(r"\n\n+(?!\s|\Z|\d+\Z|(?:[*+-]|\d+[.)])(?:\s|\Z))")
_PADDING = re.compile(r"(?<! ) +(?=(?:\x1b\[0m)?$)", re.MULTILINE)
# rich's own put code on black, which suits only a black terminal.
STYLES = Theme({"markdown.code": "cyan", "markdown.code_block": "none"})
_THEME = "ansi_dark"
_MAX_FRAMES, _MAX_QUEUED = 8, 4
_DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
# rich's own would take `List<int>` for HTML, and drop it.
_PARSER = MarkdownIt(options_update={"html": False}).enable(["strikethrough", "table"])


class _Table(TableElement):
    """A long path in a narrow column wraps, where rich would cut it."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            assert isinstance(table, Table)
            table.show_edge = False  # Its edges are blank lines.
            for column in table.columns:
                column.overflow = "fold"
            yield table


class _Heading(Heading):
    LEVEL_ALIGN: ClassVar[dict[str, JustifyMethod]] = {}


class _Code(CodeBlock):
    """With no margin, which would be copied with it."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Text("```" + self.lexer_name * (self.lexer_name != "text"), "dim")
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme=_THEME, word_wrap=True)
        yield Text("```", "dim")


class _Item(ListItem):
    """Its number keeps its full stop, or "1 2 files" would be hard to read."""

    def render_number(
        self, console: Console, options: ConsoleOptions, number: int, last_number: int
    ) -> RenderResult:
        margin = len(str(last_number)) + 2
        lines = console.render_lines(
            self.elements, options.update_width(options.max_width - margin)
        )
        for index, line in enumerate(lines):
            yield Segment(("" if index else f"{number}. ").rjust(margin), console.get_style("cyan"))
            yield from (*line, Segment.line())


_ELEMENTS = Markdown.elements | {
    "table_open": _Table,
    "heading_open": _Heading,
    "fence": _Code,
    "code_block": _Code,
    "list_item_open": _Item,
}


class _Markdown(Markdown):
    elements = _ELEMENTS

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """rich puts a blank line before a list, a table or a quotation even if nothing is above."""
        drawn = super().__rich_console__(console, options)
        yield from dropwhile(lambda piece: piece == Segment.line(), drawn)


@dataclass(frozen=True)
class Fitted:
    """Laid out whenever it is drawn, for the width of that moment."""

    lay_out: Callable[[int], RenderableType]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield self.lay_out(options.max_width)


def markdown(source: str) -> Markdown:
    shown = _Markdown("", code_theme=_THEME, hyperlinks=False)
    shown.parsed = _PARSER.parse(text.inert(source))
    for token in (child for block in shown.parsed for child in block.children or ()):
        token.type = "hardbreak" if token.type == "softbreak" else token.type  # As models mean it.
        if token.markup == "__":  # They mean `__init__.py`, and write bold with stars.
            token.type, token.tag, token.content = "text", "", "__"
    return shown


def split_finished(source: str) -> tuple[str, str]:
    """The blocks of a streaming reply that no later text can change, and the rest."""
    blocks = _code_blocks(source)
    for gap in reversed(list(_GAP.finditer(source))):
        if not any(gap.start() in block for block in blocks):
            return source[: gap.start()], source[gap.end() :]
    return "", source


def _code_blocks(source: str) -> list[range]:
    """Where they lie. One that is still open runs past the end."""
    blocks, start, opening = [], 0, ""
    for fence in _FENCE.finditer(source):
        if not opening:
            start, opening = fence.start(), fence[1]
        elif fence[1].startswith(opening) and not fence[2].strip():
            blocks.append(range(start, fence.end()))
            opening = ""
    return [*blocks, range(start, len(source) + 1)] if opening else blocks


def end_of(source: str, most: int) -> str:
    """A streaming reply, less the lines of a long block of code that would not show anyway."""
    blocks = _code_blocks(source)
    if not blocks or len(source) not in blocks[-1]:
        return source
    fence, *code = source[blocks[-1].start :].split("\n")
    return "\n".join([fence, *code[-most:]]) if len(code) > most else source


def unpadded(drawn: str) -> str:
    """rich fills lines with spaces, which a mouse would copy."""
    return _PADDING.sub("", drawn)


def spinner(seconds: float) -> str:
    return _SPINNER[int(seconds * 10) % len(_SPINNER)]


def _cell_line(mark: Text, code: str, facts: Sequence[str], width: int) -> Text:
    right = " · ".join(filter(None, facts))
    room = max(width - mark.cell_len - cell_len(right) - 3, 8)
    preview = text.telling_line(code, room)
    padding = " " * (room - cell_len(preview) + 2)
    return Text.assemble(mark, " ", preview, padding, (right, "dim"))


def running_cell(code: str, seconds: float, progress: str, width: int) -> Text:
    return _cell_line(
        Text(spinner(seconds), "cyan"), code, (progress, text.elapsed(seconds)), width
    )


def finished_cell(code: str, result: CellResult, width: int) -> Text:
    symbol, colour = _STATES[result.status]
    images = counted(len(result.images), "image") if result.images else ""
    mark = Text.assemble((symbol, colour), (f" {result.cell}", "dim"))
    line = _cell_line(mark, code, (images, *views.cell_facts(code, result)), width)
    if result.status == "error" and (error := result.error):
        line.append("\n  " + text.one_line(f"{error.type}: {error.message}", width - 2), colour)
    return line


def beneath(line: str, width: int) -> Text:
    return Text(f"  {text.one_line(line, width - 2)}", "dim")


def being_written(line: str, width: int) -> Text:
    return Text(f"  {text.inert(line[: 2 * width])}", "dim", no_wrap=True, overflow="ellipsis")


def thought(words: str) -> Text:
    return Text(text.inert(words.strip()), "dim italic")


def working(doing: str, seconds: float) -> Text:
    return Text(f"{spinner(seconds)} {doing} · {text.elapsed(seconds)} · Esc stops", "dim")


def notice(words: str) -> RenderableType:
    return Padding(Text(text.inert(words), "yellow"), (0, 0, 0, 2), expand=False)


def opened(code: str, output: str) -> RenderableType:
    source = Syntax(text.inert(code.strip("\n")), "python", theme=_THEME, word_wrap=True)
    return Padding(Group(source, Text(text.inert(output), "dim")), (0, 0, 0, 2), expand=False)


def under_review(code: str, language: str) -> RenderableType:
    """All of it. The numbers tell a new line from one that is folded."""
    shown = text.exact(code.strip("\n"))
    return Syntax(shown, language, theme=_THEME, word_wrap=True, line_numbers=True)


def files(changes: Sequence[FileChange], width: int, *, opened: bool) -> RenderableType:
    lines = []
    for name, edits in zip(views.file_lines(changes), views.brief_edits(changes), strict=True):
        lines.append(Text(text.one_line(f"± {name}", width - 2), "cyan"))
        for line in () if opened else edits:
            colour = _DIFF_COLOURS.get(line[0], "dim")
            lines.append(Text(f"  {line}", colour, no_wrap=True, overflow="ellipsis"))
    for line in text.inert("".join(one.diff for one in changes)).split("\n")[:-1] if opened else ():
        is_a_name = line.startswith(("--- ", "+++ "))
        lines.append(Text(line, "bold" if is_a_name else _DIFF_COLOURS.get(line[:1], "dim")))
    return Padding(Group(*lines), (0, 0, 0, 2), expand=False)


def frames(found: Sequence[Frame], root: str, width: int) -> list[Text]:
    """Children at work. Those that have ended give way when there are many."""
    rows = list(views.tree(found, root))
    shown = rows if len(rows) <= _MAX_FRAMES else [r for r in rows if r[1].status == "running"]
    lines = []
    for branch, frame in shown[:_MAX_FRAMES]:
        tokens = short_count(frame.usage.total_tokens)
        facts = f"  {frame.status} · {views.age(frame)} · {tokens} tokens"
        room = max(width - 2 - len(branch) - len(facts), 6)
        name = text.one_line(frame.brief or frame.name, room)
        lines.append(Text.assemble((f"  {branch}", "dim"), name, (facts, "dim")))
    return [*lines, tally(found)] if len(lines) < len(rows) else lines


def tally(found: Sequence[Frame], cell: int = 0) -> Text:
    counts = Counter(frame.status for frame in found)
    whose = f"cell {cell}'s " if cell else ""
    summary = ", ".join(f"{count} {status}" for status, count in counts.items())
    return Text(f"  └─ {whose}children: {summary}", "dim")


def queued(steering: Sequence[Line], waiting: Sequence[Line], width: int) -> list[Text]:
    """What was entered, and has yet to be read."""
    lines = [f"Steering: {one.typed}" for one in steering]
    lines += (f"Waiting: {one.typed}" for one in waiting)
    if len(lines) > _MAX_QUEUED:
        lines[_MAX_QUEUED - 1 :] = [f"and {len(lines) - _MAX_QUEUED + 1} more"]
    return [Text(text.one_line(line, width), "dim") for line in lines]


def short_count(number: int) -> str:
    if number < 1000:
        return str(number)
    return f"{number / 1000:.1f}k" if number < 999_950 else f"{number / 1e6:.1f}M"
