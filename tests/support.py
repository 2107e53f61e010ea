"""What many tests need."""

import os
import re
import shutil
import subprocess
import sys
import time

import psutil
import pytest

PROVIDER_VARIABLE = re.compile(
    r"(ANTHROPIC|OPENAI|AZURE_OPENAI|GOOGLE|GEMINI|OPENROUTER|OLLAMA|RLM)_|.*_API_KEY$"
)
RLM = [sys.executable, "-P", "-m", "rlm"]


def require(program):
    if not shutil.which(program):
        needed = os.environ.get("REQUIRE_TOOLS") and (program != "bwrap" or sys.platform == "linux")
        (pytest.fail if needed else pytest.skip)(f"{program} is not on PATH; .ci/run installs it")


def run(session, *cells):
    """Run cells that must succeed, and return the last one's result."""
    for code in cells:
        result = session.execute(code)
        assert result.status == "ok", result.text
    return result.result


def cli(*arguments, input=None, **options):
    stdin = {"stdin": subprocess.DEVNULL} if input is None else {"input": input}
    command = [*RLM, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **stdin, **options)


def start_cli(*arguments, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*RLM, *map(str, arguments)], text=True, **pipes | options)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} is still false after {seconds} s"
        time.sleep(0.01)
    return value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def bytes_under(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def tree_of(session):
    """What lies behind a `Session` or an `AsyncSession`."""
    return getattr(session, "_session", session)._opened
