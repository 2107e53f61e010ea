"""The seams of a tree of sessions. Only plain data crosses them, so either side may be remote."""

from typing import Any, NamedTuple, Protocol

from rlm_subagents.budget import Limits


class Job(NamedTuple):
    id: str
    model: str
    cwd: str
    depth: int
    limits: Limits
    """Only which of them are finite matters to the child."""


class Ending(NamedTuple):
    text: str
    value: str = ""
    """The file that holds what it gave to `rlm.answer`."""


class Link(Protocol):
    """A session's way to the budget and the registry. The methods are those of `Member`."""

    async def __call__(self, method: str, /, *args: Any) -> Any: ...


class Runner(Protocol):
    async def __call__(self, job: Job, link: Link) -> Ending:
        """Run a child's session from wherever it stands. Leave no process, however that ends."""


class WorkerLost(Exception):
    """The process that ran the child died."""
