"""Turns a session's events into finished lines, which scroll away, and a live part below them."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain

from rich.console import Console, Group, RenderableType
from rich.text import Text

from rlm import text
from rlm.agent.events import Event, cell_result
from rlm.hosts import views
from rlm.hosts.terminal import layout
from rlm.hosts.terminal.figures import Figures
from rlm.wording import counted
from rlm_kernel.results import CellResult
from rlm_subagents.frames import Frame

_LIVE_LINES, _THOUGHT_LINES = 40, 4
_TAIL, _TAIL_LINES = 4000, 5
_REDRAWN = 600
_WIPE = "\x1b[H\x1b[2J\x1b[3J"


@dataclass
class _Question:
    whole: Sequence[RenderableType]
    reminder: Text
    """It stands in for a question that is taller than the window."""
    is_printed: bool = False


class Screen:
    def __init__(self, write: Callable[[str], object], width: Callable[[], int]) -> None:
        self.expanded = False
        self.busy_since: float | None = None
        self.preview = ""
        """From a command that the running cell waits for."""
        self.figures = Figures()
        self._write = write
        self._width = width
        self._reply = self._thought = self._draft = self._output = self._progress = ""
        self._question: _Question | None = None
        self._code: str | None = None
        self._cell_since = 0.0
        self._last_cell = self._written = 0
        self._typed = self._wants_gap = False
        self._watched: set[int] = set()
        self._shown = deque[Sequence[RenderableType]](maxlen=_REDRAWN)
        self._live_reply = lru_cache(1)(self._draw_reply)

    @property
    def busy(self) -> bool:
        return self.busy_since is not None or self._code is not None

    def render(self, *things: RenderableType) -> str:
        console = Console(
            force_terminal=True, color_system="standard", width=self._width(), theme=layout.STYLES
        )
        with console.capture() as captured:
            for thing in things:
                console.print(thing)
        return captured.get()

    def show(self, *things: RenderableType) -> None:
        if things:
            self._shown.append(things)
            self._write(layout.unpadded(self.render(*things)))
        self._wants_gap = False

    def redraw(self) -> None:
        """For another width. Terminals differ in how they fold old lines, so none can stay."""
        self._write(_WIPE + layout.unpadded(self.render(*chain.from_iterable(self._shown))))

    def forget_children(self) -> None:
        self._watched.clear()

    def remark(self, words: str, style: str = "dim") -> None:
        """It goes above a paragraph that is still being written."""
        self.show(Text(text.inert(words), style))
        self._wants_gap = bool(self._reply.strip())

    def said(self, line: str) -> None:
        self.show("", Text.assemble(("› ", "bold cyan"), (text.inert(line), "bold")))

    def on_event(self, event: Event) -> None:
        match event["type"]:
            case "thinking":
                self._thought += event["text"]
            case "text":
                self._end_thought()
                finished, self._reply = layout.split_finished(self._reply + event["text"])
                self._show_markdown(finished)
            case "writing":
                self.end_reply()
                self._written += event["characters"]
                self._draft = (self._draft + event["text"])[-_TAIL:]
            case "steered":
                self.end_reply()
            case "execute":
                self.begin_cell(event["code"])
            case "output":
                self.on_output(event["stream"], event["text"])
            case "cell":
                self.end_cell(cell_result(event))
            case "retry":
                self._reply = self._thought = ""
                self._end_draft()
                self.remark(
                    f"{event['reason'].rstrip('.')}. Trying again in {event['delay']:.0f} s."
                )
            case "correction":
                self.end_reply()
                self._code = None
                self._end_draft()
                self.remark(
                    event["text"] if event["switched"] else f"To the model: {event['text']}"
                )
                self._wants_gap = True
            case "plan" | "notice":
                self.end_reply()
                self.remark(event["text"], "cyan")
            case "plan_summary":
                self.show(Text("Approved and ticked:", "cyan"), layout.markdown(event["text"]), "")
            case "memory":
                self.remark(event["text"], "yellow" if event["failed"] else "dim")

    def replied(self, source: str) -> None:
        self._show_markdown(source)

    def _end_thought(self) -> None:
        words, self._thought = self._thought, ""
        if words.strip():
            wants_gap = self._wants_gap
            self._show_folding(lambda: [layout.thought(words)] if self.expanded else [])
            self._wants_gap = wants_gap

    def end_reply(self) -> None:
        self._end_thought()
        reply, self._reply = self._reply, ""
        self._show_markdown(reply)

    def _show_markdown(self, source: str) -> None:
        if source.strip():
            gap = [""] if self._wants_gap else []
            self.show(*gap, layout.markdown(source))
            self._wants_gap = True

    def begin_cell(self, code: str, *, typed: bool = False) -> None:
        self.end_reply()
        self._code, self._typed, self._cell_since = code, typed, time.monotonic()
        self._output = self._progress = self.preview = ""
        self._end_draft()

    def _end_draft(self) -> None:
        self._draft, self._written = "", 0

    def on_output(self, stream: str, words: str) -> None:
        if stream == "progress":
            self._progress = words
        else:
            self._output = (self._output + words)[-_TAIL:]

    def end_cell(self, result: CellResult) -> None:
        code, self._code = self._code or "", None
        self._last_cell = result.cell
        if not self._typed:
            self._show_folding(partial(self._cell, code, result))
        elif result.text != "[no output]":
            self.show(Text(text.inert(result.text)))
        if self._typed and result.files:
            self._show_folding(lambda: self._files(result) if self.expanded else [])
        self.show(*(Text(f"  {file}", "cyan") for file in self.figures.files_of(result)))
        self._wants_gap = not self._typed

    def _show_folding(self, parts: Callable[[], Sequence[RenderableType]]) -> None:
        """Each drawing asks for the parts again, since Ctrl-O changes them."""
        self.show(layout.Fitted(lambda width: Group(*parts())))

    def _cell(self, code: str, result: CellResult) -> list[RenderableType]:
        line = layout.finished_cell(code, result, self._width())
        if self.expanded:
            return [line, layout.opened(code, result.text), *self._files(result)]
        ending = (layout.beneath(one, self._width()) for one in views.ending(code, result))
        return [line, *ending, *map(layout.notice, result.notices), *self._files(result)]

    def _files(self, result: CellResult) -> list[RenderableType]:
        if not result.files:
            return []
        return [layout.files(result.files, self._width(), opened=self.expanded)]

    def ask(self, whole: Sequence[RenderableType], reminder: Text) -> None:
        """The question stays just above the input, whatever else is shown meanwhile."""
        self._question = _Question(whole, reminder)

    def end_question(self) -> None:
        self._print_question()
        self._question = None

    def _print_question(self) -> None:
        if self._question and not self._question.is_printed:
            self._question.is_printed = True
            self.show(*self._question.whole)

    def end_turn(self) -> None:
        self.end_reply()
        self.busy_since = self._code = None
        self._end_draft()

    def toggle(self) -> None:
        """Open every cell and thought, or fold them again."""
        self.expanded = not self.expanded
        self.redraw()

    def watch(self, found: Sequence[Frame], root: str) -> list[Frame]:
        """The frames to show live. A cell's fold into a count once none of them is at work."""
        cells = {frame.id: frame.cell for frame in found if frame.parent == root}
        by_cell: dict[int, list[Frame]] = {}
        for frame in found:
            top = frame.id[: len(root) + 1] + frame.id[len(root) + 1 :].partition(".")[0]
            by_cell.setdefault(cells.get(top, 0), []).append(frame)
        self._watched |= {cell for cell, some in by_cell.items() if any(f.active for f in some)}
        for cell in sorted(self._watched) if self._code is None else ():
            if not any(frame.active for frame in by_cell.get(cell, ())):
                self._watched.remove(cell)
                beneath = self._last_cell == cell
                if cell in by_cell:
                    self.show(layout.tally(by_cell[cell], 0 if beneath else cell))
                    self._wants_gap = True
        return [frame for cell in sorted(self._watched) for frame in by_cell.get(cell, ())]

    def live(self, children: Sequence[Frame], root: str, rows: int) -> str:
        """What is still changing, as ANSI text that ends in a newline, or nothing."""
        question = self._live_question(rows)
        frames = self._lines(*layout.frames(children, root, self._width()))
        lines = [*self._live_work(), *frames, *question]
        return "".join(f"{line}\n" for line in lines[-max(rows, 1) :])

    def _lines(self, *things: RenderableType) -> list[str]:
        return self.render(*things).split("\n")[:-1]

    def _live_question(self, rows: int) -> list[str]:
        if not (question := self._question):
            return []
        if not question.is_printed and len(lines := self._lines(*question.whole)) <= rows:
            return lines
        self._print_question()
        return self._lines("", question.reminder)

    def _live_work(self) -> list[str]:
        width, now = self._width(), time.monotonic()
        if self._code is not None:
            line = layout.running_cell(self._code, now - self._cell_since, self._progress, width)
            latest = views.last_states(f"{self._output}\n{self.preview}")[-_TAIL_LINES:]
            return self._lines(line, *(layout.beneath(one, width) for one in latest))
        lines = []
        if self._reply.strip():
            lines = [""] * self._wants_gap + self._live_reply(self._reply, width)
        elif self._thought.strip():
            lines = self._lines(layout.thought(self._thought[-_TAIL:]))[-_THOUGHT_LINES:]
        if self.busy_since is not None and not self._question:
            doing = "writing" if self._reply.strip() else "thinking"
            if self._written:
                doing = f"writing a cell · {counted(self._written, 'character')}"
            draft = [line for line in self._draft.split("\n") if line.strip()][-_TAIL_LINES:]
            lines += self._lines(
                layout.working(doing, now - self.busy_since),
                *(layout.being_written(line, width) for line in draft),
            )
        return lines

    def _draw_reply(self, reply: str, width: int) -> list[str]:
        return self._lines(layout.markdown(layout.end_of(reply, _LIVE_LINES)))[-_LIVE_LINES:]
