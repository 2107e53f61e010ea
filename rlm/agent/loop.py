"""The agent: ask the model, run its cells, and go on until it answers."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import anyio

from rlm.agent.answer import Status
from rlm.agent.context_policy import ContextPolicy, Request
from rlm.agent.conversation import Conversation, call_key
from rlm.agent.events import OnEvent, cell_event
from rlm.agent.failures import Overflow
from rlm.agent.models import Models
from rlm.agent.news import News
from rlm.agent.providers import Choice
from rlm.agent.replies import BadCall, Call, Reply
from rlm.session import parcels
from rlm.session.evaluator import Evaluator
from rlm.session.transcript import Message
from rlm_namespace.errors import UsageError
from rlm_subagents.errors import BudgetError, ModelError
from rlm_subagents.link import Link
from rlm_subagents.usage import Usage

_MAX_CORRECTIONS = 3
_EMPTY = "Your reply was empty. Call execute, or give your answer as text."
_CUT_OFF = "Your reply was cut off at the length limit, and nothing in it was run. Write less."


class Stop(NamedTuple):
    status: Status
    text: str = ""
    """The answer, or else why there is none."""
    parcel: Path | None = None
    """Holds the answer instead, if it came through `rlm.answer`."""


class Agent:
    def __init__(
        self,
        evaluator: Evaluator,
        models: Models,
        link: Link,
        conversation: Conversation,
        policy: ContextPolicy,
        news: News,
        system_prompt: Callable[[], str],
    ) -> None:
        self._evaluator = evaluator
        self._models = models
        self._link = link
        self._system_prompt = system_prompt
        self._conversation = conversation
        self._policy = policy
        self._news = news
        self._scope = anyio.CancelScope()
        self.interrupted = False

    async def ask(
        self, task: str | None, notes: Sequence[str], model: Choice, max_steps: int, emit: OnEvent
    ) -> Stop:
        """With no task, carry on from wherever the conversation stopped."""
        await self._begin(task, notes)
        steps = faults = 0
        while not (stop := await self._answer(emit)):
            if steps == max_steps:
                return Stop("halted", f"it reached the limit of {max_steps} steps")
            try:
                replied = await self._query(model, emit)
            except BudgetError as error:
                return Stop("out_of_budget", str(error))
            if replied is None:
                return Stop("cancelled", "it was interrupted")
            reply, stamp = replied
            message = await self._conversation.add(
                "assistant", reply.text, **reply.stored(), **stamp
            )
            fault = await self._act(reply, message, emit)
            steps += 1
            faults = faults + 1 if fault else 0
            if faults > _MAX_CORRECTIONS:
                raise ModelError(f"{model} gave {faults} unusable replies in a row. Last: {fault}")
        return stop

    @property
    def context_tokens(self) -> int:
        """The provider's count as of its last reply."""
        counts = (message.data.get("usage") for message in reversed(self._conversation.messages))
        return next((Usage(**usage).total_tokens for usage in counts if usage), 0)

    def interrupt(self) -> None:
        self.interrupted = True
        self._scope.cancel()

    async def _begin(self, task: str | None, notes: Sequence[str]) -> None:
        conversation = self._conversation
        await self._evaluator.caught_up()
        conversation.refresh()
        if task is None and len(conversation.messages) < 2:
            raise UsageError("there is no conversation to carry on; give a task")
        if not conversation.messages:
            await conversation.add("system", self._system_prompt())
        if task is None and not notes and self._last_answer():
            return
        await conversation.close_open_calls()
        last = conversation.messages[-1]
        notes = [*notes, *await self._news.before_a_task(self._policy.request().messages)]
        # After a wrong key, say, the same command is run again. Its task is already there.
        if last.role == "user" and task in (last.text, None):
            task, notes = None, [note for note in notes if note not in last.data["notes"]]
        if task or notes:
            await conversation.add("user", task or "", notes=notes)
        elif last.role == "assistant":
            await conversation.add("user", "", notes=[_CUT_OFF])

    async def _answer(self, emit: OnEvent) -> Stop | None:
        """The answer that ends the turn, unless a parent has more to say."""
        if sent := await self._link("messages"):
            emit({"type": "steered"})
            await self._conversation.close_open_calls()
            await self._conversation.add("user", "\n\n".join(sent), notes=[])
        return self._last_answer()

    def _last_answer(self) -> Stop | None:
        last = self._conversation.messages[-1]
        if name := last.data.get("answer"):
            parcel = self._evaluator.store.folder / name
            return Stop("completed", parcel=parcel) if parcel.exists() else None
        return Stop("completed", last.text) if _is_answer(last) else None

    async def _query(self, model: Choice, emit: OnEvent) -> tuple[Reply, dict[str, Any]] | None:
        with anyio.CancelScope() as self._scope:
            if not self.interrupted:
                try:
                    return await self._request(model, emit, refused=False)
                except Overflow:
                    return await self._request(model, emit, refused=True)
        return None

    async def _request(
        self, model: Choice, emit: OnEvent, *, refused: bool
    ) -> tuple[Reply, dict[str, Any]]:
        await self._policy.make_room(model, emit, refused=refused)
        request = await self._briefed(self._policy.request())
        reply = await self._models.request(
            model, request.messages, tool=True, size=request.size, emit=emit
        )
        if reply.finish == "content_filter":
            raise ModelError(f"{model} declined to answer; rephrase the task, or rewind")
        return reply, request.stamp

    async def _briefed(self, request: Request) -> Request:
        """Say again what the model was told in messages that have just been pruned."""
        replies = (m.data for m in reversed(self._conversation.messages) if m.role == "assistant")
        pruned = next(replies, {}).get("prefix") != request.stamp.get("prefix")
        if pruned and (notes := await self._news.after_pruning(request.messages)):
            await self._conversation.add("user", "", notes=notes)
            return self._policy.request()
        return request

    async def _act(self, reply: Reply, message: Message, emit: OnEvent) -> str:
        """Run a reply's calls in order. Returns the correction, if none of it could be used."""
        conversation, faults = self._conversation, []
        if _is_answer(message):
            return ""
        if not reply.calls:
            fault = _CUT_OFF if reply.finish == "length" else _EMPTY
            emit({"type": "correction", "text": fault})
            await conversation.add("user", "", notes=[fault])
            return fault
        for index, call in enumerate(reply.calls):
            if self.interrupted or self._last_answer():
                break
            try:
                if reply.finish == "length":
                    raise BadCall(_CUT_OFF)
                await self._run(call, call_key(message, index), emit)
            except (BadCall, UsageError) as error:
                faults.append(str(error))
                emit({"type": "correction", "text": str(error)})
                await conversation.answer(call, str(error))
        return faults[-1] if len(faults) == len(reply.calls) else ""

    async def _run(self, call: Call, key: str, emit: OnEvent) -> None:
        code, timeout = call.parse()
        emit({"type": "execute", "code": code})
        result = await self._evaluator.execute(code, timeout, _as_events(emit), key)
        parcel = parcels.answer_of(result.cell)
        answered = result.status == "ok" and (self._evaluator.store.folder / parcel).exists()
        await self._conversation.answer(
            call,
            result.text,
            result.cell,
            images=[(image.mime_type, image.data) for image in result.images],
            notes=await self._news.after_a_cell(),
            answer=parcel if answered else None,
        )
        emit(cell_event(result))


def _is_answer(message: Message) -> bool:
    if message.role != "assistant" or message.data["calls"]:
        return False
    return bool(message.text.strip()) and message.data["finish"] != "length"


def _as_events(emit: OnEvent) -> Callable[[str, str], object]:
    return lambda stream, text: emit({"type": "output", "stream": stream, "text": text})
