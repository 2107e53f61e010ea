"""The agent: ask the model, run its cells, and go on until it answers."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import anyio

from rlm.agent import fenced
from rlm.agent.activity import Reporter, ending_of
from rlm.agent.answer import Status
from rlm.agent.coaching import Coach
from rlm.agent.context import Context
from rlm.agent.context_policy import ContextPolicy, Request
from rlm.agent.conversation import Conversation, call_key
from rlm.agent.events import OnEvent, cell_event
from rlm.agent.failures import NoRoom, Overflow, ToolsRefused
from rlm.agent.images import Encoded, fit_in_place
from rlm.agent.models import Models
from rlm.agent.previews import previews
from rlm.agent.prompt import Prompt, new_teaching
from rlm.agent.protocol import (
    CUT_OFF,
    Fault,
    Protocol,
    fault_in,
    first_step,
    has_just_repeated,
    has_run,
    last_used,
    only_quotes,
    only_shows,
    since_the_task,
)
from rlm.agent.providers import ModelRef
from rlm.agent.replies import BadCall, Call, Reply
from rlm.agent.runtime_notes import RuntimeNotes
from rlm.session import bundles, reports
from rlm.session.evaluator import Evaluator
from rlm.session.outcomes import Declined, as_edited
from rlm.session.threads import offload
from rlm.session.transcript import Message
from rlm_kernel.results import CellResult
from rlm_namespace.base.masking import mask
from rlm_namespace.errors import UsageError
from rlm_subagents.errors import BudgetError, ModelError
from rlm_subagents.link import TreeLink
from rlm_subagents.usage import Usage

_log = logging.getLogger(__name__)
_OUT_OF_STEPS = (
    "You have no steps left, and no more code will be run. Give your best answer so far, in plain "
    "words, and say what is not done."
)
_MORE_STEPS = "You have steps again, and your code is run. Carry on."
_MAX_CORRECTIONS = 3
_AFTER_A_REPEAT = 0.9
"""At a low temperature, a small model that has repeated itself would do so for ever."""


class Task(NamedTuple):
    text: str | None
    """With none, the agent carries on from wherever the conversation stopped."""
    notes: Sequence[str] = ()
    images: Sequence[Encoded] = ()


class Stop(NamedTuple):
    status: Status
    text: str = ""
    """The answer, or else why there is none."""
    bundle: Path | None = None
    """Holds the answer instead, if it came through `rlm.answer`."""
    so_far: str = ""
    """The best answer that the model had when it was halted."""


class Agent:
    def __init__(
        self,
        evaluator: Evaluator,
        models: Models,
        link: TreeLink,
        conversation: Conversation,
        policy: ContextPolicy,
        news: RuntimeNotes,
        prompt: Prompt,
        protocol: Protocol | None,
        reporter: Reporter,
    ) -> None:
        """With no `protocol`, it begins with tools, and changes if the model cannot use them."""
        self._evaluator = evaluator
        self._models = models
        self._reporter = reporter
        self._link = link
        self._prompt = prompt
        self._chosen = protocol
        self._conversation = conversation
        self._policy = policy
        self._notes = news
        self._scope = anyio.CancelScope()
        self.interrupted = False
        self.context: Context | None = None
        """The one that has just been bound."""

    async def ask(self, task: Task, model: ModelRef, max_steps: int, emit: OnEvent) -> Stop:
        await self._begin(task, model)
        steps = faults = 0
        while not (stop := await self._answer(emit)):
            if steps == max_steps:
                why = f"it reached the limit of {max_steps} steps"
                return Stop("halted", why, so_far=await self._best_so_far(model, emit))
            try:
                replied = await self._query(model, emit)
            except BudgetError as error:
                return Stop("out_of_budget", str(error))
            if replied is None:
                return Stop("cancelled", "it was interrupted")
            fault = await self._take(*replied, model, emit)
            steps += 1
            faults = faults + 1 if fault else 0
            if faults > _MAX_CORRECTIONS:
                raise ModelError(f"{model} gave {faults} unusable replies in a row. Last: {fault}")
        return stop

    async def _best_so_far(self, model: ModelRef, emit: OnEvent) -> str:
        """The request extends the last one, tools and all, so that the provider's cache holds."""
        if self.interrupted:
            return ""
        await self._conversation.add("user", "", notes=[_OUT_OF_STEPS])
        try:
            replied = await self._query(model, emit)
        except (BudgetError, ModelError) as error:
            _log.info("no answer so far: %s", error)
            return ""
        if replied is None:
            return ""
        reply, stamp = replied
        # Its calls are not run, so its words before them are no answer.
        text = "" if reply.calls else reply.text.strip()
        data = replace(reply, calls=[], native=b"").stored() | stamp
        await self._conversation.add(
            "assistant", text, **data, protocol=self._protocol(model), provisional=True
        )
        return mask(text)

    @property
    def context_tokens(self) -> int:
        """The provider's count as of its last reply."""
        counts = (message.data.get("usage") for message in reversed(self._conversation.messages))
        return next((Usage(**usage).total_tokens for usage in counts if usage), 0)

    def interrupt(self) -> None:
        self.interrupted = True
        self._scope.cancel()

    async def _begin(self, given: Task, model: ModelRef) -> None:
        conversation, (task, notes, pictures) = self._conversation, given
        await self._evaluator.caught_up()
        conversation.refresh()
        if task is None and len(conversation.messages) < 2:
            raise UsageError("there is no conversation to carry on; give a task")
        if not conversation.messages:
            text, data = await self._prompt.first(self._protocol(model))
            await conversation.add("system", text, **data)
        if task is None and not (notes or pictures) and self._last_answer():
            return
        await conversation.close_open_calls()
        last = conversation.messages[-1]
        notes = [*notes, *await self._notes.before_a_task(self._policy.request().messages)]
        # After a wrong key, say, the same command is run again. Its task is already there.
        if last.role == "user" and task in (last.text, None):
            task, notes = None, [note for note in notes if note not in last.data["notes"]]
            pictures = [
                one for one in pictures if one not in map(tuple, last.data.get("images", ()))
            ]
        if last.data.get("provisional") or _OUT_OF_STEPS in last.data.get("notes", ()):
            notes = [*notes, _MORE_STEPS]
        if task or notes or pictures:
            shown: dict[str, Any] = {"images": pictures, "fitted": True} if pictures else {}
            commit = self._evaluator.store.head
            await conversation.add("user", task or "", notes=notes, commit=commit, **shown)
        elif last.role == "assistant":
            await conversation.add("user", "", notes=[last.data.get("fault", CUT_OFF)])

    def _protocol(self, model: ModelRef) -> Protocol:
        if self._chosen:
            return self._chosen
        found = self._models.known[model]
        found.without_tools |= last_used(self._conversation.messages, str(model)) == "fenced"
        return "fenced" if found.without_tools else "tools"

    async def _answer(self, emit: OnEvent) -> Stop | None:
        """The answer that ends the turn, unless a parent has more to say."""
        if sent := await self._link.messages():
            emit({"type": "steered"})
            await self._conversation.close_open_calls()
            notes = await self._notes.standing(self._policy.request().messages)
            await self._conversation.add("user", "\n\n".join(sent), notes=notes)
        return self._last_answer()

    def _last_answer(self) -> Stop | None:
        last = self._conversation.messages[-1]
        if name := last.data.get("answer"):
            bundle = self._evaluator.store.folder / name
            return Stop("completed", bundle=bundle) if bundle.exists() else None
        return Stop("completed", last.text) if last.is_an_answer else None

    async def _query(self, model: ModelRef, emit: OnEvent) -> tuple[Reply, dict[str, Any]] | None:
        with anyio.CancelScope() as self._scope:
            if not self.interrupted:
                try:
                    return await self._request(model, emit, refused=False)
                except Overflow as overflow:
                    try:
                        return await self._request(model, emit, refused=True)
                    except NoRoom as error:
                        raise ModelError(f"{error} The server said: {overflow}") from None
        return None

    async def _request(
        self, model: ModelRef, emit: OnEvent, *, refused: bool
    ) -> tuple[Reply, dict[str, Any]]:
        try:
            reply, stamp = await self._send(model, emit, refused)
        except ToolsRefused as refusal:
            if self._chosen:
                raise ModelError(f"{refusal}. Pass --protocol fenced.") from None
            self._models.known[model].without_tools = True
            said = f"{refusal}. Changing to the fenced protocol."
            emit({"type": "correction", "text": said, "switched": True})
            reply, stamp = await self._send(model, emit, False)
        if reply.finish == "content_filter":
            raise ModelError(f"{model} declined to answer; rephrase the task, or rewind")
        return reply, stamp

    async def _send(
        self, model: ModelRef, emit: OnEvent, refused: bool
    ) -> tuple[Reply, dict[str, Any]]:
        if (protocol := self._protocol(model)) == "fenced":
            await self._preview_named_files()
        await self._policy.make_room(model, emit, refused=refused)
        stored, size, stamp, *_ = await self._briefed(self._policy.request())
        await fit_in_place(stored)
        request = partial(
            self._models.request, model, purpose="agent", thinking=self._models.thinking, size=size
        )
        messages = [self._prompt.under(protocol, m) if m.role == "system" else m for m in stored]
        stamp = stamp | new_teaching(messages[0], self._conversation.messages)
        if protocol == "tools":
            return await request(messages, tool=True, emit=emit), stamp
        prose = fenced.ProseStream(emit)
        temperature = _AFTER_A_REPEAT if has_just_repeated(stored) else None
        reply = await request(fenced.as_turns(messages), temperature=temperature, emit=prose)
        await self._evaluator.caught_up()
        so_far = self._conversation.messages
        shows = not self._chosen and only_shows(reply.text, so_far, self._evaluator.cwd)
        if not (shows or only_quotes(reply.text, so_far)):
            reply = fenced.with_calls(reply, self._evaluator.store.history.names())
        prose.finish(reply.text)
        return reply, stamp

    async def _preview_named_files(self) -> None:
        turn = since_the_task(self._conversation.messages)
        if turn and not (has_run(turn) or any("previews" in m.data for m in turn)):
            context, self.context, task = self.context, None, turn[0]
            notes = await offload(previews, task, self._evaluator.cwd, context and context.preview)
            if notes:
                lead = first_step(turn, self._evaluator.cwd)
                await self._conversation.add("user", "", notes=notes, previews=True, lead=lead)

    async def _briefed(self, request: Request) -> Request:
        """Say again what the model was told in messages that have just been pruned."""
        replies = (m.data for m in reversed(self._conversation.messages) if m.role == "assistant")
        pruned = next(replies, {}).get("prefix") != request.stamp.get("prefix")
        if pruned and (notes := await self._notes.after_pruning(request.messages)):
            await self._conversation.add("user", "", notes=notes)
            return self._policy.request()
        return request

    async def _take(
        self, reply: Reply, stamp: dict[str, Any], model: ModelRef, emit: OnEvent
    ) -> str:
        """Store a reply and act on it. Returns the correction, if none of it could be used."""
        protocol, messages = self._protocol(model), self._conversation.messages
        may_switch = protocol == "tools" and not self._chosen
        may_switch = may_switch and not await self._models.is_known_to_call(model)
        cwd, chosen = self._evaluator.cwd, bool(self._chosen)
        if fault := fault_in(reply, protocol, messages, cwd, may_switch=may_switch, chosen=chosen):
            await self._correct(reply, stamp | {"protocol": protocol}, fault, emit)
            return fault.correction
        data: dict[str, Any] = reply.stored() | stamp | {"protocol": protocol}
        message = await self._conversation.add("assistant", reply.text, **data)
        return await self._act(reply, message, emit)

    async def _correct(
        self, reply: Reply, stamp: dict[str, Any], fault: Fault, emit: OnEvent
    ) -> None:
        # Whatever code it held is stored as text, so that nothing can run it later.
        text = fenced.as_text(reply.text, reply.calls)
        data = replace(reply, calls=[]).stored() | stamp
        data["fault"] = fault.correction
        data["written_for"] = data["protocol"]
        if fault.switches:
            data["protocol"] = "fenced"
        await self._conversation.add("assistant", text, **data)
        emit({"type": "correction", "text": fault.correction, "switched": fault.switches})
        await self._conversation.add("user", "", notes=[fault.correction])

    async def _act(self, reply: Reply, message: Message, emit: OnEvent) -> str:
        """Run a reply's calls in order."""
        conversation, faults = self._conversation, []
        is_fenced = message.data["protocol"] == "fenced"
        for index, call in enumerate(reply.calls):
            if self.interrupted or self._last_answer():
                break
            results = conversation.messages[-index:] if index else []
            try:
                if reply.finish == "length":
                    raise BadCall(CUT_OFF)
                if is_fenced:
                    fenced.check_still_wanted(call, results)
                coached = is_fenced and fenced.is_last(call, reply.calls)
                await self._run(call, call_key(message, index), emit, coached=coached)
            except Declined as refusal:
                await conversation.answer(call, str(refusal), status="refused")
            except (BadCall, UsageError) as error:
                faults.append(str(error))
                emit({"type": "correction", "text": str(error), "switched": False})
                await conversation.answer(call, str(error), status="refused")
        return faults[-1] if faults and len(faults) == len(reply.calls) else ""

    async def _run(self, call: Call, key: str, emit: OnEvent, *, coached: bool) -> None:
        written, timeout = call.parse()
        with anyio.CancelScope() as self._scope:  # A person may be asked.
            code = await self._evaluator.admit(written)
        if self.interrupted:
            return
        coach = await offload(Coach, self._task, self._evaluator.cwd) if coached else None
        emit({"type": "execute", "code": mask(code)})
        with self._reporter.during("running_cell", name="execute") as event:
            result = await self._evaluator.execute(code, timeout, _as_events(emit), key)
            event |= ending_of(result)
        bundle = bundles.answer_of(result.cell)
        answered = result.status == "ok" and (self._evaluator.store.folder / bundle).exists()
        advice = await self._advice(coach, code, result) if coach and not answered else []
        await self._conversation.answer(
            call,
            as_edited(result, written, code).text,
            result.cell,
            images=[(image.mime_type, image.data) for image in result.images],
            notes=advice + await self._notes.after_a_cell(),
            answer=bundle if answered else None,
            status=result.status,
        )
        emit(cell_event(result))

    async def _advice(self, coach: Coach, code: str, result: CellResult) -> list[str]:
        await self._evaluator.caught_up()
        found = reports.bindings_in(self._evaluator.store.current.records).values()
        bound = [one for one in found if one.cell == result.cell]
        values = {one.name: one.preview for one in bound if one.type not in ("module", "function")}
        return await offload(coach.advice, code, result, values)

    @property
    def _task(self) -> str:
        turn = since_the_task(self._conversation.messages)
        return turn[0].text if turn else ""


def _as_events(emit: OnEvent) -> Callable[[str, str], object]:
    return lambda stream, text: emit({"type": "output", "stream": stream, "text": text})
