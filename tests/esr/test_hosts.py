"""The command line, the terminal, pi and MCP."""

import json
import os
import shutil
import tomllib

import pytest
from mcp import Client, StdioServerParameters

from rlm.hosts import esr_views
from rlm.hosts.setup import set_up
from rlm_esr import Graph
from rlm_namespace.errors import UsageError
from tests import pi
from tests.esr.support import ORACLE, SAMPLE, check_against_oracle, exported, printed
from tests.esr.test_notes import pi_memory
from tests.hosts.jupyter.conftest import jupyter_home, notebook  # noqa: F401
from tests.support import RLM, cli


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def sample():
    with Graph(".rlm/esr.db") as graph:
        graph.import_state(SAMPLE)
        graph.memory.store("dedupe", "Hash the whole row")
        yield graph


def test_the_command_line_imports_shows_exports_and_clears(project):
    assert printed("esr") == "The graph is empty.\n"
    (project / "bad.json").write_text("[]")
    done = cli("esr", "import", "bad.json")
    assert done.returncode == 1 and done.stderr.startswith("rlm: bad.json: the file should be")
    assert not (project / ".rlm").exists()

    (file := project / ".pi-esr-memory/esr-state.json").parent.mkdir()
    shutil.copy(SAMPLE, file)
    assert "entities: 14" in printed("esr", "import", file)
    assert json.loads(printed("esr", "export")) == json.loads(SAMPLE.read_text())
    assert "└─ ● tests/test_parse.py" in printed("esr", "show")
    assert printed("esr", "show", "--format", "mermaid").count("-->") == 13
    assert len(json.loads(printed("esr", "show", "ci", "--json"))["entities"]) == 2
    with pytest.raises(UsageError, match="pass --yes"):
        printed("esr", "clear")
    printed("esr", "clear", "-y")
    assert printed("esr") == "The graph is empty.\n"


def test_the_commands_of_entity_memory():
    with pi_memory("memory.db"):
        assert printed("memory", "import-notes", "memory.db") == "Imported notes: 3, journal: 1.\n"
    printed("memory", "store", "t", "red \x1b[31m", "--tag", "x")
    assert printed("memory", "recall", "-q", "RED").endswith("x session:cli\n  red \\x1b[31m\n")
    assert len(json.loads(printed("memory", "timeline", "t", "--json"))) == 4
    assert "2025-03-01 09:00 UTC  t       draft → active" in printed("memory", "journal")


def test_the_terminal_shows_open_tasks_and_asks_before_clearing(sample, start):
    terminal = start(columns=100)
    terminal.sees("3 open tasks")
    sample.update_state("dedupe", "stable")
    terminal.sees("2 open tasks")
    for line, shown in {
        "/esr": "✗ fx-rates",
        "/esr-mem": "Notes: 3",
        "/esr-mem HASH": "whole row",
    }.items():
        terminal.enter(line)
        terminal.sees(shown)
    terminal.enter("/esr-clear")
    terminal.sees("Empty the project's graph")
    assert sample.list_tasks()
    terminal.enter("y")
    terminal.sees("The graph is empty.")
    assert sample.list_tasks() == []


def test_a_tree_folds_to_the_width_and_loses_no_word(sample):
    folded = esr_views.folded(tree := sample.show().tree(), 60)
    assert max(map(len, folded.splitlines())) <= 60 and "\n│ the ledger" in folded
    assert folded.replace("│", "").split() == tree.replace("│", "").split()


def test_the_graph_draws_itself_in_a_notebook(sample, notebook):  # noqa: F811
    picture = dict(notebook.run("esr")[1])["execute_result"]["data"]["image/svg+xml"]
    assert picture.count("<title>") == 14 and ">parse-csv<" in picture


def test_pi_expands_briefs_and_has_the_commands(agent_folder, server, project):
    (project / ".rlm").mkdir()
    (project / ".rlm/config.toml").write_text("[esr]\nauto_expand = true")
    with pi.rpc() as rpc:
        rpc.run(server, "len('fix a bug')")
        assert "task-main Task draft" in server.requests[0].last
        rpc.run(server, "len('fix another')")
        assert str(server.requests[-1].messages[1:]).count("[ESR_CONTEXT]") == 1
        assert "Entities: 3." in rpc.command("/esr")


@pytest.mark.anyio
async def test_mcp_has_pi_esrs_twenty_tools_and_the_recorded_cases_hold(project):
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


@pytest.mark.parametrize(
    ("host", "file", "section"),
    [
        ("claude", ".mcp.json", "mcpServers"),
        ("codex", ".codex/config.toml", "mcp_servers"),
        ("opencode", "opencode.json", "mcp"),
    ],
)
def test_setup_adds_and_removes_either_server_and_leaves_the_other(project, host, file, section):
    def servers(*, esr, remove=False):
        set_up(host, everywhere=False, dry_run=False, remove=remove, esr=esr)
        return (tomllib if host == "codex" else json).loads((project / file).read_text())[section]

    servers(esr=False)
    both = servers(esr=True)
    assert "'rlm', 'esr', 'mcp'" in str(both["rlm-esr"]) and servers(esr=True) == both
    assert servers(esr=False, remove=True) == {"rlm-esr": both["rlm-esr"]}
    servers(esr=False)
    assert servers(esr=True, remove=True) == {"rlm": both["rlm"]}
