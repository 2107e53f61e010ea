"""No answer is stale or false."""

import asyncio
import dataclasses
import enum
import random
import shutil
from pathlib import Path

import pydantic
import pytest

import rlm
from tests.model_server import Reply, cell
from tests.subagents.conftest import obey
from tests.support import cli, run, wait_until

CLASSES = """
import dataclasses, enum, typing, pydantic
class Colour(enum.Enum):
    RED = 1
    BLUE = 2
@dataclasses.dataclass(frozen=True)
class Point:
    colour: Colour
class Pair(typing.NamedTuple):
    left: Point
class Report(pydantic.BaseModel):
    colour: Colour
classes = dict(Colour=Colour, Point=Point, Pair=Pair, Report=Report)
"""
VALUES = "[Colour.RED, {Point(Colour.BLUE)}, Pair(Point(Colour.RED)), Report(colour=1), Point]"


class Count(pydantic.BaseModel):
    n: int


@pytest.fixture
def session(where, open_session, server):
    server.respond = obey
    return open_session()


def test_a_child_whose_answer_was_heard_is_not_found_again(session):
    code = "v = rlm_query('do print(open(\"verdict\").read())'); assert v == 'PASS'"
    Path("verdict").write_text("FAIL")
    assert session.execute(code).error.type == "AssertionError"
    Path("verdict").write_text("PASS")
    run(session, code)


def test_a_batch_that_failed_finds_its_children_again(session, server):
    server.respond = lambda request: (
        Reply("no", status=400) if request.task == "b" else obey(request)
    )
    code = "rlm_query_batched(['a', 'b'])"
    assert session.execute(code).error.type == "BatchError"
    server.respond = obey
    assert run(session, code) == "['A', 'B']" and len(session.children()) == 2


def test_a_childs_value_has_the_parents_own_classes(session, resume):
    run(
        session,
        CLASSES,
        f"child = rlm.run('do rlm.answer({VALUES})', vars=classes); child.result()",
    )
    assert run(
        resume(session), "got = child.result()", f"got == {VALUES}, type(got[2]) is Pair"
    ) == ("(True, True)")


def test_a_childs_value_has_them_beside_what_plain_pickle_refuses(session):
    value = "[Point(Colour.RED), __import__('threading').Lock(), {1: 2}.keys()]"
    run(session, CLASSES, f'got = rlm.run("do rlm.answer({value})", vars=classes).result()')
    assert run(session, "type(got[0]) is Point, got[1].locked(), list(got[2])") == (
        "(True, False, [1])"
    )


def test_a_scripts_own_classes_come_back_too_but_not_for_a_namesake(session):
    class Colour(enum.Enum):
        RED = 1

    @dataclasses.dataclass
    class Point:
        colour: Colour

    given = {"Colour": Colour, "Point": Point}
    assert session.run("do rlm.answer(Point(Colour.RED))", vars=given).result() == Point(Colour.RED)
    run(session, "import enum; Colour = enum.Enum('Colour', 'RED')")
    other = "do import enum; rlm.answer(enum.Enum('Colour', 'GREEN').GREEN)"
    assert run(session, f"rlm_query({other!r}).name") == "'GREEN'"


def test_every_handle_checks_what_a_child_returns(session, resume, server):
    server.respond = lambda request: cell(
        "rlm.answer({'n': 'many'})" if "bad" in request.task else "rlm.answer({'n': 1})"
    )
    run(session, "rlm.run('good', returns=dict[str, float])")
    session.run("good", returns=Count), session.run("bad", returns=Count)
    wait_until(lambda: {child.status for child in session.children()} == {"completed"})
    in_a_cell, good, bad = (session := resume(session)).children()
    assert good.result() == Count(n=1) and repr(in_a_cell.result()) == "{'n': 1.0}"
    assert run(session, "rlm.list_subagents()[0].result()") == "{'n': 1.0}"
    with pytest.raises(rlm.ChildError, match="wrongly twice"):
        bad.result()
    assert bad.status == "failed"
    assert session.wait([session.run("bad", returns=Count)])[0].status == "failed"
    assert run(session, "rlm.wait(rlm.run('bad', returns=dict[str, int]))[0].status") == "'failed'"


@pytest.mark.parametrize(
    ("load", "place"),
    [
        ("list(csv.DictReader(open('in.csv')))", "data[700]['price']: '700' → '999'"),
        ("pandas.read_csv('in.csv')", "[700] of its array: 700 → 999"),
        ("open('in.csv').read()", "700,999"),
        ("{int(row[1]) for row in list(csv.reader(open('in.csv')))[1:]}", "has {700} → set()"),
        (
            "{Path(row['id'], row['price']) for row in csv.DictReader(open('in.csv'))}",
            "members differ",
        ),
    ],
)
def test_replay_and_diff_compare_whole_values(open_session, load, place):
    text = "id,price\n" + "".join(f"{n},{n}\n" for n in range(1000))
    Path("in.csv").write_text(text)
    with open_session() as session:
        run(session, "import csv, pandas; from pathlib import Path", f"data = {load}")
    Path("in.csv").write_text(text.replace("700,700", "700,999"))
    replayed = cli("replay", "-c", "--yes")
    assert replayed.returncode == 1 and "Cell 2 differs" in replayed.stdout
    cli("exec", "-s", "test", f"data = {load}")
    assert place.replace("[700] of", "700] of") in cli("diff", "-s", "test", 2).stdout


def test_replay_finds_no_difference_in_equal_values_that_were_stored_differently(
    open_session, resume
):
    session = open_session()
    run(session, "import pandas, matplotlib.pyplot as plt; word = 'a b' * 3", CLASSES)
    run(session, "table = pandas.DataFrame({'a': range(900), 'b': 'x'}); nan = [float('nan')]")
    session = resume(session)
    run(session, "rows = [word, 'a b' * 3, {Point(Colour.RED)}]; table['c'] = table.a * 2")
    run(session, "figure, axes = plt.subplots(); axes.plot([1, 2]); plt.close(figure)")
    session.close()
    assert cli("replay", "-c", "--yes").stdout == "No difference in 5 cells.\n"


def test_a_change_to_the_project_reaches_the_model_once(project, open_session, server):
    server.respond = lambda request: "ok"

    def told(folder, **options):
        with open_session(cwd=folder, **server.options(), **options) as session:
            session.ask("Go.")
        return server.requests[-1].last

    (first := project / "first").mkdir()
    (first / "AGENTS.md").write_text("Use tabs.\nBe brief.")
    lookup = {"functions": {"lookup": lambda word: word}}
    assert told(first, **lookup) == told(first, **lookup) == "Go."
    (first / "AGENTS.md").write_text("Use tabs.")
    assert told(first, **lookup).endswith("Use tabs.\n]")
    moved = shutil.move(first, project / "first moved")
    said = told(moved)
    assert f"is {moved}." in said and "No longer preloaded: lookup" in said and "tabs" not in said
    assert told(moved) == "Go."
    (moved / "AGENTS.md").unlink()
    said = told(moved, **lookup)
    assert "There are none." in said and "lookup(word)" in said
    assert server.requests[-1].extends(server.requests[0])


@pytest.mark.parametrize("how", ["cell", "set", "another process"])
def test_the_model_is_told_that_the_user_rebound_its_variable(open_session, resume, server, how):
    server.script, server.respond = [cell("total = 1; kept = 2")], lambda request: "ok"
    (session := open_session(**server.options())).ask("Add up.")
    if how == "set":
        session.set("total", 5)
    else:
        run(session, "total = 5")
    session = resume(session) if how == "another process" else session
    session.ask("And now?")
    assert "[The user has changed total.]" in server.requests[-1].last
    resume(session).ask("And now?")
    assert "has changed" not in server.requests[-1].last


def test_a_value_that_was_only_read_after_a_resume_is_not_called_changed(
    open_session, resume, server
):
    server.script = [cell(f"{CLASSES}\npoint = Point(Colour.RED)"), "ok", "ok"]
    (session := open_session(**server.options())).ask("Define them.")
    run(session := resume(session), "print(point, Pair)")
    session.ask("And now?")
    assert "has changed" not in server.requests[-1].last


def test_edited_instructions_reach_a_child_that_is_sent_a_message(session, server):
    (child := session.run("old")).result()
    Path("AGENTS.md").write_text("Use tabs.")
    child.send("new")
    child.result()
    assert "Use tabs." in server.requests[-1].last


def test_an_async_callback_is_awaited_in_order(open_session, server):
    heard, rng = [], random.Random(1)

    async def hear(*event):
        await asyncio.sleep(rng.random() / 50)
        heard.append(event[-1]["type"] if len(event) == 1 else event[-1])

    async def fail(event):
        raise KeyError("mine")

    server.script, server.respond = [cell("1")], lambda request: "ok"
    (session := open_session(**server.options())).ask("Go.", on_event=hear)
    session.execute("print('x', end='')", on_output=hear)
    assert list(dict.fromkeys(heard)) == ["writing", "execute", "cell", "text", "x"]
    with pytest.raises(KeyError, match="mine"):
        session.ask("Again.", on_event=fail)
