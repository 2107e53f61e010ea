"""Finds the packs, afresh on every call."""

import importlib
import importlib.util
import os
import sys
import warnings
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from rlm_esr import checks
from rlm_esr.packs.pack import Pack
from rlm_esr.records import ESRError
from rlm_namespace.errors import describe

_BUILT_IN = ("agent_tool", "refactor", "software")


def discover(cwd: Path | None = None, *, distrust_cwd: bool = False) -> list[Pack]:
    """By name. Of two with the same name, the one that is found first stays."""
    cwd = cwd or Path.cwd()
    found: dict[str, Pack] = {}
    for source, load in _candidates(cwd, distrust_cwd):
        try:
            pack = Pack(load(), source, cwd)
        except (Exception, SystemExit) as error:
            _report_broken(source, describe(error))
        else:
            found.setdefault(pack.info.name, pack)
    return [found[name] for name in sorted(found)]


def named(name: str) -> Pack:
    found = {pack.info.name: pack for pack in discover()}
    if checks.text("pack_name", name) not in found:
        raise ESRError("not_found", f"there is no pack {name!r}. There are: {', '.join(found)}.")
    return found[name]


def best(prompt: str, among: list[Pack]) -> tuple[Pack, float]:
    scores = []
    for pack in among:
        try:
            scores.append((pack, pack.detect(prompt)))
        except ESRError as error:
            _report_broken(pack.info.source, str(error))
    if not scores:
        raise ESRError("not_found", "every pack is broken")
    return max(scores, key=lambda scored: scored[1])


def _report_broken(source: str, why: str) -> None:
    # `warn` would say it only the first time.
    warnings.warn_explicit(f"skipped the pack at {source}: {why}", UserWarning, "esr", 0)


def places() -> list[Path]:
    """Where the user's packs are: ESR_PACKS_PATH, and last the folder beside their config."""
    import platformdirs

    config = os.environ.get("RLM_CONFIG_DIR") or platformdirs.user_config_dir("rlm")
    listed = [entry.strip() for entry in os.environ.get("ESR_PACKS_PATH", "").split(":")]
    return [*(Path(os.path.expanduser(entry)) for entry in listed if entry), Path(config, "packs")]


def _candidates(cwd: Path, distrust_cwd: bool) -> Iterator[tuple[str, Callable[[], Any]]]:
    from importlib.metadata import entry_points

    *listed, own = (cwd / place for place in places())
    for place in listed:
        if not place.exists():
            _report_broken(str(place), "ESR_PACKS_PATH names nothing there")
    for file in (file for place in (*listed, own) for file in _files(place)):
        if distrust_cwd and any(step.resolve() == cwd.resolve() for step in _steps_to(file)):
            _report_broken(str(file), "a sandboxed cell could have written it")
        else:
            yield str(file), partial(_load, file)
    for point in sorted(entry_points(group="rlm.packs"), key=lambda point: point.name):
        yield f"entry point {point.name}", point.load
    for name in _BUILT_IN:
        yield "built in", partial(importlib.import_module, f"{__package__}.{name}")


def _steps_to(file: Path) -> list[Path]:
    """The folders that lead to it, as written and with links followed."""
    return [*Path(os.path.normpath(file)).parents, *file.resolve().parents]


def _files(place: Path) -> list[Path]:
    """`place` is a pack, or a folder of them. A pack is a module or a package."""
    package = place / "__init__.py"
    if place.is_file():
        return [place]
    if package.is_file() and package.stat().st_size:
        return [package]
    return sorted([*place.glob("[!._]*.py"), *place.glob("[!._]*/__init__.py")])


def _load(file: Path) -> Any:
    name = f"_rlm_pack_{zlib.crc32(os.fsencode(file.absolute())):08x}"
    for stale in [loaded for loaded in sys.modules if loaded.startswith(name)]:
        del sys.modules[stale]
    if not (spec := importlib.util.spec_from_file_location(name, file)):
        raise ESRError("invalid_value", "it is not a .py file")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    # Cached bytecode would miss an edit that is made within the same second.
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module
