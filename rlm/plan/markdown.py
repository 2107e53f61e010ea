"""Finds the headings and boxes in Markdown, and the slips that would quietly hide them."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from rlm.plan import boxes
from rlm.plan.records import Problem, Task

if TYPE_CHECKING:
    from markdown_it.token import Token

_HIDDEN_HEADING = re.compile(r"##[ \t]")
_UNCLEAR = (
    "this looks like a task, but counts only as `- [ ] task`; write it so, or quote it as code"
)
_HTML_END = re.compile(r"</\w+\s*>|-->")
_FRONT_MATTER = re.compile(r"---[ \t]*\n[\w-]+:.*\n(?:.*\n)*?---[ \t]*\n")
# Pasted, or typed through an input method, they look like any other.
_ODD_SPACE = re.compile("[\xa0\u202f\u3000]")


class Heading(NamedTuple):
    line: int
    text: str
    underlined: bool


class Box(NamedTuple):
    line: int
    task: Task


class Outline(NamedTuple):
    titles: list[Heading]
    headings: list[Heading]
    boxes: list[Box]
    slips: list[Problem]


def outline(text: str) -> Outline:
    """The text's lines end with a line feed alone."""
    from rlm.plan import blocks  # Most sessions have no plan, and markdown-it is slow to load.

    # Its closing dashes would make a heading of it.
    skipped = found[0] if (found := _FRONT_MATTER.match(text)) else ""
    body = "\n" * skipped.count("\n") + _ODD_SPACE.sub(" ", text[len(skipped) :])
    tokens, lines = blocks.parse(body), body.split("\n")
    headings = _headings(tokens, "h2")
    found_boxes, unclear = _tasks(tokens, lines, headings[0].line if headings else len(lines))
    unclear += _boxes_set_apart(tokens, lines)
    slips = [
        *_unspaced_headings(tokens),
        *_absorbed_headings(tokens, lines),
        *_open_fences(tokens),
        *_open_html(tokens),
        *(Problem(line, "unclear_task", _UNCLEAR) for line in sorted(set(unclear))),
    ]
    return Outline(_headings(tokens, "h1"), headings, found_boxes, slips)


def _line(token: Token) -> int:
    return token.map[0] + 1 if token.map else 1


def _headings(tokens: Sequence[Token], tag: str) -> list[Heading]:
    """One inside a quotation or a list item is part of that."""
    return [
        Heading(_line(opening), inline.content, opening.markup in ("=", "-"))
        for opening, inline in itertools.pairwise(tokens)
        if opening.tag == tag and opening.type == "heading_open" and not opening.level
    ]


def _tasks(
    tokens: Sequence[Token], lines: Sequence[str], first_batch: int
) -> tuple[list[Box], list[int]]:
    """The boxes, and the lines with something like one that could not be ticked."""
    found: list[tuple[int, bool, list[str]]] = []
    unclear = []
    for token, listed, in_table in _texts(tokens):
        parts = token.content.split("\n")
        start = _first_line(token, parts[0], lines)
        words: list[str] = []
        for number, part in enumerate(parts, start):
            begins_item = listed and number == start
            if not in_table and (box := boxes.read(part, listed=begins_item)):
                part, words = box.text, []
                found.append((number, box.done, words))
            elif boxes.nearly_begins(part, listed=begins_item) and _may_be_a_box(part, in_table):
                unclear.append(number)
            if number > first_batch and boxes.stands_within(part):  # A preamble may have a legend.
                unclear.append(number)
            words.append(part)
    tasks = [Box(line, Task(normalised(" ".join(words)), done)) for line, done, words in found]
    return tasks, unclear


def _first_line(token: Token, text: str, lines: Sequence[str]) -> int:
    """The parser strips leading lines that hold only unusual spaces."""
    span = range(*token.map or (0, 0))
    return next((index + 1 for index in span if text.strip() in lines[index]), _line(token))


def _may_be_a_box(text: str, in_table: bool) -> bool:
    """A table of defaults has empty lists."""
    return not (in_table and text == "[]")


def _texts(tokens: Sequence[Token]) -> Iterator[tuple[Token, bool, bool]]:
    """All but the title and the batches' headings, with whether it begins an item or is a cell."""
    for index, token in enumerate(tokens):
        if token.type == "task":
            yield token, True, False
        elif token.type == "inline":
            item, block = tokens[index - 2], tokens[index - 1]
            if block.level or block.tag not in ("h1", "h2"):
                listed = item.type == "list_item_open" or "#" in block.markup
                yield token, listed, block.tag in ("td", "th")


def _boxes_set_apart(tokens: Sequence[Token], lines: Sequence[str]) -> Iterator[int]:
    """Those that became code by a slip of indentation, or HTML by a fold with no blank line."""
    for token in tokens:
        if token.type not in ("code_block", "html_block"):
            continue
        start = _line(token)
        found = [start + index for index in _lines_like_boxes(token.content)]
        if token.type == "html_block":
            if re.match(r"\s*<(details|summary|input)\b", token.content, re.I):
                yield from found
        elif start in found or not _follows_a_colon(lines, start):  # Otherwise it is a sample.
            yield from found


def _follows_a_colon(lines: Sequence[str], line: int) -> bool:
    earlier = (lines[index].rstrip() for index in reversed(range(line - 1)))
    return next(filter(None, earlier), "").endswith(":")


def _lines_like_boxes(text: str) -> Iterator[int]:
    """In text that may be code, so a bullet is needed. They count from 0."""
    for index, line in enumerate(text.split("\n")):
        if boxes.read(line, listed=False) or line.lstrip().startswith(("[ ] ", "☐", "<input")):
            yield index


def _first_hidden(text: str) -> int | None:
    """The first line that would have been a heading or a task. They count from 0."""
    headings = (n for n, line in enumerate(text.split("\n")) if _HIDDEN_HEADING.match(line))
    return min((*headings, *_lines_like_boxes(text)), default=None)


def normalised(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def _unspaced_headings(tokens: Sequence[Token]) -> Iterator[Problem]:
    """Markdown reads one as text, which would join two batches."""
    for block, inline in itertools.pairwise(tokens):
        lines = inline.content.split("\n") if block.type == "paragraph_open" else []
        for number, line in enumerate(lines, _line(inline)):
            if re.match(r"##\w", line):
                yield Problem(number, "unspaced_heading", "a heading needs a space after `##`")


def _absorbed_headings(tokens: Sequence[Token], lines: Sequence[str]) -> Iterator[Problem]:
    """Straight after a list, an underlined heading is read as the last item's text and a rule."""
    for before, rule, after in zip(tokens, tokens[1:], tokens[2:], strict=False):
        if (
            rule.type == "hr"
            and before.type.endswith("list_close")
            and after.type != "heading_open"
        ):
            text, dashes = lines[_line(rule) - 2 : _line(rule)]
            if re.fullmatch(r"-+\s*", dashes) and re.match(rf"(?!{boxes.MARKER}\s)\S", text):
                message = "put a blank line before this heading, or after it if it is plain text"
                yield Problem(_line(rule) - 1, "unspaced_heading", message)


def _open_fences(tokens: Sequence[Token]) -> Iterator[Problem]:
    """Markdown lets a fence run to the end of the file, which would hide the later batches."""
    for fence in tokens[-1:]:
        if fence.type == "fence" and fence.map and _first_hidden(fence.content) is not None:
            inside = len(fence.content.removesuffix("\n").split("\n"))
            if fence.map[1] - fence.map[0] == inside + 1:
                message = "this code fence is never closed, so it hides all that follows"
                yield Problem(_line(fence), "open_fence", message)


def _open_html(tokens: Sequence[Token]) -> Iterator[Problem]:
    """A block runs on past its last closing tag to a blank line, and a comment to the very end."""
    for block in tokens:
        if block.type == "html_block":
            rest = _HTML_END.split(block.content)[-1]
            if (hidden := _first_hidden(rest)) is not None:
                line = _line(block) + block.content.count("\n") - rest.count("\n") + hidden
                cure = "close it, or put a blank line after it"
                yield Problem(_line(block), "open_html", f"this HTML hides line {line}; {cure}")
