"""Registers `rlm mcp` or `rlm esr mcp` with Claude Code, Codex and opencode."""

import contextlib
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlm.hosts.setup import jsonc, toml
from rlm.hosts.setup.edits import Edit, Request, folder, read
from rlm_namespace.errors import UsageError

_BOM = "\ufeff"


def _arguments(request: Request) -> list[str]:
    """For our interpreter, which works whatever PATH is. -P keeps a project's `rlm.py` out."""
    return ["-P", "-m", "rlm", *["esr"] * request.esr, "mcp"]


def claude(request: Request) -> list[Edit]:
    path = Path.cwd() / ".mcp.json"
    if request.everywhere:
        path = folder("CLAUDE_CONFIG_DIR", "~") / ".claude.json"
    entry = {"type": "stdio", "command": sys.executable, "args": _arguments(request)}
    return [_edit(path, "mcpServers", entry, request)]


def codex(request: Request) -> list[Edit]:
    home = folder("CODEX_HOME", "~/.codex") if request.everywhere else Path.cwd() / ".codex"
    # Codex would give a call up long before the cell's own timeout.
    entry = {"command": sys.executable, "args": _arguments(request), "tool_timeout_sec": 3600}
    return [_edit(home / "config.toml", "mcp_servers", entry, request)]


def opencode(request: Request) -> list[Edit]:
    home = folder("XDG_CONFIG_HOME", "~/.config") / "opencode" if request.everywhere else Path.cwd()
    paths = [home / "opencode.jsonc", home / "opencode.json"]
    entry = {"type": "local", "command": [sys.executable, *_arguments(request)]}
    present = [path for path in paths if path.exists()] or paths[1:]
    # It reads both files, so the entry may be in either.
    holding = [p for p in present if request.server in _parse(p, read(p) or "", "mcp")["mcp"]]
    return [_edit(path, "mcp", entry, request) for path in holding or present[:1]]


def _edit(path: Path, section: str, entry: dict[str, Any], request: Request) -> Edit:
    old, name, arguments = read(path), request.server, _arguments(request)
    text, syntax = (old or "").removeprefix(_BOM), toml if path.suffix == ".toml" else jsonc
    wanted = _parse(path, text, section)
    servers = wanted[section]
    words = _command_line(servers.get(name))
    command_line = " ".join(arguments[2:])
    if name in servers and not re.search(rf"\b{command_line}\b", " ".join(words)):
        raise UsageError(
            f"{path} has a server named {name} that is not `{command_line}`; rename it"
        )

    if request.remove and name in servers:
        del servers[name]
        attempts = [syntax.remove(text, section, name)]
    elif not request.remove and name not in servers:
        servers[name] = entry
        attempts = [syntax.add(text, section, name, entry, "\r\n" if "\r\n" in text else "\n")]
    elif words[1 : 1 + len(arguments)] == arguments and words[0] != sys.executable:
        # rlm has moved. Whatever the user added to the entry stays.
        command = servers[name]["command"]
        listed = isinstance(command, list)
        servers[name]["command"] = [sys.executable, *command[1:]] if listed else sys.executable
        attempts = list(_replacements(text, words[0], sys.executable))
    else:
        return Edit(path, old, old)

    for new in attempts:
        with contextlib.suppress(UsageError):
            if _parse(path, new, section) == wanted:
                return Edit(path, old, _BOM * (old or "").startswith(_BOM) + new)
    raise UsageError(
        f"cannot change {section}.{name} in {path} without rewriting more, as with an inline "
        f"table. Edit it yourself; the command is: {' '.join(_command_line(entry))}"
    )


def _parse(path: Path, text: str, section: str) -> dict[str, Any]:
    try:
        config = (toml if path.suffix == ".toml" else jsonc).parse(text.removeprefix(_BOM))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"cannot parse {path}: {error}. It was left as it is.") from None
    if not isinstance(config, dict):
        raise UsageError(f"{path} should hold an object. It was left as it is.")
    if not isinstance(config.setdefault(section, {}), dict):
        raise UsageError(f"{section} in {path} should map names to servers. It was left as it is.")
    return config


def _command_line(entry: Any) -> list[str]:
    parts = (entry.get("command"), entry.get("args", [])) if isinstance(entry, dict) else ()
    return [str(word) for part in parts for word in (part if isinstance(part, list) else [part])]


def _replacements(text: str, old: str, new: str) -> Iterator[str]:
    """Each way to replace one string literal. Another server may use the same interpreter."""
    spellings = json.dumps(old), json.dumps(old, ensure_ascii=False), f"'{old}'"
    for found in re.finditer("|".join(map(re.escape, spellings)), text):
        yield text[: found.start()] + json.dumps(new, ensure_ascii=False) + text[found.end() :]
