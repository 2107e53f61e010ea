"""Writing and refining a plan."""

import contextlib
from pathlib import Path

import pytest

import rlm
from rlm.plan import planning
from rlm.plan.workstream import Workstream
from rlm.session.root import StateRoot
from rlm.session.writer import Writer
from tests.plan.cast import FILE, PLAN, ticked
from tests.support import require, run


@pytest.fixture
def planner(project):
    """Opens sessions' workstreams, in planning, with no kernel."""
    with contextlib.ExitStack() as stack:

        def planner_(name="test"):
            store = Writer(StateRoot.locate(None, project), name)
            stack.callback(store.close)
            planning.start(work := Workstream(store))
            return work

        yield planner_


def refusal(call, *arguments):
    with pytest.raises(rlm.PlanError) as raised:
        call(*arguments)
    return raised.value.code


def test_a_refinement_is_validated_first_and_cannot_change_the_title(planner):
    work = planner()
    assert refusal(planning.read, work) == refusal(planning.approve, work) == "no_binding"
    saved = "\ufeff" + PLAN.replace("\n", "\r\n")
    info = planning.write(work, saved.encode())
    assert (info.path, info.batches, info.tasks) == (str(FILE.absolute()), 3, 4)

    assert refusal(planning.edit, work, "- [ ] Write", "Write") == "invalid_plan"
    assert (
        refusal(planning.edit, work, "absent", "x")
        == refusal(planning.edit, work, "[ ]", "x")
        == "invalid_plan"
    )
    assert refusal(planning.edit, work, "Rates\n", "Rates!\n") == "identity_changed"
    assert (
        refusal(planning.write, work, PLAN.replace("Cache", "Other").encode()) == "identity_changed"
    )
    assert list(FILE.parent.iterdir()) == [FILE] and FILE.read_bytes() == saved.encode()

    assert planning.edit(work, "changelog.", "changelog.\n- [ ] Tag it.").id == info.id
    assert FILE.read_bytes() == (saved + "- [ ] Tag it.\r\n").encode()


@pytest.mark.parametrize("title", ["cache exchange rates", "Cache: Exchange Rates"])
def test_another_title_cannot_take_a_plans_name(planner, title):
    planning.write(planner("first"), PLAN.encode())
    second = planner("second")
    assert (
        refusal(planning.write, second, PLAN.replace("Cache Exchange Rates", title).encode())
        == "name_taken"
    )
    assert list(FILE.parent.iterdir()) == [FILE] and FILE.read_text() == PLAN
    assert second.status().plan_id == ""


def test_a_run_is_approved_only_for_the_one_bound_file(planner):
    work = planner()
    planning.write(work, ticked(2).encode())
    planning.write(planner("other"), b"# Another\n## A\n- [ ] a")
    assert planning.approve(work).snapshot.bitmap == "0"

    FILE.write_text(PLAN.replace("Cache", "Other"))
    assert refusal(planning.approve, work) == "identity_changed"
    FILE.write_text("spoilt")
    assert refusal(planning.approve, work) == work.status().code == "invalid_plan"
    FILE.unlink()
    assert refusal(planning.approve, work) == work.status().code == "plan_missing"
    planning.write(work, ticked(4).encode())
    assert planning.approve(work) is None
    Path(".rlm/sessions/test/checkpoint.db").unlink()
    assert refusal(planning.approve, work) == "session_changed"


@pytest.mark.parametrize("content", [None, PLAN + "Private.\n"], ids=["dangling", "whole"])
def test_a_link_in_the_plans_place_is_neither_read_nor_written(planner, content):
    work, elsewhere = planner(), Path("elsewhere").absolute()
    planning.write(work, PLAN.encode())
    FILE.unlink()
    FILE.symlink_to(elsewhere)
    if content:
        elsewhere.write_text(content)
    assert (
        refusal(planning.read, work)
        == refusal(planning.write, work, PLAN.encode())
        == "plan_changed"
    )
    assert (elsewhere.read_text() if elsewhere.exists() else None) == content


def test_a_sandboxed_cell_cannot_point_the_host_at_a_path(open_session, tmp_path_factory):
    require("bwrap")
    (hidden := tmp_path_factory.mktemp("hidden") / "there.md").write_text("Private.")
    session = open_session(sandbox=True)
    session.set("text", PLAN)
    run(session, "plan.start()")
    for path in (hidden, hidden.with_name("absent.md")):
        error = session.execute(f"tools.write({str(path)!r}, '- [ ] a')").error
        assert "there is no title" in error.message, "the answer tells nothing of the host's files"
    run(session, f"tools.write({str(hidden)!r}, text)")
    assert (FILE.read_text(), hidden.read_text()) == (PLAN, "Private.")

    FILE.parent.rename("plans")
    FILE.parent.symlink_to("../plans")
    for call in ("plan.read()", "plan.write(text + 'More.')"):
        assert "is a link" in session.execute(call).error.message
    assert FILE.read_text() == PLAN


def test_a_plan_with_carriage_returns_alone_is_shown_in_lines(planner):
    work = planner()
    planning.write(work, PLAN.replace("\n", "\r").encode())
    assert work.whole_text() == PLAN


def test_reset_keeps_the_file_and_frees_the_title(planner):
    work = planner()
    planning.write(work, PLAN.encode())
    work.reset()
    assert (
        work.status().phase == "idle"
        and refusal(planning.write, work, PLAN.encode()) == "wrong_phase"
    )
    planning.start(work)
    assert (
        planning.write(work, b"# Another\n## A\n- [ ] a").title == "Another"
        and FILE.read_text() == PLAN
    )


def test_cells_plan_and_ordinary_writes_are_redirected_only_while_planning(session, resume):
    session.set("text", PLAN)
    run(session, "tools.write('early.md', text)")
    assert Path("early.md").read_text() == PLAN and not Path(".rlm/state.db").exists()
    assert run(session, "[(p.line, p.code) for p in plan.validate('## A\\n- [ ] a')]") == (
        "[(1, 'no_title')]"
    )
    caught = "try: plan.read()\nexcept plan.PlanError as error: print(error.code)"
    assert session.execute(f"plan.start()\n{caught}").stdout == "wrong_phase\n"

    session = resume(session)
    assert str(FILE) in run(session, "tools.write('docs/PLAN.md', text)")
    assert FILE.read_text() == PLAN and not Path("docs").exists()
    failed = session.execute("tools.write('PLAN.md', text + '## Empty')").error
    assert failed.type == "PlanError" and "line 14: this batch has no checkbox" in failed.message
    edit = f"tools.edit({str(FILE)!r}, %r, %r)"
    assert "title cannot change" in session.execute(edit % ("Rates\n", "Fees\n")).error.message
    run(session, edit % ("a day", "an hour"), "tools.write('notes.md', '# Notes\\n## A\\nWords')")
    run(session, "tools.write('early.md', '# Readme\\n- [ ] some day')", "kept = plan.status()")
    assert Path("notes.md").exists() and "Readme" in Path("early.md").read_text()

    session = resume(session)
    assert run(session, "kept.phase, kept.tasks, 'an hour' in plan.read(), plan.current()") == (
        "('planning', 4, True, None)"
    )
