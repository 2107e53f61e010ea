"""`rlm esr mcp`, through the official SDK's client."""

import json
import os

import pytest
from mcp import Client, StdioServerParameters

from rlm_esr import Graph
from tests.esr.support import ORACLE, check_against_oracle, exported
from tests.support import RLM


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.anyio
async def test_it_has_pi_esrs_twenty_tools_and_the_recorded_cases_hold(project):
    async def outcome(tool, **arguments):
        spelt = {{"source": "from", "target": "to"}.get(k, k): v for k, v in arguments.items()}
        result = await client.call_tool(f"esr_{tool}", spelt)
        text = result.content[0].text
        if result.is_error:
            return text.split(": ")[1], None
        return None, json.loads(text) if text.startswith(("{", "[{", "[]")) else text

    command = StdioServerParameters(
        command=RLM[0], args=[*RLM[1:], "esr", "mcp"], env=dict(os.environ)
    )
    async with Client(command) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert len(tools) == 20 and all(tool.description for tool in tools.values())
        assert tools["esr_link_relation"].input_schema["required"] == ["from", "to", "type"]
        assert tools["esr_get_context"].annotations.read_only_hint
        assert tools["esr_mem_store"].annotations.destructive_hint is False
        assert tools["esr_remove_entity"].annotations.destructive_hint
        assert not (project / ".rlm").exists()
        with Graph(".rlm/esr.db") as graph:
            for case in ORACLE:
                if "policy" in case or case["name"].startswith("transition"):
                    continue
                graph.clear()
                outcomes = [await outcome(step["op"], **step["args"]) for step in case["steps"]]
                check_against_oracle(case, outcomes, exported(graph))
        assert (await outcome("expand_with_pack", goal="Fix it"))[1]["gaps"] == [
            "typecheck",
            "tests",
        ]
        await outcome("mem_store", entity_id="task-main", content="why", tags=None)
        await outcome("mem_journal", action="record", entity_id="task-main", transition="a → b")
        assert 'note "why"\ntask-main went "a → b"' in (await outcome("get_context"))[1]
        assert (await outcome("mem_recall", query="WHY"))[1][0]["session_id"] == "mcp"
        assert (await outcome("list_tasks", include_ready="no"))[0] == "invalid_value"
        assert (await outcome("evaluate", entity_id="t"))[0] == "invalid_value"
