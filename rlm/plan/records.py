"""What `plan` returns. Variables hold these, so their names are part of the stored format."""

from dataclasses import dataclass

from rlm_kernel.toolbox.records import Record
from rlm_namespace.errors import RLMError


class PlanError(RLMError):
    """A plan or its run refuses the request. `code` says why."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code, self.message = code, message

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class Problem(Record):
    line: int
    code: str
    message: str


class TooComplex(Exception):
    def __init__(self, line: int, message: str) -> None:
        self.problem = Problem(line, "too_large", message)


@dataclass(frozen=True)
class Task(Record):
    text: str
    done: bool


@dataclass(frozen=True)
class Batch(Record):
    preamble: str
    text: str
    tasks: list[Task]
    index: int
    """From 1."""
    total: int


@dataclass(frozen=True)
class PlanInfo(Record):
    id: str
    title: str
    path: str
    revision: str
    batches: int
    tasks: int


@dataclass(frozen=True, kw_only=True)
class Status(Record):
    session: str
    phase: str
    plan_id: str = ""
    run_id: str = ""
    batch_id: str = ""
    batch: int = 0
    """The one in hand, from 1."""
    batches: int = 0
    batches_done: int = 0
    tasks: int = 0
    tasks_done: int = 0
    code: str = ""
    """Why the run stopped, or why the plan cannot be read."""
    reason: str = ""
    requested: str = ""
    """`start` or `run`, if a cell's request waits for the turn to end."""
    fork: str = ""
    """The latest execution fork of this planning session."""
