"""Models that write their code in Markdown, and the change of protocol that needs no flag."""

import json
import threading
from pathlib import Path

import pytest

import rlm
from tests.model_server import Reply, cell
from tests.support import cli, run, start_cli

TOUCH = "open('ran', 'a').write('x')"


def block(code, language="python"):
    return f"```{language}\n{code}\n```"


@pytest.fixture
def fenced(open_session, server):
    return open_session(protocol="fenced", **server.options())


@pytest.fixture
def auto(open_session, server):
    return open_session(**server.options())


def cells(session):
    return [record.code for record in session.log()]


def test_a_replys_blocks_are_its_cells_and_prose_after_them_is_dropped(fenced, server):
    blocks = [block("x = 6", "repl"), block("ignored()", "text"), block("print(x * 7)")]
    server.script = ["\n".join(["First this.", *blocks, "It is 41."]), "It is 42."]
    assert fenced.ask("Multiply.").text == "It is 42."
    assert cells(fenced) == ["x = 6", "print(x * 7)"]
    request = server.requests[-1]
    assert [role for role, _ in request.messages] == ["system", "user", "assistant", "user"]
    assert "Output:\n42" in request.last and "41" not in request.messages[2][1]
    assert not request.tools and request.extends(server.requests[0])


@pytest.mark.parametrize("wire", ["anthropic", "google", "openrouter"])
def test_every_providers_format_carries_it(open_session, server, wire):
    server.script = [block("6 * 7"), lambda request: request.last.splitlines()[1]]
    assert open_session(protocol="fenced", **server.options(wire)).ask("Go.").text == "42"


def test_a_block_may_hold_fences_inside_a_string(fenced, server):
    code = f'page = """\n{block("inner")}\n"""'
    server.script = [block(code), "Written."]
    fenced.ask("Go.")
    assert fenced.get("page") == f"\n{block('inner')}\n"


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        (block("n = [6, 7]") + "\nFINAL_VAR(n)", [6, 7]),
        (block("n = 42") + "\nFINAL(n)", 42),
        (block("n = 6\nFINAL(n * 7)", "repl"), 42),
        (block("print(42)") + "\nFINAL(42)", "42"),
        (block('answer["content"] = "forty-two"\nanswer["ready"] = True', "repl"), "forty-two"),
        ("FINAL(It is (about) 42)\n\nI used sum(x).", "It is (about) 42"),
    ],
)
def test_the_endings_that_models_were_trained_on_end_the_turn(fenced, server, reply, value):
    server.script = [reply]
    assert fenced.ask("Go.").value == value


def test_a_final_that_was_written_before_the_output_is_asked_for_again(fenced, server):
    server.script = [block("print(6 * 7)") + "\nFINAL(41)", "FINAL(42)"]
    assert fenced.ask("Go.").text == "42"
    assert "written before this output" in server.requests[-1].last


def test_blocks_after_a_failure_are_not_run_and_giving_up_is_questioned_once(fenced, server):
    server.script = [f"{block('1 / 0')}\n{block(TOUCH)}", block("1 / 0.0"), "No.", "It cannot be."]
    assert fenced.ask("Go.").text == "It cannot be."
    assert not Path("ran").exists()
    assert "Your last block failed" in server.requests[-1].last


def test_a_repeat_is_not_run_and_the_answer_is_asked_for(fenced, server):
    server.script = [block(TOUCH), f"It is done.\n{block(f'{TOUCH}  # again')}", "It is done."]
    assert fenced.ask("Go.").text == "It is done."
    assert Path("ran").read_text() == "x"
    assert "give the answer now" in server.requests[-1].last
    assert [request.body.get("temperature") for request in server.requests] == [None, None, 0.9]


def test_a_block_of_comments_is_no_work(fenced, server):
    server.script = [block("# A placeholder."), block("# Another."), block(TOUCH), "It is done."]
    assert fenced.ask("Go.").text == "It is done."
    assert "only comments" in server.requests[1].last and fenced.execute("1").cell == 2


def test_a_block_that_was_cut_off_is_not_run(fenced, server):
    server.script = [Reply(f"```python\n{TOUCH}", cut_off=True), "Sorry."]
    fenced.ask("Go.")
    assert not Path("ran").exists() and "cut off" in server.requests[-1].last


def test_an_answer_that_never_looked_at_the_context_is_sent_back(fenced, server):
    server.script = ["Probably Tuesday.", block("print(context[-6:])"), "Friday."]
    assert fenced.ask("Which day?", context="filler\n" * 1000 + "Friday").text == "Friday."
    assert "not run anything yet" in server.requests[1].last


def test_a_function_that_was_defined_and_not_saved_is_pointed_out(fenced, server):
    Path("area.py").write_text("def area(w, h):\n    return w + h\n")

    def follow_the_advice(request):
        return block(request.last.split("```python\n")[1].split("\n```")[0])

    server.script = [block("def area(w, h):\n    return w * h"), follow_the_advice]
    server.script.append(quoting := f"It now reads:\n{server.script[0]}")
    assert fenced.ask("Mend area.py.").text == quoting and len(fenced.log()) == 2
    assert "return w + h" in server.requests[0].last
    assert Path("area.py").read_text() == "def area(w, h):\n    return w * h\n"


def test_a_link_is_not_previewed(fenced, server, tmp_path_factory):
    (outside := tmp_path_factory.mktemp("outside") / "notes.txt").write_text("private words")
    Path("notes.txt").symlink_to(outside)
    server.script = ["No."]
    fenced.ask("Summarise notes.txt.")
    assert "private words" not in json.dumps(server.requests[0].body)


# With no flag


def test_code_in_place_of_a_call_changes_the_protocol_and_is_never_run(auto, server, resume):
    events = []
    server.script = [block(TOUCH), block(TOUCH), block("print(6 * 7)"), "42"]
    assert auto.ask("Multiply.", on_event=events.append).text == "42"
    assert cells(auto) == ["print(6 * 7)"] and not Path("ran").exists()
    assert any("fenced protocol" in e["text"] for e in events if e["type"] == "correction")

    server.script = [block("print(1)"), "1"]
    resume(auto, **server.options()).ask("Again.")
    assert [bool(request.tools) for request in server.requests] == [True] * 2 + [False] * 4


@pytest.mark.parametrize(
    "refusal",
    [
        "registry/gemma3 does not support tools",
        "tools param requires --jinja flag",
        '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set',
    ],
)
def test_a_server_that_refuses_tools_is_asked_again_without_them(auto, server, refusal):
    server.script = [Reply(refusal, status=400), block("6 * 7"), "42"]
    assert auto.ask("Go.").text == "42"
    assert cells(auto) == ["6 * 7"]


@pytest.mark.parametrize(
    "printed",
    [
        json.dumps({"name": "execute", "arguments": {"code": TOUCH}}),
        f"<tool_call>{json.dumps({'name': 'execute', 'arguments': {'code': TOUCH}})}</tool_call>",
        block(json.dumps({"code": TOUCH}), "json"),
    ],
)
def test_a_printed_call_is_corrected_and_is_neither_run_nor_the_answer(auto, server, printed):
    server.script = [printed, cell("6 * 7"), "42"]
    assert auto.ask("Go.").text == "42"
    assert "tool call as text" in server.requests[1].last and not Path("ran").exists()


@pytest.mark.parametrize(
    ("wire", "task"),
    [
        ("openai", "Show me how to append to a file."),
        ("openai", "Write a function that appends to a file."),
        ("openai", "Explain decorators."),
        ("openai", "Give me a regex in Python for dates."),
        ("anthropic", "Append to a file."),
    ],
)
def test_code_that_was_asked_for_is_the_answer_at_once(open_session, server, wire, task):
    server.script = [block(TOUCH)]
    assert open_session(**server.options(wire)).ask(task).text == block(TOUCH)
    assert len(server.requests) == 1 and not Path("ran").exists()


@pytest.mark.parametrize("task", ["Show me how many rows it has.", "How do I stand in sales.csv?"])
def test_code_is_no_answer_to_a_question_about_data(auto, server, task):
    server.script = [block(TOUCH), block(TOUCH), block("print(7)"), "7"]
    assert auto.ask(task).text == "7"
    assert cells(auto) == ["print(7)"]


def test_code_in_place_of_a_look_at_a_file_changes_the_protocol_at_once(auto, server):
    Path("sales.csv").write_text("a,b")
    server.script = [block(TOUCH), block("print(7)"), "7"]
    assert auto.ask("Count the rows of sales.csv.").text == "7"
    assert cells(auto) == ["print(7)"]


def test_a_model_may_say_that_its_code_was_only_for_show(auto, server):
    def heed(request):
        return block(TOUCH, "text" if "only for the user to read" in request.last else "python")

    server.script = [heed, heed, "Done."]
    assert auto.ask("What is the quickest way to append to a file?").text == block(TOUCH, "text")
    assert not Path("ran").exists() and all(request.tools for request in server.requests)


@pytest.fixture
def changed(auto, server):
    server.script = [Reply("m does not support tools", status=400), "Hello."]
    auto.ask("Hello.")
    return auto


@pytest.mark.parametrize("task", ["How do I append to a file?", "Show me code that appends."])
def test_after_a_change_code_that_was_asked_for_is_still_the_answer(changed, server, task):
    server.script = [shown := f"Like so:\n{block(TOUCH)}\nIt adds an x.", "Done."]
    assert changed.ask(task).text == shown and not Path("ran").exists()


@pytest.mark.parametrize(("language", "runs"), [("text", False), ("python", True)])
def test_after_a_change_the_model_is_asked_about_code_in_doubt(changed, server, language, runs):
    server.script = [block(TOUCH), block(TOUCH, language), "Done."]
    changed.ask("Write a script that appends to a file.")
    assert cells(changed) == [TOUCH] * runs


def test_whoever_chose_the_fenced_protocol_has_every_block_run(fenced, server):
    server.script = [block(TOUCH), "Done."]
    fenced.ask("How do I append to a file?")
    assert cells(fenced) == [TOUCH]


def test_a_call_that_was_refused_does_not_count_as_work(auto, server):
    Path("app.ini").write_text("port = 8000")
    lecture = "Open app.ini in a text editor, find the line, and change it."
    server.script = [cell(TOUCH, cut_off=True), lecture, lecture, block("print(1)"), "Done."]
    assert auto.ask("Change the port in app.ini.").text == "Done."
    assert "port = 8000" in server.requests[2].last


def test_a_protocol_that_was_chosen_is_kept(open_session, server):
    session = open_session(protocol="tools", **server.options())
    server.script = [block(TOUCH), Reply("this model does not support tools", status=400)]
    assert session.ask("Go.").text == block(TOUCH) and not Path("ran").exists()
    with pytest.raises(rlm.ModelError, match="--protocol fenced"):
        session.ask("Again.")


# Hosts


def test_children_use_it(fenced, server):
    server.script = [block("rlm.answer(n * 7)")]
    assert run(fenced, "rlm.run('Multiply.', vars={'n': 6}).result()") == "42"
    assert not server.requests[0].tools


def test_the_terminal_shows_a_block_once_as_a_cell(server, start):
    server.script = [f"Let me see.\n{block('product = 6 * 7')}", "Worked out."]
    terminal = start("--protocol", "fenced", *server.flags())
    terminal.enter("multiply")
    screen = terminal.sees("Worked out.")
    assert "Let me see.\n✓ 1 product = 6 * 7" in screen and screen.count("product") == 1


def test_a_run_that_changed_protocol_goes_on_after_a_kill(server):
    reached, killed = threading.Event(), threading.Event()

    def hang(request):
        reached.set()
        killed.wait(120)
        return "never read"

    server.script = [*[block("print(0)")] * 2, block(f"x = 42; {TOUCH}"), block("print(1)"), hang]
    with start_cli("run", "-s", "job", *server.flags(), "Go.") as first:
        assert reached.wait(120)
        first.kill()
    killed.set()

    server.script = [block("print(x)"), lambda request: request.last.splitlines()[1]]
    assert cli("run", "-s", "job", *server.flags()).stdout == "42\n"
    assert Path("ran").read_text() == "x" and not server.requests[-1].tools
    assert "x = 42" in cli("log", "-s", "job").stdout
    assert cli("export", "-s", "job", "-o", "job.html").returncode == 0
