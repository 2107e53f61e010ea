"""Sessions, variables and children in a notebook."""

import asyncio

import rlm
from tests.model_server import cell
from tests.support import run

TEXT, ESCAPED = "<script>$a$</script>", "&lt;script&gt;$a$&lt;/script&gt;"


def test_each_is_a_table_in_which_text_stays_text(open_session, server):
    session = open_session(**server.options())
    server.script += [cell("rlm.run('Deeper', name='inner').result()"), "deep", "done"]
    child = session.run("Look", name=TEXT)
    child.result()
    run(session, f"note = {TEXT!r}")
    for shown in (session, session.variables(), session.variables()[0], child):
        html = shown._repr_html_()
        assert html.startswith("<table") and ESCAPED in html and "<script" not in html
    assert session._repr_html_().count(ESCAPED) == 2
    assert ">    inner<" in child._repr_html_()
    inside = run(session, f"rlm.vars()._repr_html_() + rlm.Child({child.id!r})._repr_html_()")
    assert inside.count(ESCAPED) == 2
    assert run(session, "rlm.vars()").startswith("[Variable(name='note'")
    session.close()
    assert session._repr_html_() is None

    async def from_asyncio():
        async with rlm.AsyncSession.open("test") as again:
            return again._repr_html_() + (await again.children())[0]._repr_html_()

    assert asyncio.run(from_asyncio()).count(ESCAPED) == 3
