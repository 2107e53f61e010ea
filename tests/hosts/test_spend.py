"""What was spent is said, and nothing is spent in vain."""

import re
from pathlib import Path

from tests.goal.harness import commit, git
from tests.model_server import Reply, cell
from tests.support import cli, run


def test_a_run_ends_with_its_tokens_cost_and_time_even_if_it_fails(server):
    server.script = [cell("1"), Reply("no such key", status=401)]
    done = cli("run", *server.flags("anthropic"), "Go.")
    assert re.search(rf"^\[{server.tokens:,} tokens, \$0\.\d+, [\d.]+ m?s\]$", done.stderr, re.M)

    before, server.script = server.tokens, ["Done."]
    done = cli("run", "-c", *server.flags("anthropic"))
    assert done.stdout == "Done.\n"
    assert done.stderr.splitlines()[-1].startswith(f"[{server.tokens - before:,} tokens, $")


def test_a_cell_says_what_its_queries_and_children_cost(open_session, server):
    server.respond = lambda request: "ok"
    session = open_session(**server.options("anthropic"))
    result = session.execute("llm_query_batched(['a', 'b']); rlm_query('c')")
    assert f"Spent on 3 model calls: {server.tokens:,} tokens, $" in result.text
    assert session.execute("1").notices == []


def test_the_observer_is_not_called_far_from_its_threshold(open_session, server):
    server.script = [*[cell(f"print({n}, 'row ' * 2500)") for n in range(4)], "Done."]
    with open_session(**server.options()) as session:
        session.ask("Go.")
    assert len(server.requests) == 5


def test_a_goal_stops_before_it_spends_if_a_check_cannot_start(open_session, server, project):
    git("init", "-q", "-b", "main")
    commit(project, {".gitignore": "env\n"})
    (program := Path("env/bin/check")).parent.mkdir(parents=True)
    program.write_text("#!/bin/sh\n")
    program.chmod(0o755)
    session = open_session(**server.options())
    run(session, "ended = goal.set('It works', checks=['env/bin/check'], wait=True)")
    assert run(session, "ended.state") == "'halted'" and not server.requests
    assert "has no env/bin/check" in run(session, "ended.reason")
