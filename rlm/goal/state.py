"""A run's checkpoint: all that an engine needs in order to take it up."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rlm.goal.config import GoalConfig
from rlm.goal.records import Status, TaskStatus
from rlm.goal.replies import TaskSpec
from rlm_subagents.usage import Usage

Phase = Literal["plan", "next", "work", "merge", "amend", "sweep", "review", "replan", "deliver"]
State = Literal["running", "achieved", "unmet", "halted", "budget_limited"]
TaskState = Literal[
    "pending", "working", "reviewing", "reworking", "approved", "merged", "blocked", "skipped"
]


@dataclass(frozen=True)
class Check:
    """How a command ended."""

    command: str
    failure: str
    """Empty if it passed."""
    output: str


@dataclass(frozen=True)
class LeftOut:
    """Work of an agent's that no commit holds."""

    path: str
    why: str


@dataclass(frozen=True)
class ChangedTest:
    path: str
    change: str


@dataclass
class Task:
    spec: TaskSpec
    round: int
    """How many times the goal had been planned again when it was added."""
    wave: int = 0
    state: TaskState = "pending"
    setbacks: int = 0
    """Attempts that ended in rework, a crash or a timeout."""
    base: str = ""
    commit: str = ""
    """All its work, as one commit on `base`."""
    paths: list[str] = field(default_factory=list)
    excursions: list[str] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    """What its next attempt must mend, or why it is blocked or skipped."""
    checks: list[Check] = field(default_factory=list)
    merged_by: str = ""
    merged_as: str = ""
    left_out: list[LeftOut] = field(default_factory=list)
    overruled: list[str] = field(default_factory=list)
    """The files in which its merge dropped its own change, or an earlier task's."""
    broken: bool = False
    """It was merged, and at the last review of the goal one of its commands failed."""

    @property
    def id(self) -> str:
        return self.spec.id


@dataclass
class Debt:
    id: str
    task: str
    path: str
    severity: str
    text: str
    status: Literal["open", "resolved"] = "open"


@dataclass
class Conflict:
    """A merge that waits for a person."""

    task: str
    onto: str
    files: list[str]
    reason: str
    answer: Literal["", "resolved", "advised"] = ""
    """What `continue` brought: their resolution alone, or a note as well."""


@dataclass(frozen=True)
class Origin:
    """The user's checkout."""

    top: str
    prefix: str
    """The folder within it where the goal was set, and where commands run."""
    branch: str
    """Empty if HEAD was detached."""
    commit: str
    programs: dict[str, str]
    """The keys of its config that name programs, such as filters and merge drivers."""

    @property
    def folder(self) -> Path:
        return Path(self.top, self.prefix)


@dataclass
class Meter:
    """It is stored beside the checkpoint, since it also moves between transitions."""

    seconds: float = 0.0
    spend: dict[str, Usage] = field(default_factory=dict)
    """By role."""

    @property
    def total(self) -> Usage:
        return sum(self.spend.values(), Usage())


@dataclass
class Checkpoint:
    id: str
    condition: str
    checks: list[str]
    config: GoalConfig
    origin: Origin
    base: str
    """The commit that it began from."""
    head: str
    """Of the integration branch. The checkpoint moves first, and the branch follows."""
    started: float
    overrides: dict[str, Any] = field(default_factory=dict)
    """What flags and keywords said, which still holds when `config` is read again."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Those of the session that set the goal."""
    borrowed: bool = False
    """Whether its models are pi's."""
    unpriced: bool = False
    state: State = "running"
    reason: str = ""
    phase: Phase = "plan"
    wave: int = 0
    tasks: dict[str, Task] = field(default_factory=dict)
    debt: list[Debt] = field(default_factory=list)
    requests: list[tuple[str, str]] = field(default_factory=list)
    """Amendments that the planner has yet to see, each after the task that asked."""
    amendments: int = 0
    round: int = 0
    replans: list[str] = field(default_factory=list)
    """The kinds that were tried since a person last stepped in."""
    sweep: str = ""
    swept: int = 0
    """How long the debt ledger was at the last sweep."""
    results: list[Check] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    conflict: Conflict | None = None
    adopting: bool = False
    """A person has stepped in, and the engine has yet to take up their work."""
    cap: str = ""
    """The one that last made it `budget_limited`, if that is known."""
    delivered: bool = False
    changed_tests: list[ChangedTest] = field(default_factory=list)
    kept: dict[str, list[LeftOut]] = field(default_factory=dict)
    """What was left out, by the folder under `kept/` to which it was moved."""

    @property
    def branch(self) -> str:
        return f"rlm/goal/{self.id}/main"

    @property
    def session(self) -> str:
        return f"goal-{self.id}"

    def branch_of(self, task: Task) -> str:
        return f"rlm/goal/{self.id}/task/{task.id}"

    @property
    def trailer(self) -> str:
        """Marks the commits that it made."""
        return f"Goal-Run: {self.id}"

    def in_state(self, *states: TaskState) -> list[Task]:
        return [task for task in self.tasks.values() if task.state in states]

    def status(self, meter: Meter) -> Status:
        tasks = tuple(
            TaskStatus(t.id, t.spec.title, t.state, t.wave, "\n".join(t.findings))
            for t in self.tasks.values()
        )
        return Status(
            id=self.id,
            condition=self.condition,
            state=self.state,
            reason=self.reason,
            branch=self.branch,
            started=self.started,
            phase=self.phase,
            wave=self.wave,
            waves=max((task.wave for task in tasks), default=0),
            tasks=tasks,
            checks=tuple(self.checks),
            gaps=tuple(self.gaps),
            seconds=meter.seconds,
            cost=meter.total.cost,
            tokens=meter.total.total_tokens,
            session=self.session,
        )
