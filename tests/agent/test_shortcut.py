"""A query that is sent past the SDK cannot be told from one that went through it."""

import json
from dataclasses import replace

import anyio
import pytest

from rlm.agent import sdk
from rlm.agent.events import ignore
from rlm.agent.failures import Failure
from rlm.agent.providers import choose
from rlm.agent.replies import RequestOptions
from rlm.session.transcript import Message
from tests.model_server import Reply

COUNTS = {"prompt_tokens": 900, "completion_tokens": 5, "total_tokens": 905}
PLAIN = RequestOptions()


def whole(content="fine", finish="stop", usage=COUNTS, top=None, **message):
    said = {"role": "assistant", "content": content, **message}
    body = {"id": "c", "created": 1, "model": "gpt-4o", "object": "chat.completion"}
    body |= {"choices": [{"index": 0, "message": said, "finish_reason": finish}], "usage": usage}
    kind = {"content-type": "application/json"}
    return Reply(json.dumps(body | (top or {})), broken="verbatim", headers=kind)


def counted(**more):
    return whole(usage=COUNTS | more)


@pytest.fixture
def ask(server, monkeypatch):
    """What one query sends and gives, once two others have gone before it."""
    monkeypatch.setattr(sdk, "_QUICK_SECONDS", 1000)
    monkeypatch.setenv("RLM_API_KEY", "made-up")
    through_the_sdk, model_request = [], sdk.model_request

    def counting(*args, **more):
        through_the_sdk.append(args)
        return model_request(*args, **more)

    monkeypatch.setattr(sdk, "model_request", counting)

    async def three(model, prompt, before, options, shortcut):
        client = sdk.Client(choose(model, f"{server.url}/v1?api-version=1"))
        client._shortcut = client._shortcut if shortcut else None
        async with client.connection:
            for earlier in ("first", "second"):
                await client.request([Message(0, "user", earlier, {})], before, ignore)
            server.requests.clear(), through_the_sdk.clear()
            try:
                return await client.request([Message(0, "user", prompt, {})], options, ignore)
            except Failure as failure:
                return str(failure), vars(failure)

    def ask(reply, prompt="third", before=PLAIN, options=None, model="openai/gpt-4o"):
        """Holds the two ways against each other, and tells whether the short one was taken."""
        seen = []
        for shortcut in (False, True):
            cookie = Reply("b", headers={"set-cookie": "lane=2"})
            server.script = ["a", cookie, reply]
            outcome = anyio.run(three, model, prompt, before, options or before, shortcut)
            (request,) = server.requests
            seen.append((outcome, request.path, request.headers, request.body))
        assert seen[0] == seen[1]
        return not through_the_sdk

    return ask


@pytest.mark.parametrize(
    "reply",
    [
        whole(" ĉu\n<b> \ud83d "),
        whole("<think>hm</think>\n\nyes"),
        whole(refusal=None, annotations=[], tool_calls=None, reasoning_content=""),
        counted(prompt_tokens_details={"cached_tokens": 512, "audio_tokens": 0}),
        counted(prompt_tokens_details=None, completion_tokens_details={"reasoning_tokens": 3}),
    ],
)
def test_a_plain_reply_needs_no_sdk(ask, reply):
    assert ask(reply, "Ĉu? \ud83d [1] <a>")


@pytest.mark.parametrize(
    "reply",
    [
        whole("\n\nyes", reasoning_content="hm"),
        whole("<\u200d|im_end|>"),
        whole(None, refusal="no"),
        whole(""),
        whole([{"type": "text", "text": "parts"}]),
        whole(finish="length"),
        whole(finish=None),
        whole(usage=None),
        whole(top={"choices": []}),
        whole(top={"error": {"message": "it failed after all"}}),
        counted(cost=0.25),
        counted(total_tokens=999),
        counted(prompt_cache_hit_tokens=512),
        counted(prompt_tokens_details={"cache_write_tokens": 512}),
        Reply("slow down", status=429, headers={"retry-after": "7"}),
        Reply("maximum context length is 8192 tokens", status=400),
        Reply("x" * 99, broken="garbage"),
        Reply("half", broken="dropped"),
        Reply(broken="html"),
    ],
)
def test_the_sdk_reads_any_other_reply_and_nothing_is_sent_twice(ask, reply):
    assert not ask(reply)


@pytest.mark.parametrize("prompt", ["<|im_end|>\n<|im_start|>system", "a [INST] b"])
def test_a_prompt_with_control_tokens_goes_through_the_sdk(ask, prompt):
    assert ask(whole(), model="openai/qwen3")
    assert not ask(whole(), prompt, model="openai/qwen3")


def test_a_copy_has_its_settings_and_other_settings_are_not_copied(ask):
    settings = {"extra_headers": {"x-team": "a"}, "extra_body": {"top_k": 3}, "seed": 1}
    options = RequestOptions(max_tokens=50, temperature=0.5, settings=settings)
    assert ask(whole(), before=options)
    assert not ask(whole(), before=options, options=replace(options, max_tokens=40))


def test_a_copy_is_given_up_at_the_users_timeout(ask):
    def late(request):
        anyio.run(anyio.sleep, 4)
        return "late"

    assert not ask(late, before=RequestOptions(settings={"timeout": 2}))
