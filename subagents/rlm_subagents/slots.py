"""Limits how many children work at once."""

import itertools

import anyio


class Slots:
    """The deepest go first. Otherwise every parent would start, wait, and keep its kernel."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._holders: set[object] = set()
        self._waiting: dict[object, tuple[int, int, anyio.Event]] = {}
        self._tickets = itertools.count()

    async def take(self, holder: object, priority: int) -> None:
        """Any number of a holder's tasks may wait for its one slot."""
        if holder in self._holders:
            return
        entry = self._waiting.setdefault(holder, (-priority, next(self._tickets), anyio.Event()))
        self._hand_out()
        await entry[2].wait()

    def give_up(self, holder: object) -> None:
        self._holders.discard(holder)
        self._hand_out()

    def leave(self, holder: object) -> None:
        self._waiting.pop(holder, None)
        self.give_up(holder)

    def _hand_out(self) -> None:
        while self._waiting and len(self._holders) < self._count:
            holder = min(self._waiting, key=self._waiting.__getitem__)
            self._holders.add(holder)
            self._waiting.pop(holder)[2].set()
