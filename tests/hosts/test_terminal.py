"""The terminal, as a user sees it."""

import random
from pathlib import Path

import pytest
from rich.cells import cell_len

from rlm import commands, text
from rlm.hosts.terminal import editing, layout, wrapping
from rlm.hosts.terminal.screen import Screen
from rlm.hosts.terminal.status import Status
from rlm_namespace.base.masking import COLOUR
from rlm_subagents.usage import Usage
from tests.model_server import cell
from tests.support import cli, wait_until

UNTIL_GO = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)"


@pytest.mark.parametrize("columns", [60, 120])
def test_a_conversation_with_children_a_typed_cell_and_a_rewind(server, start, columns):
    spawn = "hs = [rlm.run('wait', name=f'helper-{n}') for n in range(2)]; x = 2; rlm.wait(hs);"
    root = [cell("x = 1; print('hidden \\x1b[2J')", text="Let me **see**."), cell(spawn), "# Done"]
    child = [cell(UNTIL_GO), "ok"]
    server.respond = lambda request: (child if request.task == "wait" else root)[request.step]
    terminal = start("-s", "talk", *server.flags(), columns=columns)
    terminal.enter("get to work")
    terminal.sees("└─ helper-1  running")
    assert "\n  hidden" not in terminal.sees("Let me see.\n✓ 1 x = 1; print(")
    terminal.sees("2 children")

    Path("go").touch()
    assert "\n  └─ children: 2 completed\n" in terminal.sees("Done")
    terminal.enter(">>> x * 111")
    terminal.sees("\n222")
    terminal.enter("/rewind 1")
    terminal.sees("Rewound to cell 1")
    terminal.enter(">>> print(x * 111, '\\x1b[2J\\x0e')")
    assert "get to work" in terminal.sees("\n111 \\x0e")
    terminal.enter("/help")
    assert "…" not in terminal.sees("Ctrl-D    leave").partition("COMMAND")[2]
    assert terminal.leave() == 0
    assert "Come back with: rlm -s talk" in terminal.text()


def test_ctrl_c_cancels_the_cell_and_not_the_session(server, start):
    server.script = [cell("kept = 'still here'; open('started', 'w')\nwhile True: pass")]
    terminal = start(*server.flags())
    terminal.enter("spin")
    wait_until(lambda: terminal.text() and Path("started").exists(), 60)
    terminal.process.sendintr()
    terminal.sees("■ 1")
    terminal.process.sendcontrol("o")
    terminal.sees("  while True: pass")
    terminal.enter(">>> kept.upper()")
    terminal.sees("'STILL HERE'")


def test_typing_during_a_turn_steers_it(server, start):
    server.script = [cell(UNTIL_GO), lambda request: f"Heard: {request.last}"]
    terminal = start(*server.flags())
    terminal.enter("begin")
    terminal.sees("while not os.path")
    terminal.enter("use tabs")
    terminal.enter("/log")
    terminal.sees("running")
    Path("go").touch()
    terminal.sees("Heard: use tabs")


def test_cells_work_with_no_model_and_input_has_blocks_history_and_completion(start):
    terminal = start(NO_COLOR="1")
    terminal.enter("hello")
    terminal.sees("no model is set")
    terminal.enter(">>> for number_of_rows in (6, 7):\rprint(number_of_rows * 111)\r")
    terminal.sees("666\n777")
    terminal.process.send(">>> -number_of\t")
    terminal.sees(">>> -number_of_rows")
    terminal.enter("")
    terminal.sees("\n-7")
    terminal.enter("/fork copy")
    terminal.sees("Now in copy")
    assert terminal.leave() == 0
    assert not any(
        char.fg != "default" for row in terminal.screen.buffer.values() for char in row.values()
    )
    again = start("-c")
    again.sees("copy · 1 variable")
    again.process.send("\x1b[A")
    again.sees("› /fork copy")


def test_a_session_in_which_nothing_happened_is_not_kept(start):
    assert start().leave() == 0
    assert cli("sessions", "--json").stdout == "[]\n"
    assert "no terminal" in cli().stderr


@pytest.mark.parametrize(
    "source, finished",
    [
        ("One.\n\nTwo", "One."),
        ("One.\n\n", ""),
        ("1. a\n\n2. b\n\n   more", ""),
        ("Code:\n\n```\na\n\nb", "Code:"),
        ("```\na\n\nb\n```\n\nAfter", "```\na\n\nb\n```"),
        ("````md\n```\na\n\nb", ""),
        ("1. ```\n   a\n   ```\n\nAfter", "1. ```\n   a\n   ```"),
        ("One.\n\n**Two", "One."),
        ("1. a\n\n2", ""),
        ("- a\n\n-", ""),
    ],
)
def test_only_blocks_that_cannot_change_leave_the_live_part(source, finished):
    assert layout.split_finished(source)[0] == finished


STATUS = Status(
    model="provider/a-long-name",
    thinking="high",
    context=12_345,
    window=128_000,
    spent=Usage(cost=0.004),
    children=3,
    work=["2 open tasks"],
    folder=Path("/srv/code/shop"),
    branch="fix/tax",
    session="session",
)


def test_the_status_line_gives_up_its_least_useful_parts_first():
    core = "provider/a-long-name high · 12.3k/128k context · $0.004 · 3 children · 2 open tasks"
    assert STATUS.line(200) == f"{core} · /srv/code/shop (fix/tax) · session"
    assert STATUS.line(100) == f"{core} · shop (fix/tax)"
    assert STATUS.line(80) == core.removeprefix("provider/")


@pytest.mark.parametrize("width", [20, 40, 60, 120])
def test_tables_and_the_status_line_fit(width):
    table = text.table(("NAME", "VALUE"), [("辞書" * 30, "x" * 200), ("a", "\x1b\n")], width)
    line = STATUS.line(width)
    assert max(map(cell_len, [*table.splitlines(), line])) <= width
    assert "\x1b" not in table


def test_a_path_is_a_task_and_a_pasted_prompt_is_a_cell():
    assert not commands.is_one("/etc/hosts is wrong")
    assert editing.code_in(">>> if a:\n...     b\n>>> c") == "if a:\n    b\nc"


def test_angle_brackets_in_an_answer_stay_text():
    shown = Screen(print, lambda: 60).render(layout.markdown("List<int>\n\n<div>\nblock\n</div>"))
    assert "List<int>" in shown
    assert "block" in shown


def test_code_in_an_answer_can_be_copied_and_suits_any_background():
    written = []
    answer = "# Title\n\n1. 2 files, in `src`\n\n```python\nif a:\n    b\n```"
    Screen(written.append, lambda: 60).replied(answer)
    assert COLOUR.sub("", written[0]) == answer.replace("# ", "").replace("`src`", "src") + "\n"
    assert "\x1b[36msrc" in written[0]


def test_a_long_word_in_a_table_wraps():
    table = f"|path|size|\n|-|-|\n|{'z' * 90}|1|"
    assert Screen(print, lambda: 40).render(layout.markdown(table)).count("z") == 91


def test_a_streamed_answer_has_one_blank_line_between_blocks_and_keeps_its_underscores():
    written, blocks = [], ["See a/__init__.py", "|a|\n|-|\n|1|", "- b", "> c", "1. d", "**e**"]
    screen = Screen(written.append, lambda: 60)
    for character in "\n\n".join(blocks):
        screen.on_event({"type": "text", "text": character})
    screen.end_turn()
    drawn = ["See a/__init__.py", "a\n─\n1", " • b", "▌ c", "1. d", "e\n"]
    assert COLOUR.sub("", "".join(written)).split("\n\n") == drawn


def test_a_remark_does_not_cut_the_paragraph_that_is_being_written():
    written = []
    screen = Screen(written.append, lambda: 60)
    screen.on_event({"type": "text", "text": "One wo"})
    screen.remark("Not now.")
    screen.on_event({"type": "text", "text": "rd."})
    screen.end_turn()
    assert COLOUR.sub("", "".join(written)) == "Not now.\n\nOne word.\n"


def test_a_correction_is_not_taken_for_an_order_to_the_user():
    written = []
    screen = Screen(written.append, lambda: 60)
    screen.on_event({"type": "correction", "text": "Write less.", "switched": False})
    screen.on_event({"type": "correction", "text": "It has changed.", "switched": True})
    assert COLOUR.sub("", "".join(written)) == "To the model: Write less.\nIt has changed.\n"


def test_a_cells_line_has_the_rest_of_its_statement_and_a_long_time_has_minutes():
    assert (
        text.telling_line("import a\ntools.edit(\n  'a',\n  'b')\nx,", 80) == "tools.edit('a', 'b')"
    )
    assert list(map(text.duration, (1.5, 313, 7300))) == ["1.5 s", "5 min 13 s", "2 h 1 min"]


def test_the_input_folds_between_words_and_the_cursor_reaches_every_row():
    generator = random.Random(1)
    for _ in range(200):
        words = generator.choices(["a", "word", "", "日本語", "x" * 25, "a\nb"], k=12)
        typed, room = " ".join(words), lambda line: (18 if line else 11, 18)
        rows = []
        for number, line in enumerate(typed.split("\n")):
            starts = [0, *wrapping.folds(line, *room(number))]
            rows += (line[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True))
        assert cell_len(rows[0]) <= 11 and max(map(cell_len, rows)) <= 18
        for word in ("word", "日本語"):
            assert sum(row.count(word) for row in rows) == words.count(word)
        cursor, steps = 0, 0
        while (below := wrapping.row_away(typed, cursor, 1, room)) is not None:
            assert wrapping.row_away(typed, below, -1, room) == cursor
            cursor, steps = below, steps + 1
        assert steps == len(rows) - 1
