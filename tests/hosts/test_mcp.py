"""`rlm mcp`, through the official SDK's client."""

import base64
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


async def test_variables_outlive_the_server_in_either_version_of_the_protocol(project):
    async with connect("-s", "work", mode="legacy") as client:
        await check_what_it_offers(client)
        assert not (project / ".rlm").exists()
        assert await execute(client, "x = ['é']; import os; _ = os.system('echo raw')") == "raw"
    async with connect("-s", "work", mode="auto") as client:
        await check_what_it_offers(client)
        said = await execute(client, "x.append('ü'); _ = os.system('echo raw')")
        assert "raw" in said.splitlines()
    assert "['é', 'ü']" in cli("exec", "-s", "work", "x").stdout


async def check_what_it_offers(client):
    assert [tool.name for tool in (await client.list_tools()).tools] == ["execute"]
    assert all(name in client.instructions for name in ("llm_query(", "tools.read(", "\ngoal: "))
    assert len(client.instructions) <= 4096  # Claude Code cuts off the rest.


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
        said = await execute(client, "llm_query('Capital of France?')")
        assert said.startswith("'Paris'\n[Spent on 1 model call")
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


def bare(*words):
    """A server with no client library, so that the test decides how it ends."""
    return Popen([*RLM, *words], stdin=PIPE, stdout=PIPE, stderr=PIPE, bufsize=0)


def greet(process):
    client = {"name": "test", "version": "1"}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
    request = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}
    process.stdin.write(json.dumps(request).encode() + b"\n")


def test_sigint_ends_the_graphs_server_while_stdin_is_open():
    with bare("esr", "mcp") as process:
        greet(process)
        assert "result" in json.loads(process.stdout.readline())
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == -signal.SIGINT


def test_a_client_that_dies_before_the_answer_leaves_no_traceback():
    with bare("mcp") as process:
        process.stdout.close()
        greet(process)
        process.stdin.close()
        assert process.stderr.read() == b"" and process.wait() == 0


def test_a_bad_name_is_refused_at_the_start():
    done = cli("mcp", "-s", "../up")
    assert (done.returncode, done.stdout) == (2, "") and "not a session name" in done.stderr
