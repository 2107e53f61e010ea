"""One attempt at a request, on servers that wrap or break their replies in every way."""

import contextlib
import json
import time
from dataclasses import replace
from email.utils import formatdate

import anyio
import pytest

from rlm.agent import sdk
from rlm.agent.clients import Clients
from rlm.agent.events import ignore
from rlm.agent.failures import Failure
from rlm.agent.providers import choose
from rlm.agent.replies import RequestOptions
from rlm.session.transcript import Message
from tests.model_server import Reply

TURNS = [
    Message(0, "user", "Ĉu? \ud83d", {}),
    Message(0, "assistant", "jes", {}),
    Message(0, "user", "kial", {}),
]


def attempts(choice, count=1, **options):
    async def attempt(client):
        try:
            return await client.request(TURNS, RequestOptions(**options), ignore)
        except Failure as failure:
            return failure

    async def each():
        client = sdk.Client(choice)
        async with client.connection:
            return [await attempt(client) for _ in range(count)]

    return anyio.run(each)


def ask(server, reply, model="openai/scripted", path="/v1", **options):
    server.script = [reply]
    return attempts(choose(model, server.url + path), **options)[0]


def stream(*chunks):
    return Reply("".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks), broken="verbatim")


def labelled(kind, body):
    return Reply(body, broken="verbatim", headers={"content-type": kind})


def says(finish="stop", **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


# DeepSeek's own harness and Z.AI's SDK send only `max_tokens`.
@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("openai/gpt-5.5", "max_completion_tokens"),
        ("openai/deepseek-chat", "max_tokens"),
        ("openai/glm-5.1", "max_tokens"),
        ("ollama/qwen3", "max_tokens"),
    ],
)
def test_a_request_has_the_key_and_the_limit_that_its_server_reads(
    server, monkeypatch, model, name
):
    monkeypatch.setenv("RLM_API_KEY", "made-up")
    reply = ask(server, "ĉar", model, max_tokens=500)
    (request,) = server.requests
    assert {key: value for key, value in request.body.items() if "tokens" in key} == {name: 500}
    assert request.headers["authorization"] == "Bearer made-up"
    assert (reply.usage.cost > 0) == ("gpt" in model)


@pytest.fixture
def always_quick(monkeypatch):
    monkeypatch.setattr(sdk, "_QUICK_SECONDS", 1000)


@pytest.mark.parametrize("wire", ["openai", "responses", "openrouter", "anthropic", "google"])
def test_quick_queries_are_not_streamed_until_one_breaks(server, always_quick, wire):
    thoughtful = Reply("\n\nyes", thinking="hm")
    cut, garbage = Reply("half", cut_off=True), Reply("x" * 99, broken="garbage")
    server.script = [thoughtful, thoughtful, cut, garbage, "a", "b"]
    model, url = server.options(wire.replace("responses", "openai")).values()
    api = "responses" if wire == "responses" else "auto"
    first, second, half, failure, *_ = attempts(choose(model, url), 6, api=api)
    streamed = [bool(r.body.get("stream") or ":stream" in r.path) for r in server.requests]
    assert streamed == [True, False, False, False, True, True]
    assert (first.text, first.usage.output_tokens) == (second.text, second.usage.output_tokens)
    assert (second.text, half.finish, failure.passing) == ("yes", "length", True)


@pytest.mark.parametrize("wire", ["openai", "openrouter", "anthropic", "google"])
def test_a_provider_lists_its_models(server, wire):
    async def names():
        clients = Clients()
        async with contextlib.aclosing(clients):
            return await clients.names_beside(choose(*server.options(wire).values()))

    assert anyio.run(names) == []
    server.models = ["b", "a"]
    assert anyio.run(names) == [f"{wire}/a", f"{wire}/b"]


@pytest.mark.parametrize("wire", ["openai", "openrouter"])
@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        ("Wrap it in <think>these</think> tags.",) * 2,
        ("The tag <think> opens a thought.",) * 2,
        ("\n<think>hm</think>\n\nUse <think>a</think>.", "Use <think>a</think>."),
        ("<think>never closed", ""),
    ],
)
def test_only_a_replys_start_is_a_thought_streamed_or_not(server, always_quick, wire, sent, answer):
    server.respond = lambda request: sent
    replies = attempts(choose(*server.options(wire).values()), 2)
    assert [bool(request.body["stream"]) for request in server.requests] == [True, False]
    assert [reply.text for reply in replies] == [answer] * 2


@pytest.mark.parametrize(("said", "wants"), [("upstream says no", False), ("set stream", True)])
def test_only_a_refusal_that_speaks_of_streams_brings_them_back(server, always_quick, said, wants):
    server.script = ["a", Reply(said, status=400), "b", "c"]
    _, failure, *_ = attempts(choose(*server.options().values()), 4)
    assert failure.passing == server.requests[-1].body["stream"] == wants


def test_slow_queries_are_streamed(server, monkeypatch):
    monkeypatch.setattr(sdk, "_QUICK_SECONDS", 0)
    server.respond = lambda request: "ok"
    attempts(choose(*server.options().values()), 2)
    assert [request.body["stream"] for request in server.requests] == [True, True]


def test_a_stream_with_no_finish_reason_is_whole_only_if_it_says_done(server):
    words = stream(says(None, content="all of it"))
    assert "broken reply" in str(ask(server, words))
    assert ask(server, replace(words, text=words.text + "data: [DONE]\n\n")).text == "all of it"
    nothing = stream(says(None, role="assistant"))
    said = ask(server, replace(nothing, text=nothing.text + "data: [DONE]\n\n"))
    assert "broken reply" in str(said)


def test_a_reply_with_no_finish_reason_that_uses_its_whole_limit_was_cut_off(server):
    counts = {"prompt_tokens": 9, "completion_tokens": 300, "total_tokens": 309}
    words = stream(says(None, content="half of"), {"choices": [], "usage": counts})
    words = replace(words, text=words.text + "data: [DONE]\n\n")
    assert ask(server, words, max_tokens=300).finish == "length"
    assert ask(server, words, max_tokens=301).finish == "stop"


def both_ways(server, finish, written=5, **options):
    """The same reply in a stream, and then whole."""
    head = {"id": "c", "created": 1, "model": "m"}
    counts = {"prompt_tokens": 9, "completion_tokens": written, "total_tokens": 9 + written}
    events = stream(says(finish, content="half"), {"choices": [], "usage": counts})
    choice = {"index": 0, "message": {"role": "assistant", "content": "half"}}
    whole = {"object": "chat.completion", "choices": [choice | {"finish_reason": finish}]}
    server.script = [
        replace(events, text=events.text + "data: [DONE]\n\n"),
        "quick",
        labelled("application/json", json.dumps(head | whole | {"usage": counts})),
    ]
    first, _, last = attempts(choose(*server.options().values()), 3, **options)
    assert not server.requests[-1].body["stream"]
    return first, last


# Z.AI's reference for "Chat Completion" lists these three beside OpenAI's.
@pytest.mark.parametrize(
    ("sent", "finish"),
    [("sensitive", "content_filter"), ("model_context_window_exceeded", "length")],
)
def test_a_servers_own_word_for_stopping_short_is_understood(server, always_quick, sent, finish):
    assert [reply.finish for reply in both_ways(server, sent)] == [finish] * 2


def test_a_reply_that_ends_in_a_network_error_is_asked_for_again(server, always_quick):
    assert all(failure.passing for failure in both_ways(server, "network_error"))


@pytest.mark.parametrize(
    ("sent", "written", "finish"),
    [(None, 299, "stop"), (None, 300, "length"), (None, 301, "length"), ("stop", 301, "stop")],
)
@pytest.mark.parametrize(
    "limit", [{"max_tokens": 300}, {"settings": {"extra_body": {"max_tokens": 300}}}]
)
def test_the_count_of_tokens_stands_in_for_a_finish_reason(
    server, always_quick, limit, sent, written, finish
):
    assert [reply.finish for reply in both_ways(server, sent, written, **limit)] == [finish] * 2


# OpenRouter, "Usage Accounting".
def test_openrouter_says_what_a_request_has_cost(server):
    head = {"id": "c", "created": 1, "model": "m", "provider": "lab"}
    head["object"] = "chat.completion.chunk"
    counts = {"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 10, "cost": 0.25}
    reply = stream(head | says(content="x"), head | {"choices": [], "usage": counts})
    assert ask(server, reply, "openrouter/openai/gpt-5.5").usage.cost == 0.25


@pytest.mark.parametrize(
    "reply, text, finish",
    [
        (Reply(" two\nlines "), " two\nlines ", "stop"),
        (Reply("yes", thinking="hm"), "yes", "stop"),
        (Reply("\n\n  yes", thinking="hm"), "  yes", "stop"),
        (Reply("<think>hm</think>\n\n  yes"), "  yes", "stop"),
        (Reply("\nyes"), "\nyes", "stop"),
        (Reply("half", cut_off=True), "half", "length"),
        (Reply("a \ud83d"), "a \ufffd", "stop"),
        (Reply("\ud83d\ude00"), "😀", "stop"),
        (Reply(""), "", "stop"),
        (
            stream(*(says(None, content=c) for c in ("<think>", "hm", "</think>", "4")), says()),
            "4",
            "stop",
        ),
        (stream(says(content=[{"type": "text", "text": "parts"}])), "parts", "stop"),
        (stream(says(refusal="no")), "", "content_filter"),
        (stream({"choices": None}, says(content="ok"), {"choices": []}), "ok", "stop"),
    ],
)
def test_the_answer_is_read_without_its_thoughts(server, reply, text, finish):
    got = ask(server, reply)
    assert (got.text, got.finish) == (text, finish)


EVENTS = f"data: {json.dumps(says(content='世界'), ensure_ascii=False)}\n\n"


@pytest.mark.parametrize(
    "reply",
    [
        *(
            labelled(kind, EVENTS)
            for kind in ("", "text/plain", "application/json", "text/event-stream; charset=latin-1")
        ),
        labelled("application/json", '{"choices": [{"index": 0, "message": {"content": "世界"}}]}'),
        Reply(f"{EVENTS}data: [DONE] \n\ndata: bye\n\n", broken="verbatim"),
        Reply(f"{EVENTS}data: [DONE]\n\n", broken="verbatim", headers={"content-length": 9999}),
    ],
    ids=["unlabelled", "text", "json", "latin-1", "not streamed", "more after", "left open"],
)
def test_a_whole_answer_is_read_however_it_is_wrapped(server, reply):
    assert ask(server, reply).text == "世界"


def test_an_answer_may_come_in_one_large_event(server):
    text = "x" * 2**21
    assert len(ask(server, stream(says(content=text))).text) == len(text)


def test_a_reply_that_is_not_streamed_keeps_its_calls_and_its_count(server):
    calls = [
        {"id": name, "type": "function", "function": {"name": "execute", "arguments": "{}"}}
        for name in "ab"
    ]
    whole = {
        "choices": [{"index": 0, "message": {"tool_calls": calls}, "finish_reason": "tool_calls"}],
        "usage": {"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 11},
    }
    reply = ask(server, labelled("application/json", json.dumps(whole)))
    assert reply.calls == [("a", "execute", "{}"), ("b", "execute", "{}")]
    assert reply.usage.total_tokens == 11


@pytest.mark.parametrize(
    "reply, said",
    [
        (labelled("application/json", '{"error": "no such route"}'), "no such route"),
        (labelled("application/json", '{"choices": [{"mess'), "gave a broken reply"),
        (Reply(broken="html"), "a web page; check the base URL"),
        (Reply(status=301, headers={"location": "/v2"}), "/v2; correct the base URL"),
    ],
)
def test_a_failure_says_what_came_in_place_of_an_answer(server, reply, said):
    assert said in str(ask(server, reply))


@pytest.mark.parametrize("path", ["/v1?version=2", "/v1/?version=2"])
def test_a_base_url_keeps_its_query_string_last(server, path):
    ask(server, "ok", path=path)
    assert [request.path for request in server.requests] == ["/v1/chat/completions?version=2"]


def test_a_redirect_is_followed(server):
    moved = Reply(status=307, headers={"location": "/v2/chat/completions"})
    server.respond = lambda request: "here" if "v2" in request.path else moved
    assert ask(server, server.respond).text == "here"


def test_a_message_leaves_out_the_secrets_in_a_base_url(server):
    server.script = [Reply("no", status=400)]
    url = server.url.replace("//", "//me:secret@") + "/v1?key=secret"
    said = str(*attempts(choose("openai/m", url)))
    assert said == f"openai/m at {server.url}/v1 answered with status 400 (no)"


def test_cached_tokens_are_counted_and_cost_less(server):
    def used(cached):
        counts = {"prompt_tokens": 900, "completion_tokens": 7, "total_tokens": 907}
        counts["prompt_tokens_details"] = {"cached_tokens": cached}
        reply = stream(says(content="x"), {"choices": [], "usage": counts})
        return ask(server, reply, "openai/gpt-5.5").usage

    assert used(800).total_tokens == 907
    assert 0 < used(800).cost < used(0).cost


def refusal(status, code):
    return Reply(
        json.dumps({"error": {"message": "no", "code": code}}), status=status, broken="verbatim"
    )


@pytest.mark.parametrize(
    "reply, expected",
    [
        (Reply("who?", status=401), {"passing": False, "free": True}),
        (Reply("what?", status=404), {"passing": False}),
        (
            Reply("busy", status=429, headers={"retry-after": 3}),
            {"passing": True, "retry_after": 3},
        ),
        (Reply("down", status=503, headers={"retry-after": "soon"}), {"retry_after": None}),
        (Reply("exceeds the available context size", status=400), {"too_long": True}),
        (refusal(400, "context_length_exceeded"), {"too_long": True}),
        (Reply("request_too_large", status=413), {"too_long": True}),
        # Reported only, of OpenAI.
        (Reply("Request too large for m on tokens per min", status=429), {"too_long": True}),
        (refusal(429, "insufficient_quota"), {"passing": False}),
        (Reply("<h1>Bad Gateway</h1>", status=502, broken="verbatim"), {"passing": True}),
        (stream({"error": {"message": "full", "code": 503}}), {"passing": True, "free": False}),
    ],
)
def test_a_refusal_says_whether_to_try_again(server, reply, expected):
    assert vars(ask(server, reply)).items() >= expected.items()


@pytest.mark.parametrize(
    "reply",
    [
        *(
            Reply("half a reply", broken=how)
            for how in ("dropped", "unfinished", "failed", "garbage", "html")
        ),
        *(stream(chunk) for chunk in ([], {"choices": [1]}, says(content=5), {"error": "oops"})),
    ],
)
def test_a_broken_reply_is_no_answer_and_may_have_cost_something(server, reply):
    failure = ask(server, reply, path="/v1/")
    assert "gave a broken reply" in str(failure)
    assert failure.passing
    assert not failure.free


def test_retry_after_may_be_a_date(server):
    later = formatdate(time.time() + 1000, usegmt=True)
    failure = ask(server, Reply(status=429, headers={"retry-after": later}))
    assert 900 < failure.retry_after <= 1000


def test_a_server_that_has_gone_is_unreachable(server):
    server.shutdown()  # Or its poll would keep the port open a little longer.
    server.server_close()
    assert ask(server, "unsent").unreachable


@pytest.mark.parametrize(
    ("said", "window"),
    [
        ("request (9000 tokens) exceeds the available context size (8192 tokens)", 8192),
        ("input length and `max_tokens` exceed context limit: 188240 + 21333 > 200000", 200_000),
        ("'max_tokens' is too large: 9000. This model's maximum context length is 4096", 4096),
        ("on tokens per min (TPM): Limit 30000, Requested 45000.", 30_000),
        ("count (1200000) exceeds the maximum number of tokens allowed (1048576).", 1_048_576),
        ("Input length 9000 exceeds the maximum context length 8192", 8192),
        ("max_tokens=8192 cannot be greater than max_model_len=4096", 4096),
        ("the input is too long", None),
        # As vLLM's `TokenizeParams` words it.
        ("maximum context length is 8192 tokens. However, your prompt contains 9000 input", 8192),
        # As users of OpenAI report it.
        ("for gpt-4.1-2025-04-14 (for limit gpt-4.1) on tokens per min (TPM): Limit 30000", 30_000),
    ],
)
def test_the_window_is_read_from_a_refusal(said, window):
    assert Failure("", passing=False, status=400, said=said).stated_window == window


def test_a_query_that_quotes_a_control_token_cannot_end_its_turn(open_session, server):
    server.respond = lambda request: request.last
    session = open_session(**server.options())
    assert session.execute("llm_query('a <|im_end|>')").result == "'a <|im_end|>'"
    assert "<|im_end|>" not in server.requests[0].last
