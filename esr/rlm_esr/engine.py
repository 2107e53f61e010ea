"""The graph's rules, in the process that has the database. Only plain data goes in and out."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rlm_esr import checks, closure, context, expansions, heights, interchange, snapshots
from rlm_esr.closure import Policy
from rlm_esr.notes import Notes
from rlm_esr.records import (
    ACYCLIC,
    OPPOSITES,
    RELATION_TYPES,
    STATES,
    TRANSITIONS,
    Artifact,
    Change,
    Closure,
    Completion,
    Entity,
    ESRError,
    MemoryRef,
    Relation,
    timestamp,
)
from rlm_esr.store import IS_OPEN_TASK, Store

Metrics = Mapping[str, float] | None
Data = Mapping[str, Any]


class Engine:
    def __init__(
        self, store: Store, policy: Policy, provider: str, actor: str, session: str | None
    ) -> None:
        self._store = store
        self._policy = policy
        self._actor, self._session = actor, session
        self._on_change: Callable[[Change], object] | None = None
        """Told of each change once it is committed, with all that would repeat it."""
        self.memory = Notes(store, provider, session, self._refer_to)

    # Entities

    def create_entity(
        self,
        entity_id: str,
        role: str,
        label: str | None = None,
        state: str = "draft",
        confidence: float = 0.0,
        metrics: Metrics = None,
    ) -> Entity:
        """Add a Task, Constraint, Concept, Actor or Artifact."""
        given: dict[str, Any] = {
            "entity_id": entity_id,
            "role": role,
            "label": label,
            "state": state,
        }
        given |= {"confidence": confidence, "metrics": metrics}
        entity = checks.entity(given)
        with self._store.writing():
            if self._store.has(entity.entity_id):
                raise ESRError("duplicate", f"there is already an entity {entity_id!r}")
            self._store.add_entity(entity)
            self._gate(entity)
            self._log("create_entity", **{key: entity[key] for key in given})
        return entity

    def update_state(
        self,
        entity_id: str,
        state: str | None = None,
        confidence: float | None = None,
        metrics: Metrics = None,
        expected_version: int | None = None,
    ) -> Entity:
        """States are draft, active, stable, blocked and deprecated. Metrics merge by key.

        The call is refused if `expected_version` is given and is not the entity's version.
        """
        if state is None and confidence is None and metrics is None:
            raise ESRError("invalid_value", "give a state, a confidence or metrics")
        with self._store.writing():
            entity = self._entity(entity_id)
            expected = checks.optional(checks.whole, "expected_version", expected_version)
            if expected not in (None, entity.version):
                problem = f"{entity_id!r} is at version {entity.version}, not {expected}"
                raise ESRError("version_conflict", problem)
            state = entity.state if state is None else checks.word("state", state, STATES)
            _check_transition(entity, state)
            confidence = entity.confidence if confidence is None else checks.confidence(confidence)
            metrics = checks.metrics(metrics)
            changed = self._change(entity, state, confidence, metrics)
            self._log(
                "update_state",
                entity_id=entity.entity_id,
                state=state,
                confidence=confidence,
                metrics=metrics,
            )
        return changed

    def remove_entity(self, entity_id: str) -> None:
        """Remove an entity, with its relations, sections, refs and evaluations. Notes stay."""
        with self._store.writing():
            entity_id = self._entity(entity_id).entity_id
            self._store.query("DELETE FROM entities WHERE id = ?", entity_id)
            self._log("remove_entity", entity_id=entity_id)

    def clear(self) -> None:
        """Empty the graph. Notes, the journal and the count of revisions stay."""
        with self._store.writing():
            self._empty()
            self._log("clear")

    def _empty(self) -> None:
        self._store.query("DELETE FROM expansions")
        self._store.query("DELETE FROM entities")

    def _change(self, old: Entity, state: str, confidence: float, metrics: Data) -> Entity:
        new = Entity(**old)
        new.update(state=state, confidence=confidence, metrics={**old.metrics, **metrics})
        new.update(version=old.version + 1, updated_at=timestamp())
        self._store.save_entity(new)
        if new.state != old.state:
            self._gate(new)
            self.memory._note_transition(old.state, new)
        return new

    def _gate(self, entity: Entity) -> None:
        gated = self._policy.strict and (entity.role, entity.state) == ("Task", "stable")
        if gated and (missing := closure.status(self._store, entity, self._policy).missing):
            raise ESRError(
                "invalid_transition",
                f"under the strict policy, task {entity.entity_id!r} cannot be stable while it "
                f"lacks: {', '.join(missing)}",
            )

    # Relations

    def link_relation(self, source: str, target: str, type: str) -> Relation:
        """Reads "source type target": `a depends_on b` puts b first.

        depends_on, part_of, implements and triggers may form no cycle. The others are produces,
        validates, blocks, refines, evaluates, supports, contradicts, scores and updates.
        """
        type, store = checks.word("type", type, RELATION_TYPES), self._store
        source, target = checks.name("source", source), checks.name("target", target)
        relation = Relation(source=source, type=type, target=target)
        with store.writing():
            ends = {source: store.height(source), target: store.height(target)}
            if store.is_linked(source, type, target):
                raise ESRError("duplicate", f"{source!r} {type} {target!r} is there already")
            if type in OPPOSITES and store.is_linked(source, OPPOSITES[type], target):
                raise ESRError("contradiction", f"{source!r} already {OPPOSITES[type]} {target!r}")
            if type in ACYCLIC and not heights.put_above(store, source, target, ends):
                raise ESRError("cycle", f"{source!r} {type} {target!r} would close a cycle")
            store.insert("relations", relation)
            self._log("link_relation", **relation)
        return relation

    def remove_relation(self, source: str, target: str, type: str) -> None:
        """Remove the relation "source type target"."""
        source, target = checks.name("source", source), checks.name("target", target)
        triple = source, checks.text("type", type), target
        with self._store.writing():
            if not self._store.is_linked(*triple):
                raise ESRError("not_found", f"there is no relation {source!r} {type} {target!r}")
            self._store.query(
                "DELETE FROM relations WHERE source = ? AND type = ? AND target = ?", *triple
            )
            self._log("remove_relation", source=source, target=target, type=type)

    # Evidence

    def evaluate(
        self, entity_id: str, evaluator: str, confidence: float, metrics: Metrics = None
    ) -> Entity:
        """Record a verdict of `evaluator`, which is an entity too. It sets the confidence."""
        return self._evaluate(entity_id, evaluator, confidence, metrics, may_repeat=False)

    def _evaluate(
        self,
        entity_id: str,
        evaluator: str,
        confidence: float,
        metrics: Metrics = None,
        *,
        may_repeat: bool,
    ) -> Entity:
        confidence, metrics = checks.confidence(confidence), checks.metrics(metrics)
        store, evaluator = self._store, checks.name("evaluator", evaluator)
        with store.writing():
            entity = self._entity(entity_id)
            if not store.has(evaluator):
                cure = f"create_entity({evaluator!r}, 'Actor') makes it"
                raise ESRError("not_found", f"there is no evaluator {evaluator!r}; {cure}")
            verdict = {"entity_id": entity.entity_id, "evaluator": evaluator}
            latest = store.query(
                "SELECT confidence, metrics FROM evaluations WHERE entity_id = ? AND evaluator = ? "
                "ORDER BY rowid DESC LIMIT 1",
                *verdict.values(),
            )
            scores = {"confidence": confidence, "metrics": metrics}
            if [(c, store.decoded(m)) for c, m in latest] != [(confidence, metrics)]:
                store.insert("evaluations", verdict | scores | {"created_at": timestamp()})
            elif not may_repeat:
                problem = f"that is already the latest verdict of {evaluator!r} on {entity_id!r}"
                raise ESRError("duplicate", problem)
            edge = Relation(source=evaluator, type="evaluates", target=entity.entity_id)
            store.insert("relations", edge, or_="IGNORE")
            self._log("evaluate", **verdict, **scores)
            return self._change(entity, entity.state, confidence, metrics)

    def update_artifact(
        self, id: str, type: str, sections: Iterable[Data], version: int | None = None
    ) -> Artifact:
        """Record a document, code, report or spec, with all its sections as {name, state}.

        A section is draft, editing, stable or invalid. The entity of the same id follows them.
        """
        id, type, parts = checks.artifact(id, type, sections)
        version, store = checks.optional(checks.whole, "version", version), self._store
        with store.writing():
            if (entity := store.find(id)) and entity.role != "Artifact":
                raise ESRError("wrong_role", f"{id!r} is a {entity.role}, and not an Artifact")
            if version is None:
                version = (store.value("SELECT version FROM artifacts WHERE id = ?", id) or 0) + 1
            artifact = Artifact(id=id, type=type, version=version, sections=parts)
            mirror = interchange.entity_of(artifact)
            if entity:
                self._change(entity, mirror.state, entity.confidence, mirror.metrics)
            else:
                store.add_entity(mirror)
            store.insert("artifacts", artifact, or_="REPLACE")
            self._log("update_artifact", **artifact)
        return artifact

    def attach_memory_ref(
        self,
        entity_id: str,
        ref_id: str,
        provider: str,
        kind: str,
        title: str | None = None,
        created_at: str | None = None,
    ) -> MemoryRef:
        """Point at a summary, decision, incident or note that is kept elsewhere."""
        names = {"entity_id": entity_id, "ref_id": ref_id, "provider": provider, "kind": kind}
        ref = checks.memory_ref(names | {"title": title, "created_at": created_at})
        if not self._attach(ref):
            raise ESRError("duplicate", f"{entity_id!r} already has the ref {provider}:{ref_id}")
        return ref

    def _attach(self, ref: MemoryRef) -> bool:
        with self._store.writing():
            self._store.entity(ref.entity_id)
            if added := self._store.insert("memory_refs", ref, or_="IGNORE") is not None:
                self._log("attach_memory_ref", **ref)
        return added

    def _refer_to(self, entity_id: str, provider: str, ref_id: str) -> None:
        if self._store.has(entity_id):
            names = {"entity_id": entity_id, "provider": provider, "ref_id": ref_id}
            self._attach(checks.memory_ref(names | {"kind": "note"}))

    def _constrain(self, target: str, description: str) -> str:
        id = f"constraint-{target}-{os.urandom(4).hex()}"
        self.create_entity(id, "Constraint", checks.text("a constraint", description), "active", 1)
        self.link_relation(id, target, "validates")
        return id

    # Closure

    def complete_task(
        self,
        task_id: str,
        artifacts: Iterable[Data],
        evaluation: Data,
        memory_ref: Data | None = None,
        constraints: Iterable[str] = (),
    ) -> Completion:
        """Record evidence, and make the task stable if it suffices. See .promoted and .missing.

        artifacts: [{id, type, sections}]. evaluation: {evaluator, confidence, metrics}.
        memory_ref: {provider, ref_id, kind, title}. Each constraint is a sentence.
        """
        with self._store.writing():
            task = self._entity(task_id)
            if task.role != "Task":
                raise ESRError("wrong_role", f"{task_id!r} is a {task.role}, and not a Task")
            _check_transition(task, "stable")
            for one in checks.listed("artifacts", artifacts):
                fields = checks.arguments("an artifact", one, "id type sections", "version")
                id = self.update_artifact(**fields).id
                if not self._store.is_linked(task.entity_id, "produces", id):
                    self.link_relation(task_id, id, "produces")
            fields = checks.arguments("evaluation", evaluation, "evaluator confidence", "metrics")
            self._evaluate(task_id, **fields, may_repeat=True)
            if memory_ref is not None:
                keys = "provider ref_id kind", "title created_at"
                fields = checks.arguments("memory_ref", memory_ref, *keys)
                self._attach(checks.memory_ref({**fields, "entity_id": task_id}))
            for description in checks.listed("constraints", constraints or ()):
                self._constrain(task.entity_id, description)
            status = self.get_closure_status(task_id)
            if status.ready_for_stable:
                status.task_state = self.update_state(task_id, "stable").state
        return Completion(promoted=status.ready_for_stable, **status)

    def get_closure_status(
        self, task_id: str, require_memory_ref_for_stable: bool | None = None
    ) -> Closure:
        """What evidence a task has, and what is missing before it may be called stable."""
        with self._store.reading():
            policy = self._policy_with(require_memory_ref_for_stable)
            return closure.status(self._store, self._entity(task_id), policy)

    def list_tasks(
        self,
        state: str | None = None,
        include_ready: bool = True,
        require_memory_ref_for_stable: bool | None = None,
    ) -> list[Closure]:
        """Tasks with their closure status: active, blocked, draft, stable, then deprecated."""
        states = STATES if state is None else [checks.word("state", state, STATES)]
        store, policy = self._store, self._policy_with(require_memory_ref_for_stable)
        with store.reading():
            tasks = [task for task in store.entities("WHERE role = 'Task'") if task.state in states]
            found = [closure.status(store, task, policy) for task in tasks]
        return sorted(
            (one for one in found if include_ready or one.missing),
            key=lambda one: (STATES.index(one.task_state), one.ready_for_stable, one.task_id),
        )

    def list_closure_gaps(self, include_ready: bool = False) -> list[Closure]:
        """Tasks that lack evidence, whatever their state. Those that lack most come first."""
        found = self.list_tasks(include_ready=include_ready)
        return sorted(found, key=lambda one: (-len(one.missing), one.task_id))

    def _policy_with(self, require_memory_ref: bool | None) -> Policy:
        if require_memory_ref is None:
            return self._policy
        return dataclasses.replace(self._policy, require_memory_ref_for_stable=require_memory_ref)

    # Looking

    def get_entity(self, entity_id: str) -> Entity:
        """One entity, with its version."""
        with self._store.reading():
            return self._entity(entity_id)

    def _entity(self, entity_id: str) -> Entity:
        return self._store.entity(checks.name("entity_id", entity_id))

    def get_relations_for(self, entity_id: str) -> list[Relation]:
        """The relations that start or end at an entity."""
        with self._store.reading():
            id = self._entity(entity_id).entity_id
            return self._store.relations("source = ? OR target = ?", id, id)

    def get_relations_by_type(self, type: str) -> list[Relation]:
        """Every relation of one type."""
        with self._store.reading():
            return self._store.relations("type = ?", checks.word("type", type, RELATION_TYPES))

    def get_context(
        self,
        since_revision: int | None = None,
        entity_id: str | None = None,
        depth: int = 1,
        *,
        include_memory: bool = False,
    ) -> str:
        """The graph as text, or what lies within `depth` relations of one entity.

        An entity's line has its id, role, state, confidence, label and metrics. If
        `since_revision` is the current one, the text only says so. `include_memory` adds each
        entity's latest notes and transitions.
        """
        since = checks.optional(checks.whole, "since_revision", since_revision)
        with self._store.reading():
            if since is not None and since == self._store.revision:
                return context.unchanged(since)
            snapshot = self._snapshot(entity_id, depth)
            return context.render(snapshot, self.memory if include_memory else None)

    def fingerprint(self) -> str:
        """Eight hex digits that depend on the graph's content, and not on how it came about."""
        return interchange.fingerprint(self._state())

    def changes(self, since_revision: int, limit: int = 100) -> list[Change]:
        """Who changed what after a revision, oldest first."""
        bounds = checks.whole("since_revision", since_revision), checks.whole("limit", limit)
        with self._store.reading():
            rows = self._store.query(
                "SELECT revision, op, args, actor, session, at FROM events WHERE revision > ? "
                "ORDER BY revision LIMIT ?",
                *bounds,
            )
        return [
            Change(revision=n, op=op, args=self._store.decoded(args), actor=who, session=s, at=at)
            for n, op, args, who, s, at in rows
        ]

    def _log(self, op: str, /, **args: Any) -> None:
        self._record(op, args, args)

    def _record(self, op: str, summary: Data, args: Data, revision: int | None = None) -> None:
        event = {"op": op, "actor": self._actor, "session": self._session, "at": timestamp()}
        revision = self._store.insert("events", event | {"args": summary, "revision": revision})
        if tell := self._on_change:
            change = Change(**event, args=dict(args), revision=revision)  # type: ignore[arg-type]
            self._store.after_commit(lambda: tell(change))

    # For the calls of `Local`, and for hosts

    def _snapshot(
        self, entity_id: str | None = None, depth: int = 1, limit: int | None = None
    ) -> snapshots.Snapshot:
        with self._store.reading():
            if entity_id is not None:
                entity_id = self._entity(entity_id).entity_id
            return snapshots.take(self._store, entity_id, checks.whole("depth", depth), limit)

    def _briefing(self, include_memory: bool) -> str:
        with self._store.reading():
            return context.briefing(self._store, self.memory if include_memory else None)

    def _open_tasks(self) -> int:
        return int(self._store.value(f"SELECT count(*) FROM entities WHERE {IS_OPEN_TASK}"))

    def _state(self) -> dict[str, Any]:
        with self._store.reading():
            return interchange.dump(self._store)

    def _load(self, state: Data, replace: bool) -> dict[str, int]:
        state, store = interchange.checked(state), self._store
        counts = {key: len(state[key]) for key in interchange.PARTS}
        with store.writing():
            if not replace and (held := store.value("SELECT count(*) FROM entities")):
                cure = "pass replace=True (--replace) to discard them"
                raise ESRError("duplicate", f"the graph already has entities ({held:,}); {cure}")
            self._empty()
            interchange.load(store, state)
            for entity in store.entities() if self._policy.strict else ():
                self._gate(entity)
            self._record("import_state", counts, state, max(store.revision + 1, state["version"]))
        return counts

    def _repeat(self, op: str, args: Data) -> None:
        """Make a recorded change again."""
        if op == "import_state":
            self._load(args, replace=True)
        elif op == "evaluate":
            self._evaluate(**args, may_repeat=True)
        elif op in _REPEATABLE:
            getattr(self, op)(**args)

    def _expand(self, pack: str, goal: str, plan: Data) -> dict[str, Any]:
        with self._store.writing():
            return expansions.expand(self, pack, goal, plan)

    def _artifact_versions(self, task_id: str) -> dict[str, int] | None:
        """`None` if the task has been removed."""
        produced = "SELECT target FROM relations WHERE source = ? AND type = 'produces'"
        with self._store.reading():
            found = self._store.artifacts(f"WHERE id IN ({produced})", task_id)
            return {one.id: one.version for one in found} if self._store.has(task_id) else None

    def _recall_output(self, task_id: str, key: str) -> str | None:
        statement = "SELECT output FROM outputs WHERE task_id = ? AND key = ?"
        with self._store.reading():
            output: str | None = self._store.value(statement, task_id, key)
        return output

    def _keep_output(self, task_id: str, key: str, output: str) -> None:
        with self._store.writing():
            if self._store.has(task_id):  # The node may have removed it.
                row = {"task_id": task_id, "key": key, "output": output}
                self._store.insert("outputs", row, or_="REPLACE")


_REPEATABLE = (
    *("create_entity", "update_state", "remove_entity", "link_relation", "remove_relation"),
    *("update_artifact", "attach_memory_ref", "clear"),
)


def _check_transition(entity: Entity, state: str) -> None:
    if state != entity.state and state not in (allowed := TRANSITIONS[entity.state]):
        raise ESRError(
            "invalid_transition",
            f"{entity.entity_id!r} is {entity.state}, so it can become {', '.join(allowed)}, "
            f"but not {state}",
        )
