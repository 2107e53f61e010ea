"""Input past a stated limit is refused before any work is done."""

import os
import subprocess
from pathlib import Path

import pytest

import rlm
from rlm.agent import context
from rlm_subagents import frames
from tests.model_server import cell
from tests.support import RLM, cli, run


def test_cells_prompts_batches_and_payloads(open_session, server):
    session = open_session(**server.options(), functions={"echo": lambda data: data})
    with pytest.raises(rlm.UsageError, match="at most 16,777,216 characters"):
        session.execute("#" * (17 << 20))
    with pytest.raises(rlm.UsageError, match="over 100,000,000 characters"):
        session.ask("x" * 100_000_001)
    run(session, "import itertools")
    for code, cause in (
        ("llm_query_batched(itertools.repeat('x'))", "at most 1,000,000 prompts"),
        ("rlm_query_batched(itertools.repeat('x'))", "at most 20,000 prompts"),
        ("llm_query('x' * 100_000_001)", "over 100,000,000 characters"),
        ("rlm.run('x' * 100_000_001)", "over 100,000,000 characters"),
        ("echo(bytes(1025 << 20))", "limit: 1 GiB"),
    ):
        assert cause in session.execute(code).error.message
    assert not server.requests and not session.children()


def test_children_at_work(open_session, server, monkeypatch):
    monkeypatch.setattr(frames, "MAX_ACTIVE", 2)
    server.respond = lambda request: cell("__import__('time').sleep(60)")
    session = open_session(**server.options(), concurrency=1)
    first, _ = session.run("one"), session.run("two")
    with pytest.raises(rlm.UsageError, match="at most 2 children"):
        session.run("three")
    first.cancel()
    session.wait([first])
    assert session.run("three").status in frames.ACTIVE


def test_context(project):
    with (project / "huge.txt").open("wb") as file:
        file.truncate((1 << 30) + 1)
    done = cli("exec", "--context", "huge.txt", "1")
    assert done.returncode == 2 and "1 GiB" in done.stderr


def test_a_cell_from_a_file_or_a_pipe_is_not_read_to_its_end(project):
    with open("/dev/zero") as endless:
        piped = subprocess.run([*RLM, "exec", "-"], stdin=endless, capture_output=True, text=True)
    for done in (piped, cli("exec", "-f", "/dev/zero")):
        assert done.returncode == 2 and "at most 16,777,216 characters" in done.stderr
    assert not list(project.iterdir())


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (os.mkfifo, "plain file"),
        (lambda path: path.write_text("#" * (2 << 20)), "at most 1 MiB"),
        (lambda path: path.write_text("model = " + "[" * 5000), "cannot read"),
    ],
)
def test_a_config(project, make, cause):
    (project / ".rlm").mkdir()
    make(project / ".rlm" / "config.toml")
    with pytest.raises(rlm.UsageError, match=cause):
        rlm.Session.open()


def test_context_that_has_no_size_until_it_is_read(monkeypatch):
    monkeypatch.setattr(context, "MAX_BYTES", 4)
    reader, writer = os.pipe()
    with open(reader), open(writer, "w") as pipe:
        pipe.write("12345")
        pipe.flush()
        with pytest.raises(rlm.UsageError, match="over 1 GiB"):
            context.read([Path(f"/dev/fd/{reader}")])
