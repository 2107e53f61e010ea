"""Calls models within the budget, and tries again when that may help."""

import logging
import math
import random
import sys
from collections.abc import Sequence
from dataclasses import replace

import anyio

from rlm.agent import images
from rlm.agent.access import Access
from rlm.agent.activity import Reporter
from rlm.agent.clients import Client, Clients
from rlm.agent.events import OnEvent, ignore
from rlm.agent.failures import Failure, Overflow, ToolsRefused
from rlm.agent.ollama import least_tokens
from rlm.agent.providers import ModelRef
from rlm.agent.quirks import KnownModels, Quirk, possible, suspected
from rlm.agent.replies import Reply, RequestOptions
from rlm.session.transcript import Message
from rlm.settings import REPLY_UNDER_A_CAP, Settings
from rlm_namespace.base.masking import mask, within
from rlm_namespace.errors import UsageError
from rlm_subagents.budget import Limits, Need
from rlm_subagents.errors import BudgetError, ModelError
from rlm_subagents.link import TreeLink
from rlm_subagents.usage import Usage

_log = logging.getLogger(__name__)
_ATTEMPTS = 7
_ATTEMPTS_IF_UNREACHABLE = 3
_LONGEST_WAIT = 300.0
# What providers add around the text, in tokens.
_PER_REQUEST, _PER_MESSAGE, _PER_TOOL, _PER_IMAGE = 100, 20, 1000, 50_000
_SHORTEST_REPLY, _LEAST_LIMIT = 256, 1024
_AFTER_A_REFUSAL = 0.75


class Models:
    def __init__(
        self,
        clients: Clients,
        link: TreeLink,
        limits: Limits,
        settings: Settings,
        known: KnownModels,
        access: Access,
        reporter: Reporter,
    ) -> None:
        self._access, self._reporter = access, reporter
        self.given_window = settings.context_window
        self.thinking = settings.thinking
        self.known = known
        self.windows: dict[ModelRef, int | None] = {}
        """What `window` last found, for whoever cannot wait."""
        self._api = settings.api
        self._clients = clients
        self._link = link
        self._limits = limits
        self.capped = min(limits.tokens, limits.cost) < math.inf
        self._max_output = settings.max_output_tokens or (REPLY_UNDER_A_CAP if self.capped else 0)

    async def request(
        self,
        choice: ModelRef,
        messages: Sequence[Message],
        *,
        purpose: str,
        tool: bool = False,
        schema: str | None = None,
        temperature: float | None = None,
        thinking: str | None = None,
        needs_images: bool = False,
        size: int = 0,
        longest: int = 0,
        emit: OnEvent = ignore,
    ) -> Reply:
        """`size` estimates the request, and `longest` the reply, if it may pass the usual cap."""
        found, shown = self.known[choice], sum(len(m.data.get("images", ())) for m in messages)
        options = RequestOptions(
            tool=tool,
            temperature=temperature,
            thinking=thinking,
            api=self._api,
            schema=schema,
            settings=self._access.settings_for(choice),
        )
        await self._check_fit(choice, messages, size)
        wanted = self._max_output and max(self._max_output, longest)
        quirks, attempts, ceiling = set(found.quirks), 0, found.longest_reply
        untried = possible(shown, thinking, schema)
        while True:
            most = (
                0 if Quirk.TEXT_ONLY in quirks else 1 if Quirk.ONE_IMAGE in quirks else images.MOST
            )
            if needs_images and shown > most:
                raise ModelError(f"{choice} takes {'only one image' if most else 'no images'}")
            sent = images.within_limits(messages, most) if shown else messages
            room = wanted and await self._room_for_reply(choice, sent, size)
            wanted = min(wanted, room, ceiling or wanted)
            options = replace(options, max_tokens=wanted, quirks=frozenset(quirks))
            try:
                reply = await self._attempt(choice, sent, options, size, emit, purpose)
                break
            except Failure as failure:
                if failure.too_long:
                    wanted = await self._after_an_overflow(choice, failure, sent, size, wanted)
                elif quirk := suspected(failure, untried - quirks):
                    _log.info("trying %s with %s, after: %s", choice, quirk, failure)
                    if needs_images and quirk in (Quirk.ONE_IMAGE, Quirk.TEXT_ONLY):
                        raise ModelError(f"{choice} did not take the images: {failure}") from None
                    quirks.add(quirk)
                elif failure.status == 400 and failure.counts_the_reply and wanted > _LEAST_LIMIT:
                    ceiling = wanted // 2  # The model cannot write as much as we allow.
                elif tool and failure.no_tools:
                    raise ToolsRefused(str(failure)) from failure.__cause__
                else:
                    delay = _delay(failure, attempts := attempts + 1)
                    about = {"reason": str(failure), "unreachable": failure.unreachable}
                    emit({"type": "retry", "delay": round(delay, 2), **about})
                    await anyio.sleep(delay)
        for notice in found.learn(quirks, saw_images=bool(shown and most)):
            emit({"type": "notice", "text": notice.format(choice)})
        found.longest_reply = ceiling
        await self.known.keep(choice)
        return replace(reply, form={**reply.form, "most_images": most}) if shown else reply

    async def _attempt(
        self,
        choice: ModelRef,
        messages: Sequence[Message],
        options: RequestOptions,
        size: int,
        emit: OnEvent,
        purpose: str,
    ) -> Reply:
        client, wanted = await self._clients.get(choice), options.max_tokens
        need = await self.need(choice, client, messages, wanted, size=size, tool=options.tool)
        ticket, granted = await self._link.reserve(need)
        used: Usage | None = None
        with self._reporter.during("request", model=str(choice), purpose=purpose) as event:
            try:
                reply = await client.request(messages, replace(options, max_tokens=granted), emit)
                used = reply.usage if reply.usage.total_tokens else None
            except Failure as failure:
                used = Usage() if failure.free else None
                raise
            finally:
                event["usage"] = vars(used or need._replace(output_tokens=granted).usage())
                with anyio.move_on_after(5, shield=True):
                    await self._link.settle(ticket, used)
            event["finish"] = reply.finish
            if self._reporter.listener.wants_content:
                said = [(one.role, one.content, one.data.get("calls", ())) for one in messages]
                answered = [("assistant", mask(reply.text), within(reply.calls))]
                event["content"] = {"input": said, "output": answered}
        await self._check_fit(choice, messages, size, reply.usage.input_tokens)
        if reply.finish == "length" and granted < wanted:
            raise BudgetError("the budget ran out in the middle of a reply")
        return reply

    async def _room_for_reply(
        self, choice: ModelRef, messages: Sequence[Message], size: int
    ) -> int:
        """Some servers count the limit on a reply as if it were used."""
        if not (window := await self.window(choice)):
            return sys.maxsize
        surely = window - input_bound(messages, str(choice)) - _PER_TOOL
        if surely > window // 2:
            return surely
        return max(surely, (window - (size or _least(messages))) * 7 // 8, 1)

    async def _after_an_overflow(
        self, choice: ModelRef, failure: Failure, sent: Sequence[Message], size: int, wanted: int
    ) -> int:
        """Returns a shorter limit on the reply, if that may be enough."""
        found, stated = self.known[choice], failure.stated_window
        if failure.status == 429:  # That limit is the account's, and may be raised any day.
            found.guessed_window, stated = stated, None
        is_news = stated is not None and stated != found.stated_window
        found.stated_window = stated or found.stated_window
        await self.known.keep(choice)
        room = await self._room_for_reply(choice, sent, size)
        shorter = room if is_news and room < wanted else min(room, wanted // 2)
        if failure.counts_the_reply and shorter >= _SHORTEST_REPLY:
            return shorter
        # To a limit on bytes, an image weighs far more than its tokens.
        is_of_images = failure.status == 413 and any(m.data.get("images") for m in sent)
        if size and not is_of_images and (await self.window(choice) or size) >= size:
            found.guessed_window = int(size * _AFTER_A_REFUSAL)
        raise Overflow(str(failure)) from failure.__cause__

    async def need(
        self,
        choice: ModelRef,
        client: Client,
        messages: Sequence[Message],
        wanted: int,
        *,
        size: int = 0,
        tool: bool = False,
    ) -> Need:
        """What to reserve for a request whose reply may have `wanted` tokens."""
        rate = self._clients.input_rate(choice, client)
        if not self.capped:
            tokens = size or sum(len(message.text) for message in messages) // 4
            return Need(tokens, wanted, tokens * (rate or 0), 0, stoppable=rate is not None)
        bound = input_bound(messages, str(choice)) + (_PER_TOOL if tool else 0)
        if self._limits.cost == math.inf:
            return Need(bound, wanted, bound * (rate or 0), 0, stoppable=rate is not None)
        return Need(bound, wanted, *await self._prices(choice, bound), stoppable=rate is not None)

    async def _check_fit(
        self, choice: ModelRef, messages: Sequence[Message], size: int, counted: int = 0
    ) -> None:
        """Ollama cuts a request that passes its window, and answers as if it had read it all."""
        if not (window := await self._clients.ollama_window(choice)):
            return
        size = size or _least(messages)
        if size > window or counted >= window - 1:
            raise Overflow(
                f"the request is too long for {choice.where}, which would cut it: it has about "
                f"{max(size, counted):,} tokens, and the window is {window:,}. Send less, or start "
                "Ollama with a higher OLLAMA_CONTEXT_LENGTH."
            )

    async def window(self, choice: ModelRef) -> int | None:
        """In tokens, if anything tells."""
        listed = (await self._clients.get(choice)).window
        loaded = await self._clients.ollama_window(choice)
        found = self.known[choice]
        refused = found.stated_window, found.guessed_window
        limits = filter(None, [self.given_window or loaded or listed, loaded, *refused])
        window = self.windows[choice] = min(limits, default=None)
        return window

    async def load(self, choice: ModelRef) -> None:
        """Import its SDK, which takes over a second. Nothing is sent."""
        await self._clients.get(choice)

    async def names_beside(self, choice: ModelRef) -> list[str]:
        return await self._clients.names_beside(choice)

    async def is_known_to_call(self, choice: ModelRef) -> bool:
        """Every model that a provider sells calls tools when it means to."""
        return (await self._clients.get(choice)).price(1, 1) is not None

    async def afford(self, choice: ModelRef, prompts: Sequence[str]) -> None:
        """The estimate errs low, so that a batch is refused only when it cannot fit."""
        if not self.capped or not prompts:
            return
        largest = max(len(prompt.encode(errors="replace")) for prompt in prompts) + _PER_REQUEST
        if largest > self._limits.tokens:
            raise BudgetError(
                f"a prompt may need {largest:,} tokens, at one a byte, and the whole budget is "
                f"{self._limits.tokens:,.0f}; cut it into pieces"
            )
        if len(prompts) > 1:
            tokens = sum(map(len, prompts)) // 4
            each = tokens // len(prompts)
            cost = (await self.priced(choice)).price(each, 0) if self._limits.cost < math.inf else 0
            await self._link.afford(tokens, (cost or 0) * len(prompts))

    async def priced(self, choice: ModelRef) -> Client:
        client = await self._clients.get(choice)
        if client.price(1, 1) is None:
            raise no_price_error(choice)
        return client

    async def _prices(self, choice: ModelRef, bound: int) -> tuple[float, float]:
        price = (await self.priced(choice)).price
        # Writing to a provider's cache costs more than plain input.
        before = max(price(bound, 0) or 0, price(bound, 0, cache_writes=bound) or 0)
        reply = (price(bound, self._max_output) or 0) - (price(bound, 0) or 0)
        return before, reply / self._max_output


def no_price_error(choice: ModelRef) -> UsageError:
    return UsageError(
        f"{choice} has no known price, so its cost cannot be capped. Cap tokens with --max-tokens "
        "(max_tokens=) instead; --max-cost inf lifts a cost cap that a session already has"
    )


def input_bound(messages: Sequence[Message], model: str) -> int:
    """The provider's last count, and a token for each byte that is new since."""
    bound: int = _PER_REQUEST
    # A count is no guide once other text stands for the start of the conversation.
    prefix = messages[1].data.get("prefix") if messages[1:] and not messages[1].id else None
    for message in reversed(messages):
        data = message.data
        bound += _PER_MESSAGE + len(message.content.encode(errors="replace"))
        bound += sum(_PER_MESSAGE + len("".join(call).encode()) for call in data.get("calls", ()))
        bound += sum(min(1000 + len(body), _PER_IMAGE) for _, body in data.get("images", ()))
        if usage := data.get("usage"):
            bound += usage["output_tokens"]  # Its thinking goes back too.
            if data["model"] == model and usage["input_tokens"] and data.get("prefix") == prefix:
                return int(bound + usage["input_tokens"])
    return bound


def _least(messages: Sequence[Message]) -> int:
    return sum(least_tokens(message.content) for message in messages)


def _delay(failure: Failure, attempt: int) -> float:
    """How long to wait before the next attempt. Raises if there should be none."""
    if not failure.passing or (failure.unreachable and attempt >= _ATTEMPTS_IF_UNREACHABLE):
        raise ModelError(str(failure)) from failure.__cause__
    if attempt >= _ATTEMPTS:
        raise ModelError(f"{failure}; gave up after {attempt} attempts") from failure.__cause__
    if failure.retry_after is None:
        first = 1.5 if failure.status == 429 else 0.5  # Rate limits count by the minute.
        return first * 2.0 ** (attempt - 1) * random.SystemRandom().uniform(0.75, 1.25)
    if failure.retry_after > _LONGEST_WAIT:
        raise ModelError(f"{failure}, and asks to wait {failure.retry_after:.0f} s; try again then")
    return failure.retry_after
