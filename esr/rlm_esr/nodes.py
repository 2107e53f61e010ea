"""Execution nodes: functions that run concurrently, and again only when something has changed."""

import contextlib
import contextvars
import copy
import dis
import functools
import graphlib
import hashlib
import inspect
import json
import types
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Self

from rlm_esr import checks
from rlm_esr.records import ESRError, Record
from rlm_namespace.errors import describe

_THREADS = 32
_CONSTANT = (str, bytes, int, float, type(None), range, PurePath)


class NodeResult(Record):
    state: str
    """pending, ready, running, succeeded, failed, blocked or cached."""
    output: Any
    error: str | None
    attempts: int


@dataclass(frozen=True)
class Node:
    id: str
    task_id: str
    function: Callable[..., Any]
    source: str
    inputs: dict[str, Any]
    depends_on: tuple[str, ...]
    max_retries: int

    @classmethod
    def checked(
        cls, id: Any, task_id: Any, function: Any, inputs: Any, depends_on: Any, max_retries: Any
    ) -> Self:
        try:
            inspect.signature(function)
        except (TypeError, ValueError):
            raise checks.invalid("fn", "a function with named parameters", function) from None
        given = [depends_on] if isinstance(depends_on, str) else depends_on or ()
        names = (checks.name("a dependency", one) for one in checks.listed("depends_on", given))
        node = cls(
            checks.name("node_id", id),
            task_id,
            function,
            "\n".join(_identity(function)),
            checks.plain("inputs", dict(checks.table("inputs", {} if inputs is None else inputs))),
            tuple(dict.fromkeys(names)),
            checks.whole("max_retries", max_retries),
        )
        node.bound(dict.fromkeys(node.depends_on))
        return node

    def bound(self, outputs: Mapping[str, Any]) -> Callable[[], Any]:
        """With copies, so that no node or attempt sees what another did to its arguments."""
        inputs, deps = copy.deepcopy((self.inputs, dict(outputs)))
        offered = {"inputs": inputs, "deps": deps} | deps | inputs
        args, kwargs = [], dict[str, Any]()
        for name, p in inspect.signature(self.function).parameters.items():
            if p.kind is p.VAR_KEYWORD:
                kwargs |= deps | inputs
            elif name in offered and p.kind is p.POSITIONAL_ONLY:
                args.append(offered[name])
            elif name in offered and p.kind is not p.VAR_POSITIONAL:
                kwargs[name] = offered[name]
            elif p.default is p.empty and p.kind is not p.VAR_POSITIONAL:
                raise checks.invalid("each parameter of fn", f"one of {', '.join(offered)}", name)
        return functools.partial(self.function, *args, **kwargs)

    def attempt(self, outputs: Mapping[str, Any]) -> NodeResult:
        problem = ""
        for attempts in range(1, self.max_retries + 2):
            try:
                value = _awaited(self.bound(outputs)())
            except BaseException as error:  # It is the node's own: no signal comes to this thread.
                problem = describe(error)
                continue
            try:
                output = checks.plain("its output", value)
                return NodeResult(state="succeeded", output=output, error=None, attempts=attempts)
            except ESRError as error:
                problem = str(error)
                break
        return NodeResult(state="failed", output=None, error=problem, attempts=attempts)


def _awaited(value: Any) -> Any:
    if not inspect.iscoroutine(value):
        return value
    import asyncio  # It would be two fifths of the library's import time.

    return asyncio.run(value)


def _identity(function: Any, outer: tuple[Any, ...] = ()) -> Iterator[str]:
    """Its source, with the constants and functions that it was made from."""
    if isinstance(function, functools.partial):
        yield from _identity(function.func, outer)
        yield repr((function.args, sorted(function.keywords.items())))
        return
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function):
        call = type(function).__call__
        yield from _identity(call, outer) if inspect.isfunction(call) else [repr(function)]
        return
    code = function.__code__
    yield from _compiled(code)
    if code.co_name != "<lambda>":  # A lambda's source is the whole statement around it.
        with contextlib.suppress(OSError, SyntaxError):
            yield inspect.getsource(code)
    counters = {i.argval for i in dis.get_instructions(code) if i.opname == "STORE_DEREF"}
    captured = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is not bound yet.
            captured += [cell.cell_contents] * (name not in counters)
    for value in captured:
        if _is_constant(value):
            yield repr(value)
        elif inspect.isfunction(value) and value not in (*outer, function):
            yield from _identity(value, (*outer, function))


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else isinstance(value, _CONSTANT)


def _compiled(code: types.CodeType) -> Iterator[str]:
    yield repr((code.co_code, code.co_names, code.co_varnames))
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _compiled(constant)
        else:
            yield repr(sorted(map(repr, constant)) if type(constant) is frozenset else constant)


def refuse_cycle(nodes: Mapping[str, Node], new: Node) -> None:
    seen, queue = set(new.depends_on), list(new.depends_on)
    for id in queue:
        if id == new.id:
            raise ESRError("cycle", f"node {new.id!r} would depend on itself")
        fresh = set(nodes[id].depends_on if id in nodes else ()) - seen
        seen |= fresh
        queue += fresh


class Run:
    def __init__(self, declared: dict[str, Node], call: Callable[..., Any]) -> None:
        """Nodes whose task has been removed are taken out of `declared`."""
        tasks = dict.fromkeys(node.task_id for node in declared.values())
        self._versions = {task: call("artifact_versions", task_id=task) for task in tasks}
        for node in [one for one in declared.values() if self._versions[one.task_id] is None]:
            del declared[node.id]
        if not (nodes := dict(declared)):
            cure = "Call add_node again after a restart, or after removing their task"
            raise ESRError("not_found", f"there are no nodes to run. {cure}")
        for node in nodes.values():
            if unknown := [id for id in node.depends_on if id not in nodes]:
                why = "which was never added, or went with its task"
                raise ESRError("not_found", f"node {node.id!r} depends on {unknown[0]!r}, {why}")
        self._nodes, self._call = nodes, call
        self._results = {
            id: NodeResult(state="pending", output=None, error=None, attempts=0) for id in nodes
        }
        self._order = graphlib.TopologicalSorter({id: n.depends_on for id, n in nodes.items()})
        self._running: dict[Future[NodeResult], tuple[Node, str]] = {}

    def finish(self, steps: int) -> dict[str, NodeResult]:
        self._order.prepare()
        pool = ThreadPoolExecutor(_THREADS, "esr-node")
        try:
            while (ready := self._order.get_ready()) or self._running:
                for id in ready:
                    steps -= self._start(self._nodes[id], pool if steps else None)
                if not ready:
                    for future in wait(self._running, return_when=FIRST_COMPLETED).done:
                        self._collect(*self._running.pop(future), future.result())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return self._results

    def _start(self, node: Node, pool: ThreadPoolExecutor | None) -> bool:
        """Whether it took a step."""
        result, before = self._results[node.id], {id: self._results[id] for id in node.depends_on}
        if stuck := [id for id, one in before.items() if one.state in ("failed", "blocked")]:
            result.update(state="blocked", error=f"it depends on {stuck[0]!r}")
            self._order.done(node.id)
            return False
        outputs = {id: one.output for id, one in before.items()}
        basis = node.id, node.source, node.inputs, outputs, self._versions[node.task_id]
        key = hashlib.sha256(json.dumps(basis, sort_keys=True).encode()).hexdigest()
        if (kept := self._call("recall_output", task_id=node.task_id, key=key)) is not None:
            result.update(state="cached", output=json.loads(kept))
            self._order.done(node.id)
            return False
        result.state = "running" if pool else "ready"
        if pool:
            # With the caller's context, a node in a cell joins the cell's transaction.
            future = pool.submit(contextvars.copy_context().run, node.attempt, outputs)
            self._running[future] = node, key
        return bool(pool)

    def _collect(self, node: Node, key: str, result: NodeResult) -> None:
        if result.state == "succeeded":
            output = json.dumps(result.output)
            self._call("keep_output", task_id=node.task_id, key=key, output=output)
        self._results[node.id] = result
        self._order.done(node.id)
