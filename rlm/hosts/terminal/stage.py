"""Runs a workstream's turns as the user's own are run, so that typing steers them."""

import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import anyio
from prompt_toolkit.application import in_terminal

from rlm.agent.answer import Answer
from rlm.api.asynchronous import AsyncSession
from rlm.api.systems.plan.stage import Stage, TurnFailure
from rlm.hosts.commands import Desk
from rlm.hosts.terminal import review
from rlm.hosts.terminal.screen import Screen


class TerminalStage(Stage):
    def __init__(self, desk: Desk, screen: Screen, ask: Callable[[str], Awaitable[Answer]]) -> None:
        self._desk = desk
        self._screen = screen
        self._ask = ask
        super().__init__(desk.session, screen.on_event, _edit)

    @property
    def session(self) -> AsyncSession:
        return self._desk.session

    @session.setter
    def session(self, session: AsyncSession) -> None:
        self._desk.session = session
        self._desk.core.attended = True

    @property
    def busy(self) -> bool:
        return self._screen.busy

    @contextmanager
    def waiting(self, text: str) -> Iterator[None]:
        self._screen.remark(text)
        self._screen.busy_since = time.monotonic()
        try:
            yield
        finally:
            self._screen.end_turn()

    async def confirm(self, question: str) -> bool:
        return await self._desk.user.confirm(question)

    async def turn(self, message: str) -> TurnFailure | None:
        return TurnFailure.of(await self._ask(message))


async def _edit(title: str, draft: str) -> str:
    await anyio.sleep(0.05)  # What was just said is still on its way to the screen.
    async with in_terminal():
        return await review.edit(title, draft)
