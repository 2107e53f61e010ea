"""Adds and removes a server's table in TOML, leaving every other byte alone."""

import json
import re
import tomllib
from typing import Any

parse = tomllib.loads


def add(text: str, section: str, name: str, entry: dict[str, Any], newline: str) -> str:
    pairs = (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in entry.items())
    table = newline.join([f"[{section}.{name}]", *pairs])
    if not text:
        return table + newline
    if text.endswith("\n"):
        return text + newline + table + newline
    return text + newline + newline + table


def remove(text: str, section: str, name: str) -> str:
    """Its sub-tables go too. Comment lines stay: they may be about the next table."""
    header = re.compile(rf"""\s*\[\s*["']?{section}["']?\s*\.\s*["']?{name}["']?\s*[].]""")
    kept: list[str] = []
    inside = False
    for line in re.findall(r".*\n|.+", text):
        if line.lstrip().startswith("["):
            inside = bool(header.match(line))
            if inside and kept and not kept[-1].strip():
                kept.pop()
        if not inside or line.lstrip()[:1] in ("", "#"):
            kept.append(line)
    rest = "".join(kept)
    return rest if text.endswith("\n") else rest.removesuffix("\n").removesuffix("\r")
