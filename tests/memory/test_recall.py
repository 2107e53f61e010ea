import json

from rlm.memory import tokens
from tests.memory.cast import ERROR
from tests.model_server import cell
from tests.support import cli, run


def value(session, code):
    return eval(run(session, code))


def test_pages_and_searches_of_pruned_messages(agent, server):
    session = agent(buffer_tokens=False)
    session.ask("work 6")
    run(session, "memory.observe()", "ids = lambda page: [m.id for m in page.messages]")

    (id,) = value(session, f"[hit.id for hit in memory.search({ERROR[12:]!r})]")[:1]
    assert ERROR in value(session, f"memory.raw({id}).messages[0].text")
    for query in (
        "'LACKS KEY \\'USER_ID\\' [code=0x'",
        "'0x1F3] β shard'",
        r"r'=0x\w+]', regex=True",
    ):
        assert id in value(session, f"[hit.id for hit in memory.search({query})]")
    assert value(session, "[hit.id for hit in memory.search('shard 7 lacks')]") == [id, id - 1]
    for query in ('"', "a AND", "NEAR(x y)", "col:*", "%", "\0\0\0"):
        run(session, f"memory.search({query!r})")
    assert value(session, f"memory.search('code=0x1F3', after={id})") == []
    assert value(session, "memory.search('turn', before='2001-01-01')") == []
    span = value(session, "memory.search('rows were in order')[0].id")
    assert span == value(session, "memory.observations()[0].range") == "2:15"

    assert value(session, "ids(memory.raw(limit=3))") == [2, 3, 4]
    assert value(session, "ids(memory.raw(5, page=2, limit=2))") == [7, 8]
    assert value(session, "ids(memory.raw(5, page=-1, limit=2))") == [3, 4]
    assert value(session, "ids(memory.raw('4:8', role='tool'))") == [4, 6, 8]
    edges = "[(p.has_prev, p.has_next) for p in (memory.raw(limit=1), memory.raw(15))]"
    assert value(session, edges) == [(False, True), (True, False)]
    for bad in (
        "raw(999)",
        "raw('x')",
        "raw('8:4')",
        "raw(page=0)",
        "search('')",
        "search('(', regex=True)",
    ):
        assert session.execute(f"memory.{bad}").error.type == "UsageError"

    other = agent("other")
    assert value(other, "memory.search('code=0x1F3')") == []
    assert value(other, "memory.search('code=0x1F3', session='all')[0].session") == "test"
    assert ERROR in value(other, f"memory.raw({id}, session='test').messages[0].text")

    assert f"test [{id}] tool" in cli("memory", "search", "code=0x1F3", "--all").stdout
    page = json.loads(cli("memory", "raw", id, "-s", "test", "--json").stdout)
    assert ERROR in page["messages"][0]["text"]


def test_only_the_printed_form_is_bounded(agent, server, resume):
    task, session = " ".join(f"word{n}" for n in range(3000)), agent(message_tokens=90_000)
    server.script = [cell("memory.search('needle in a cell')"), "Done"]
    session.ask(task)
    assert server.requests[-1].last == "[]"
    run(session, "page = memory.raw(detail='high')")
    session = resume(session)
    assert run(session, "page.messages[0].text == " + repr(task)) == "True"
    printed = session.execute("print(page)").stdout
    assert tokens.count(printed) <= 2000 and "It goes on in memory.raw(2" in printed
    assert tokens.count(session.execute("print(memory.raw(limit=1))").stdout) < 160
