"""Chooses the Python that a session's cells run on, and keeps the session to it.

Choosing runs nothing: a `.venv` can arrive in a download, or be written by a cell.
"""

import os
import shutil
import site
import sys
from dataclasses import replace
from pathlib import Path

from rlm import repository
from rlm.options import Options
from rlm.session.reader import Reader
from rlm.session.writer import Writer
from rlm_kernel.host.interpreter import LEAST_VERSION, locate
from rlm_kernel.host.venv import Venv
from rlm_namespace.errors import UsageError

_ANOTHER = "Name another with --python (python=), or pass --no-project-python for rlm's own."


def chosen_for(options: Options, store: Reader) -> Options:
    """A flag comes first, then RLM_PYTHON, what the session ran on, a config, and the project."""
    if options.given.get("project_python") is False and not options.given.get("python"):
        return on_our_own(options)
    if options.given.get("python") or os.environ.get("RLM_PYTHON", "").strip():
        return options
    stored = store.stored_settings(trust=options.trust)
    if "python" not in stored:
        return options if store.cells.highest else with_the_projects(options)
    if stored["python"] is None:
        return on_our_own(options)
    executable = os.path.normpath(store.root.path.parent / stored["python"])
    if not shutil.which(executable):
        raise UsageError(f"session {store.name!r} ran on {executable}, which is gone. {_ANOTHER}")
    return _on(options, executable)


def with_the_projects(options: Options) -> Options:
    settings = options.settings
    wanted = options.in_host if settings.project_python is None else settings.project_python
    if settings.python or not wanted:
        return options
    places = [folder / ".venv" for folder in repository.folders_up_to_top(options.workspace)]
    active = os.environ.get("VIRTUAL_ENV", "")
    notes: list[str] = []
    for folder in dict.fromkeys([*places, *([Path(active).absolute()] if active else [])]):
        if not (venv := Venv.at(folder)):
            if folder not in places:
                notes.append(
                    f"Cells do not run on VIRTUAL_ENV, because {folder} is no environment."
                )
            continue
        if venv.is_ours and folder not in places:
            return replace(_on(options, sys.executable), python_note=" ".join(notes))
        if obstacle := _obstacle(venv, options, activated=folder == Path(active)):
            notes.append(f"Cells do not run on {folder}, because {obstacle}.")
            continue
        notes.append(f"Cells run on the environment {folder}.")
        found = _on(options, str(venv.executable))
        return replace(found, python_is_found=True, python_note=" ".join(notes))
    return replace(options, python_note=" ".join(notes))


def _obstacle(venv: Venv, options: Options, *, activated: bool) -> str:
    if venv.version < LEAST_VERSION:
        return "it is Python {}.{}, and rlm needs {}.{} or later".format(
            *venv.version, *LEAST_VERSION
        )
    if not shutil.which(venv.executable):
        return "its interpreter is gone"
    if options.trust or activated:
        return ""
    if repository.may_be_tracked(venv.folder):
        return "git may track it, as in a clone; a new session uses it with --trust"
    if options.settings.sandbox and venv.folder.is_symlink():
        return "it is a link, which a cell may have made; a new session uses it with --trust"
    return ""


def _on(options: Options, executable: str) -> Options:
    """Our own needs no setting, and its path would mean nothing on a cluster's worker."""
    venv = Venv.of(executable)
    ours = venv.is_ours if venv else executable == sys.executable
    settings = replace(options.settings, python=None if ours else executable)
    return replace(options, settings=settings, own_python_is_chosen=ours)


def on_our_own(options: Options) -> Options:
    return replace(options, settings=replace(options.settings, python=None), python_is_found=False)


def executable_of(options: Options) -> str | None:
    """`None` if a host runs on its own installation, which is no project's environment."""
    if python := options.settings.python:
        return locate(python, options.workspace)
    return sys.executable if options.own_python_is_chosen or not options.in_host else None


def package_folders(options: Options) -> list[Path]:
    """Where its packages are, if that is known without running it."""
    if not (python := options.settings.python):
        return list(map(Path, site.getsitepackages()))
    venv = Venv.of(locate(python, options.workspace))
    return [venv.packages] if venv else []


def keep(options: Options, store: Writer) -> None:
    """Call it as a kernel starts. It blocks."""
    stored, given = store.stored_settings(trust=options.trust), options.given
    if "python" in stored and not (given.get("python") or given.get("project_python") is False):
        return
    executable, project = executable_of(options), store.root.path.parent
    if executable and Path(executable).is_relative_to(project):  # So that the project can move.
        executable = os.path.relpath(executable, project)
    if stored.get("python", "") != executable:
        store.store_settings(stored | {"python": executable})
