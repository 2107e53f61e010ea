"""Has the session's model draft a batch's summary."""

import math
from collections.abc import Sequence

from rlm.api.assembly import Live
from rlm.memory import messages, replies
from rlm.plan.running import instructions
from rlm.session.transcript import Message

_SHARE_OF_WINDOW = 0.6


async def summarise(live: Live, work: Sequence[Message]) -> str:
    """What memory has observed of a long batch stands for it here too."""
    model, log = live.choose(), live.memory.policy.view().log
    observed = [replies.Part("earlier", g.text) for g in log.groups if g.last > work[0].id]
    raw = [work[0], *(message for message in work[1:] if message.id > log.cursor)]
    room = (await live.models.window(model) or math.inf) * _SHARE_OF_WINDOW
    said = replies.transcript(raw, room)
    quoting = replies.Quoting(*observed, *said)
    shown = quoting.shown(observed, said)
    asked = [
        Message(0, "system", instructions("summary"), {}),
        Message(0, "user", shown, {}),
    ]
    reply = await live.models.request(model, asked, size=messages.total(asked))
    return quoting.restored(replies.whole_text(reply, shown))
