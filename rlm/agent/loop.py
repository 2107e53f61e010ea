"""The agent: ask the model, run its cells, and go on until it answers in plain text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import anyio

from rlm.agent import prompt
from rlm.agent.conversation import Conversation, call_key
from rlm.agent.events import OnEvent, cell_event
from rlm.agent.models import Models
from rlm.agent.providers import Choice
from rlm.agent.replies import BadCall, Call, Reply
from rlm.agent.usage import ModelError, Usage
from rlm.session import reports
from rlm.session.evaluator import Evaluator
from rlm.session.transcript import Message
from rlm_kernel.mounts import Mount
from rlm_namespace.errors import UsageError

_MAX_CORRECTIONS = 3
_EMPTY = "Your reply was empty. Call execute, or give your answer as text."
_CUT_OFF = "Your reply was cut off at the length limit, and nothing in it was run. Write less."


@dataclass(frozen=True)
class Answer:
    text: str
    value: Any
    status: Literal["completed", "halted", "cancelled"]
    usage: Usage


class Agent:
    def __init__(
        self, evaluator: Evaluator, models: Models, mounts: Sequence[Mount], cwd: Path
    ) -> None:
        self._evaluator = evaluator
        self._models = models
        self._mounts = mounts
        self._cwd = cwd
        self._conversation = Conversation(evaluator.store)
        self._changes_told: int | None = None
        self._scope = anyio.CancelScope()
        self._interrupted = False
        self._usage = Usage()

    async def ask(self, task: str | None, model: Choice, max_steps: int, emit: OnEvent) -> Answer:
        """With no task, carry on from wherever the conversation stopped."""
        self._usage, self._interrupted = Usage(), False
        if (earlier := await self._begin(task)) is not None:
            return Answer(earlier, earlier, "completed", self._usage)
        faults = 0
        for _ in range(max_steps):
            if (reply := await self._query(model, emit)) is None:
                break
            message = await self._conversation.add("assistant", reply.text, **reply.stored())
            if _is_answer(message):
                return Answer(reply.text, reply.text, "completed", self._usage)
            fault = await self._act(reply, message, emit)
            faults = faults + 1 if fault else 0
            if faults > _MAX_CORRECTIONS:
                raise ModelError(f"{model} gave {faults} unusable replies in a row. Last: {fault}")
        return Answer("", None, "cancelled" if self._interrupted else "halted", self._usage)

    def interrupt(self) -> None:
        self._interrupted = True
        self._scope.cancel()

    async def _begin(self, task: str | None) -> str | None:
        """Put the task to the model. Returns the last answer if there is nothing left to do."""
        conversation = self._conversation
        await self._evaluator.flush()
        conversation.refresh()
        if task is None and len(conversation.messages) < 2:
            raise UsageError("there is no conversation to carry on; give a task")
        if not conversation.messages:
            await conversation.add("system", prompt.system_prompt(self._mounts, self._cwd))
        await conversation.close_open_calls()
        last = conversation.messages[-1]
        if task is None and _is_answer(last):
            return last.text
        # After a wrong key, say, the same command is run again. Its task is already there.
        repeated = last.role == "user" and last.text == task
        notes = [note for note in self._news() if not (repeated and note in last.data["notes"])]
        if task is not None and not repeated:
            await conversation.add("user", task, notes=notes)
        elif notes or last.role == "assistant":
            await conversation.add("user", "", notes=notes or [_CUT_OFF])
        return None

    def _news(self) -> list[str]:
        """What changed behind the model's back. The system prompt must not change to say it."""
        evaluator, notes = self._evaluator, []
        said = "\n".join(
            m.content for m in self._conversation.messages if m.role in ("system", "user")
        )
        if fresh := [line for line in prompt.function_lines(self._mounts) if line not in said]:
            notes.append("Now also preloaded:\n" + "\n".join(fresh))
        if evaluator.outside_changes != self._changes_told:
            self._changes_told = evaluator.outside_changes
            found = reports.variables_in(evaluator.store.current, evaluator.failures)
            if named := [f"{v.name} ({v.type})" for v in found if v.state != "lost"]:
                notes.append(f"Variables in the kernel: {reports.listing(named)}.")
        return notes

    async def _query(self, model: Choice, emit: OnEvent) -> Reply | None:
        with anyio.CancelScope() as self._scope:
            if not self._interrupted:
                messages = self._conversation.messages
                reply = await self._models.request(model, messages, tool=True, emit=emit)
                self._usage += reply.usage
                if reply.finish == "content_filter":
                    raise ModelError(f"{model} declined to answer; rephrase the task, or rewind")
                return reply
        return None

    async def _act(self, reply: Reply, message: Message, emit: OnEvent) -> str:
        """Run a reply's calls in order. Returns the correction, if none of it could be used."""
        conversation = self._conversation
        if not reply.calls:
            fault = _CUT_OFF if reply.finish == "length" else _EMPTY
            emit({"type": "correction", "text": fault})
            await conversation.add("user", "", notes=[fault])
            return fault
        faults = []
        for index, call in enumerate(reply.calls):
            if self._interrupted:
                break
            try:
                if reply.finish == "length":
                    raise BadCall(_CUT_OFF)
                await self._run(call, call_key(message, index), emit)
            except (BadCall, UsageError) as fault:
                faults.append(str(fault))
                emit({"type": "correction", "text": str(fault)})
                await conversation.answer(call, str(fault))
        return faults[-1] if len(faults) == len(reply.calls) else ""

    async def _run(self, call: Call, key: str, emit: OnEvent) -> None:
        code, timeout = call.parse()
        emit({"type": "execute", "code": code})
        result = await self._evaluator.execute(code, timeout, _as_events(emit), key)
        await self._conversation.answer(call, result.text, result.cell, result.images)
        emit(cell_event(result))


def _is_answer(message: Message) -> bool:
    if message.role != "assistant" or message.data["calls"]:
        return False
    return bool(message.text.strip()) and message.data["finish"] != "length"


def _as_events(emit: OnEvent) -> Callable[[str, str], object]:
    return lambda stream, text: emit({"type": "output", "stream": stream, "text": text})
