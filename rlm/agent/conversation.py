"""The messages of one session: on disk before they are acted on, and made whole after a kill."""

from typing import Any

from rlm.agent.replies import Call
from rlm.session.threads import offload
from rlm.session.transcript import Message, Role
from rlm.session.writer import Writer

_NOT_RUN = "This call was not run, because the session stopped first."
_IN_FLIGHT = (
    "Cell {0} was running when the session was killed, and was not run again. Its changes to "
    "variables are missing, but it may have changed files. rlm.output({0}) has what it printed."
)


class Conversation:
    def __init__(self, store: Writer) -> None:
        self._store = store
        self.messages: list[Message] = []
        self.moves = 0
        """Counts the changes that came from elsewhere, such as rewinds."""

    def refresh(self) -> None:
        """Catch up with the store."""
        transcript = self._store.transcript
        if transcript.head != self._head:
            line = transcript.line()
            self.messages = [message for message in self.messages if message.id in line]
            self.messages += transcript.along(line.within(self._head + 1, None))
            self.moves += 1

    @property
    def _head(self) -> int:
        return self.messages[-1].id if self.messages else 0

    async def add(self, role: Role, text: str, cell: int = 0, **data: Any) -> Message:
        message = await offload(self._store.transcript.append, role, text, data, cell)
        if self._head != message.id:  # A refresh may have found it first.
            self.messages.append(message)
        return message

    async def answer(self, call: Call, text: str, cell: int = 0, **data: Any) -> None:
        await self.add("tool", text, cell, id=call.id, name=call.name, **data)

    async def close_open_calls(self) -> None:
        """Give each call without a result the truth about what became of it."""
        messages = reversed(self.messages)
        answered, asking = next(
            ((i, m) for i, m in enumerate(messages) if m.role != "tool"), (0, None)
        )
        if asking is None or asking.role != "assistant":
            return
        cells = self._store.cells
        for index, call in list(enumerate(asking.data["calls"]))[answered:]:
            row = cells.find("call", call_key(asking, index))
            if row is None or not cells.descends(self._store.cell, row.number):
                await self.answer(Call(*call), _NOT_RUN)
            else:
                await self.answer(
                    Call(*call), row.text or _IN_FLIGHT.format(row.number), row.number
                )


def call_key(message: Message, index: int) -> str:
    """Ours, because some servers give every call the same id."""
    return f"{message.id}.{index}"
