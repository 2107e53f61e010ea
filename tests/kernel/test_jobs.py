"""Long commands."""

import sys

import pytest

from tests.support import cli, is_gone, run, start_cli, wait_until


def test_a_server_is_started_tried_and_stopped(session):
    command = [sys.executable, "-m", "http.server", "--bind", "127.0.0.1", "0"]
    run(session, f"import re, urllib.request\njob = sh.start({command!r})")
    run(session, "job.wait(until=r'port \\d+', timeout=30)")
    fetch = "urllib.request.urlopen(re.search(r'http://[\\d.:]+', job.output())[0]).status"
    assert run(session, f"{fetch}, job.returncode") == "(200, None)"
    assert "running" in run(session, "job.wait(until='GET / HTTP')")
    stopped = session.execute("job.stop().returncode")
    assert (stopped.result, stopped.notices) == ("-15", [])
    assert is_gone(int(run(session, "job.pid")))


def test_the_model_is_told_once_when_a_job_ends(session, project):
    run(session, "job = sh.start('until [ -e go ]; do sleep 0.01; done; echo é; exit 3')")
    assert run(session, "job.wait(timeout=0.05).returncode is None") == "True"
    (project / "go").touch()
    (notice,) = wait_until(lambda: session.execute("1").notices)
    assert notice.startswith("The job `until") and "exit code 3" in notice
    assert session.execute("job.wait().returncode, job.output()").text == "(3, 'é\\n')"


def test_waiting_for_what_never_comes_is_an_error_that_shows_the_output(session):
    ended = session.execute("sh.start('echo port in use; exit 1').wait(until='[ready]')").error
    assert ended.type == "RuntimeError" and "exit code 1\nport in use" in ended.message
    late = session.execute("sh.start('sleep 60').wait(until='ready', timeout=0.1)").error
    assert late.type == "TimeoutError"


def test_a_job_that_ignores_being_asked_is_killed(session):
    run(session, "job = sh.start('trap \"\" TERM; echo up; sleep 60').wait(until='up')")
    assert run(session, "job.stop().returncode") == "-9"


def test_a_job_ends_with_its_session_and_both_are_told(session, resume):
    pid = run(session, "job = sh.start('echo up; sleep 60').wait(until='up'); job.pid")
    with pytest.warns(UserWarning, match="The job `echo up; sleep 60` was stopped"):
        session = resume(session)
    result = session.execute("job.returncode, job.output()")
    assert result.result == "(-9, 'up\\n')" and "Lost in the restart: job" in result.text
    assert is_gone(int(pid))
    assert "[The job `sleep 61` was stopped" in cli("exec", "j = sh.start('sleep 61')").stderr


def test_a_crash_names_the_jobs_that_it_took(session):
    run(session, "sh.start('sleep 60')")
    session.execute("import os; os._exit(1)")
    assert "The job `sleep 60` was stopped with its kernel." in session.execute("1").notices


def test_a_command_returns_when_its_shell_does(session, project):
    late = "(until [ -e go ]; do sleep 0.01; done; echo late; touch survived) & echo early"
    assert run(session, f"sh({late!r})") == "early"
    (project / "go").touch()
    wait_until((project / "survived").exists)
    wait_until(lambda: "late" in session.execute("1").text)


def test_a_cell_that_times_out_in_a_command_shows_what_that_printed():
    done = cli("exec", "--timeout", "1", 'sh("echo started; sleep 30")')
    assert done.stdout == "started\n" and "timed out" in done.stderr


def test_what_a_cell_printed_outlives_a_killed_host():
    with start_cli("exec", "import time; print('so far', end=''); time.sleep(60)") as host:
        assert host.stdout.read(6) == "so far"
        host.kill()
    assert cli("exec", "print(repr(rlm.output(1)))").stdout == "'so far'\n"
