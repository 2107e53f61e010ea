"""The fenced protocol: a reply's Markdown code blocks are its cells.

Replies are stored as tool calls, as in the other protocol, and are turned back into text for each
request. So a conversation can change protocol, and nothing else needs to know of this one.
"""

import ast
import json
import os
import re
import textwrap
import warnings
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from rlm import markdown
from rlm.agent.events import Event, OnEvent
from rlm.agent.replies import BadCall, Call, Reply
from rlm.session.transcript import Message

_PYTHON = ("repl", "python", "python3", "py", "ipython")
_OPENING = r"(?:^(?P<margin>[ \t]*)|(?<=[:.]) ?(?=`+\w))(?P<fence>```+|~~~+)[ \t]*(?P<language>\w*)"
_BALANCED = r"(?:[^()]++|\((?:[^()]++|\([^()]*+\))*+\))*+"
_FINAL = rf"^[ \t]*FINAL(?P<variable>_VAR)?\((?P<argument>{_BALANCED}|(?s:.*))\)"
_MARKUP = re.compile(rf"{_OPENING}[^`\n]*\n|{_FINAL}", re.M)
_FINAL_IN_CODE = re.compile(r"^FINAL(?P<variable>_VAR)?\((?P<argument>.*)\)\s*\Z", re.M)
_MAY_BEGIN_MARKUP = re.compile(r"```|~~~|FINAL|(?:[`~]+|F(?:I(?:NA?)?)?)\Z")
# Models that were trained for the `rlms` library finish by filling in a dict.
_USES_ANSWER = re.compile(r"""\banswer\[["'](?:content|ready)["']\]""")
_SETS_READY = re.compile(r"""\banswer\b.*?\bready\b""", re.S)
_MAKE_ANSWER = 'try:\n    answer\nexcept NameError:\n    answer = {"content": "", "ready": False}'
_GIVE_ANSWER = (
    'if isinstance(answer, dict) and answer.get("ready"):\n'
    '    answer["ready"] = False\n'
    '    rlm.answer(answer.get("content"))'
)
# How the ids begin of the calls that we add to the model's own.
_ADDED, _GUESSED = "rlm_", "rlm_guess_"


class Block(NamedTuple):
    language: str
    code: str
    closed: bool

    @property
    def is_cell(self) -> bool:
        return self.language in _PYTHON and bool(self.code.strip())


class Scanned(NamedTuple):
    blocks: list[Block]
    prose: str
    """What stands before and between the cells."""
    final: re.Match[str] | None


def scan(text: str) -> Scanned:
    blocks, prose, position, kept_from = list[Block](), list[str](), 0, 0
    while (found := _MARKUP.search(text, position)) and found["fence"]:
        block, position = _block(text, found)
        blocks.append(block)
        if block.is_cell:
            prose.append(text[kept_from : found.start()].strip())
            kept_from = position
    return Scanned(blocks, "\n\n".join(filter(None, prose)), found)


def _block(text: str, opening: re.Match[str]) -> tuple[Block, int]:
    """The block that opens here, and where it ends."""
    language, fence = opening["language"].lower(), opening["fence"]
    closing = re.compile(rf"\n?^[ \t]*{fence}+[ \t\r]*$", re.M)
    ends = [(end.start(), end.end()) for end in closing.finditer(text, opening.end())]
    candidates = (
        (_unindented(text[opening.end() : stop], opening["margin"] or ""), after)
        for stop, after in ends or [(len(text), len(text))]
    )
    first = code, after = next(candidates)
    # A cell that writes Markdown has fences of its own, inside a string.
    while language in _PYTHON and _ends_inside_a_string(code):
        if (code_and_end := next(candidates, None)) is None:
            code, after = first
            break
        code, after = code_and_end
    return Block(language, code, bool(ends)), after


def _unindented(code: str, margin: str) -> str:
    return re.sub(f"^{margin}", "", code, flags=re.M) if margin else code


def _ends_inside_a_string(code: str) -> bool:
    found = syntax_of(code)
    return isinstance(found, SyntaxError) and "unterminated triple-quoted" in found.msg


def syntax_of(code: str) -> ast.Module | SyntaxError:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(textwrap.dedent(code))
    except SyntaxError as error:
        return error
    except (ValueError, RecursionError, MemoryError) as error:
        return SyntaxError(str(error))


# From a reply's text to calls


def with_calls(reply: Reply, variables: Container[str]) -> Reply:
    blocks, prose, final = scan(reply.text)
    cells = [block.code for block in blocks if block.is_cell]
    if reply.finish == "length" and not (cells and blocks[-1].closed):
        return reply
    if cells and (inside := _FINAL_IN_CODE.search(cells[-1])):
        cells[-1] = cells[-1][: inside.start()].rstrip()
        ending = [_call(_ADDED, f"rlm.answer({_expression(inside)})")]
    elif final and (final["variable"] or _names_a_variable(final, variables, cells)):
        ending = [_call(_ADDED, f"rlm.answer({_unquoted(final['argument'])})")]
    elif final and cells:
        ending = [_call(_GUESSED, f"rlm.answer({_unquoted(final['argument'])!r})")]
    elif final:
        return replace(reply, text=_unquoted(final["argument"]), native=b"")
    else:
        ending = [_call(_ADDED, _GIVE_ANSWER)] if any(map(_SETS_READY.search, cells)) else []
    calls = [_call("call_", code) for code in cells if code] + ending
    if any(map(_USES_ANSWER.search, cells)):
        calls.insert(0, _call(_ADDED, _MAKE_ANSWER))
    # What was cut off, if anything, is the prose that is dropped.
    return replace(reply, text=prose, calls=calls, finish="stop", native=b"") if calls else reply


def _call(prefix: str, code: str) -> Call:
    return Call(prefix + os.urandom(6).hex(), "execute", json.dumps({"code": code}))


def _expression(final: re.Match[str]) -> str:
    return _unquoted(final["argument"]) if final["variable"] else final["argument"]


def _names_a_variable(final: re.Match[str], variables: Container[str], cells: list[str]) -> bool:
    name = final["argument"].strip()
    bound_here = name.isidentifier() and re.search(rf"^{name} *=", "\n".join(cells), re.M)
    return name in variables or bool(bound_here)


def _unquoted(argument: str) -> str:
    match syntax_of(argument := argument.strip()):
        case ast.Module([ast.Expr(ast.Constant(str(text)))]):
            return text
    return argument


def check_still_wanted(call: Call, results: Sequence[Message]) -> None:
    """A reply's later blocks were written in the hope that these results would be good."""
    if any(result.data["status"] != "ok" for result in results):
        raise BadCall("The rest of your reply was not run, because of this failure.")
    printed = "\n".join(result.text for result in results if result.text != "[no output]")
    if call.id.startswith(_GUESSED) and printed:
        answer = _unquoted(call.parse()[0].removeprefix("rlm.answer"))
        if not re.search(rf"(?<![\w.]){re.escape(answer)}(?!\.?\w)", printed):
            raise BadCall("Your FINAL was written before this output. Read it, and answer again.")


def is_last(call: Call, calls: Sequence[Call]) -> bool:
    """Whether the model will now read the output, and write on."""
    return call is calls[-1] and not call.id.startswith(_ADDED)


def own_code(calls: Sequence[Sequence[str]]) -> Iterator[str]:
    """The cells that the model itself wrote."""
    for call in (Call(*one) for one in calls):
        if not call.id.startswith(_ADDED):
            try:
                yield call.parse()[0]
            except BadCall:
                yield call.arguments


# From stored messages to a request


def as_turns(messages: Sequence[Message]) -> list[Message]:
    """With no calls or results, and with roles that alternate, as some chat templates need."""
    turns: list[Message] = []
    for turn in filter(None, map(_as_turn, _without_failed_calls(messages))):
        if turns and turns[-1].role == turn.role == "user":
            before = turns.pop()
            images = [*before.data.get("images", ()), *turn.data.get("images", ())]
            data = {"images": images, "prefix": before.data.get("prefix")}
            parts = [before.content, turn.content]
            if "previews" in turn.data:  # A small model heeds what it has read last.
                notes = replace(before, text="").content
                parts = [notes, turn.content, f"Task: {before.text}", turn.data.get("lead", "")]
            turn = Message(before.id, "user", "\n\n".join(filter(None, parts)), data)
        turns.append(turn)
    return turns


def _without_failed_calls(messages: Sequence[Message]) -> Iterator[Message]:
    """A model would copy what it wrote under the other protocol, and that was never run."""
    dropped = False
    for message in messages:
        data, is_correction = message.data, dropped and not message.text
        dropped = "fault" in data and data.get("written_for") == "tools"
        if not (dropped or (is_correction and message.role == "user" and "previews" not in data)):
            yield message


def _as_turn(message: Message) -> Message | None:
    data = message.data
    if message.role == "tool":
        if data["id"].startswith(_ADDED) and message.content == "[no output]":
            return None
        label = "" if data.get("status") == "refused" else "Output:\n"
        return Message(message.id, "user", label + message.text, data)
    if message.role == "assistant" and data["calls"]:
        text = as_text(message.text, data["calls"]) or "Done."
        return Message(message.id, "assistant", text, data | {"calls": [], "native": b""})
    return message if message.content.strip() or data.get("images") else None


def as_text(prose: str, calls: Sequence[Sequence[str]]) -> str:
    blocks = (markdown.fenced(code, "python") for code in own_code(calls))
    return "\n".join(filter(None, [prose, *blocks]))


class ProseStream:
    """Passes a reply's text on as far as its first block, since hosts show cells themselves."""

    def __init__(self, emit: OnEvent) -> None:
        self._emit = emit
        self._shown = self._held = ""

    def __call__(self, event: Event) -> None:
        if event["type"] == "text":
            self._held += event["text"]
            markup = _MAY_BEGIN_MARKUP.search(self._held)
            self._show(self._held[: markup.start()] if markup else self._held)
            if self._held.lstrip().startswith("```"):
                piece = event["text"]
                self._emit({"type": "writing", "characters": len(piece), "text": piece})
            return
        if event["type"] == "retry":
            self._shown = self._held = ""
        self._emit(event)

    def finish(self, text: str) -> None:
        """`text` is what was kept of the reply."""
        shown = self._shown.lstrip()
        if text.lstrip().startswith(shown):
            self._show(text.lstrip()[len(shown) :])
        elif not shown.startswith(text):
            self._show(f"\n{text}")

    def _show(self, text: str) -> None:
        if text:
            self._shown, self._held = self._shown + text, self._held[len(text) :]
            self._emit({"type": "text", "text": text})
