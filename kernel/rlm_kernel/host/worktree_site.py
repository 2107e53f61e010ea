"""Leads the imports of any Python from the user's checkout into a worktree of it.

An editable install can be a path, a finder or a tree of links, so this goes by where a module was
found, and not by how. It is copied to PYTHONPATH as `sitecustomize.py`, and must run on the
standard library of Python 3.7.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location

_CHECKOUT = os.environ.get("RLM_CHECKOUT", "")
_WORKTREE = os.environ.get("RLM_WORKTREE", "")


def _is_in(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(folder + os.sep)


def _in_worktree(path: str) -> str:
    """Empty unless it is of the checkout's own source."""
    path = os.path.realpath(path)
    if not _is_in(path, _CHECKOUT) or _is_in(path, _WORKTREE):
        return ""
    rest = path[len(_CHECKOUT) :]
    installations = {os.path.realpath(sys.prefix), os.path.realpath(sys.base_prefix)} - {_CHECKOUT}
    installed = any(_is_in(path, one) and _is_in(one, _CHECKOUT) for one in installations)
    return "" if installed or "site-packages" in rest.split(os.sep) else _WORKTREE + rest


def _is_built(path: str) -> bool:
    """A compiled extension or a generated `_version.py` is ignored, and is in no worktree."""
    import subprocess

    command = ["git", "-C", _CHECKOUT, "check-ignore", "-q", os.path.realpath(path)]
    return subprocess.run(command, capture_output=True).returncode == 0


class _IntoTheWorktree:
    def find_spec(
        self, name: str, path: list[str] | None, target: None = None
    ) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]  # type: ignore[arg-type]
        found = (one.find_spec(name, path, target) for one in later if hasattr(one, "find_spec"))
        spec = next(filter(None, found), None) or self._left_behind(name, path)
        if not (spec and spec.origin and spec.has_location and _in_worktree(spec.origin)):
            return spec
        if os.path.isfile(_in_worktree(spec.origin)):
            return spec_from_file_location(name, _in_worktree(spec.origin))
        if _is_built(spec.origin):
            return spec
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)

    def _left_behind(self, name: str, path: list[str] | None) -> ModuleSpec | None:
        folders = [one for one in map(str, path or sys.path) if _is_in(one, _WORKTREE)]
        spec = PathFinder.find_spec(name, [_CHECKOUT + one[len(_WORKTREE) :] for one in folders])
        return spec if spec and spec.origin and _is_built(spec.origin) else None


def _follow_into_subprocesses() -> None:
    """A test of a command line often gives its child an environment of its own, or `-I`."""
    import functools
    import subprocess

    start, here = subprocess.Popen.__init__, os.path.dirname(__file__)

    @functools.wraps(start)
    def start_here(self, args, *more, **options):  # type: ignore[no-untyped-def]
        if (given := options.get("env")) is not None:
            path = os.pathsep.join(map(str, filter(None, [here, given.get("PYTHONPATH")])))
            ours = {"RLM_CHECKOUT": _CHECKOUT, "RLM_WORKTREE": _WORKTREE, "PYTHONPATH": path}
            options["env"] = given if here in str(given.get("PYTHONPATH")) else {**given, **ours}
        if isinstance(args, list) and args[:2] in ([sys.executable, "-I"], [sys.executable, "-E"]):
            args = [args[0], *args[2:]]
        start(self, args, *more, **options)

    subprocess.Popen.__init__ = start_here  # type: ignore[method-assign]


def _install() -> None:
    if "rlm-traces-" in (getattr(sys, "pycache_prefix", None) or ""):
        sys.pycache_prefix = None  # It is there to show up a Python that never ran this.
    has_finder = any(name.lstrip("_").startswith("editable") for name in sys.modules)
    if has_finder or any(map(_in_worktree, sys.path)):
        _follow_into_subprocesses()
    for number, entry in enumerate(sys.path):
        if os.path.isdir(_in_worktree(entry)):
            sys.path[number] = _in_worktree(entry)
    sys.meta_path.insert(0, _IntoTheWorktree())  # type: ignore[arg-type]
    # The installation may have a module of this name, which this one hides.
    after = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
    hidden = PathFinder.find_spec(__name__, after)
    if hidden and hidden.loader:
        hidden.loader.exec_module(module_from_spec(hidden))


if __name__ == "sitecustomize" and _CHECKOUT and _WORKTREE:
    _install()
