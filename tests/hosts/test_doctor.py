import json

import pytest

from rlm.hosts.doctor import examine
from rlm.session.root import StateRoot
from tests.support import cli


def examined(*flags):
    done = cli("doctor", "--json", *flags)
    return done.returncode, {one["part"]: one for one in json.loads(done.stdout)}


def test_it_tries_each_part_and_fails_only_for_one_that_is_asked_for(project, server, monkeypatch):
    monkeypatch.setenv("PATH", str(project))
    monkeypatch.setenv("OPENAI_API_KEY", "a-made-up-key")
    code, found = examined(*server.flags())
    assert code == 0 and not server.requests and not list(project.iterdir())
    states = [found[part]["state"] for part in ("kernel", "model", "sandbox", "git")]
    assert states == ["ok", "ok", "absent", "absent"] and "made-up" not in str(found)

    code, found = examined("--sandbox", "--python", "missing")
    assert code == 1 and found["sandbox"]["state"] == found["kernel"]["state"] == "failed"


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("[memory]\nmesage_tokens = 1", "Did you mean message_tokens"),
        ("[esr]\nstrikt = true", "Did you mean strict"),
        ("[goal]\nsetup = 'make'", "--trust"),
    ],
)
def test_it_names_a_bad_config(project, config, cause):
    (project / ".rlm").mkdir()
    (project / ".rlm" / "config.toml").write_text(config)
    (finding,) = (
        one for one in examine(StateRoot(project / ".rlm"), {}, trust=False) if one.state != "ok"
    )
    assert (finding.part, finding.state) == ("settings", "failed") and cause in finding.detail
