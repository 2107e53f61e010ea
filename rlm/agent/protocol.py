"""Judges whether a reply does what its protocol asks, and what to tell the model if not."""

import ast
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from rlm.agent import fenced
from rlm.agent.coaching import UNCHANGED
from rlm.agent.intent import asks_for_code, plainly_asks_to_see
from rlm.agent.previews import files_named, unread
from rlm.agent.replies import Reply
from rlm.session.transcript import Message

Protocol = Literal["tools", "fenced"]

CUT_OFF = "Your reply was cut off at the length limit, and nothing in it was run. Write less."
_TO_RUN: dict[Protocol, str] = {"tools": "Call execute", "fenced": "Write a ```python block"}
_EMPTY = "Your reply was empty. {}, or give your answer as text."
_MALFORMED = (
    "Your call was malformed, so nothing was run. Call execute again, with the code as one string. "
    "If the code is long, run it in smaller cells."
)
_PRINTED_CALL = "You wrote a tool call as text, so nothing was run. {} to run code."
_MISSED_CALL = (
    "Code in a reply's text is never run. Call execute to run it. If it is only for the user to "
    "read, answer again with it in a ```text block."
)
_SWITCHED = (
    "The model did not call execute as it should have, and nothing was run. From now on, its "
    "```python blocks are its cells (the fenced protocol)."
)
_MEANT_TO_RUN = (
    "The task asks for code, so your block was not run. If it is only for the user to read, answer "
    "again with it in a ```text block. If the task needs it to be run, write it again."
)
_NOT_PYTHON = 'Only ```python blocks are run. Run a command from one, as in print(sh("ls")).'
_REPEATED = (
    "You have just run this code, so it was not run again. If its output answers the task, give "
    "the answer now, in plain words with no code. If not, write different code."
)
_REPEATED_FAILURE = "This code has just failed, so it was not run again. Write different code."
_ONLY_COMMENTS = (
    "Your block has only comments, so nothing was run. Write real code, which can open the files "
    "here, or give your answer in plain words."
)
_GAVE_UP = "Your last block failed, so the task is not done. Write a corrected ```python block."
_CODE_FIRST = "[Do not answer yet. Say what the code must do, and write the ```python block.]"
_NO_LOOK = (
    "You have not run anything yet. You can read the files here yourself, and any `context` "
    "variable. Write a ```python block that does the task."
)

_COMMAND_LANGUAGES = ("bash", "sh", "shell", "sql")
_CALL_MARKUP = re.compile(
    r"""(?<!`)(?:<tool_call>|<function=|\[TOOL_CALLS\]|<\|python_tag\|>|<invoke\ name=)
      | \{\s*["'](?:name|tool|function)["']\s*:\s*["'](?:functions\.)?execute["']
      | ,\s*["']name["']\s*:\s*["']execute["']\s*\}
      | \A\W*execute\s*\(\s*(?:code\s*=|["'{])
    """,
    re.X,
)
_CANNOT_SEE = re.compile(
    r"""\b I (?:.ll|\ will|\ would|.d)? \ need\ (?:to\ (?:see|know|access)|access)\b
      | \b (?:please|(?:can|could)\ you) \ (?:provide|share|paste|upload)\b
      | \b I \ (?:don.t|do\ not)\ have\ (?:direct\ )?access\b
      | \b I (?:\ can.t|\ cannot|.m\ unable\ to) \ (?:directly|access|see|open|run)\b
    """,
    re.I | re.X,
)
_AN_ACKNOWLEDGEMENT = 7
"""The most words that a reply can have and say nothing about the input."""


class Fault(NamedTuple):
    """Why a reply is no answer and none of it is run."""

    correction: str
    switches: bool = False
    """Whether the conversation changes to the fenced protocol."""


def last_used(messages: Sequence[Message], model: str) -> Protocol:
    """The protocol in which this model left the conversation."""
    replies = (m.data for m in reversed(messages) if m.role == "assistant")
    data = next((data for data in replies if data.get("model") == model), {})
    return "fenced" if data.get("protocol") == "fenced" else "tools"


def fault_in(
    reply: Reply,
    protocol: Protocol,
    messages: Sequence[Message],
    cwd: Path,
    *,
    may_switch: bool,
    chosen: bool,
) -> Fault | None:
    """`messages` led up to the reply. The user has `chosen` the protocol, or else rlm has."""
    if reply.finish == "malformed":
        return Fault(_MALFORMED)
    untried = may_switch and not has_run(messages)
    if reply.calls and protocol == "tools":
        return Fault(_SWITCHED, switches=True) if untried and _is_confused(reply) else None
    turn = since_the_task(messages)
    if reply.calls and not chosen and _may_be_for_show(reply, turn):
        return Fault(_MEANT_TO_RUN)
    if (blocks := list(fenced.own_code(reply.calls))) and not any(map(_has_a_statement, blocks)):
        return Fault(_ONLY_COMMENTS)
    if reply.calls:
        return _repeat(reply, turn)
    task = turn[0].text if turn else ""
    replies = (m.data.get("fault") for m in reversed(turn) if m.role == "assistant")
    corrections = list(itertools.takewhile(bool, replies))
    printed = _is_a_printed_call(reply.text, task)
    missed = may_switch and _is_a_missed_call(reply, task, turn)
    if untried and missed and turn and _has_input(turn, cwd):
        return Fault(_SWITCHED, switches=True)
    if untried and not printed and _is_blind(reply, turn, cwd):
        return Fault(_SWITCHED, switches=True)
    # A model is reminded once if it has called before, or has tried to, or has no input to work on.
    # Its code may be only for show, and after a change the same block would be run.
    if may_switch and corrections and (printed or missed):
        return Fault(_SWITCHED, switches=True)
    if printed or missed:
        return Fault(_PRINTED_CALL.format(_TO_RUN[protocol]) if printed else _MISSED_CALL)
    if reply.finish == "length":
        return Fault(CUT_OFF)
    if not reply.text.strip():
        return Fault(_EMPTY.format(_TO_RUN[protocol]))
    if protocol == "fenced":
        reminder = _unfinished_work(turn) if has_run(turn) else _before_any_cell(reply, turn, cwd)
        return Fault(reminder) if reminder and reminder not in corrections else None
    return None


def first_step(turn: Sequence[Message], cwd: Path) -> str:
    """Shown the start of a file, a small model takes that for all of it, and answers at once."""
    return _CODE_FIRST if _has_input(turn, cwd) and not asks_for_code(turn[0].text) else ""


def has_run(messages: Sequence[Message]) -> bool:
    """A call that was refused has a result too."""
    return any(m.role == "tool" and m.data.get("status") != "refused" for m in messages)


def since_the_task(messages: Sequence[Message]) -> Sequence[Message]:
    starts = (i for i in reversed(range(len(messages))) if messages[i].role == "user")
    return messages[next((i for i in starts if messages[i].text), len(messages)) :]


def only_shows(text: str, messages: Sequence[Message], cwd: Path) -> bool:
    """Whether a fenced reply's blocks answer a plain request to be shown code."""
    turn = since_the_task(messages)
    if not turn or has_run(turn) or not any(block.is_cell for block in fenced.scan(text).blocks):
        return False
    return plainly_asks_to_see(turn[0].text) and not _has_input(turn, cwd)


def _may_be_for_show(reply: Reply, turn: Sequence[Message]) -> bool:
    """Whether to ask the model, once a task, if it means its first blocks to be run."""
    if not turn or has_run(turn) or any(m.data.get("fault") == _MEANT_TO_RUN for m in turn):
        return False
    return any(fenced.own_code(reply.calls)) and asks_for_code(turn[0].text)


def _is_a_printed_call(text: str, task: str) -> bool:
    if found := _CALL_MARKUP.search(text):
        return found[0] not in task  # The user may be asking about that very markup.
    blocks = fenced.scan(text).blocks
    try:
        value = json.loads(blocks[0].code if blocks else text, strict=False)
    except (ValueError, RecursionError):
        return False
    # The arguments alone, unless the task asks for an object with that key.
    arguments = isinstance(value, dict) and value.keys() - {"timeout"} == {"code"}
    return arguments and "(" in str(value["code"]) and '"code"' not in task


def _is_confused(reply: Reply) -> bool:
    """A server can force a call out of a model that has written tool markup all over its text."""
    return "<tools>" in reply.text or bool(_CALL_MARKUP.search(reply.text))


def _is_a_missed_call(reply: Reply, task: str, turn: Sequence[Message]) -> bool:
    blocks = [block for block in fenced.scan(reply.text).blocks if _is_code(block)]
    if not blocks or asks_for_code(task):
        return False
    results = [m for m in turn if m.role == "tool"]
    if not results or results[-1].data.get("status") == "error":
        return True
    # After work that went well, code is a quotation, unless the reply stops for its output.
    seen = "\n".join(code for m in turn for code in fenced.own_code(m.data.get("calls", ())))
    last = blocks[-1]
    stops = reply.text.rstrip().endswith(("```", "~~~")) or not last.closed
    return stops and last.is_cell and _acts(last.code) and last.code.strip() not in seen


def _is_code(block: fenced.Block) -> bool:
    untagged = not block.language and _acts(block.code)
    return block.is_cell or block.language in _COMMAND_LANGUAGES or untagged


def _acts(code: str) -> bool:
    tree = fenced.syntax_of(code)
    statements = tree.body if isinstance(tree, ast.Module) else []
    return any(isinstance(one, ast.Expr) and isinstance(one.value, ast.Call) for one in statements)


def _has_a_statement(code: str) -> bool:
    tree = fenced.syntax_of(code)
    return not isinstance(tree, ast.Module) or bool(tree.body)


def _has_context(turn: Sequence[Message]) -> bool:
    return any("variable `context`" in note for m in turn for note in m.data.get("notes", ()))


def _has_input(turn: Sequence[Message], cwd: Path) -> bool:
    return _has_context(turn) or bool(unread(files_named(turn[0].text, cwd), turn[0]))


def _is_blind(reply: Reply, turn: Sequence[Message], cwd: Path) -> bool:
    """Whether it talks about an input that it has not looked at, or asks to be shown it."""
    if not turn or asks_for_code(turn[0].text):
        return False
    says_something = len(reply.text.split()) > _AN_ACKNOWLEDGEMENT
    return bool((says_something and _has_input(turn, cwd)) or _CANNOT_SEE.search(reply.text))


def _before_any_cell(reply: Reply, turn: Sequence[Message], cwd: Path) -> str:
    has_code = any(map(_is_code, fenced.scan(reply.text).blocks))
    if has_code and turn and not asks_for_code(turn[0].text):
        return _NOT_PYTHON
    return _NO_LOOK if _has_context(turn) or _is_blind(reply, turn, cwd) else ""


def _repeat(reply: Reply, turn: Sequence[Message]) -> Fault | None:
    asked = next((i for i in reversed(range(len(turn))) if turn[i].data.get("calls")), None)
    if asked is None:
        return None
    before, now = (
        list(map(_meaning, fenced.own_code(calls)))
        for calls in (turn[asked].data["calls"], reply.calls)
    )
    statuses = {m.data.get("status") for m in turn[asked:] if m.role == "tool"}
    # A cell that a kill, a timeout or an interrupt cut short may be run again.
    if not now or now != before or not statuses <= {"ok", "error", "refused"}:
        return None
    if unsaved := _unsaved_work(turn):
        return Fault(unsaved)
    return Fault(_REPEATED_FAILURE if "error" in statuses else _REPEATED)


def has_just_repeated(messages: Sequence[Message]) -> bool:
    last = next((m.data for m in reversed(messages) if m.role == "assistant"), {})
    return last.get("fault") in (_REPEATED, _REPEATED_FAILURE)


def only_quotes(text: str, messages: Sequence[Message]) -> bool:
    """Whether a fenced reply is an answer that shows definitions which have already been run."""
    cells = [block.code for block in fenced.scan(text).blocks if block.is_cell]
    if not cells:
        return False
    turn = since_the_task(messages)
    ran = {_meaning(code) for m in turn for code in fenced.own_code(m.data.get("calls", ()))}
    is_old = all(_meaning(code) in ran and _only_defines(code) for code in cells)
    return is_old and not _unfinished_work(turn)


def _only_defines(code: str) -> bool:
    tree = fenced.syntax_of(code)
    kinds = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom
    return isinstance(tree, ast.Module) and all(isinstance(one, kinds) for one in tree.body)


def _unfinished_work(turn: Sequence[Message]) -> str:
    last = next((m.data for m in reversed(turn) if m.role == "tool"), {})
    told = any(m.data.get("fault") == _GAVE_UP for m in turn)
    return _GAVE_UP if last.get("status") == "error" and not told else _unsaved_work(turn)


def _unsaved_work(turn: Sequence[Message]) -> str:
    """What the model was told, if its last cell failed to change a file."""
    last = next((m.data for m in reversed(turn) if m.role == "tool"), {})
    return next((note for note in last.get("notes", ()) if UNCHANGED in note), "")


def _meaning(code: str) -> str:
    """The same for cells that differ only in comments and layout."""
    tree = fenced.syntax_of(code)
    return ast.dump(tree) if isinstance(tree, ast.Module) else code.strip()
