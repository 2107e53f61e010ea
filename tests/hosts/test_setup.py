"""`rlm setup` changes its own entry, and no other byte."""

import json
import sys
import tomllib

import pytest

import rlm
from rlm.hosts.setup import jsonc, set_up
from tests.esr.support import printed
from tests.support import cli

FILES = {"claude": ".mcp.json", "codex": ".codex/config.toml", "opencode": "opencode.jsonc"}
SECTIONS = {"claude": "mcpServers", "codex": "mcp_servers", "opencode": "mcp"}
CONFIGS = {
    "claude": '{\n\t"n": 1.50,\n\t"mcpServers": {\n\t\t"db": {"command": "é//\\"}"}\n\t}\n}\n',
    "codex": "# Mine\nmodel = \"é\"  # kept\n\n[mcp_servers.db]\ncommand = 'db'\n# The end\n",
    "opencode": (
        '// "mcp": {\n{\n  "url": "http://x/*y*/", /* } */\n  "mcp": { // servers\n'
        '    // The database\n    "db": {"command": ["db",],}, // mine\n  },\n}\n'
    ),
}
SAVED_AS = {
    "plain": lambda text: text,
    "no final newline": str.rstrip,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
}


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HOME", str(folder))
    for name in ("CLAUDE_CONFIG_DIR", "CODEX_HOME", "XDG_CONFIG_HOME", "PI_CODING_AGENT_DIR"):
        monkeypatch.delenv(name, raising=False)
    return folder


def setup(host, **options):
    return set_up(host, **{"everywhere": False, "dry_run": False, "remove": False} | options)


def write(project, host, text):
    path = project / FILES[host]
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode())
    return path


def servers(host, path):
    parse = tomllib.loads if host == "codex" else jsonc.parse
    return parse(path.read_text(encoding="utf-8-sig")).get(SECTIONS[host], {})


def is_one_insertion(old, new):
    extra = len(new) - len(old)
    return any(new[:at] + new[at + extra :] == old for at in range(len(old) + 1))


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("host", FILES)
def test_adding_and_removing_leave_every_other_byte(project, host, saved_as):
    path = write(project, host, SAVED_AS[saved_as](CONFIGS[host]))
    original = path.read_bytes()
    assert "rlm" in setup(host, dry_run=True) and path.read_bytes() == original
    assert setup(host).startswith("Added")
    added = path.read_bytes()
    assert is_one_insertion(original, added) and set(servers(host, path)) == {"db", "rlm"}
    assert added.count(b"\r\n") in (0, added.count(b"\n"))
    assert "already" in setup(host) and path.read_bytes() == added
    assert setup(host, remove=True).startswith("Removed") and path.read_bytes() == original
    assert "nothing changed" in setup(host, remove=True)


@pytest.mark.parametrize(
    "text",
    ["", "{}", '{"a":1}', '{"mcpServers":{}}', '{"mcpServers":{"a":{}}}', '{"a":{"mcpServers":1}}'],
)
def test_strict_json_stays_strict(project, text):
    path = write(project, "claude", text)
    setup("claude")
    assert json.loads(path.read_text())["mcpServers"]["rlm"]["command"] == sys.executable
    setup("claude", remove=True)
    assert json.loads(path.read_text()) == {"mcpServers": {}} | json.loads(text or "{}")


def test_minified_json_comes_back_as_it_was(project):
    path = write(project, "claude", text := '{"mcpServers":{"a":{}}}')
    setup("claude")
    assert "\n" not in path.read_text()
    setup("claude", remove=True)
    assert path.read_text() == text


def test_an_entry_that_the_user_wrote_is_kept_and_can_be_removed(project):
    ours = ',\n "rlm": {"command": "/bin/rlm", "args": ["mcp", "-s", "x"]}'
    path = write(project, "claude", f'{{"mcpServers": {{\n "a": {{}}{ours}\n}}}}')
    assert "already" in setup("claude")
    setup("claude", remove=True)
    assert path.read_text() == '{"mcpServers": {\n "a": {}\n}}'


def test_a_moved_interpreter_is_followed_and_the_users_additions_stay(project):
    other = '[mcp_servers.db]\ncommand = "/old"\n'
    ours = '[mcp_servers.rlm]\ncommand = "%s" # x\nargs = ["-P", "-m", "rlm", "mcp", "-s", "a"]\n'
    rest = '[mcp_servers.rlm.env]\nA = "1"\n'
    path = write(project, "codex", other + ours % "/old" + rest + "# Next\n[tui]\n")
    setup("codex")
    assert path.read_text() == other + ours % sys.executable + rest + "# Next\n[tui]\n"
    setup("codex", remove=True)
    assert path.read_text() == other + "# Next\n[tui]\n"


@pytest.mark.parametrize(
    ("host", "text", "cause"),
    [
        ("claude", '{\n"a": }', "line 2"),
        ("claude", "[]", "should hold an object"),
        ("claude", '{"mcpServers": []}', "should map names"),
        ("claude", '{"mcpServers": {"rlm": {"command": "other"}}}', "is not `rlm mcp`"),
        ("opencode", '{"a": 1 /* open', "line 1"),
        ("codex", "a = 1\nb =\n", "line 2"),
        ("codex", "mcp_servers = {}\n", "inline table"),
    ],
)
def test_a_config_that_cannot_be_changed_safely_is_refused(project, host, text, cause):
    path = write(project, host, text)
    with pytest.raises(rlm.UsageError, match=cause) as refusal:
        setup(host)
    assert str(path) in str(refusal.value) and path.read_text() == text


def test_a_linked_private_config_stays_linked_and_private(project, home):
    (home / "real").write_text("{}")
    (home / "real").chmod(0o600)
    (project / ".mcp.json").symlink_to(home / "real")
    setup("claude")
    assert "rlm" in (home / "real").read_text() and (home / "real").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("host", "file"),
    [
        ("claude", ".claude.json"),
        ("codex", ".codex/config.toml"),
        ("opencode", ".config/opencode/opencode.json"),
    ],
)
def test_global_goes_to_the_hosts_own_folder(project, home, host, file):
    printed("setup", host, "--global")
    assert (home / file).stat().st_mode & 0o777 == 0o600
    assert "rlm" in servers(host, home / file) and not list(project.iterdir())


@pytest.mark.parametrize(("host", "needed"), [("claude", "approve"), ("codex", "trusted")])
def test_it_says_what_a_projects_own_config_still_needs(host, needed):
    assert needed in setup(host) and needed not in setup(host, everywhere=True)


@pytest.mark.parametrize("host", FILES)
def test_either_server_comes_and_goes_and_leaves_the_other(project, host):
    def after(**options):
        setup(host, **options)
        return servers(host, project / FILES[host].replace(".jsonc", ".json"))

    after()
    both = after(esr=True)
    assert "'rlm', 'esr', 'mcp'" in str(both["rlm-esr"]) and after(esr=True) == both
    assert after(remove=True) == {"rlm-esr": both["rlm-esr"]}
    after()
    assert after(esr=True, remove=True) == {"rlm": both["rlm"]}


def test_pi_gets_a_loader_and_the_users_own_file_is_left(home):
    path = home / ".pi/agent/extensions/rlm.ts"
    assert str(path) in setup("pi") and "already" in setup("pi")
    setup("pi", remove=True)
    assert not path.exists()
    path.write_text("// mine")
    with pytest.raises(rlm.UsageError, match="move it away"):
        setup("pi", remove=True)


def test_an_unknown_host_is_refused():
    done = cli("setup", "emacs")
    assert done.returncode == 2 and "claude, codex, opencode" in done.stderr
