"""A stand-in for a model: a loopback server that plays every role from `script.toml`."""

import contextlib
import json
import re
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

SCRIPT = tomllib.loads(Path(__file__).with_name("script.toml").read_text(encoding="utf-8"))
TASKS = {task["id"]: task for task in SCRIPT["tasks"]}
INIT = "textkit/__init__.py"
KEEP_BOTH_SIDES = f"sh(\"grep -vE '^(<<<|===|>>>)' {INIT} > both && mv both {INIT}\")"
NAME_THE_FORMULA = "tools.edit('textkit/ease.py', '    return', '    # Flesch, 1948\\n    return')"


def plan() -> dict:
    tasks = [
        {
            "id": task["id"],
            "title": task["title"],
            "scope": f"{task['title']}, in textkit.",
            "acceptance": [{"text": "It gives the right answer", "command": task["command"]}],
            "blast_radius": list(task["attempts"][0]),
            "depends_on": task.get("depends_on", []),
        }
        for task in TASKS.values()
    ]
    return {"tasks": tasks, "checks": SCRIPT["checks"]}


def play(prompt: str) -> tuple[str, dict]:
    """The cell that a role runs, if any, and then its answer."""
    role = re.match(r"You are (?:the|a) ([\w ]+?)(?: of one task)?\.", prompt)[1]
    task = TASKS.get("".join(re.findall(r"### (t\d)", prompt)[:1]))
    if role == "worker":
        again = "## Mend these" in prompt
        code = [f"tools.write({p!r}, {text!r})" for p, text in task["attempts"][again].items()]
        if "exports" in task and not again:
            code.append(f"with open({INIT!r}, 'a') as init: print({task['exports']!r}, file=init)")
        return "\n".join(code), {"summary": "Done."}
    if (
        role == "reviewer"
    ):  # It approves even the faulty attempt, and a failing command overrules it.
        finding = {"severity": "minor", "path": "textkit/ease.py", "text": "Name the formula."}
        return "", {"verdict": "approve", "findings": [finding] if task["id"] == "t3" else []}
    return {
        "planner": ("", plan()),
        "merger": (KEEP_BOTH_SIDES, {"resolved": True}),
        "refactorer": (NAME_THE_FORMULA, {"resolved": ["d1"]}),
        "goal reviewer": ("", {"achieved": True, "tests_weakened": False}),
    }[role]


class ScriptedModel(ThreadingHTTPServer):
    """It stalls on its first request about `t3` until `go_on` is set."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.stalled, self.go_on = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        _system, task, *later = json.loads(body)["messages"]
        prompt = task["content"]
        if "### t3" in prompt:
            self.server.stalled.set()
            self.server.go_on.wait()
        code, answer = play(prompt)
        delta, finish = {"content": json.dumps(answer)}, "stop"
        if code and not later:
            function = {"name": "execute", "arguments": json.dumps({"code": code})}
            call = {"index": 0, "id": "call", "type": "function", "function": function}
            delta, finish = {"tool_calls": [call]}, "tool_calls"
        usage = {"prompt_tokens": len(body) // 4, "completion_tokens": len(str(delta)) // 4}
        chunk = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "scripted"}
        chunk["choices"] = [{"index": 0, "delta": delta, "finish_reason": finish}]
        chunk["usage"] = usage | {"total_tokens": sum(usage.values())}
        with contextlib.suppress(ConnectionError):  # The engine was killed.
            self.send_response(200)
            self.send_header("content-type", "text/event-stream")
            self.end_headers()
            self.wfile.write(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode())

    def log_message(self, *arguments: object) -> None:
        pass
