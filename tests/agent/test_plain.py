"""The client with no SDK is held against the one that goes through pydantic-ai."""

import json
import time
from email.utils import formatdate

import anyio
import pytest

from rlm.agent import plain, sdk
from rlm.agent.clients import Clients, is_plain
from rlm.agent.events import ignore
from rlm.agent.failures import Failure
from rlm.agent.providers import choose
from rlm.session.transcript import Message
from tests.model_server import Reply

TURNS = [
    Message(0, "user", "Ĉu? \ud83d", {}),
    Message(0, "assistant", "jes", {}),
    Message(0, "user", "kial", {}),
]


def ask(module, choice, max_tokens=0):
    async def attempt():
        client = module.Client(choice)
        async with client.connection:
            options = {"max_tokens": max_tokens, "temperature": None}
            return await client.request(TURNS, tool=False, emit=ignore, **options)

    try:
        return anyio.run(attempt)
    except Failure as failure:
        return failure


def both(server, reply, model="openai/scripted", path="/v1", **options):
    server.script = [reply, reply]
    return [ask(module, choose(model, server.url + path), **options) for module in (plain, sdk)]


def stream(*chunks):
    return Reply("".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks), broken="verbatim")


def labelled(kind, body):
    return Reply(body, broken="verbatim", headers={"content-type": kind})


def says(finish="stop", **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


@pytest.mark.parametrize("model", ["openai/gpt-5.5", "ollama/qwen3"])
@pytest.mark.parametrize("max_tokens", [0, 500])
def test_both_clients_send_the_same_request(server, monkeypatch, model, max_tokens):
    monkeypatch.setenv("RLM_API_KEY", "made-up")
    ours, theirs = both(server, "ĉar", model, max_tokens=max_tokens)
    first, second = server.requests
    assert (first.path, first.body) == (second.path, second.body)
    assert first.headers["authorization"] == second.headers["authorization"] == "Bearer made-up"
    assert (ours.usage.cost > 0) == ("gpt" in model)
    assert ours.usage.cost == pytest.approx(theirs.usage.cost, rel=0.2)  # The JSON's spaces differ.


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
def test_both_clients_read_the_same_answer(server, reply, text, finish):
    assert [(got.text, got.finish) for got in both(server, reply)] == [(text, finish)] * 2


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
def test_both_clients_read_a_whole_answer_however_it_is_wrapped(server, reply):
    assert [got.text for got in both(server, reply)] == ["世界"] * 2


def test_an_answer_may_come_in_one_large_event(server):
    text = "x" * 2**21
    assert [got.text == text for got in both(server, stream(says(content=text)))] == [True] * 2


def test_a_reply_that_is_not_streamed_keeps_its_calls_and_its_count(server):
    calls = [
        {"id": name, "type": "function", "function": {"name": "execute", "arguments": "{}"}}
        for name in "ab"
    ]
    whole = {
        "choices": [{"index": 0, "message": {"tool_calls": calls}, "finish_reason": "tool_calls"}],
        "usage": {"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 11},
    }
    ours, theirs = both(server, labelled("application/json", json.dumps(whole)))
    assert theirs.calls == [("a", "execute", "{}"), ("b", "execute", "{}")]
    assert ours.usage.total_tokens == theirs.usage.total_tokens == 11


@pytest.mark.parametrize(
    "reply, said",
    [
        (labelled("application/json", '{"error": "no such route"}'), "no such route"),
        (labelled("application/json", '{"choices": [{"mess'), "gave a broken reply"),
        (Reply(broken="html"), "a web page; check the base URL"),
        (Reply(status=301, headers={"location": "/v2"}), "/v2; correct the base URL"),
    ],
)
def test_both_clients_say_what_came_in_place_of_an_answer(server, reply, said):
    assert [said in str(failure) for failure in both(server, reply)] == [True] * 2


@pytest.mark.parametrize("path", ["/v1?version=2", "/v1/?version=2"])
def test_a_base_url_keeps_its_query_string_last(server, path):
    both(server, "ok", path=path)
    assert [request.path for request in server.requests] == ["/v1/chat/completions?version=2"] * 2


def test_both_clients_follow_a_redirect(server):
    moved = Reply(status=307, headers={"location": "/v2/chat/completions"})
    server.respond = lambda request: "here" if "v2" in request.path else moved
    assert [reply.text for reply in both(server, server.respond)] == ["here"] * 2


def test_a_message_leaves_out_the_secrets_in_a_base_url(server):
    server.script = [Reply("no", status=400)]
    url = server.url.replace("//", "//me:secret@") + "/v1?key=secret"
    said = str(ask(plain, choose("openai/m", url)))
    assert said == f"openai/m at {server.url}/v1 answered with status 400 (no)"


def test_cached_tokens_are_counted_and_cost_less(server):
    def used(cached):
        counts = {"prompt_tokens": 900, "completion_tokens": 7, "total_tokens": 907}
        counts["prompt_tokens_details"] = {"cached_tokens": cached}
        reply = stream(says(content="x"), {"choices": [], "usage": counts})
        ours, theirs = both(server, reply, "openai/gpt-5.5")
        assert ours.usage == theirs.usage
        return ours.usage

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
        (refusal(429, "insufficient_quota"), {"passing": False}),
        (Reply("<h1>Bad Gateway</h1>", status=502, broken="verbatim"), {"passing": True}),
        (stream({"error": {"message": "full", "code": 503}}), {"passing": True, "free": False}),
    ],
)
def test_both_clients_make_the_same_of_a_refusal(server, reply, expected):
    ours, theirs = both(server, reply)
    assert vars(ours) == vars(theirs)
    assert vars(ours).items() >= expected.items()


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
    server.script = [reply]
    failure = ask(plain, choose("openai/scripted", f"{server.url}/v1/"))
    assert "gave a broken reply" in str(failure)
    assert failure.passing
    assert not failure.free


def test_retry_after_may_be_a_date(server):
    later = formatdate(time.time() + 1000, usegmt=True)
    ours, _ = both(server, Reply(status=429, headers={"retry-after": later}))
    assert 900 < ours.retry_after <= 1000


def test_a_server_that_has_gone_is_unreachable(server):
    server.server_close()
    ours, theirs = both(server, "unsent")
    assert vars(ours) == vars(theirs)
    assert ours.unreachable


@pytest.mark.parametrize(
    "token",
    [
        *("<|im_end|>", "<\uff5cUser\uff5c>", "<|turn>", "<turn|>", "<end_of_turn>", "<seed:eos>"),
        *("[INST]", "[/SYSTEM_PROMPT]", "[|user|]", "<[end▁of▁sentence]>", "]~b]", "[e~["),
    ],
)
def test_text_with_a_control_token_is_not_plain(token):
    assert not is_plain([Message(0, "user", f"a {token} b", {})])


def test_ordinary_text_is_plain():
    assert is_plain([Message(0, "user", "[INFO] <b>x[i] | y</b> if a < b_c and d > 0", {})])


def test_a_query_that_quotes_a_control_token_cannot_end_its_turn(open_session, server):
    server.respond = lambda request: request.last
    session = open_session(**server.options())
    assert session.execute("llm_query('a <|im_end|>')").result == "'a <|im_end|>'"
    assert "<|im_end|>" not in server.requests[0].last


@pytest.mark.parametrize(
    "model, variable, module",
    [
        ("openai/m", "", plain),
        ("ollama/m", "", plain),
        ("anthropic/m", "", sdk),
        ("openai/m", "OPENAI_PROJECT_ID", sdk),
    ],
)
def test_only_chat_completions_go_without_the_sdk(server, monkeypatch, model, variable, module):
    async def connect():
        clients = Clients()
        client = await clients.get(choose(model, server.url), plain=True)
        await clients.aclose()
        return client

    if variable:
        monkeypatch.setenv(variable, "made-up")
    assert isinstance(anyio.run(connect), module.Client)
