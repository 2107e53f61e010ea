"""Finds the headings and boxes in Markdown, and the slips that would quietly hide them."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from rlm.plan.records import Problem, Task

if TYPE_CHECKING:
    from markdown_it.token import Token

_BOX = re.compile(r"\[([ xX])\](?:\s+|$)")
MARKER = r"(?:[-*+]|[0-9]{1,9}[.)])"
_SWALLOWED = re.compile(rf"^(##[ \t]|{MARKER}[ \t]+\[[ xX]\])", re.MULTILINE)
_HTML_END = re.compile(r"</\w+\s*>|-->")
_FRONT_MATTER = re.compile(r"---[ \t]*\n[\w-]+:.*\n(?:.*\n)*?---[ \t]*\n")
# Pasted, or typed through an input method, they look like any other.
_ODD_SPACE = re.compile("[\xa0\u202f\u3000]")


class TooComplex(Exception):
    def __init__(self, line: int, message: str) -> None:
        self.problem = Problem(line, "too_large", message)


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
    slips = [
        *_unspaced_headings(tokens),
        *_absorbed_headings(tokens, lines),
        *_open_fences(tokens),
        *_open_html(tokens),
    ]
    return Outline(_headings(tokens, "h1"), _headings(tokens, "h2"), _boxes(tokens, lines), slips)


def _line(token: Token) -> int:
    return token.map[0] + 1 if token.map else 1


def _headings(tokens: Sequence[Token], tag: str) -> list[Heading]:
    """One inside a quotation or a list item is part of that."""
    return [
        Heading(_line(opening), inline.content, opening.markup in ("=", "-"))
        for opening, inline in itertools.pairwise(tokens)
        if opening.tag == tag and opening.type == "heading_open" and not opening.level
    ]


def _boxes(tokens: Sequence[Token], lines: Sequence[str]) -> list[Box]:
    boxes = []
    for item in _item_texts(tokens):
        box, line = _BOX.match(item.content), _line(item)
        # The parser strips a first line of unusual spaces, and a box below it could not be ticked.
        if box and "[" in lines[line - 1]:
            boxes.append(Box(line, Task(normalised(item.content[box.end() :]), box[1] != " ")))
    return boxes


def _item_texts(tokens: Sequence[Token]) -> Iterator[Token]:
    for index, token in enumerate(tokens):
        if token.type == "task":
            yield token
        elif token.type == "inline":
            item, block = tokens[index - 2], tokens[index - 1]
            if item.type == "list_item_open" and "#" not in block.markup:
                yield token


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
            if re.fullmatch(r"-+\s*", dashes) and re.match(rf"(?!{MARKER}\s)\S", text):
                message = "put a blank line before this heading, or after it if it is plain text"
                yield Problem(_line(rule) - 1, "unspaced_heading", message)


def _open_fences(tokens: Sequence[Token]) -> Iterator[Problem]:
    """Markdown lets a fence run to the end of the file, which would hide the later batches."""
    for fence in tokens[-1:]:
        if fence.type == "fence" and fence.map and _SWALLOWED.search(fence.content):
            inside = len(fence.content.removesuffix("\n").split("\n"))
            if fence.map[1] - fence.map[0] == inside + 1:
                message = "this code fence is never closed, so it hides all that follows"
                yield Problem(_line(fence), "open_fence", message)


def _open_html(tokens: Sequence[Token]) -> Iterator[Problem]:
    """A block runs on past its last closing tag to a blank line, and a comment to the very end."""
    for block in tokens:
        if block.type == "html_block":
            rest = _HTML_END.split(block.content)[-1]
            if hidden := _SWALLOWED.search(rest):
                line = _line(block) + block.content.count("\n") - rest.count("\n", hidden.start())
                cure = "close it, or put a blank line after it"
                yield Problem(_line(block), "open_html", f"this HTML hides line {line}; {cure}")
