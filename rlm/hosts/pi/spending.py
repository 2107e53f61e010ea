"""Holds pi's own turns to the user's cap, and gives each of its tasks an allowance."""

from collections.abc import Sequence

from rlm.hosts.pi.models import Json, PiModels, reply_in
from rlm.runtime.assembly import RunningSession
from rlm_subagents.allowance import Allowance, Confirm, granted
from rlm_subagents.usage import Usage


class Spending:
    def __init__(self, session: RunningSession, models: PiModels, confirm: Confirm) -> None:
        self._session, self._link = session, session.position.link
        self._models, self._confirm = models, confirm
        self._ticket: int | None = None
        self.allowance = Allowance(confirm)

    def begin_task(self) -> None:
        self.allowance = Allowance(self._confirm)

    async def stop_task(self) -> None:
        with granted(self.allowance):
            await self._link.pause()

    async def reserve(self) -> int | None:
        """For pi's next request. Under a cap, returns the longest reply that it may ask for."""
        session = self._session
        await self.settle(Usage())  # pi gave the last one up before it was sent.
        choice, request = session.selector.options.choose(), session.policy.request()
        wanted = self._models.longest_reply(choice) if session.models.capped else 0
        client = self._models.client(choice)
        need = await session.models.need(
            choice, client, request.messages, wanted, size=request.size, tool=True
        )
        self._ticket, longest = await self._link.reserve(need._replace(stoppable=False))
        return longest or None

    async def follow(self, entries: Sequence[Json]) -> None:
        """`entries` are new in pi's conversation."""
        for message in (entry.get("message", {}) for entry in entries):
            if message.get("role") == "assistant" and self._ticket is not None:
                usage = reply_in(message, "").usage
                refused = message["stopReason"] == "error" and not message["content"]
                await self.settle(usage if usage.total_tokens else Usage() if refused else None)
                if message["stopReason"] == "aborted":
                    await self.stop_task()

    async def settle(self, usage: Usage | None) -> None:
        ticket, self._ticket = self._ticket, None
        if ticket is not None:
            await self._link.settle(ticket, usage)
