from dataclasses import dataclass, field

import pytest

import rlm
from rlm.config import option
from rlm.settings import Settings, as_variables, load_settings
from rlm.trust import config_dir


@pytest.fixture
def load(project):
    return lambda trust=False, **given: load_settings(project, given, trust=trust)


def test_sources_merge_field_by_field(load, project, monkeypatch):
    (config_dir() / "config.toml").write_text('model = "a/user"\nmax_steps = 1\nbase_url = "u"')
    (project / "config.toml").write_text('model = "a/project"\nmax_steps = 2')
    assert load(trust=True) == Settings(model="a/project", max_steps=2, base_url="u")
    monkeypatch.setenv("RLM_MAX_STEPS", "3")
    monkeypatch.setenv("RLM_PASS_ENV", "A, B")
    assert (load().max_steps, load().pass_env, load(max_steps=4).max_steps) == (3, ("A", "B"), 4)


def test_a_file_from_windows_reads_the_same(load, project):
    (project / "config.toml").write_bytes('model = "a/é"\r\nmax_steps = 2\r\n'.encode("utf-8-sig"))
    assert load(trust=True) == Settings(model="a/é", max_steps=2)


@pytest.mark.parametrize(
    "text, message",
    [
        (b"max-steps = 2", "Did you mean max_steps"),
        (b"max_steps = 0", "greater than 0"),
        (b"model = gpt", "line 1"),
        ("model = 'a/b'".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(load, project, text, message):
    (project / "config.toml").write_bytes(text)
    with pytest.raises(rlm.UsageError, match=rf"config\.toml.*{message}"):
        load()


def test_a_projects_config_may_tighten_the_sandbox(load, project):
    (project / "config.toml").write_text("sandbox = true\nallow_network = false\nallow_read = []")
    assert load().sandbox


@pytest.mark.parametrize(
    "line",
    [
        'base_url = "http://127.0.0.1:1"',
        'pass_env = ["KEY"]',
        'python = "./planted"',
        "sandbox = false",
        "sandbox = 'no'",
        "allow_network = true",
        "allow_read = ['~']",
    ],
)
def test_a_projects_config_needs_trust_to_run_or_reveal_anything(load, project, line):
    (project / "config.toml").write_text(line)
    with pytest.raises(rlm.UntrustedError, match="--trust"):
        load()
    assert load(trust=True) != Settings()


@dataclass(frozen=True)
class Inner:
    size: int = option(1, gt=0, alias="theSize")
    command: str | None = option(None, trust=True)


@dataclass(frozen=True)
class Outer:
    inner: Inner = field(default_factory=Inner)
    paths: dict[str, str] = field(default_factory=dict)


def test_nested_tables_merge_field_by_field(load, project, monkeypatch):
    user, ours = config_dir() / "config.toml", project / "config.toml"
    user.write_text('[goal]\npaths = {a = "1", b = "2"}\ninner = {command = "make", size = 2}')
    ours.write_text('[goal]\npaths = {b = "3"}\ninner.theSize = 4')
    table = load().table("goal")
    assert table.read(Outer) == Outer(Inner(4, "make"), {"a": "1", "b": "3"})
    assert table.sources(Outer)["inner.size"] == str(ours)
    monkeypatch.setenv("RLM_GOAL_INNER_SIZE", "5")
    assert table.read(Outer).inner.size == 5
    assert load(goal={"inner": {"size": 6}}).table("goal").read(Outer).inner == Inner(6, "make")


@pytest.mark.parametrize(
    "text, message",
    [
        ("goal = 3", "goal cannot be 3 in .*should be a table"),
        ("goal.inner.sise = 3", "no setting 'goal.inner.sise'. Did you mean size"),
        ("goal.inner.size = true", "goal.inner.size cannot be True"),
        ("goal.inner.command = 'x'", "sets goal.inner.command.*--trust"),
    ],
)
def test_a_bad_nested_value_is_named(load, project, text, message):
    (project / "config.toml").write_text(text)
    with pytest.raises(rlm.RLMError, match=message):
        load().table("goal").read(Outer)


def test_flags_reach_another_process_as_they_were(project, monkeypatch):
    given = {"allow_read": ["my data", "a,b"], "pass_env": ["A", "B"], "sandbox": False}
    given |= {"max_cost": 0.5, "memory_limit": "4GB", "python": None}
    wanted = load_settings(project, given, trust=False)
    for name, value in as_variables(given).items():
        monkeypatch.setenv(name, value)
    assert load_settings(project, {}, trust=False) == wanted != Settings()
