"""`rlm exec`, and the commands that look at sessions and look after them."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import RLM, cli, run


def as_json(*arguments):
    return json.loads(cli(*arguments, "--json").stdout)


def test_exec_keeps_its_variables_in_the_default_session():
    assert cli("exec", "x = 41; print('set', end='')\n0").stdout == "set\n0\n"
    assert cli("exec", "-", input="x + 1").stdout == "42\n"
    assert [found["name"] for found in as_json("sessions")] == ["default"]


def test_exec_fails_with_the_cells_traceback():
    done = cli("exec", "print('before'); 1 / 0")
    assert (done.returncode, done.stdout) == (1, "before\n")
    assert done.stderr.endswith("ZeroDivisionError: division by zero\n")
    assert as_json("exec", "--timeout", 0.2, "while True: pass")["status"] == "timeout"


@pytest.mark.parametrize(
    "data",
    [
        "if 1:\r\n\tprint('''é\r\n''', end='')".encode("utf-8-sig"),
        "# coding: latin-1\nprint('é')".encode("latin-1"),
    ],
)
def test_exec_reads_a_file_as_python_would(data):
    Path("cell.py").write_bytes(data)
    assert cli("exec", "-f", "cell.py").stdout == "é\n"


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["exec"], "give the code"),
        (["exec", "-f", "absent.py"], "cannot read absent.py"),
        (["exec", "--timeout", "0", "1"], "positive number"),
        (["run"], "give a task"),
        (["run", "-c"], "no sessions"),
        (["vars", "-s", "absent"], "no session 'absent'"),
        (["rewind", "1"], "name the session"),
        (["rm"], "name the sessions"),
    ],
)
def test_a_usage_error_exits_2_with_its_cause(arguments, words):
    done = cli(*arguments)
    assert done.returncode == 2
    assert words in done.stderr
    assert "Traceback" not in done.stderr


@pytest.fixture
def story(session):
    run(session, "a = [1]; b = 'text'", "a.append(2); c = 3", "len(a)", "del b")
    session.close()


def test_log_lists_what_each_cell_bound_changed_and_removed(story):
    assert [(r["bound"], r["changed"], r["removed"]) for r in as_json("log")] == [
        (["a", "b"], [], []),
        (["c"], ["a"], []),
        ([], [], []),
        ([], [], ["b"]),
    ]
    assert cli("log").stdout.splitlines()[2].endswith("+c ~a")
    assert cli("log", 3).stdout.split()[::2] == ["len(a)", "2"]


def test_vars_and_diff_read_any_cells_summaries(story):
    assert [(v["name"], v["preview"]) for v in as_json("vars", "--at", 1)] == [
        *(("a", "[1]"), ("b", "'text'"))
    ]
    lines = cli("diff", 1, 4).stdout.splitlines()
    assert [line[:3] for line in lines] == ["+ c", "~ a", "   ", "- b"]
    assert lines[2] == "    a[1]: nothing → 2"
    assert "[1] (list" in lines[1]
    assert "→ [1, 2] (list" in lines[1]
    assert "the last is 4" in cli("diff", 1, 9).stderr


def test_fork_and_rewind_say_that_files_stay(story):
    for arguments in (["fork", "copy", "--at", 1], ["rewind", 2]):
        assert "Files" in cli(*arguments, "-s", "test").stderr
    assert cli("exec", "-s", "copy", "a, b").stdout == "([1], 'text')\n"
    assert cli("exec", "-s", "test", "a, b").stdout == "([1, 2], 'text')\n"
    assert "(from cell 2)" in cli("log", "-s", "test").stdout


def test_looking_unpickles_nothing_and_starts_no_kernel(session):
    run(session, "import os\nclass Trap:\n    def __reduce__(self): return os.mkdir, ('sprung',)")
    run(session, "trap = Trap()")
    session.close()
    watch = (
        "import sys; from rlm.hosts.cli import main\n"
        "sys.addaudithook(lambda e, a: e in ('subprocess.Popen', 'pickle.find_class') and 1 / 0)\n"
        "main()"
    )
    for arguments in (["sessions"], ["log"], ["vars"], ["diff", "0", "2"], ["verify"]):
        subprocess.run([sys.executable, "-c", watch, *arguments], check=True, capture_output=True)
    assert not Path("sprung").exists()


def shell(line):
    command = shlex.join(RLM).join(line.split("RLM"))
    return subprocess.run(command, shell=True, capture_output=True, text=True, timeout=100)


def test_a_reader_that_leaves_stops_the_cell_quietly():
    done = shell("RLM exec 'while True: print(1)' | head -1")
    assert (done.stdout, done.stderr) == ("1\n", "")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("command", ["exec 'print(1)'", "exec 1", "sessions --json"])
def test_output_that_cannot_be_written_is_one_message_and_a_failure(command):
    done = shell(f"RLM {command} >/dev/full")
    assert (done.returncode, done.stderr) == (1, "rlm: [Errno 28] No space left on device\n")


def test_sigterm_stops_a_scripts_background_job_whose_streams_are_closed():
    code = "open('started', 'w')\nwhile True: pass"
    wait = "until [ -e started ]; do sleep 0.05; done"
    done = shell(f'RLM exec "{code}" <&- >&- & {wait}; kill $!; wait $!')
    assert (done.returncode, done.stderr) == (130, "")


def test_setup_jupyter_installs_and_removes_the_kernelspec(project, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(project))
    for flags, installed in ((["--dry-run"], False), ([], True), (["--remove"], False)):
        assert cli("setup", "jupyter", *flags).returncode == 0
        assert (project / "kernels/rlm/kernel.json").exists() == installed


def test_a_working_directory_that_is_gone_is_named(project):
    (project / "gone").mkdir()
    done = cli("sessions", cwd="gone", preexec_fn=(project / "gone").rmdir)
    assert done.returncode == 1 and "working directory has been deleted" in done.stderr
