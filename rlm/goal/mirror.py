"""Keeps the state graph in step with a run. Nothing is ever read back into the run."""

from collections.abc import Awaitable, Callable
from typing import Any

from rlm.goal.decisions import standing
from rlm.goal.replies import TaskSpec
from rlm.goal.state import Checkpoint, Task
from rlm_esr import ESRError
from rlm_esr.records import TRANSITIONS

Graph = Callable[..., Awaitable[Any]]
"""Calls a method of the graph, by name and with keywords."""
_STATES = {"pending": "draft", "merged": "stable", "blocked": "blocked", "skipped": "deprecated"}


class Mirror:
    """Each step looks before it writes, so it can follow a kill, or an agent's own edits."""

    def __init__(self, graph: Graph, run: Checkpoint) -> None:
        self._graph, self._run = graph, run
        self._specs: dict[str, TaskSpec] = {}
        self._states: dict[str, str] = {}

    async def follow(self) -> None:
        run = self._run
        try:
            while new := [t.spec for t in run.tasks.values() if self._specs.get(t.id) != t.spec]:
                for step in (self._describe, self._link):  # A relation needs both of its ends.
                    for spec in new:
                        await step(spec)
            for task in list(run.tasks.values()):
                state = self._state_of(task)
                if self._states.get(task.id) == state:
                    continue
                if state == "stable":
                    await self._complete(task)
                else:
                    await self._set(task.id, state)
                self._states[task.id] = state
        except ESRError:
            self._specs.clear()  # The graph may have been emptied.
            self._states.clear()
            raise

    def _state_of(self, task: Task) -> str:
        run = self._run
        if task.state == "merged" and task not in standing(run.tasks):
            return "deprecated"
        under_way = "active" if run.state == "running" else "blocked"
        return "blocked" if task.broken else _STATES.get(task.state, under_way)

    def _id(self, name: str) -> str:
        return f"{self._run.session}/{name}"

    def _criteria(self, spec: TaskSpec) -> dict[str, str]:
        return {f"{spec.id}/{n}": one.text for n, one in enumerate(spec.acceptance, 1)}

    def _relations(self, spec: TaskSpec) -> list[tuple[str, str, str]]:
        id = self._id(spec.id)
        gates = [(self._id(name), "validates", id) for name in self._criteria(spec)]
        return [*gates, *((id, "depends_on", self._id(other)) for other in spec.depends_on)]

    async def _describe(self, spec: TaskSpec) -> None:
        await self._ensure(spec.id, "Task", spec.title, "draft")
        for name, text in self._criteria(spec).items():
            await self._ensure(name, "Constraint", text, "active")
        id, wanted = self._id(spec.id), self._relations(spec)
        for relation in await self._graph("get_relations_for", entity_id=id):
            source, type, target = (relation[key] for key in ("source", "type", "target"))
            if (source, type, target) in wanted:  # The others are left from before an amendment.
                continue
            if type == "validates" and source.startswith(f"{id}/"):
                await self._graph("remove_entity", entity_id=source)
            elif (source, type) == (id, "depends_on") and target.startswith(self._id("")):
                await self._graph("remove_relation", source=source, target=target, type=type)

    async def _link(self, spec: TaskSpec) -> None:
        for source, type, target in self._relations(spec):
            await self._unless(
                "duplicate", "link_relation", source=source, target=target, type=type
            )
        self._specs[spec.id] = spec

    async def _ensure(self, name: str, role: str, label: str, state: str) -> None:
        id = self._id(name)
        found = await self._unless("not_found", "get_entity", entity_id=id)
        if found and found["label"] == label:
            return
        if found:  # A label cannot be changed. Its relations go with it, so all are made again.
            await self._graph("remove_entity", entity_id=id)
            self._specs.clear()
        await self._graph("create_entity", entity_id=id, role=role, label=label, state=state)

    async def _set(self, name: str, state: str) -> None:
        id = self._id(name)
        now = (await self._graph("get_entity", entity_id=id))["state"]
        while now != state:
            now = next(step for step in (state, "active", "draft") if step in TRANSITIONS[now])
            await self._graph("update_state", entity_id=id, state=now)

    async def _complete(self, task: Task) -> None:
        id, engine = self._id(task.id), self._run.session
        if (await self._graph("get_entity", entity_id=id))["state"] == "stable":
            return
        await self._set(task.id, "active")
        for name in self._criteria(task.spec):
            await self._set(name, "stable")
        actor = {"entity_id": engine, "role": "Actor", "state": "stable"}
        await self._unless("duplicate", "create_entity", **actor)
        sections = [{"name": task.merged_as[:10], "state": "stable"}]
        await self._graph(
            "complete_task",
            task_id=id,
            artifacts=[{"id": f"{id}/commit", "type": "code", "sections": sections}],
            evaluation={
                "evaluator": engine,
                "confidence": 1,
                "metrics": {"setbacks": task.setbacks},
            },
            memory_ref={"provider": "goal", "ref_id": self._run.id, "kind": "summary"},
        )

    async def _unless(self, code: str, method: str, **arguments: Any) -> Any:
        try:
            return await self._graph(method, **arguments)
        except ESRError as error:
            if error.code != code:
                raise
            return None
