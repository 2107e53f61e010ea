"""A clone decides nothing, and a key goes only where it belongs."""

import json
import math
import os
import random
from pathlib import Path

import pytest

import rlm
from rlm.goal.config import GoalConfig
from rlm.settings import load_settings
from rlm.trust import config_dir
from tests.goal.harness import git
from tests.model_server import ModelServer, Reply, cell
from tests.support import cli, require, run, tree_of

KEYS = {name: f"made-up-{name.lower()}-0123" for name in ("OPENAI_API_KEY", "RLM_API_KEY")}
KEYS |= {
    name: f"made-up-{name.lower()}-0123" for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
}


def configure(values, folder=Path(".rlm")):
    folder.mkdir(parents=True, exist_ok=True)
    lines = (f"{name} = {json.dumps(value)}" for name, value in values.items())
    (folder / "config.toml").write_text("\n".join(lines))


@pytest.mark.parametrize("name", ["model", "subagent_model", "memory.model", "goal.models.worker"])
def test_a_clone_chooses_no_model(project, name):
    configure({name: "anthropic/claude-sonnet-5-5"})
    with pytest.raises(rlm.UntrustedError, match=name), rlm.Session.open() as session:
        load_settings(project / ".rlm", {}, trust=False).table("goal").read(GoalConfig)
        session.execute("1")


def test_trust_is_given_once_and_ends_when_the_file_changes():
    configure({"max_tokens": 1000}, config_dir())
    configure({"max_tokens": 5000})
    held = cli("exec", "rlm.budget().tokens")
    assert held.stdout == "1000\n" and "--trust" in held.stderr
    for flags in (["--trust"], []):
        assert cli("exec", *flags, "rlm.budget().tokens").stdout == "5000\n"
    configure({"max_tokens": 6000})
    assert cli("esr").returncode == 0
    assert cli("exec", "rlm.budget().tokens").stdout == "1000\n"


@pytest.mark.parametrize("repository", [True, False])
def test_a_projects_config_holds_in_its_subfolders(project, open_session, repository):
    require("bwrap")
    if repository:
        git("init", "-q")
        git("init", "-q", "src")
    configure({"sandbox": True, "max_tokens": 1000})
    configure({"max_tokens": 9000}, Path("src/.rlm"))
    with pytest.warns(match="above your own limit"):
        session = open_session(cwd=project / "src")
    assert run(session, "import os; os.environ['HOME'], rlm.budget().tokens") == "('/tmp', 1000)"


@pytest.mark.parametrize("flags", [[], ["--sandbox", "--trust"]])
def test_no_link_leads_out_of_an_untrusted_project(server, tmp_path_factory, flags):
    require("bwrap")
    (outside := tmp_path_factory.mktemp("home") / "diary").write_text("a private thought")
    Path("logs").mkdir()
    Path("rules.md").write_text("Use tabs.")
    Path("logs/inside.log").symlink_to("../rules.md")
    for link in ("AGENTS.md", "logs/outside.log"):
        Path(link).symlink_to(outside)
    server.respond = lambda request: "Yes."
    done = cli("run", "-s", "a", *server.flags(), *flags, "--context", "logs", "Go.")
    assert "AGENTS.md was not read" in done.stderr and "logs/outside.log" in done.stderr
    assert "private" not in json.dumps(server.requests[0].body)
    assert cli("exec", "-s", "a", "context").stdout == "{'logs/inside.log': 'Use tabs.'}\n"


def test_a_clones_links_reach_no_ignored_file_and_no_outside_folder(server, tmp_path_factory):
    (home := tmp_path_factory.mktemp("home")).joinpath("diary").write_text("a private thought")
    git("init", "-q")
    Path(".gitignore").write_text(".env")
    Path(".env").write_text("a private key")
    for link, target in (("AGENTS.md", ".env"), ("e.txt", ".env"), ("logs", home)):
        Path(link).symlink_to(target)
    git("add", "-A")
    server.respond = lambda request: request.last if request.step else cell("context")
    assert cli("run", *server.flags(), "--context", "logs", "Go.").returncode == 2
    assert cli("run", *server.flags(), "--context", ".", "Go.").returncode == 0
    assert "a private" not in json.dumps(server.requests[-1].body)


def test_a_trusted_link_is_followed_until_it_changes(open_session, server, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    for name in ("rules", "diary"):
        (home / name).write_text(f"From my {name}.")
    server.respond = lambda request: "Yes."
    Path("AGENTS.md").symlink_to(home / "rules")
    open_session("a", trust=True, **server.options()).ask("Go.")
    open_session("b", **server.options()).ask("Go.")
    Path("AGENTS.md").unlink()
    Path("AGENTS.md").symlink_to(home / "diary")
    with pytest.warns(match="was not read"):
        open_session("c", **server.options()).ask("Go.")
    assert ["From my" in request.messages[0][1] for request in server.requests] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize("wire", ["openai", "anthropic"])
def test_a_base_urls_refusal_says_which_key_it_gets(open_session, server, monkeypatch, wire):
    for name in KEYS.keys() - {"RLM_API_KEY"}:
        monkeypatch.setenv(name, KEYS[name])
    server.script = [Reply("bad key", status=401)]
    with pytest.raises(
        rlm.ModelError, match=f"Set RLM_API_KEY.*{wire.upper()}_API_KEY is not sent"
    ):
        open_session(**server.options(wire)).ask("Go.")
    assert "made-up" not in str(server.requests[0].headers)


LIMITS = {"max_tokens": [10**6, 10**7, 10**8], "max_steps": [3, 300], "max_depth": [1, 5]}
LOOSE = {"allow_network": True, "pass_env": ["A"], "sandbox": False, "protocol": "fenced"}


def draw(rng, urls, share):
    choices = {"model": ["openai/a", "openai/b", "anthropic/c"], "base_url": urls, **LIMITS}
    return {name: rng.choice(some) for name, some in choices.items() if rng.random() < share}


def one_run(name, flags, task=None):
    """The settings that it ran under, or `None` if it was refused."""
    try:
        with rlm.Session.open(name, **flags) as session:
            if task:
                session.run(task).result()
            return tree_of(session).options.settings
    except (rlm.UntrustedError, rlm.ModelError):
        return None


@pytest.mark.filterwarnings("ignore")
def test_no_mix_of_settings_loosens_anything_or_misdirects_a_key(monkeypatch):
    """Each provider's own variable names a server, so nothing can leave this machine."""
    rng, answered = random.Random(1), 0
    with (
        ModelServer(lambda _: "ok") as openai,
        ModelServer(lambda _: "ok") as anthropic,
        ModelServer(lambda _: "ok") as first,
        ModelServer(lambda _: "ok") as second,
    ):
        servers = {one.url: one for one in (openai, anthropic, first, second)}
        urls = [first.url, second.url]
        for name, value in KEYS.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("OPENAI_BASE_URL", openai.url)
        monkeypatch.setenv("ANTHROPIC_BASE_URL", anthropic.url)
        for number in range(40):
            home = None
            for _ in range(3):
                user, variables, flags = (draw(rng, urls, share) for share in (0.5, 0.25, 0.15))
                cloned = draw(rng, urls, 0.15) | {
                    k: v for k, v in LOOSE.items() if rng.random() < 0.05
                }
                configure(user, config_dir())
                configure(cloned)
                with monkeypatch.context() as patch:
                    for name, value in variables.items():
                        patch.setenv(f"RLM_{name.upper()}", str(value))
                    settings = one_run(f"s{number}", flags, "Go.")
                    os.unlink(".rlm/config.toml")
                    own = settings and one_run(f"s{number}", flags)
                reached = {url: one.requests[:] for url, one in servers.items() if one.requests}
                for one in servers.values():
                    one.requests.clear()
                if settings is None:
                    assert not reached
                    home = None if flags else home
                    continue

                answered += 1
                for name in LIMITS:
                    assert (getattr(settings, name) or math.inf) <= (getattr(own, name) or math.inf)
                assert all(getattr(settings, name) == getattr(own, name) for name in LOOSE)
                ((url, requests),) = reached.items()
                assert url == home or home is None or flags.keys() & {"model", "base_url"}
                home = url
                allowed = {openai.url: {"OPENAI_API_KEY"}, anthropic.url: {"ANTHROPIC_API_KEY"}}
                is_base_url = (user | variables | flags).get("base_url", url) == url
                may_get = allowed.get(url, {"RLM_API_KEY"} if is_base_url else set())
                assert {n for n, key in KEYS.items() if key in str(requests[0].headers)} <= may_get
    assert answered > 50
