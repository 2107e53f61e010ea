"""The keys and commands that a day at the terminal needs, on a real pseudo-terminal."""

import base64
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pexpect
import psutil
import pytest
from PIL import Image
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document

from rlm.hosts import attachments, views
from rlm.hosts.terminal.completion import Completions
from rlm.hosts.terminal.editing import Line, Pastes
from rlm.hosts.terminal.screen import Screen
from rlm.session.turns import turns_of
from rlm.trust import Links
from rlm_namespace.base.masking import COLOUR
from rlm_namespace.errors import UsageError
from tests.model_server import cell
from tests.support import RLM, cli, run, tree_of, wait_until

WAITS = "import time\nprint('so far', 6 * 7, flush=True); time.sleep(600)"


def heard(request):
    return f"Heard {len(request.messages) // 2}"


def test_the_keys_of_the_input_line(server, start, project):
    server.respond = heard
    editor = project / "editor"
    editor.write_text('#!/bin/sh\necho "$(wc -l < "$1") lines, edited" > "$1"')
    editor.chmod(0o755)
    terminal = start("MARKDOWN first", *server.flags(), VISUAL=str(editor))
    terminal.sees("Heard 1")
    terminal.enter("MARKDOWN")
    terminal.sees("Heard 2")

    for number, search in enumerate(("\x12", "\x13\x12"), 3):
        terminal.process.send(f"{search}MARK\r")
        terminal.sees(f"Heard {number - 1}\n\n› MARKDOWN\n")
        terminal.enter("")
        terminal.sees(f"Heard {number}")
        assert server.requests[-1].last == "MARKDOWN"

    pasted = "".join(f"@line {n}\r" for n in range(40))
    paste = f"\x1b[200~{pasted}\x1b[201~"
    terminal.process.send(f"a\x1b[13;2ub\x1b[27;2;13~{paste}\x7f{paste}")
    assert "@line" not in terminal.sees("› a\n  b\n  [paste 2: 40 lines]\n")
    terminal.enter("")
    assert "@line" not in terminal.sees("Heard 5")
    assert server.requests[-1].last == "a\nb\n" + pasted.replace("\r", "\n").strip()

    terminal.process.send(f"{paste}\x07")
    terminal.sees("› 40 lines, edited")
    terminal.process.send(" @edit")
    terminal.sees(" editor")
    terminal.enter("\r")  # The first takes the path from the menu.
    terminal.sees("Attached editor.\nHeard 6")
    assert "wc -l" in server.requests[-1].last

    wide = terminal.raw
    terminal.screen.resize(200, 30)
    terminal.process.setwinsize(200, 30)
    wait_until(lambda: terminal.text() and b"\x1b[3J" in terminal.raw[len(wide) :])
    assert terminal.sees("Heard 6").count("Heard 1") == 1


def test_a_long_input_folds_between_words_and_up_goes_by_rows(start):
    terminal = start(columns=30)
    terminal.enter(">>> 6 * 7")
    terminal.sees("42")
    terminal.process.send("one two three four five sixteen seventeen\x1b[A#")
    terminal.sees("› one two three fou#r five\n  sixteen seventeen\n")
    terminal.process.send("\x1b[A")
    terminal.sees("42\n\n› >>> 6 * 7")


def test_the_keys_that_pis_users_have_in_their_fingers(server, start, project):
    server.script = [cell("import os, time\nwhile not os.path.exists('go'): time.sleep(.05)")]
    server.respond = heard
    terminal = start(*server.flags(), "--context-window", "64000", columns=100)
    terminal.process.send("\x1b[Z\x1b[Z")
    terminal.sees("scripted medium")
    terminal.process.send("first\x1b\rpart\r")
    wait_until(lambda: terminal.text() and "working" in terminal.screen.title and server.requests)
    terminal.process.send("afterwards\x1b\r")
    terminal.sees("Waiting: afterwards")
    (project / "go").touch()
    terminal.sees("Heard 2\n\n› afterwards\nHeard 3")
    assert server.requests[0].last.startswith("first\npart")
    assert {request.body["reasoning_effort"] for request in server.requests} == {"medium"}
    terminal.sees("/64k context")

    terminal.enter("/session")
    terminal.sees("try /cost")
    terminal.enter("/stac")
    terminal.sees("› /stack\n")
    terminal.enter("/co")
    assert "REQUESTS" not in terminal.sees("› /cost\n")
    terminal.enter("")
    terminal.sees("REQUESTS")
    terminal.process.send("\x03\x03")
    terminal.sees("Come back with")
    assert b"\x1b[23;0t" in terminal.raw


def test_the_window_tells_where_one_is_and_how_full_the_context_is(server, start, project):
    subprocess.run(["git", "init", "-qb", "fix/tax"], check=True)
    Path("AGENTS.md").write_text("Use tabs.")
    server.respond = heard
    terminal = start("One task.", *server.flags(), columns=200)
    assert "· AGENTS.md · /help" in terminal.sees(f"{project.name} (fix/tax)")
    terminal.sees("Heard 1")
    subprocess.run(["git", "switch", "-qc", "other"], check=True)
    small = re.search(r"\S+ context", terminal.sees("(other)"))[0]
    terminal.enter("word " * 150)
    terminal.sees("Heard 2")
    wait_until(lambda: small not in terminal.text())
    terminal.enter("/undo")
    terminal.sees(small)
    wait_until(lambda: terminal.text() and terminal.screen.title == f"rlm · {project.name}")


def test_a_model_is_picked_from_those_that_the_server_has(server, start):
    server.respond, server.models = heard, ["scripted", "other"]
    terminal = start(*server.flags())
    terminal.enter("/model")
    terminal.sees("1 of 2")
    terminal.enter("oth")
    terminal.sees("The model is openai/other.")
    terminal.enter("Go on.")
    terminal.sees("Heard 1")
    assert server.requests[-1].body["model"] == "other"


def test_a_figure_can_be_opened_for_as_long_as_the_terminal_is(start):
    terminal = start(columns=200)
    terminal.enter(">>> from PIL import Image; Image.new('RGB', (7, 5))")
    file = Path(re.search(r"\S+figure-1.png", terminal.sees("figure-1.png"))[0])
    with Image.open(file) as figure:
        assert figure.size == (7, 5)
    terminal.leave()
    assert not file.parent.exists()


def test_a_finished_line_and_the_input_below_it_are_drawn_as_one_frame(start):
    terminal = start()
    terminal.enter(">>> 6 * 7000")
    terminal.sees("42000\n\n›\nno model")
    frames = re.findall(rb"\x1b\[\?2026h(.*?)\x1b\[\?2026l", terminal.raw, re.DOTALL)
    assert any(b"no model" in frame.partition(b"42000")[2] for frame in frames)


def test_an_attached_file_counts_as_read_unless_it_is_data(server, start):
    Path("setup.cfg").write_text("[flake8]\n")
    Path("sales.csv").write_text("n\n1\n")
    server.script = ["It configures flake8, which checks the style of the code.", "One."]
    terminal = start("What is in @setup.cfg ?", *server.flags(), "--protocol", "fenced")
    assert "To the model" not in terminal.sees("code.\n\n›")
    terminal.enter("Sum up @sales.csv")
    terminal.sees("One.")
    about_text, about_data = (request.last for request in server.requests)
    assert about_text.count("[flake8]") == 1 and "Do not answer yet" not in about_text
    assert "Do not answer yet" in about_data


def test_a_recalled_paste_means_what_it_meant_in_this_sitting_and_the_next(server, start):
    server.respond, pasted = heard, "!touch ran\n" + "line\n" * 12
    terminal = start("-s", "one", *server.flags())
    terminal.enter(f"\x1b[200~{pasted}\x1b[201~")
    for number in (1, 2):
        terminal.sees(f"Heard {number}\n\n›\n")
        if number == 2:
            terminal.leave()
            terminal = start("-s", "one", ready="Heard 2\n\n›\n")
        terminal.process.send("\x1b[A")
        terminal.sees(f"Heard {number}\n\n› [paste 1: 13 lines]")
        terminal.enter("")
    terminal.sees("Heard 3")
    assert all(request.last.startswith(pasted.strip()) for request in server.requests)
    assert not Path("ran").exists()

    for keys in ("\x17", "\x1b\x7f", "\x1b[D\x1b[D\x0b", "\x1b[D\x1b[Dx\x7f\x7f"):
        terminal.process.send(f"see \x1b[200~{pasted}\x1b[201~{keys}{len(keys)}")
        terminal.sees(f"› see {len(keys)}\n")
        terminal.process.send("\x15")


def test_a_low_window_has_a_shorter_menu_and_picker(server, start):
    server.models = [f"m{number}" for number in range(12)]
    terminal = start(*server.flags())
    terminal.screen.resize(6, 60)
    terminal.process.setwinsize(6, 60)
    terminal.process.send("/thi")
    assert "too small" not in terminal.sees("/thinking")
    terminal.enter(" high")
    terminal.sees("Thinking is high.")
    terminal.enter("/model")
    terminal.sees("1 of 13")
    terminal.process.send("\x1b[B" * 12)
    assert "→ openai/m9" in terminal.sees("13 of 13")


def test_a_dumb_terminal_is_sent_to_rlm_run(start):
    assert "use rlm run" in start(TERM="dumb", ready="(TERM=dumb)", columns=200).text()


def test_esc_stops_a_turn_and_gives_back_what_was_queued(server, start):
    server.script = [cell(WAITS), heard]
    terminal = start("-s", "talk", *server.flags())
    terminal.enter("begin")
    terminal.sees("\n  so far 42")
    terminal.enter("use tabs")
    terminal.enter(">>> 1")
    terminal.sees("Steering: use tabs\nWaiting: >>> 1")
    terminal.escape()
    assert "Steering" not in terminal.sees("interrupted.\n\n› use tabs\n\n  >>> 1")
    assert len(server.requests) == 1

    terminal.process.sendintr()
    for line in (">>> 1/0", "!echo {a,b} $0; exit 3", "!!echo private", "why did that fail?"):
        terminal.enter(line)
    terminal.sees("Heard")
    told = server.requests[-1].last
    assert "1/0" in told and "ZeroDivisionError" in told and "private" not in told
    assert "a b " in told and "[exit code 3]" in told

    server.script = [cell(WAITS)]
    terminal.enter("again")
    terminal.sees("\n  so far 42")
    assert "(rlm's terminal)" in cli("exec", "-s", "talk", "1").stderr
    terminal.process.kill(signal.SIGKILL)
    shown = " ".join(start("-c").sees("carry on").split())
    assert "› begin ■ 1 " in shown and "› why did that fail? Heard" in shown
    assert "killed while cell 5 ran" in shown and "task has no answer" in shown


def test_a_command_shows_its_output_as_it_runs_and_how_it_came_out(server, start, project):
    command = "echo $MY_TOKEN step $((6 * 7)); until [ -e go ]; do sleep .1; done; exit $((1 + 2))"
    server.script += [cell(f"done = sh({command!r})"), cell("sh('true'); done"), "It failed."]
    terminal = start("Build it.", *server.flags(), MY_TOKEN="tok-0123456789abcdef")
    terminal.sees("\n  <secret:MY_TOKEN> step 42\n")
    (project / "go").touch()
    shown = terminal.sees("It failed.")
    assert shown.count("step 42") == 1 and "  [exit code 3]\n" in shown
    assert "step 42" not in server.requests[1].last


def test_ctrl_o_opens_every_cell_and_thought_and_folds_them_again(server, start, project):
    (project / "a.txt").write_text("old\n")
    edit = cell("tools.edit('a.txt', 'o' + 'ld', 'n' + 'ew')", thinking="Which file?")
    server.script += [cell("print(6 * 7000)"), edit, "Done."]
    terminal = start("Edit it.", *server.flags())
    folded = terminal.sees("Done.")
    assert "± a.txt +1 -1\n    -old\n    +new\n" in folded
    assert "42000" not in folded and "Which file?" not in folded
    terminal.process.send("\x0f")
    terminal.sees("42000")
    assert "Which file?" in terminal.sees("+++ ")
    terminal.process.send("\x0f")
    wait_until(lambda: "Done." in (shown := terminal.text()) and "42000" not in shown)


def test_the_live_part_tells_of_a_cell_that_is_being_written(open_session, server):
    screen, seen = Screen(lambda words: None, lambda: 80), []
    screen.busy_since = 0.0

    def draw(event):
        screen.on_event(event)
        seen.append((event["type"], screen.live([], "", 10)))

    server.script += [cell("if a:\n    é = '\\\\'"), "Done."]
    open_session(**server.options()).ask("Go.", on_event=draw)
    first, *draft = COLOUR.sub("", dict(seen)["writing"]).splitlines()
    assert "writing a cell · 38 characters" in first and draft == ["  if a:", "      é = '\\\\'"]
    assert "writing a cell" not in dict(seen)["text"]


def test_thinking_is_changed_midway_and_kept(server, start):
    server.respond = heard
    terminal = start("-s", "work", *server.flags())
    terminal.enter("/thinking hard")
    terminal.sees("off, low, medium, high")
    terminal.enter("/thinking High")
    terminal.sees("Thinking is high.")
    terminal.enter("Why is that?")
    terminal.enter("/thinking")
    terminal.sees("Heard 1\n\n› /thinking\nThinking is high.")
    terminal.leave()
    cli("run", "-s", "work", "And then?")
    assert [request.body["reasoning_effort"] for request in server.requests] == ["high"] * 2


def test_a_child_with_no_name_shows_as_its_task(server, start):
    spawn = cell("rlm.run('count the ' + 'sheep').result()")
    server.script += [spawn, cell(WAITS)]
    start("Have it done.", *server.flags()).sees("└─ count the sheep  running")


def test_sessions_are_named_picked_rewound_and_forked(server, start, project):
    server.script = [cell("x = 1"), "First answer", cell("x = 2"), "Second answer", heard]
    terminal = start(*server.flags(), columns=100, DISPLAY="", WAYLAND_DISPLAY="")
    for line, effect in (
        ("one", "First answer"),
        ("two", "Second answer"),
        ("/name My  work", "called “My work”"),
        ("/cost", "in all  4 "),
        ("/export out.html", "Wrote out.html"),
        ("/copy", "clipboard"),
        ("/fork", "→ two"),
        ("one", "Now in"),
        ("three", "Heard"),
    ):
        terminal.enter(line)
        terminal.sees(effect)
    assert base64.b64encode(b"Second answer") in terminal.raw
    assert "Second answer" in (project / "out.html").read_text()
    forked = [text for _, text in server.requests[-1].messages]
    assert forked[-2] == "First answer" and "two" not in forked

    terminal.enter("/clear")
    terminal.enter(">>> 'x' in dir()")
    terminal.sees("False")
    terminal.enter("/new")
    terminal.enter("/resume")
    terminal.sees("1 of 3")
    terminal.enter("my wo")
    terminal.sees("rlm · My work")
    terminal.enter("/rewind")
    terminal.sees("Go back to the end of")
    terminal.enter("\x1b[B")
    terminal.sees("Rewound to cell 1")
    terminal.enter("/quit")
    terminal.sees("Come back with")
    assert len(json.loads(cli("sessions", "--json").stdout)) == 3  # The empty one is not kept.

    again = start("--resume", ready="→ My work")
    again.enter("")
    assert "Second" not in again.sees("First answer")
    again.enter(">>> x * 111")
    again.sees("\n111")
    assert "1  " in cli("vars", "-s", "My work").stdout


def test_ctrl_z_suspends_and_the_session_goes_on(project):
    environment = os.environ | {"TERM": "xterm", "PS1": "shell:"}
    with pexpect.spawn("bash", ["--norc"], env=environment, timeout=45) as shell:
        shell.sendline(" ".join(RLM))
        shell.expect("›".encode())
        shell.sendcontrol("z")
        shell.expect("Stopped")
        assert psutil.Process(shell.pid).children()[0].status() == psutil.STATUS_STOPPED
        shell.sendline("fg")
        shell.expect("›".encode())
        shell.send(">>> 111 * 6\r")
        shell.expect("666")
        shell.sendeof()
        shell.expect("Come back")


def test_one_mistyped_word_goes_to_no_model():
    assert "No such command" in cli("sesions").stderr


def test_a_turn_ends_with_its_answer_and_with_what_was_bound_for_it(open_session, server):
    session = open_session(**server.options())
    server.script = [cell("x = 1"), "First", "Second"]
    session.ask("one")
    session.ask("two", context="given")
    run(session, "x = 2")
    session.flush()
    store = tree_of(session).store
    ends = [turn.end for turn in turns_of(store)]
    assert [store.transcript.read(end.message)[-1].text for end in ends] == ["First", "Second"]
    assert [end.cell for end in ends] == [1, 1] and ends[0].commit < ends[1].commit < store.head


def test_files_are_attached_as_people_name_them(project):
    Path("src").mkdir()
    Path("src/a.py").write_text("naïve = 1", "utf-16")
    Path("my notes.txt").write_text("noted")
    Path("big.csv").write_text("1,2\n" * 100_000)
    Path("a.bin").write_bytes(bytes(range(256)))
    Image.new("RGB", (2, 2)).save("a.png")
    typed = 'Is (@src/a.py), @"my notes.txt" @src @big.csv @a.bin @a.png? @gone.py @property a@b.c'
    notes, pictures, remarks = attachments.attach(
        attachments.mentioned(typed, project), Links(project)
    )
    assert [note.split()[-1] for note in notes] == ["1", "noted", "a.py", "cell.", "cell."]
    assert pictures == [project / "a.png"] and "naïve" in notes[0]
    assert [one for one in remarks if "no file" in one] == [
        "There is no file gone.py, so nothing is attached for it."
    ]
    Path("planted").symlink_to(project.parent)
    with pytest.raises(UsageError, match="links that lead out"):
        attachments.attach({"planted": project / "planted"}, Links(project, sandboxed=True))


@pytest.mark.parametrize(
    ("typed", "completed"),
    [
        ("see sr", "see src/"),
        ("!cat src/p", "!cat src/parse.py"),
        (">>> open('src/p", ">>> open('src/parse.py"),
        (">>> 1+number_o", ">>> 1+number_of_rows"),
        (">>> a-number_o", ">>> a-number_of_rows"),
        ("mend @PARSE", "mend @src/parse.py "),
        ("read @my", 'read @"my notes.txt" '),
        ("/thinking h", "/thinking high"),
    ],
)
def test_tab_completes_paths_and_names(project, typed, completed):
    Path("src").mkdir()
    for name in ("src/parse.py", "my notes.txt"):
        Path(name).touch()
    completer = Completions(lambda: ["number_of_rows"], dict, project)
    (one,) = completer.get_completions(Document(typed), CompleteEvent(completion_requested=True))
    assert typed[: len(typed) + one.start_position] + one.text == completed


def test_pasted_markdown_is_no_command_and_a_progress_bar_is_one_line(session):
    pastes = Pastes()
    for pasted in ("![a](b.png)", "!important\n" * 20, "/usr ok\n" * 20):
        typed = pastes.add(pasted)
        assert Line(typed, pastes.unfolded(typed)).is_task
    assert views.last_states("\x1b[32mok\x1b[0m\r\n10%\r20%\r") == ["ok", "20%"]
    assert "2↓" in views.cell_facts("", session.execute(r"print('ok\n10%\r20%\r30%')"))[0]
