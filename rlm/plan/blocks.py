"""Markdown's blocks, as markdown-it reads them, in bounded time."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.token import Token

from rlm.plan.boxes import MARKER
from rlm.plan.records import TooComplex

_MAX_LEVEL = 200  # A list takes two.
_MAX_EFFORT = 1_000_000  # A plan of 1 MiB with nested tasks takes about half of it.
_CHARACTERS_IN_A_STEP = 32
# What follows it cannot continue it.
_LONE_TASK = re.compile(rf"{MARKER} (\[[ xX]\] .*)\n(?={MARKER} \[|#{{1,6}} |\n+\S)")


def _count_effort(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    """A quotation reads ahead once for each level, and some texts take quadratic time."""
    unread = state.eMarks[line] - state.bMarks[line] - state.tShift[line]
    state.env["steps"] += 1 + unread // _CHARACTERS_IN_A_STEP
    if state.level >= _MAX_LEVEL:
        raise TooComplex(line + 1, "lists and quotations nest too deeply here")
    if state.env["steps"] + len(state.tokens) > _MAX_EFFORT:
        raise TooComplex(line + 1, "this takes too long to read; nest less, or shorten the plan")
    return False


def _lone_task(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    """A shortcut past the rule for lists, which is slow, for the line that plans are made of."""
    if state.level or not (found := _LONE_TASK.match(state.src, state.bMarks[line])):
        return False
    state.line = line + 1
    state.tokens.append(Token("task", "", 0, map=[line, state.line], content=found[1]))
    return True


# At its own limit on nesting, the parser would quietly drop all that follows.
PARSER = MarkdownIt("commonmark", {"maxNesting": 2 * _MAX_LEVEL}).enable("table").disable("inline")
_READ_AHEAD = ["paragraph", "reference", "blockquote", "list"]
PARSER.block.ruler.before("table", "effort", _count_effort, {"alt": _READ_AHEAD})
PARSER.block.ruler.before("table", "lone_task", _lone_task)


def parse(text: str) -> list[Token]:
    return PARSER.parse(text, {"steps": 0})
