"""What a session asks of each system."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from rlm.session.calls import Function
from rlm_kernel.mounts import Mount

if TYPE_CHECKING:
    from rlm.api.assembly import Live


class System:
    """Every session has one of each, children too, so making one touches no file."""

    name: ClassVar[str]
    mounts: ClassVar[tuple[Mount, ...]] = ()
    """The guest halves."""

    def __init__(self, live: "Live") -> None:
        self.live = live

    def functions(self) -> dict[str, Function]:
        """What the guest halves call, as `<name>._<key>`. A replay serves them from its record."""
        return {}

    async def briefing(self, told: Sequence[str]) -> list[str]:
        """Notes for the start of a turn, or after a compaction. `told` are those still in view."""
        return []

    def status(self) -> str:
        """A few words for the status line, which is drawn ten times a second."""
        return ""

    async def close(self) -> None:
        pass
