"""Registers `rlm mcp` or `rlm esr mcp` with Claude Code, Codex and opencode."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from rlm.hosts.setup import jsonc, toml
from rlm.hosts.setup.edits import Edit, Request, folder, read
from rlm_namespace.errors import UsageError, ignoring

_BOM = "\ufeff"


def _arguments(request: Request) -> list[str]:
    """For our interpreter, which works whatever PATH is. -P keeps a project's `rlm.py` out."""
    return ["-P", "-m", "rlm", *request.subcommand]


def claude(request: Request) -> list[Edit]:
    entry = {"type": "stdio", "command": sys.executable, "args": _arguments(request)}
    if request.everywhere:
        path = folder("CLAUDE_CONFIG_DIR", "~") / ".claude.json"
        return [_edit(path, "mcpServers", entry, request)]
    advice = "Claude Code will ask you to approve it."
    return [_edit(Path.cwd() / ".mcp.json", "mcpServers", entry, request, advice)]


def codex(request: Request) -> list[Edit]:
    # Codex would give a call up long before the cell's own timeout.
    entry = {"command": sys.executable, "args": _arguments(request), "tool_timeout_sec": 3600}
    if request.everywhere:
        path = folder("CODEX_HOME", "~/.codex") / "config.toml"
        return [_edit(path, "mcp_servers", entry, request)]
    advice = "Codex reads that file only in a project that you have trusted."
    return [_edit(Path.cwd() / ".codex" / "config.toml", "mcp_servers", entry, request, advice)]


def opencode(request: Request) -> list[Edit]:
    home = folder("XDG_CONFIG_HOME", "~/.config") / "opencode" if request.everywhere else Path.cwd()
    paths = [home / "opencode.jsonc", home / "opencode.json"]
    entry = {"type": "local", "command": [sys.executable, *_arguments(request)]}
    present = [path for path in paths if path.exists()] or paths[-1:]
    # It reads both files, so the entry may be in either.
    holding = [p for p in present if request.server in _parse(p, read(p) or "", "mcp")["mcp"]]
    return [_edit(path, "mcp", entry, request) for path in holding or present[:1]]


def _edit(
    path: Path, section: str, entry: dict[str, Any], request: Request, advice: str = ""
) -> Edit:
    old = read(path)
    text = (old or "").removeprefix(_BOM)
    new = _rewritten(path, text, section, entry, request)
    if new == text:
        return Edit(path, old, old)
    if old and old.startswith(_BOM):
        new = _BOM + new
    # Claude Code keeps the user's account in its global file, and leaves the mode as it finds it.
    return Edit(path, old, new, private=request.everywhere, advice=advice)


def _rewritten(path: Path, text: str, section: str, entry: dict[str, Any], request: Request) -> str:
    """The change is made both to the data and to the text, and the two must then agree."""
    name = request.server
    wanted = _parse(path, text, section)
    servers = wanted[section]
    words = _command_line(servers.get(name))
    ours = " ".join(["rlm", *request.subcommand])
    if name in servers and not re.search(rf"\b{ours}\b", " ".join(words)):
        raise UsageError(f"{path} has a server named {name} that is not `{ours}`; rename it")

    attempts: list[str]
    if request.remove and name in servers:
        del servers[name]
        attempts = [_syntax(path).remove(text, section, name)]
    elif not request.remove and name not in servers:
        servers[name] = entry
        newline = "\r\n" if "\r\n" in text else "\n"
        attempts = [_syntax(path).add(text, section, name, entry, newline)]
    elif _has_moved(words, request):  # Whatever the user added to the entry stays.
        command = servers[name]["command"]
        listed = isinstance(command, list)
        servers[name]["command"] = [sys.executable, *command[1:]] if listed else sys.executable
        attempts = list(_replacements(text, words[0], sys.executable))
    else:
        return text

    for new in attempts:
        with ignoring(UsageError):
            if _parse(path, new, section) == wanted:
                return new
    raise UsageError(
        f"cannot change {section}.{name} in {path} without rewriting more, as with an inline "
        f"table. Edit it yourself; the command is: {' '.join(_command_line(entry))}"
    )


def _has_moved(words: list[str], request: Request) -> bool:
    """Whether it is the command that we write, but for another interpreter."""
    arguments = _arguments(request)
    return words[1 : 1 + len(arguments)] == arguments and words[0] != sys.executable


def _syntax(path: Path) -> ModuleType:
    return toml if path.suffix == ".toml" else jsonc


def _parse(path: Path, text: str, section: str) -> dict[str, Any]:
    try:
        config = _syntax(path).parse(text.removeprefix(_BOM))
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
