"""Settings: arguments, then `RLM_*` variables, then the project's config, then the user's."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from rlm.config import Layer, Table, config_dir, option


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str | None = None
    base_url: str | None = option(None, trust=True)
    protocol: Literal["auto", "tools", "fenced"] = "auto"
    subagent_model: str | None = None
    pass_env: tuple[str, ...] = option((), trust=True)
    max_steps: int = option(200, gt=0)
    max_output_tokens: int | None = option(None, gt=0)
    context_window: int | None = option(None, gt=0)
    max_tokens: int | None = option(None, gt=0)
    max_cost: float | None = option(None, gt=0)
    max_time: float | None = option(None, gt=0)
    max_depth: int = option(2, ge=0)
    concurrency: int = option(8, gt=0)
    query_concurrency: int = option(16, gt=0)
    cluster: str | None = option(None, trust=True)
    python: str | None = option(None, trust=True)
    project_python: bool | None = option(None, trust=True, harmless=False)
    """With `None`, commands and hosts look for the project's environment, and scripts do not."""
    sandbox: bool | None = option(None, trust=True, harmless=True)
    """With `None`, a session stays as it was."""
    allow_network: bool = option(False, trust=True)
    allow_read: tuple[str, ...] = option((), trust=True, separator=os.pathsep)
    memory_limit: int | str | None = None
    # Each system reads its own table, into a dataclass of its own.
    esr: Table = field(default=Table(("esr",)), compare=False)
    memory: Table = field(default=Table(("memory",)), compare=False)
    goal: Table = field(default=Table(("goal",)), compare=False)


def load_settings(root: Path, given: Mapping[str, Any], *, trust: bool) -> Settings:
    user = Layer.from_file(config_dir() / "config.toml")
    project = Layer.from_file(root / "config.toml", trusted=trust)
    return Table((), (user, project), given).read(Settings)


def as_variables(given: Mapping[str, Any]) -> dict[str, str]:
    """The environment in which another process reads these flags as its settings."""
    variables = {}
    for one in fields(Settings):
        if (value := given.get(one.name)) is not None:
            parts = value if isinstance(value, list | tuple) else [value]
            separator = one.metadata.get("separator", ",")
            variables[f"RLM_{one.name.upper()}"] = separator.join(map(str, parts))
    return variables
