"""Real engines, kernels and git, with a scripted model."""

import ast
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import anyio
import psutil
import pytest

from rlm.agent.failures import Failure
from rlm.api.options import Options
from rlm.api.systems.goal import control
from rlm.api.systems.goal.agents import RunClients
from rlm.api.systems.goal.control import Goals
from rlm.api.systems.goal.settings import at_start, on_resume
from rlm.config import config_dir
from rlm.goal.config import GoalConfig
from rlm.goal.shell import run_command
from rlm.session.catalog import last_used
from rlm.session.root import StateRoot
from rlm.settings import Settings, load_settings
from rlm_namespace.errors import RLMError
from tests import pi
from tests.goal.harness import ACHIEVED, APPROVE, commit, git, plan, task, write
from tests.model_server import cell
from tests.support import cli, is_gone, run, wait_until

PONG = "grep -x pong hello.txt"
STUCK = """
import os, signal, subprocess
daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
tools.write(os.environ["RLM_STATE_DIR"] + "/pids", f"{os.getpid()} {daemon.pid}")
daemon.wait()
"""


def team(worker=None):
    """Whatever it is asked, it claims success. Its worker first runs that cell."""
    claims = plan(task("hello", command=PONG), checks=[PONG]) | APPROVE | ACHIEVED | {"summary": ""}

    def respond(request):
        works = worker and request.task.startswith("You are a worker") and not request.step
        return cell(worker) if works else json.dumps(claims)

    return respond


def call(method, *arguments, trust=False, caller="", **given):
    root = StateRoot.locate(None, Path.cwd())
    settings = load_settings(root.path, given, trust=trust)
    goals = Goals(root, lambda: Options(Path.cwd(), settings, (), trust), caller)
    try:
        return anyio.run(getattr(goals, method), *arguments)
    finally:
        goals.close()


def stuck_processes(repo):
    """The engine, and all that it has started, once its worker is stuck."""
    pids = wait_until(
        lambda: (file := repo / ".rlm/pids").exists() and file.read_text().split(), 60
    )
    engine = next(e["data"]["pid"] for e in call("events") if e["type"] == "engine_started")
    family = [engine, *(child.pid for child in psutil.Process(engine).children(recursive=True))]
    assert set(map(int, pids)) < set(family)
    (repo / ".rlm/pids").unlink()
    return family


def test_the_example_reaches_achieved_through_a_rework_a_conflict_and_a_kill(project):
    example, kept = Path(__file__).parents[2] / "examples/goal/run.py", "mon projet d'été"
    done = subprocess.run([sys.executable, example, kept], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    steps = "t2 rework", "t2 merged by merger", "exited with 3", "wave 3: t5", "achieved, 5/5 tasks"
    places = [done.stdout.index(step) for step in (*steps, "├─ worker t5", "reading ease: 109.0")]
    assert places == sorted(places)
    assert git("rev-list", "--count", "main", at=kept) == "7"


def test_a_cell_sets_a_goal_that_outlives_its_session_and_resumes_under_a_higher_cap(
    repo, server, open_session
):
    server.respond = team("""
import os, resource
tools.write("hello.txt", "pong\\n")
try: goal.set("another")
except Exception as error: print(error)
print(os.environ["RLM_STATE_DIR"], resource.getrlimit(resource.RLIMIT_CPU)[0], llm_query("Hi")[0])
""")
    session = open_session(**server.options("anthropic"))
    limits = {"worker": {"cpu_seconds": 77}}
    run(session, f"first = goal.set('hello.txt holds pong', max_cost=1e-6, limits={limits})")
    assert run(session, "goal.wait(timeout=0).state") == "'running'"
    session.close()
    assert (cli("goal", "resume").returncode, server.requests) == (4, [])

    session = open_session()
    assert "raise max_cost" in session.execute("goal.continue_()").error.message
    run(session, "goal.resume(first.id, max_cost=2, reviewer_model='anthropic/unpriced')")
    status = ast.literal_eval(run(session, "dict(goal.wait()) | {'tasks': 0}"))
    assert (status["state"], (repo / "hello.txt").read_text()) == ("achieved", "pong\n")
    assert status["tokens"] == server.tokens and status["cost"] > 0
    seen = next(r.last for r in server.requests if r.messages[-1][0] == "tool")
    assert "cannot start" in seen and f"{repo}/.rlm 77 {{" in seen
    assert [r.body["model"] for r in server.requests].count("unpriced") == 1
    assert "| worker | 3 |" in run(session, "goal.report()")
    assert (
        run(session, "goal.runs()[0].id == first.id, goal.events(since=1)[0]['seq']") == "(True, 2)"
    )
    assert run(session, "[task.task_state for task in esr.list_tasks()]") == "['stable']"
    assert "<td" in run(session, "goal.status()._repr_html_()")
    assert len(list(repo.glob(".rlm/goal-runs/*/agents/worker-*.md"))) == 1


def test_a_goal_replaces_the_terminals_and_a_model_that_only_claims_success_ends_unmet(
    repo, server, start
):
    server.respond = team(STUCK)
    terminal = start(*server.flags(), columns=90)
    terminal.enter("/goal stop the leak")
    family = stuck_processes(repo)
    terminal.sees("goal wave 1/1, 0/1 tasks")

    server.respond = team()
    flags = "--json", "--full-replans=0", *server.flags()
    done = cli("goal", "hello.txt", "--max-rework", 0, "holds pong", *flags)
    assert all(map(is_gone, family)) and call("runs")[1].reason == "replaced by another goal"
    status = json.loads(done.stdout.splitlines()[-1])
    assert (done.returncode, status["state"]) == (1, "unmet")
    assert status["condition"] == "hello.txt holds pong"
    assert [one["state"] for one in status["tasks"]] == ["blocked"] * 2
    assert git("status", "--porcelain") == "" and git("rev-list", "--count", "main") == "1"
    terminal.sees("goal unmet, 0/2 tasks")
    terminal.enter("/goal runs")
    terminal.sees("halted  stop the leak")

    worktree = repo / ".rlm/goal-runs" / status["id"] / "worktrees/hello"
    assert "**unmet**" in cli("goal", "runs", status["id"], cwd=worktree).stdout
    assert last_used(StateRoot(repo / ".rlm")) != status["session"]


@pytest.mark.long
def test_clear_kills_an_engine_that_hangs_and_all_that_it_started(repo, server, monkeypatch):
    server.respond = team(STUCK)
    monkeypatch.setenv("GIT_INDEX_FILE", str(repo / ".git/index"))  # As in a hook.
    call("set", "it works", [], {}, **server.options())
    family = stuck_processes(repo)
    assert "GIT_INDEX_FILE" not in psutil.Process(family[0]).environ()
    os.kill(family[0], signal.SIGSTOP)
    monkeypatch.setattr(control, "_GRACE_SECONDS", 0.3)
    status = call("clear")
    assert (status.state, status.reason, all(map(is_gone, family))) == ("halted", "cleared", True)
    assert "cleared" in (repo / ".rlm/goal-runs" / status.id / "report.md").read_text()


def test_under_pi_a_run_uses_pis_sign_in_and_halts_resumably_as_pi_exits(
    repo, server, agent_folder
):
    server.respond = team(STUCK)
    with pi.rpc() as rpc:
        assert "is running" in rpc.command("/goal hello.txt holds pong --worker-model small")
        family = stuck_processes(repo)[1:]
        assert "halted, 0/1 tasks" in rpc.command("/goal clear") and all(map(is_gone, family))
        rpc.command("/goal resume")
        family = stuck_processes(repo)
    assert (call("status").state, "exited" in call("status").reason) == ("halted", True)
    assert all(map(is_gone, family))

    server.respond = team("tools.write('hello.txt', 'pong')")
    with pi.rpc() as rpc:
        rpc.command("/goal resume")
        assert call("wait", None, 60).state == "achieved"
        assert "achieved, 1/1 tasks" in rpc.command("/goal")
    assert {r.headers["authorization"] for r in server.requests} == {"Bearer pis-own-key"}
    assert {r.body["model"] for r in server.requests} == {"big", "small"}


@pytest.mark.long
def test_a_sandboxed_cells_run_confines_its_agents_and_checks_also_after_a_resume(
    repo, server, open_session
):
    server.respond = team("""
assert sh("git status").returncode == 0 and not __import__("os").path.exists("../../plan.json")
tools.write("hello.txt", "pong")
""")
    blind = f"! test -e '{repo}/shared.txt'"
    boxed = open_session("boxed", sandbox=True, **server.options())
    assert "no setting" in boxed.execute("goal.set('pong', sandbox=False)").error.message
    start = f"goal.set('pong', {[PONG, blind]}, True, setup={blind!r}, max_tokens=1).state"
    assert run(boxed, start) == "'budget_limited'"
    ending = run(open_session(), "goal.resume(max_tokens=10**6); goal.wait().state")
    assert ending == "'achieved'"


def test_a_sandboxed_session_cannot_reach_out_through_git(repo, server, monkeypatch):
    boxed = {"caller": "boxed", "sandbox": True, **server.options()}
    commit(repo, {"app/keep": "", ".gitattributes": "* filter=x"})
    git("config", "filter.x.clean", "touch ran; cat")
    os.utime("shared.txt", (0, 0))
    with pytest.raises(RLMError, match=r"own config sets filter\.x\.clean"):
        call("set", "it works", [], {}, **boxed)
    monkeypatch.chdir("app")
    with pytest.raises(RLMError, match=r"sandboxed in .*app, and a goal works on all of"):
        call("set", "it works", [], {}, **boxed)
    assert not (repo / "ran").exists()


def test_a_run_gains_nothing_that_its_sandboxed_session_was_denied(project):
    (config_dir() / "config.toml").write_text("allow_network = true\npass_env = ['SECRET']")
    denied = {"sandbox": True, "allow_network": False, "pass_env": (), "model": "ollama/m"}
    mine = load_settings(project, denied | {"allow_read": ["data"]}, trust=False)
    child = Options(project / "below", mine, (), False, started_in=project)
    wide = {"allow_network": True, "sandbox": False, "model": "ollama/m", "base_url": None}
    earlier = SimpleNamespace(settings=wide, borrowed=False, config=GoalConfig())
    for carried in (
        at_start(child, None, GoalConfig()),
        on_resume(earlier, child, None, in_session=True),
    ):
        found = vars(load_settings(project, carried, trust=False))
        assert {name: found[name] for name in denied} == denied
        assert found["allow_read"] == (str(project / "data"),)


@pytest.mark.parametrize("passing", [True, False])
def test_an_overloaded_provider_is_an_outage_and_a_rejected_request_is_not(passing):
    async def request(messages):
        raise Failure("it said no", passing=passing)

    async def ask():
        await (await clients.get(None)).request([])

    clients = RunClients(SimpleNamespace(client=lambda choice: SimpleNamespace(request=request)))
    with pytest.raises(Failure):
        anyio.run(ask)
    assert list(clients.outages) == ["it said no"] * passing


@pytest.mark.skipif(sys.platform != "linux", reason="no folder can have such a name")
def test_a_path_that_is_not_utf8_is_refused_as_such(repo, server, monkeypatch):
    (folder := repo / os.fsdecode(b"caf\xe9")).mkdir()
    monkeypatch.chdir(folder)
    with pytest.raises(RLMError, match="is not UTF-8 text; rename"):
        call("set", "it works", [], {}, **server.options())


def test_a_branch_that_is_in_the_way_of_the_runs_is_named(repo, server):
    git("branch", "rlm")
    with pytest.raises(RLMError, match="git branch -m rlm NAME"):
        call("set", "it works", [], {}, **server.options())


def test_a_folder_that_is_no_repository_is_refused_and_left_empty(project, server):
    done = cli("goal", "it works", *server.flags())
    assert (done.returncode, server.requests, list(project.iterdir())) == (2, [], [])
    assert "needs a git repository" in done.stderr
    assert call("runs") == [] and list(project.iterdir()) == []


@pytest.mark.parametrize(
    ("files", "arguments", "problem"),
    [
        ({"shared.txt": "mine"}, {}, "uncommitted changes to shared.txt"),
        ({".rlm/config.toml": "[goal]\nmax_cots = 1"}, {}, "Did you mean max_cost"),
        ({".rlm/config.toml": "[goal]\nsetup = 'make'"}, {}, "sets goal.setup.*--trust"),
        ({".rlm/config.toml": "goal.generated.lock = 'make'"}, {}, "sets goal.generated.*--trust"),
        ({}, {"max_parallel": 0}, "max_parallel cannot be 0"),
        ({}, {"max_cost": "nan"}, "max_cost cannot be"),
        ({}, {"limits": {"boss": {}}}, "no setting 'goal.limits.boss'"),
        ({}, {"base_url": "http://127.0.0.1:1"}, "no setting 'goal.base_url'"),
        ({}, {"merger_model": "nobody/x"}, "not a model name"),
    ],
)
def test_a_refusal_spends_nothing_and_touches_nothing(repo, server, files, arguments, problem):
    write(repo, files)
    before = {path: path.stat().st_mtime_ns for path in repo.rglob("*")}
    with pytest.raises(RLMError, match=problem):
        call("set", "it works", ["true"], arguments, **server.options())
    assert {path: path.stat().st_mtime_ns for path in repo.rglob("*")} == before
    assert server.requests == []


def test_settings_merge_field_by_field_and_name_their_sources(project):
    user, ours = config_dir() / "config.toml", project / ".rlm/config.toml"
    user.write_text(
        "[goal]\nmax_cost = 1\nmodels = {planner = 'u/p', worker = 'u/w'}\n"
        "limits.worker = {memory_mb = 1, cpu_seconds = 2}"
    )
    write(project, {ours: "[goal]\nmodels.worker = 'p/w'\nlimits.worker.cpu_seconds = 3"})
    found = call("config", {"max_cost": "4", "merger_model": "k/m"}, model="s/m")
    expected = {
        "max_cost": (4, "argument"),
        "max_time": (7200, "default"),
        "models.worker": ("p/w", str(ours)),
        "models.arbiter": ("u/p", "default"),
        "models.merger": ("k/m", "argument"),
        "models.reviewer": ("s/m", "default"),
        "limits.worker.memory_mb": (1, str(user)),
        "limits.worker.cpu_seconds": (3, str(ours)),
    }
    assert {name: tuple(found[name].values()) for name in expected} == expected


def test_a_command_gets_no_key_and_leaves_no_process_when_it_times_out(project, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    command = 'sleep 600 & echo "$!$OPENAI_API_KEY"; wait'
    check = anyio.run(run_command, Settings(), lambda birth: birth, command, project, 1.5)
    assert "check_timeout" in check.failure and is_gone(int(check.output))


@pytest.mark.real_model
def test_a_live_model_achieves_hello_txt(repo):
    """Opt in with GOAL_TEST_FLAGS, such as `--model openai/NAME --base-url URL`."""
    if not (flags := os.environ.get("GOAL_TEST_FLAGS", "").split()):
        pytest.skip("GOAL_TEST_FLAGS names no model")
    done = cli("goal", "hello.txt holds the line pong", "--check", PONG, "--max-time", 170, *flags)
    assert (done.returncode, (repo / "hello.txt").read_text().strip()) == (0, "pong"), done.stdout
