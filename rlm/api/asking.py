"""One `ask`: binds its context, runs the agent, and checks the answer's shape."""

import dataclasses
from functools import partial
from typing import Any

import anyio

from rlm.agent.answer import Answer
from rlm.agent.context import gather
from rlm.agent.events import OnEvent
from rlm.agent.loop import Stop
from rlm.api.assembly import Live
from rlm.session.threads import offload
from rlm_namespace.errors import UsageError
from rlm_subagents import allowance
from rlm_subagents.errors import ModelError
from rlm_subagents.handle import text_of
from rlm_subagents.usage import Usage


async def ask(
    live: Live, task: str | None, context: Any, returns: Any, steps: int | None, emit: OnEvent
) -> Answer:
    """The children that it starts share its allowance, and stop if it is stopped."""
    stopped = False
    with allowance.granted():
        try:
            answer = await _ask(live, task, context, returns, steps, emit)
            stopped = answer.status == "cancelled"
        except anyio.get_cancelled_exc_class():
            stopped = True
            raise
        finally:
            if stopped:
                with anyio.CancelScope(shield=True):
                    await live.link("pause")
    return answer


async def _ask(
    live: Live, task: str | None, context: Any, returns: Any, steps: int | None, emit: OnEvent
) -> Answer:
    if task is not None and not (isinstance(task, str) and task.strip()):
        raise UsageError("the task is empty, or is not text")
    task = task and text_of(task, "task")
    if steps is not None and steps < 1:
        raise UsageError("max_steps is at least 1")
    model, as_given = live.choose(), task
    if returns is not None:
        from rlm_subagents.returns import Mismatch, Shape

        shape = Shape(returns)
        task = task and shape.instruct(task, has_kernel=True)
    async with live.talking:
        live.agent.interrupted = False
        before, notes = await _spent(live), []
        if task is None:
            await live.link("carry_on")
        if context is not None:
            gathered = await offload(gather, context, live.options.links)
            await live.bind({"context": gathered.plain})
            notes.append(gathered.note)
            live.agent.context = gathered
        if as_given and not live.store.transcript.head:
            notes += await live.esr.first_prompt(as_given)
        if not live.options.python_is_found:  # That one runs only once a cell is due.
            live.evaluator.warm()
        for last_chance in (False, True):
            stop = await live.ask(task, notes, model, steps, emit)
            answer = await offload(_answer, live, stop, await _spent(live) - before)
            if returns is None or stop.status != "completed":
                break
            try:
                value = await offload(
                    shape.from_value if stop.parcel else shape.from_text, answer.value
                )
                return dataclasses.replace(answer, _load=lambda: value)  # noqa: B023
            except Mismatch as mismatch:
                if last_chance:
                    raise ModelError(f"{model} answered wrongly twice: {mismatch}") from None
                task, notes = str(mismatch), []
    return answer


async def _spent(live: Live) -> Usage:
    return Usage(**(await live.link("budget"))["spent"])


def _answer(live: Live, stop: Stop, usage: Usage) -> Answer:
    if stop.status != "completed":
        return Answer(stop.status, "", usage, reason=stop.text)
    if stop.parcel is None:
        return Answer(stop.status, stop.text, usage)
    parcel = live.read_parcel(stop.parcel)
    load = partial(live.packer(live.store.outbox).load, parcel.records)
    return Answer(stop.status, parcel.text, usage, _load=load)
