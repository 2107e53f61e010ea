"""Gives each of `tasks` to `rlm run` on a real model, and counts those that it solves.

With no --base-url, it first builds and serves SmolLM3-3B. See docs/testing.md.
"""

import argparse
import contextlib
import http.client
import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.tasks import TASKS
from tests.support import PROVIDER_VARIABLE, RLM

SERVE = Path(__file__).parents[1] / "tests" / "real_model" / "serve.py"
# A small model can go round in circles, and its code really runs.
LIMITS = {"RLM_MAX_STEPS": "12", "RLM_MAX_TIME": "900", "RLM_SANDBOX": "1"}


@contextlib.contextmanager
def served():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([sys.executable, SERVE, "--port", str(port)]) as server:
        try:
            while not is_ready(port):
                if server.poll() is not None:
                    sys.exit("the model's server did not start")
                time.sleep(1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


def is_ready(port):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as asked:
        try:
            asked.request("GET", "/health")
            return asked.getresponse().status == 200
        except OSError:
            return False


def attempt(name, top, model, base_url, seed):
    """Whether it was solved, with how many cells and tokens."""
    folder = top / name
    folder.mkdir(parents=True)
    task = TASKS[name](folder, random.Random(seed))
    kept = {key: value for key, value in os.environ.items() if not PROVIDER_VARIABLE.match(key)}
    environment = kept | LIMITS | {"RLM_CONFIG_DIR": str(top / "config")}

    def rlm(*arguments):
        pipes = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        return subprocess.run([*RLM, *arguments], cwd=folder, env=environment, **pipes)

    context = ["--context", task.context] if task.context else []
    run = rlm("run", "--json", "--model", model, "--base-url", base_url, *context, task.words)
    events = [json.loads(line) for line in run.stdout.splitlines()]
    (top / f"{name}.jsonl").write_text(run.stdout)
    solved = run.returncode == 0 and task.is_answered_by(events[-1]["text"])
    if solved and task.check:
        solved = rlm("exec", "-s", "check", task.check).returncode == 0
    spent = re.search(r"^\[([\d,]+) tokens, ", run.stderr, re.M)
    if spent is None:
        sys.exit(run.stderr)
    cells = sum(event["type"] == "cell" for event in events)
    return solved, cells, int(spent[1].replace(",", ""))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--model", default="openai/smollm3")
    parser.add_argument("--base-url")
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    top, rows = Path(tempfile.mkdtemp(prefix="rlm-tasks-")), []
    print(f"The sessions and their events are kept in {top}", flush=True)
    with contextlib.nullcontext(given.base_url) if given.base_url else served() as base_url:
        for name in given.names or TASKS:
            began = time.monotonic()
            rows.append(row := attempt(name, top, given.model, base_url, given.seed))
            verdict, took = "solved" if row[0] else "missed", time.monotonic() - began
            figures = f"{row[1]:3} cells {row[2]:7,} tokens {took:5.0f} s"
            print(f"{name:16} {verdict} {figures}", flush=True)
    solved, _, tokens = map(sum, zip(*rows, strict=True))
    print(f"{solved} of {len(rows)} solved, with {tokens:,} tokens")


if __name__ == "__main__":
    main()
