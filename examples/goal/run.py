"""A goal of five tasks in three waves, with a rework, a merge conflict and a killed engine.

The model is SCRIPTED, so this needs no key and says nothing of how well a model would do. The
command line, the kernels, git and the checks are real.

uv run examples/goal/run.py [FOLDER]    # A folder that is named is kept.
"""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from model import ScriptedModel

GOAL = "`python3 -m textkit FILE` prints its reading ease and its longest sentence"
GIT = ("git", "-c", "user.name=example", "-c", "user.email=example@localhost")


def start(*words: str) -> subprocess.Popen:
    print(f"\n$ {shlex.join(words)}", flush=True)
    ours = {"rlm": [sys.executable, "-m", "rlm"], "python3": [sys.executable]}
    return subprocess.Popen([*ours.get(words[0], words[:1]), *words[1:]], stderr=subprocess.STDOUT)


def engine_pid() -> int:
    (log,) = Path(".rlm/goal-runs").glob("*/events.jsonl")
    events = map(json.loads, log.read_text().splitlines())
    return next(event["data"]["pid"] for event in events if event["type"] == "engine_started")


def main(folder: Path) -> int:
    shutil.copytree(Path(__file__).with_name("project"), folder)
    os.chdir(folder)
    os.environ.pop("RLM_STATE_DIR", None)
    for words in ("init -q -b main", "add .", "commit -q --no-gpg-sign -m Begin"):
        subprocess.run([*GIT, *words.split()], check=True)

    print("# The model is scripted. Everything else is real.")
    model = ScriptedModel()
    first = start("rlm", "goal", GOAL, "--model", "openai/scripted", "--base-url", model.url)
    while not model.stalled.wait(0.1):
        if first.poll() is not None:
            return 1
    os.kill(engine_pid(), signal.SIGKILL)
    print(f"# The engine was sent SIGKILL, and the command exited with {first.wait()}.")
    model.go_on.set()

    code = start("rlm", "goal", "resume").wait()
    for command in ("rlm stack", "git --no-pager log --format=%s", "python3 -m textkit sample.txt"):
        start(*command.split()).wait()
    return code


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(sys.argv[1] if sys.argv[1:] else f"{scratch}/textkit")))
