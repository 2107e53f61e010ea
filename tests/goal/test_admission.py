"""What a run is refused for, and the settings that it starts with."""

import os
import sys
from types import SimpleNamespace

import pytest

from rlm.goal.config import GoalConfig
from rlm.goal.settings import at_start, of_run, on_resume
from rlm.options import Options
from rlm.session.root import StateRoot
from rlm.settings import load_settings
from rlm.trust import config_dir
from rlm_namespace.errors import RLMError
from tests.goal.harness import call, commit, git, write
from tests.support import cli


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

    def run_with(settings):
        return SimpleNamespace(settings=settings, origin=SimpleNamespace(folder=project))

    for carried in (
        at_start(child, None, GoalConfig()),
        on_resume(earlier, child, None, in_session=True),
    ):
        found = vars(of_run(run_with(carried), StateRoot(project), trust=False))
        assert {name: found[name] for name in denied} == denied
        assert found["allow_read"] == (str(project / "data"),)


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
    found = call("config", {"max_cost": "4", "merger_model": "k/m"}, model="s/m", trust=True)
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


def test_a_cost_cap_on_a_model_with_no_price_is_refused(repo, server):
    done = cli("goal", "it works", "--max-cost", 0.01, *server.flags())
    assert (done.returncode, server.requests, call("runs")) == (2, [], [])
    assert "has no known price" in done.stderr and "--max-tokens" in done.stderr


def test_so_is_one_from_a_config_where_one_role_has_no_price(repo, server):
    (config_dir() / "config.toml").write_text("goal.max_cost = 1")
    with pytest.raises(RLMError, match="anthropic/local has no known price"):
        call(
            "set",
            "it works",
            [],
            {"merger_model": "anthropic/local"},
            **server.options("anthropic"),
        )


def test_a_guessed_subcommand_is_refused(repo, server):
    done = cli("goal", "list", *server.flags())
    assert (done.returncode, server.requests, call("runs")) == (2, [], [])
    assert "status, resume, runs" in done.stderr


@pytest.mark.parametrize("command", ["sh tools/clean.sh", "./tools/clean.sh %f", "python3 -m tidy"])
def test_a_sandboxed_run_refuses_a_filter_that_an_agent_could_rewrite(repo, server, command):
    commit(repo, {"tools/clean.sh": "cat"})
    git("config", "filter.x.clean", command)
    with pytest.raises(RLMError, match="would run outside the sandbox"):
        call("set", "it works", [], {}, sandbox=True, **server.options())
