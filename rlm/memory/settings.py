"""The `[memory]` table."""

from dataclasses import dataclass, field

from rlm.config import option


@dataclass(frozen=True, kw_only=True)
class Compaction:
    enabled: bool = True
    reserve_tokens: int = option(16_384, gt=0, alias="reserveTokens")
    keep_recent_tokens: int = option(20_000, ge=0, alias="keepRecentTokens")


@dataclass(frozen=True, kw_only=True)
class MemorySettings:
    enabled: bool = True
    model: str | None = option(None, trust=True)
    message_tokens: int = option(30_000, gt=0)
    observation_tokens: int = option(40_000, gt=0)
    buffer_tokens: float | bool = option(0.2, ge=0)
    """Below 1, a share of `message_tokens`."""
    buffer_activation: float = option(0.8, gt=0, le=1)
    block_after: float = option(1.2, ge=1)
    reflect_after: float = option(0.5, gt=0, le=1)
    adaptive: bool = True
    observer_temperature: float = option(0.3, ge=0, le=2)
    reflector_temperature: float = option(0.0, ge=0, le=2)
    timeout: float = option(300.0, gt=0)
    compaction: Compaction = field(default_factory=Compaction)
    provider: str = option("sqlite", trust=True)
