"""`rlm mcp`, through the official SDK's client."""

import base64
import contextlib
import json
import os
import signal
from subprocess import PIPE, Popen

import anyio
import pytest
from mcp import Client, StdioServerParameters

from tests.support import RLM, cli, is_gone, wait_until

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def connect(*flags, **options):
    arguments = [*RLM[1:], "mcp", *flags]
    command = StdioServerParameters(command=RLM[0], args=arguments, env=dict(os.environ))
    return Client(command, **options)


async def execute(client, code, **options):
    result = await client.call_tool("execute", {"code": code}, **options)
    assert not result.is_error, result.content
    return result.content[0].text


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_variables_outlive_the_server(project, mode):
    async with connect("-s", "work", mode=mode) as client:
        assert [tool.name for tool in (await client.list_tools()).tools] == ["execute"]
        assert "llm_query(" in client.instructions and "tools.read(" in client.instructions
        assert "goal.{" in client.instructions and len(client.instructions) <= 4096
        assert not (project / ".rlm").exists()
        assert await execute(client, "x = ['é']; import os; _ = os.system('echo raw')") == "raw"
    async with connect("-s", "work", mode=mode) as client:
        assert "['é']" in await execute(client, "x")
    assert "['é']" in cli("exec", "-s", "work", "x").stdout


async def test_progress_streams_and_cancelling_costs_only_the_cell():
    heard = []

    async def on_progress(progress, total, message):
        heard.append((progress, message))
        # It also reports while the cell is silent.
        if message is None and any(said for _, said in heard):
            scope.cancel()

    async with connect() as client:
        await execute(client, "kept = 7")
        with anyio.CancelScope() as scope:
            code = "import time; print('begun'); time.sleep(600)"
            await execute(client, code, progress_callback=on_progress)
        assert await execute(client, "kept") == "7"
    assert "".join(said or "" for _, said in heard) == "begun\n"
    assert [count for count, _ in heard] == list(range(1, len(heard) + 1))
    assert "cancelled" in cli("log", "-s", "mcp").stdout


async def test_figures_errors_and_queries_arrive(server):
    server.script = ["Paris"]
    async with connect(*server.flags()) as client:
        code = "import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()"
        image = (await client.call_tool("execute", {"code": code})).content[1]
        assert image.mime_type == "image/png"
        assert base64.b64decode(image.data).startswith(b"\x89PNG")
        assert await execute(client, "llm_query('Capital of France?')") == "'Paris'"
        for name, arguments, cause in [
            ("execute", {"code": "1 / 0"}, "ZeroDivisionError"),
            ("execute", {}, "has no code"),
            ("execute", {"code": "1", "timeout": -1}, "positive number"),
            ("bash", {"code": "1"}, "no tool 'bash'"),
        ]:
            result = await client.call_tool(name, arguments)
            assert result.is_error and cause in result.content[0].text


async def test_a_session_in_use_is_named_and_tried_again(open_session):
    holder = open_session("mcp")
    async with connect() as client:
        refused = await client.call_tool("execute", {"code": "1"})
        assert refused.is_error and "in use by process" in refused.content[0].text
        holder.close()
        assert await execute(client, "1") == "1"


async def test_sigterm_saves_and_ends_the_server(project):
    async with connect() as client:
        await execute(client, "x = 5")
        pid = int((project / ".rlm/sessions/mcp/lock").read_text().split()[1])
        os.kill(pid, signal.SIGTERM)
        wait_until(lambda: is_gone(pid))
    assert cli("exec", "-s", "mcp", "x").stdout.strip() == "5"


@contextlib.contextmanager
def greeted(*words):
    """A server with no client library, so that the test decides how it ends."""
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}}
    hello["clientInfo"] = {"name": "test", "version": "1"}
    request = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}
    with Popen([*RLM, *words], stdin=PIPE, stdout=PIPE, stderr=PIPE, bufsize=0) as process:
        process.stdin.write(json.dumps(request).encode() + b"\n")
        assert "result" in json.loads(process.stdout.readline())
        yield process


def test_sigint_ends_the_graphs_server_while_stdin_is_open():
    with greeted("esr", "mcp") as process:
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == -signal.SIGINT


def test_a_client_that_dies_before_the_answer_leaves_no_traceback():
    with greeted("mcp") as process:
        process.stdout.close()
        process.stdin.write(b'{"jsonrpc": "2.0", "id": 2}\n')
        process.stdin.close()
        assert b"Traceback" not in process.stderr.read() and process.wait() == 0


def test_a_bad_name_is_refused_at_the_start():
    done = cli("mcp", "-s", "../up")
    assert (done.returncode, done.stdout) == (2, "") and "not a session name" in done.stderr
