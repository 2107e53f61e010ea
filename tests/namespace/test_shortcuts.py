"""A save pickles no more than it must. `test_programs` shows that it pickles no less."""

import pytest

from rlm_namespace.blobs import Blobs
from rlm_namespace.chunks import ChunkStore
from rlm_namespace.draft import Draft
from rlm_namespace.live import Namespace
from rlm_namespace.pickle_context import PickleContext
from rlm_namespace.records import groups_in, is_class
from tests.support import run, tree_of

ROWS = "rows = [{'id': n, 'name': f'row {n}'} for n in range(20_000)]; x = 0"


@pytest.fixture
def pickled(tmp_path, monkeypatch):
    """Runs cells, and returns the variables that were pickled after the last."""
    live = Namespace(PickleContext({"__name__": "__main__"}, Blobs(ChunkStore(tmp_path), tmp_path)))
    seen, finish = set(), Draft.finish

    def noting(draft, bindings):
        seen.update(one.name for one in bindings if one.name.isidentifier())
        return finish(draft, bindings)

    def after(*cells):
        for number, code in enumerate(cells, 1):
            seen.clear()
            live.begin_cell(code)
            exec(code, live.pickling.globals)
            live.save(number)
        return seen

    monkeypatch.setattr(Draft, "finish", noting)
    return after


@pytest.mark.parametrize(
    ("cell", "names"),
    [
        ("len(rows)", ""),
        ("print(rows[0], max(rows, key=lambda row: row.get('id')))", ""),
        ("names = [row['name'].upper() for row in rows if row['id'] % 2]", "names"),
        ("x += sum(row['id'] for row in rows)", "x"),
        ("import os  # Count the rows.", "os"),
        ("import os; os.path.join('docker exec', 'the builtins, eval and globals')", "os"),
        ("first = rows[0]", "first rows"),
        ("import json; json.dumps(rows)", "json rows"),
        ("rows.sort(key=len)", "rows"),
    ],
)
def test_a_cell_that_cannot_change_a_list_does_not_pickle_it(cell, names, pickled):
    assert pickled(ROWS, cell) == set(names.split())


def test_instances_of_one_class_are_saved_apart(pickled):
    define = "import enum\nclass Hue(enum.Enum): RED = 1\n"
    define += "class Item:\n    def __init__(s): s.hue = Hue.RED"
    assert pickled(define, "a, b, c = [Item()], [Item()], Item()", "a[0].n = 1") == {
        "a",
        "Item",
        "Hue",
    }


def test_an_old_class_is_stored_for_as_long_as_it_has_instances(session, resume):
    def classes():
        session.flush()
        groups = groups_in(tree_of(session).store.current.records)
        return sum(map(is_class, (name for group in groups for name in group.names)))

    run(session, "class Item: n = 1\nold, older = Item(), Item()")
    run(session := resume(session), "class Item: n = 2\nnew = Item()")
    assert classes() == 2 and session.get("old").n == 1
    session = resume(session)
    assert (
        run(session, "type(old).n = 3", "old.n, older.n, new.n, type(new) is Item")
        == "(3, 3, 2, True)"
    )
    assert run(session, "[one.name for one in rlm.vars()]") == "['Item', 'new', 'old', 'older']"
    run(session, "del old, older")
    assert classes() == 1
