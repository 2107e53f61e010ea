"""The `[goal]` table, and the keywords that override it."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from rlm.config import limit, option
from rlm_kernel.ceilings import Ceilings

_TOKENS_WITHOUT_PRICES = 5_000_000
CAPS = ("max_cost", "max_tokens", "max_time")


@dataclass(frozen=True)
class RoleModels:
    planner: str | None = option(None, trust=True)
    worker: str | None = option(None, trust=True)
    reviewer: str | None = option(None, trust=True)
    merger: str | None = option(None, trust=True)
    goal_reviewer: str | None = option(None, trust=True)
    refactor: str | None = option(None, trust=True)
    arbiter: str | None = option(None, trust=True)

    def of(self, role: str) -> str | None:
        """`None` stands for the session's model."""
        return getattr(self, role) or (self.planner if role == "arbiter" else None)


ROLES = tuple(one.name for one in dataclasses.fields(RoleModels))


@dataclass(frozen=True)
class Limit:
    memory_mb: int | None = limit(None, lt=1 << 40)
    cpu_seconds: int | None = limit(None, lt=1 << 31)
    max_processes: int | None = limit(None)


@dataclass(frozen=True)
class RoleLimits:
    planner: Limit = field(default_factory=Limit)
    worker: Limit = field(default_factory=Limit)
    reviewer: Limit = field(default_factory=Limit)
    merger: Limit = field(default_factory=Limit)
    goal_reviewer: Limit = field(default_factory=Limit)
    refactor: Limit = field(default_factory=Limit)
    arbiter: Limit = field(default_factory=Limit)

    def of(self, role: str) -> Ceilings:
        return Ceilings(**{name: most or 0 for name, most in vars(getattr(self, role)).items()})


@dataclass(frozen=True)
class GoalConfig:
    models: RoleModels = field(default_factory=RoleModels)
    max_cost: float = limit(10.0, lt=math.inf)
    max_tokens: int | None = limit(None, unset=_TOKENS_WITHOUT_PRICES)
    max_time: float = limit(7200.0, lt=math.inf)
    max_parallel: int = limit(4)
    max_tasks: int = limit(20)
    max_rework: int = limit(2, ge=0)
    max_amendments: int = limit(3, ge=0)
    targeted_replans: int = limit(1, ge=0)
    full_replans: int = limit(1, ge=0)
    check_timeout: float = limit(600.0, lt=math.inf)
    agent_timeout: float = limit(1800.0, lt=math.inf)
    setup: str | None = option(None, trust=True)
    generated: dict[str, str] = field(default_factory=dict, metadata={"trust": True})
    limits: RoleLimits = field(default_factory=RoleLimits)

    def given_prices(self, *, unpriced: bool) -> "GoalConfig":
        most = self.max_tokens or (_TOKENS_WITHOUT_PRICES if unpriced else None)
        return dataclasses.replace(self, max_tokens=most)


def leaves(section: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting's dotted name, and its value."""
    for name, value in vars(section).items():
        if dataclasses.is_dataclass(value):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def nested(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`worker_model` and `models.worker` both mean `models={"worker": ...}`."""
    tables: dict[str, Any] = {}
    for name, value in overrides.items():
        role = name.removesuffix("_model")
        first, *rest = ["models", role] if role in ROLES and role != name else name.split(".")
        for part in reversed(rest):
            value = {part: value}
        tables[first] = merged(tables.get(first), value)
    return tables


def merged(old: Any, new: Any) -> Any:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return {**old, **{key: merged(old.get(key), value) for key, value in new.items()}}
    return new
