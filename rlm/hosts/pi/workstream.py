"""A workstream's stage in pi, which owns the conversation. `workstream.ts` is the other half."""

import contextlib
from collections.abc import Iterator

from rlm.api.asynchronous import AsyncSession
from rlm.api.core import core_of
from rlm.api.systems.plan.driver import Driver
from rlm.api.systems.plan.stage import Stage, TurnFailure
from rlm.hosts.pi.mirror import Mirror
from rlm.hosts.pi.models import Json
from rlm.hosts.pi.peer import Peer
from rlm.plan import planning, running
from rlm.plan.planning import Approval
from rlm.plan.shelf import Snapshot
from rlm.session.root import StateRoot


def fork(root: StateRoot, name: str, handoff: Json) -> None:
    """pi has forked its conversation, and started this process for the fork."""
    planning.fork(root, Approval(handoff["origin"], Snapshot(*handoff["snapshot"])), name)


class PiStage(Stage):
    def __init__(self, session: AsyncSession, mirror: Mirror, peer: Peer, has_ui: bool) -> None:
        super().__init__(session, editor=self._edit if has_ui else None)
        core_of(session).attended = True
        self.idle = True
        self._mirror = mirror
        self._peer = peer

    @property
    def busy(self) -> bool:
        return not self.idle

    def say(self, text: str) -> None:
        self._peer.send(method="planSay", params={"text": text})

    @contextlib.contextmanager
    def waiting(self, text: str) -> Iterator[None]:
        self._peer.send(method="planWait", params={"begins": True})
        self.say(text)
        try:
            yield
        finally:
            self._peer.send(method="planWait", params={"begins": False})

    async def confirm(self, question: str) -> bool:
        return not self.editor or bool(await self._peer.call("confirm", question=question))

    async def _edit(self, title: str, draft: str) -> str:
        return str(await self._peer.call("planEdit", title=title, draft=draft))

    async def enter(self, approval: Approval) -> bool:
        """pi ends this process as it forks, so it does that once the command has returned."""
        entry = self._mirror.entry_of(self.live.plan.work.state.start)
        await self._peer.call("planFork", entry=entry, handoff=approval._asdict())
        return False

    async def turn(self, message: str) -> TurnFailure | None:
        failure = await self._peer.call("planTurn", message=message)
        return TurnFailure(*failure) if failure else None

    async def branch(self) -> None:
        live = self.live
        await self._peer.call(
            "planBranch",
            entry=self._mirror.entry_of(live.plan.work.state.first),
            summary=running.cited_summary(live.plan.work),
            mark={"session": self.session.name, "cell": live.store.cell},
        )
        live.evaluator.outside_changes += 1

    # What the extension calls

    async def is_due(self) -> bool:
        return self.live.plan.is_due(turn=True)

    async def settled(self, failure: list[str] | None) -> None:
        self.idle = True
        await Driver(self).settled(TurnFailure(*failure) if failure else None)

    async def brief(self) -> str:
        return self.live.plan.status()
