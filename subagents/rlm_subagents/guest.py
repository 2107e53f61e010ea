"""The functions that cells call. They run in the kernel, where the objects and the types are."""

import itertools
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from rlm_namespace.errors import RLMError, UsageError
from rlm_namespace.live import Namespace
from rlm_namespace.summary import preview
from rlm_subagents import handle
from rlm_subagents.errors import BatchError, BudgetError, ModelError
from rlm_subagents.frames import MAX_ACTIVE
from rlm_subagents.handle import Child
from rlm_subagents.parcel import VALUE, Packer
from rlm_subagents.usage import Usage

OUTBOX = "parcels"
_MAX_ANSWER_TEXT = 64 << 20
_MAX_BATCH = 1_000_000


class _Runtime(Protocol):
    namespace: Namespace

    def call(self, path: str, /, *args: Any) -> Any: ...


class _Port:
    def __init__(self, runtime: _Runtime) -> None:
        self._runtime = runtime
        blobs = runtime.namespace.shop.blobs
        self._packer = Packer(blobs.store, blobs.outbox.with_name(OUTBOX))
        self.load = self._packer.load

    def call(self, method: str, /, *args: Any) -> Any:
        return self._runtime.call(f"rlm._{method}", *args)

    def hand_over(self, values: Mapping[str, Any], method: str, /, *args: Any) -> Any:
        return self._packer.send(values, lambda records: self.call(method, *args, records))


@dataclass(frozen=True)
class Remaining:
    """`None` where there is no cap."""

    tokens: int | None
    cost: float | None
    seconds: float | None
    spent: Usage


class Queries:
    def __init__(self, runtime: _Runtime) -> None:
        self._port = _Port(runtime)

    def llm_query(
        self, prompt: str, model: str | None = None, returns: Any = None, fresh: bool = False
    ) -> Any:
        """Ask a model, which sees only the prompt. Returns text, or a value of the type `returns`.

        If the cell fails later, asking again is free, unless `fresh`.
        """
        answers, errors = self._ask([handle.text_of(prompt, "prompt")], model, returns, fresh)
        if errors:
            raise errors[0]
        return answers[0]

    def llm_query_batched(
        self,
        prompts: Iterable[str],
        model: str | None = None,
        returns: Any = None,
        fresh: bool = False,
    ) -> list[Any]:
        """Many llm_query at once, with the answers in order. Use this rather than a loop.

        If some fail, the error's .answers holds the rest, and running it again pays only for those.
        """
        return _whole(*self._ask(_texts(prompts, _MAX_BATCH), model, returns, fresh))

    def rlm_query(self, prompt: str, model: str | None = None, fresh: bool = False) -> Any:
        """Give a task to a child agent with a kernel of its own, and wait for its answer."""
        answers, errors = self._delegate([handle.text_of(prompt, "prompt")], model, fresh)
        if errors:
            raise errors[0]
        return answers[0]

    def rlm_query_batched(
        self, prompts: Iterable[str], model: str | None = None, fresh: bool = False
    ) -> list[Any]:
        """Many rlm_query at once, with the answers in order."""
        return _whole(*self._delegate(_texts(prompts, MAX_ACTIVE), model, fresh))

    def _ask(
        self, prompts: list[str], model: str | None, returns: Any, fresh: bool
    ) -> tuple[list[Any], dict[int, RLMError]]:
        shape = None
        if returns is not None:
            from rlm_subagents.returns import Shape

            shape = Shape(returns)
            prompts = [shape.instruct(prompt, has_kernel=False) for prompt in prompts]
        answers: list[Any] = [None] * len(prompts)
        errors: dict[int, RLMError] = {}
        entries: dict[int, list[int]] = {index: [] for index in range(len(prompts))}
        unusable: list[int] = []
        # Each is the turns of a conversation. An answer of the wrong shape earns a second round.
        pending = {index: [prompt] for index, prompt in enumerate(prompts)}
        while pending:
            asked, pending = pending, {}
            items = self._port.call("query", list(asked.values()), model, fresh)
            for (index, turns), (entry, text, error, no_budget) in zip(
                asked.items(), items, strict=True
            ):
                entries[index].append(entry)
                if error:
                    errors[index] = (BudgetError if no_budget else ModelError)(error)
                    continue
                try:
                    answers[index] = shape.from_text(text) if shape else text
                except ValueError as mismatch:
                    if len(turns) == 1:
                        pending[index] = [*turns, text, str(mismatch)]
                    else:
                        errors[index] = ModelError(f"the model answered wrongly twice: {mismatch}")
                        unusable += entries.pop(index)
        if errors:
            self._port.call("give_back", [e for held in entries.values() for e in held], unusable)
        return answers, errors

    def _delegate(
        self, prompts: list[str], model: str | None, fresh: bool
    ) -> tuple[list[Any], dict[int, RLMError]]:
        if (admitted := self._port.call("delegate", prompts, model, fresh)) is None:
            return self._ask(prompts, model, None, fresh)  # This is as deep as children go.
        children = [Child(id, port=self._port) for _, id in admitted]
        handle.wait(self._port, children, None)
        answers: list[Any] = [None] * len(prompts)
        errors: dict[int, RLMError] = {}
        for index, child in enumerate(children):
            try:
                answers[index] = child.result()
            except RLMError as error:
                errors[index] = error
        if errors:
            self._port.call("give_back", [entry for entry, _ in admitted], [])
        return answers, errors


def _texts(prompts: Iterable[str], most: int) -> list[str]:
    if isinstance(prompts, str):
        raise TypeError("give a list of prompts, not one")
    found = list(itertools.islice(prompts, most + 1))
    if len(found) > most:
        raise UsageError(f"this batch takes at most {most:,} prompts; split it")
    return [handle.text_of(prompt, f"prompt at {i}") for i, prompt in enumerate(found)]


def _whole(answers: list[Any], errors: Mapping[int, RLMError]) -> list[Any]:
    if errors:
        raise BatchError(answers, {index: str(error) for index, error in errors.items()})
    return answers


class Children:
    def __init__(self, runtime: _Runtime) -> None:
        self._port = Child._port = _Port(runtime)

    def run(
        self,
        task: str,
        name: str | None = None,
        model: str | None = None,
        vars: Mapping[str, Any] | None = None,
        returns: Any = None,
        cwd: str | os.PathLike[str] | None = None,
        max_cost: float | None = None,
    ) -> Child:
        """Start a child agent, which sees only `task` and `vars`. Its .result() waits for it.

        The handle also has .status, .send(message), .cancel() and .resume().
        """
        id = handle.spawn(
            self._port,
            task,
            name=name,
            model=model,
            vars=vars,
            returns=returns,
            cwd=None if cwd is None else os.path.abspath(os.path.expanduser(cwd)),
            max_cost=max_cost,
        )
        return Child(id, returns)

    def wait(self, handles: Child | Iterable[Child], timeout: float | None = None) -> list[Child]:
        """Wait for children, and return those that have ended."""
        return handle.wait(self._port, handles, timeout)

    def list_subagents(self) -> list[Child]:
        """The handles of this session's children."""
        return [Child(frame["id"]) for frame in self._port.call("children")]

    def delete_subagent(self, child: Child | str) -> None:
        """Stop a child and delete its session, given its handle, id or name."""
        self._port.call("delete", handle.find(self._port, child))

    def answer(self, value: Any) -> None:
        """Finish with a Python value, however large, in place of a text answer."""
        self._port.hand_over({VALUE: value}, "answer", _as_text(value))

    def budget(self) -> Remaining:
        """The .tokens, .cost and .seconds that are left, and what is .spent."""
        left = self._port.call("budget")
        return Remaining(left["tokens"], left["cost"], left["seconds"], Usage(**left["spent"]))


def _as_text(value: Any) -> str:
    """For `output_file` and for stdout, whose readers do not unpickle."""
    if isinstance(value, str):
        return value
    try:
        text = json.dumps(value, ensure_ascii=False, default=_fields)
    except (TypeError, ValueError, RecursionError):
        text = repr(value)
    return text if len(text) <= _MAX_ANSWER_TEXT else preview(value)


def _fields(value: Any) -> Any:
    if hasattr(type(value), "model_dump"):
        return value.model_dump(mode="json")
    raise TypeError
