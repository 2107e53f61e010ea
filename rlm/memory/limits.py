"""When to observe, and where to cut. All of it is pure."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from rlm.memory.settings import MemorySettings

LEAST_RAW = 1000


@dataclass(frozen=True)
class Limits:
    """In tokens, for one window and one size of the log."""

    messages: int
    observations: int
    """Where the Reflector's rewrite replaces the log."""
    threshold: int
    """Raw tokens at which chunks are activated."""
    block: int
    """Raw tokens past which the agent waits for the Observer."""
    buffer: int
    """The size of a background chunk, or 0 if passes are synchronous."""
    retain: int
    reserve: int
    keep: int
    room: float
    """What the window leaves for raw messages."""


def limits(settings: MemorySettings, window: float, prompt: int, observed: int) -> Limits:
    reserve, keep = settings.compaction.reserve_tokens, settings.compaction.keep_recent_tokens
    budget = settings.message_tokens + settings.observation_tokens
    scale = min(1, max(window - prompt, 0) / (settings.block_after * budget + reserve))
    messages = settings.message_tokens * scale
    observations = settings.observation_tokens * scale
    room = window - prompt - observed - reserve * scale

    lent = max(observations - observed, 0) if settings.adaptive else 0
    threshold = max(min(messages + lent, room), 0)
    share = settings.buffer_tokens
    if share is True:
        share = MemorySettings.buffer_tokens
    buffer = share * messages if share < 1 else share * scale
    return Limits(
        messages=round(messages),
        observations=round(observations),
        threshold=round(threshold),
        block=round(threshold * settings.block_after if buffer else threshold),
        buffer=math.ceil(buffer),
        retain=round((1 - settings.buffer_activation) * messages),
        reserve=round(reserve * scale),
        keep=round(keep * scale),
        room=room,
    )


def chunks_to_activate(chunks: Sequence[int], raw: int, retain: int) -> int:
    """How many of these sizes to take, so that what stays raw is nearest to `retain`."""
    left = [raw - taken for taken in itertools.accumulate(chunks, initial=0)]
    allowed = [count for count, rest in enumerate(left) if rest >= LEAST_RAW or not count]
    return min(allowed, key=lambda count: abs(left[count] - retain))


def spared(sizes: Sequence[int], found: Limits) -> int:
    """The newest of these sizes, which stay raw if they fit: the agent has yet to read the last."""
    newest = sizes[::-1]
    wanted = newest[: max(enough(newest, min(LEAST_RAW, found.threshold // 2)), 1)]
    return max((total for total in itertools.accumulate(wanted) if total <= found.room), default=0)


def enough(sizes: Sequence[int], wanted: float) -> int:
    """The fewest of these sizes that add up to `wanted`, or else all of them."""
    totals = itertools.accumulate(sizes, initial=0)
    return next((count for count, total in enumerate(totals) if total >= wanted), len(sizes))


def fitting(sizes: Sequence[int], room: float) -> int:
    """The most of these sizes that fit, but at least one."""
    return max(1, sum(total <= room for total in itertools.accumulate(sizes)))
