"""Whether a task has the evidence to be called stable."""

from dataclasses import dataclass

from rlm_esr.records import Closure, Entity
from rlm_esr.store import Store

_STRICT_CONFIDENCE = 0.5


@dataclass(frozen=True, kw_only=True)
class Policy:
    require_artifact_for_stable: bool = True
    require_evaluation_for_stable: bool = True
    require_memory_ref_for_stable: bool = False
    require_constraints_satisfied_for_stable: bool = False
    strict: bool = False
    """Also demands stable artifacts and confidence, and gates every route to a stable Task."""


def status(store: Store, task: Entity, policy: Policy) -> Closure:
    def linked(near: str, type: str, far: str) -> dict[str, str]:
        statement = (
            f"SELECT id, state FROM relations JOIN entities ON id = {far} "
            f"WHERE {near} = ? AND type = ? ORDER BY {far}"
        )
        return dict(store.query(statement, task.entity_id, type))

    artifacts = linked("source", "produces", "target")
    evaluators = linked("target", "evaluates", "source")
    gates = linked("target", "validates", "source")
    refs = store.query("SELECT ref_id FROM memory_refs WHERE entity_id = ?", task.entity_id)
    unsatisfied = [gate for gate, state in gates.items() if state != "stable"]
    lacks = {
        "artifact": policy.require_artifact_for_stable and not artifacts,
        "evaluation": policy.require_evaluation_for_stable and not evaluators,
        "memory_ref": policy.require_memory_ref_for_stable and not refs,
        "constraint": policy.require_constraints_satisfied_for_stable and unsatisfied,
        "stable_artifact": policy.strict and set(artifacts.values()) - {"stable"},
        "confidence": policy.strict and task.confidence < _STRICT_CONFIDENCE,
    }
    missing = [item for item, lacking in lacks.items() if lacking]
    return Closure(
        task_id=task.entity_id,
        task_state=task.state,
        label=task.label,
        confidence=task.confidence,
        ready_for_stable=not missing,
        missing=missing,
        artifact_ids=list(artifacts),
        evaluation_sources=list(evaluators),
        memory_ref_ids=sorted(ref for (ref,) in refs),
        satisfied_constraints=[gate for gate, state in gates.items() if state == "stable"],
        unsatisfied_constraints=unsatisfied,
    )
