"""Installs packages into a cache of ours, and never into the project's environment."""

import hashlib
import importlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import platformdirs
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from rlm_namespace.errors import RLMError


def require(requirements: tuple[str, ...]) -> None:
    for text in requirements:
        if text.lstrip().startswith("-"):
            raise ValueError(f"{text!r} is an option, not a package")
    wanted = sorted(
        os.path.abspath(text) if "/" in text and os.path.exists(text) else text
        for text in requirements
        if not _satisfied(text)
    )
    if not wanted:
        return
    # What is already imported cannot be swapped, so the new packages must agree with it.
    imported = _imported_versions()
    named = {canonicalize_name(parsed.name) for parsed in map(_parse, wanted) if parsed}
    pins = sorted(f"{name}=={imported[name]}" for name in imported.keys() - named)
    target = _cache() / hashlib.sha256(repr((wanted, pins)).encode()).hexdigest()[:20]
    if not target.exists() or any(_parse(text) is None for text in wanted):
        target = _install(wanted, pins, target)
    if str(target) not in sys.path:
        sys.path.insert(0, str(target))  # `sys.path` is saved, so this outlasts a resume.
    importlib.invalidate_caches()
    for name in named & imported.keys():
        if importlib.metadata.version(name) != imported[name]:
            print(
                f"{name} {imported[name]} is imported, and stays until the kernel restarts.",
                file=sys.stderr,
            )


def _cache() -> Path:
    root = os.environ.get("RLM_CACHE_DIR") or platformdirs.user_cache_dir("rlm")
    return Path(root, "packages", f"{sys.implementation.cache_tag}-{sysconfig.get_platform()}")


def _parse(text: str) -> Requirement | None:
    try:
        return None if text.endswith(".whl") and "@" not in text else Requirement(text)
    except InvalidRequirement:
        return None  # A path or a URL, which uv understands.


def _satisfied(text: str) -> bool:
    requirement = _parse(text)
    if requirement is None or requirement.extras or requirement.url:
        return False
    try:
        return requirement.specifier.contains(importlib.metadata.version(requirement.name), True)
    except importlib.metadata.PackageNotFoundError:
        return False


def _imported_versions() -> dict[str, str]:
    providers = importlib.metadata.packages_distributions()
    names = {name for module in sys.modules.keys() & providers.keys() for name in providers[module]}
    found = map(importlib.metadata.distribution, names)
    # One that came from a folder or a URL has no published version to pin.
    published = (dist for dist in found if dist.read_text("direct_url.json") is None)
    return {canonicalize_name(dist.name): dist.version for dist in published}


def _install(wanted: list[str], pins: list[str], target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        draft, constraints = Path(scratch, "packages"), Path(scratch, "constraints.txt")
        constraints.write_text("\n".join(pins) + "\n")
        command = [find_uv_bin(), "pip", "install", "--quiet", "--compile-bytecode"]
        command += ["--python", sys.executable, "--target", str(draft), "-c", str(constraints)]
        done = subprocess.run([*command, "--", *wanted], capture_output=True, text=True)
        if done.returncode:
            raise RLMError(f"cannot install {', '.join(wanted)}:\n{done.stderr.strip()}")
        if target.exists():  # Other sessions may be using it.
            target = target.with_name(f"{target.name}-{os.urandom(4).hex()}")
        shutil.move(draft, target)
    return target
