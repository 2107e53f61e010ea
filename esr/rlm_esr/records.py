"""The vocabulary, and what calls return.

Variables hold these records, so their names are part of the stored format.
"""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, dataclass_transform

from rlm_namespace.errors import RLMError

ROLES = ("Task", "Constraint", "Concept", "Actor", "Artifact")
TRANSITIONS = {
    "active": ("stable", "blocked", "deprecated"),
    "blocked": ("draft", "active", "deprecated"),
    "draft": ("active", "stable", "blocked", "deprecated"),
    "stable": ("active", "blocked", "deprecated"),
    "deprecated": ("draft",),
}
STATES = tuple(TRANSITIONS)
"""In the order in which tasks are listed."""
OPEN_STATES = ("active", "blocked", "draft")
ACYCLIC = ("depends_on", "part_of", "implements", "triggers")
RELATION_TYPES = (
    *ACYCLIC,
    "produces",
    "validates",
    "blocks",
    "refines",
    "evaluates",
    "supports",
    "contradicts",
    "scores",
    "updates",
)
OPPOSITES = {"supports": "contradicts", "contradicts": "supports"}
ARTIFACT_TYPES = ("document", "code", "report", "spec")
SECTION_STATES = ("draft", "editing", "stable", "invalid")
REF_KINDS = ("summary", "decision", "incident", "note")
Items = list[dict[str, Any]]


class ESRError(RLMError):
    """A refusal, which changed nothing.

    `code` is invalid_value, not_found, duplicate, invalid_transition, cycle, contradiction,
    wrong_role or version_conflict.
    """

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[1])


def timestamp(moment: datetime | None = None) -> str:
    text = (moment or datetime.now(UTC)).isoformat(timespec="milliseconds")
    return text.replace("+00:00", "Z")


@dataclass_transform(kw_only_default=True)
class Record(dict[str, Any]):
    """A dict, so that it goes into JSON and data frames as it is. Its keys are attributes too."""

    __slots__ = ()

    if not TYPE_CHECKING:
        __setattr__ = dict.__setitem__

        def __getattr__(self, name):
            try:
                return self[name]
            except KeyError:
                kind, known = type(self).__name__, ", ".join(self)
                raise AttributeError(f"{kind} has no {name!r}. It has: {known}.") from None


class Entity(Record):
    entity_id: str
    role: str
    state: str
    confidence: float
    label: str | None
    metrics: dict[str, float]
    version: int
    updated_at: str


class Relation(Record):
    source: str
    type: str
    target: str


class Artifact(Record):
    id: str
    type: str
    version: int
    sections: list[dict[str, str]]


class MemoryRef(Record):
    entity_id: str
    provider: str
    ref_id: str
    kind: str
    title: str | None
    created_at: str


class Closure(Record):
    task_id: str
    task_state: str
    label: str | None
    confidence: float
    ready_for_stable: bool
    missing: list[str]
    artifact_ids: list[str]
    evaluation_sources: list[str]
    memory_ref_ids: list[str]
    satisfied_constraints: list[str]
    unsatisfied_constraints: list[str]


class Completion(Closure):
    promoted: bool
    left: list[str]
    """A sentence on each thing that held the task back."""


class Change(Record):
    revision: int
    op: str
    args: dict[str, Any]
    actor: str
    session: str | None
    at: str


class Note(Record):
    id: int | str | None
    """`None` if it was not stored."""
    entity_id: str
    content: str
    tags: list[str]
    session_id: str | None
    created_at: str


class JournalEntry(Record):
    id: int | str | None
    entity_id: str
    transition: str
    created_at: str


class NodeResult(Record):
    state: str
    """pending, ready, running, succeeded, failed, blocked or cached."""
    output: Any
    error: str | None
    attempts: int


class PackInfo(Record):
    name: str
    version: str
    description: str
    source: str


class Match(PackInfo):
    score: float


class Expansion(Record):
    pack: str
    created: bool
    """False if the goal had been expanded before."""
    root: str | None
    ids: dict[str, str]
    """The pack's own ids, and what each is called in the graph."""
    summary: str
    entities: Items
    relations: Items
    artifacts: Items
    constraints: Items
    checks: list[Any]
    reference_baselines: Items


class Validation(Record):
    summary: str
    gaps: list[str]
    evaluations: Items
    constraints: Items
    memory_refs: Items
    baseline_diffs: Items
    review_findings: Items
    remediation_items: Items


def mirror_of(artifact: Artifact) -> Entity:
    """The entity that stands for an artifact in the graph, and follows its sections."""
    return Entity(
        entity_id=artifact.id,
        role="Artifact",
        state=_state_of(artifact),
        confidence=1.0,
        label=mirror_label(artifact.id, artifact.type),
        metrics={"version": artifact.version},
        version=1,
        updated_at=timestamp(),
    )


def mirror_label(id: str, type: str) -> str:
    return f"{id} [{type}]"


def _state_of(artifact: Artifact) -> str:
    states = {section["state"] for section in artifact.sections}
    if "invalid" in states:
        return "blocked"
    return "stable" if states <= {"stable"} else "active"
