"""Applies `python`, `sandbox` and `memory_limit` to every process that runs a cell's code."""

import dataclasses
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from rlm.api.options import Options
from rlm.config import config_dir
from rlm.session.reader import Reader
from rlm.session.root import StateRoot
from rlm.session.writer import Writer
from rlm.settings import Settings
from rlm_esr import packs
from rlm_kernel.ceilings import Ceilings
from rlm_kernel.host import sandbox
from rlm_kernel.host.interpreter import Interpreter, interpreter, locate
from rlm_kernel.host.process import Birth
from rlm_namespace.errors import UntrustedError, UsageError
from rlm_subagents.guest.port import OUTBOX

_LEAST_MEMORY_MB = 200
_MOST_MEMORY_MB = 1 << 40
"""Above any machine's memory, and below what `setrlimit` overflows on."""


def check(options: Options) -> None:
    """Refuse now what could never start. It blocks, and leaves the slow part cached."""
    settings = options.settings
    _memory_mb(settings)
    if settings.sandbox:
        sandbox.bubblewrap()
        if sandbox.too_wide(options.workspace):
            raise UsageError(
                f"the sandbox cannot hide your home folder from {options.workspace}; work in a "
                "project's own folder"
            )
        for path in (path for path in _allowed(options) if not path.exists()):
            raise UsageError(f"allow_read names {path}, which does not exist")
    if settings.python or settings.sandbox:
        _interpreter(options)


def checked_for(options: Options, store: Reader) -> Options:
    """Loading a value can run code, so what a sandboxed cell stored stays in the sandbox."""
    wanted, stored = options.settings.sandbox, bool(store.field("sandboxed"))
    if stored and wanted is False and not options.trust:
        raise UntrustedError(
            f"session {store.name!r} has run in the sandbox, and loading its variables can run "
            "their code. To leave the sandbox, also pass --trust (trust=True)."
        )
    if wanted is None:
        settings = dataclasses.replace(options.settings, sandbox=stored)
        options = dataclasses.replace(options, settings=settings)
        if stored:
            check(options)
    return options


def remembered(options: Options, store: Writer) -> Options:
    options = checked_for(options, store)
    if (wanted := options.settings.sandbox) != bool(store.field("sandboxed")):
        with store.database.transaction():
            store.database.query("UPDATE session SET sandboxed = ?", wanted)
    return options


def child_folder(options: Options, root: StateRoot, wanted: str | None) -> Path:
    folder = options.cwd / (wanted or "")
    if options.settings.sandbox:
        folder, own = folder.resolve(), workspace(options, root, options.cwd)
        if not folder.is_relative_to(own) or workspace(options, root, folder) != own:
            raise UsageError(f"in the sandbox, a child works in {own} or below, not in {folder}")
    if not folder.is_dir():
        raise UsageError(f"the child's working directory {folder} does not exist")
    return folder


def workspace(options: Options, root: StateRoot, cwd: Path) -> Path:
    """What a process in `cwd` may write: a goal's worktree, or else the root session's folder."""
    for state in (root.path, root.path.resolve()):
        inside = [one for one in (cwd, *cwd.parents) if state in one.parents]
        if found := [one for one in inside if (one / ".git").is_file()]:
            return found[-1].resolve()
    return options.workspace


def confined(birth: Birth, options: Options, root: StateRoot, store: Writer | None = None) -> Birth:
    """`store` is given for a kernel, and not for a plain command."""
    settings, environment = options.settings, dict(birth.environment)
    if megabytes := _memory_mb(settings):
        environment |= Ceilings.carried_by(environment).with_memory(megabytes).environment()
    if not (settings.python or settings.sandbox):
        return dataclasses.replace(birth, environment=environment)

    python = _interpreter(options)
    command = python.command
    if settings.python:  # So that `pytest` in a shell is the project's too.
        environment["PATH"] = os.pathsep.join([str(python.executable.parent), *os.get_exec_path()])
    if settings.sandbox:
        # `rlm.require` must not fill the cache that kernels outside the sandbox import from.
        packages = root.path.resolve() / "sandbox"
        state = {packages: settings.allow_network} | (_kernel_state(store) if store else {})
        for folder in (folder for folder, writable in state.items() if writable):
            folder.mkdir(exist_ok=True)
        # Read-only even in the workspace, because commands outside the sandbox load them too.
        shown = list(_packs(options.workspace))
        state |= {place: False for place in shown if place != options.workspace}
        box = _sandbox(options, root, birth.cwd, python, state)
        command = (*box.command(birth.folder, birth.cwd), *command)
        environment = box.environment(environment) | {"RLM_CACHE_DIR": str(packages)}
        environment["ESR_PACKS_PATH"] = ":".join(map(str, shown))
    return dataclasses.replace(birth, python=command, environment=environment)


def _packs(workspace: Path) -> Iterator[Path]:
    for place in (Path(os.path.normpath(workspace / one)) for one in packs.places()):
        maybe_planted = place.is_relative_to(workspace) and place.resolve() != place
        if place.exists() and not maybe_planted and not sandbox.too_wide(place):
            yield place.resolve()


def _kernel_state(store: Writer) -> dict[Path, bool]:
    outboxes = store.outbox.resolve(), store.folder.resolve() / OUTBOX
    return {store.root.chunks.folder.resolve(): False} | dict.fromkeys(outboxes, True)


def _sandbox(
    options: Options, root: StateRoot, cwd: Path, python: Interpreter, state: Mapping[Path, bool]
) -> sandbox.Sandbox:
    own = workspace(options, root, cwd)
    needed = [*python.imports, python.executable.parent, python.executable.resolve().parent]
    needed += [folder / part for folder in python.prefixes for part in ("", "lib")]
    # An environment in the workspace would run what a cell planted there, at our next start.
    environments = {*python.prefixes, Path(sys.prefix)}
    return sandbox.Sandbox(
        workspace=own,
        readable=[*(path for path in needed if not sandbox.too_wide(path)), *_allowed(options)],
        protected=[path for path in environments if own in path.parents],
        hidden=[root.path, config_dir()],
        state=state,
        network=options.settings.allow_network,
        pass_env=options.settings.pass_env,
    )


def _allowed(options: Options) -> list[Path]:
    paths = (options.workspace / os.path.expanduser(one) for one in options.settings.allow_read)
    return [Path(os.path.normpath(path)) for path in paths]


def python_version(options: Options) -> str:
    return _interpreter(options).version if options.settings.python else ""


def _interpreter(options: Options) -> Interpreter:
    python = options.settings.python
    return interpreter(locate(python, options.workspace)) if python else interpreter()


def _memory_mb(settings: Settings) -> int:
    if (limit := settings.memory_limit) is None:
        return 0
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        megabytes = TypeAdapter(ByteSize).validate_python(limit) >> 20
    except ValidationError:
        megabytes = 0
    if megabytes < _LEAST_MEMORY_MB:
        raise UsageError(
            f"memory_limit cannot be {limit!r}: write a size of at least {_LEAST_MEMORY_MB} MiB "
            "with its unit, such as 4GB"
        )
    if Ceilings(megabytes).unenforceable():
        raise UsageError("memory_limit needs Linux; other systems do not enforce it")
    return min(megabytes, _MOST_MEMORY_MB)
