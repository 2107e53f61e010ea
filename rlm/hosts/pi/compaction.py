"""Puts observational memory in charge of what pi sends, and of pi's own compaction."""

from collections.abc import Awaitable, Sequence

import anyio

from rlm.agent.events import Event
from rlm.api.assembly import Live
from rlm.hosts.pi.mirror import Mirror
from rlm.hosts.pi.models import Json
from rlm.hosts.pi.peer import Peer
from rlm.session.transcript import Message
from rlm_namespace.errors import UsageError


class Compaction:
    def __init__(self, live: Live, mirror: Mirror, peer: Peer) -> None:
        self._live, self._mirror, self._peer = live, mirror, peer
        self._memory = live.memory.policy
        self._scope = anyio.CancelScope()
        self._briefed_on: Sequence[Message] = []

    async def context(self) -> Json:
        """Make room for a request. Its entries are named, since pi has the originals."""
        await self._stoppable(self._memory.make_room(self._live.options.choose(), self._report))
        view = self._memory.view()
        self._mirror.stamp = self._memory.request().stamp
        return {
            "memory": "".join(message.text for message in view.remembered),
            "pinned": [message.data["entry"] for message in view.pinned],
            "first": next((message.data["entry"] for message in view.raw), None),
        }

    async def compact(self, overflowed: bool, guidance: str | None) -> Json | None:
        """What pi's compaction entry holds, or `None` if there is nothing to prune."""
        system, model = self._live.memory, self._live.options.choose()
        if overflowed:
            await self._stoppable(self._memory.make_room(model, self._report, refused=True))
        else:
            await self._stoppable(system.compact())
        if guidance and self._memory.enabled and self._memory.view().remembered:
            await self._stoppable(system.reflect(guidance))
        found = await self.context()
        return found if found["memory"] else None

    async def briefing(self, task: str | None) -> list[str]:
        """What the model should have in view, and has not."""
        view, news = self._memory.view(), self._live.news
        notes: list[str] = []
        if task and not any(message.role == "user" for message in view.branch):
            notes = await self._live.esr.first_prompt(task)
        pruned, self._briefed_on = view.remembered != self._briefed_on, view.remembered
        if pruned:
            return notes + await news.after_pruning(view.context)
        if task is None:
            return []
        notes += self._live.evaluator.take_notices()
        return notes + await news.standing(view.context)

    def interrupt(self) -> None:
        self._scope.cancel()

    async def _stoppable(self, work: Awaitable[object]) -> None:
        with anyio.CancelScope() as self._scope:
            await work
            return
        raise UsageError("compaction was interrupted")

    def _report(self, event: Event) -> None:
        if event["failed"]:
            self._peer.send(method="warn", params={"text": event["text"]})
