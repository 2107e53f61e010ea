"""Admits, watches and stops runs. The kernel, the slash command and the CLI all come here."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import anyio
import psutil

from rlm.api import confinement
from rlm.api.options import Options
from rlm.api.systems import goal_settings
from rlm.config import config_dir
from rlm.goal import decisions, report
from rlm.goal.config import ROLES, GoalConfig, leaves, merged, nested
from rlm.goal.engine import conclude
from rlm.goal.git.checkout import admit, refuse_beyond
from rlm.goal.git.runner import REDIRECTS
from rlm.goal.records import RUNS, Status
from rlm.goal.shell import INSIDE_A_RUN
from rlm.goal.state import Checkpoint, Meter
from rlm.goal.store import Event, Lease, Store
from rlm.session.catalog import fresh_name
from rlm.session.root import StateRoot
from rlm.session.threads import offload
from rlm_namespace.errors import RLMError, UntrustedError, UsageError
from rlm_namespace.signing import Signer

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 10
_LONGEST_TEXT = 100_000
Overrides = Mapping[str, Any]


def open_store(root: StateRoot) -> Store:
    return Store(root, Signer(config_dir() / "signing-key"))


class Goals:
    def __init__(
        self,
        root: StateRoot,
        options: Callable[[], Options],
        caller: str = "",
        host: Callable[[str], None] | None = None,
    ) -> None:
        """`caller` names the session. `host` runs an engine here, when models are borrowed."""
        self._root, self._options, self._caller, self._host = root, options, caller, host
        self._opened: Store | None = None

    @property
    def _store(self) -> Store:
        self._opened = self._opened or open_store(self._root)
        return self._opened

    def close(self) -> None:
        if self._opened:
            self._opened.close()

    # Looking

    def latest(self) -> Status | None:
        return next((self._status(id) for id in self._ids(1)), None)

    async def status(self, run_id: str | None = None) -> Status:
        return self._status(self._named(run_id))

    async def runs(self, limit: int = 20) -> list[Status]:
        if not isinstance(limit, int) or limit < 0:
            raise UsageError(f"limit is a number of runs, not {limit!r}")
        return sorted(map(self._status, self._ids(limit)), key=lambda one: -one.started)

    async def report(self, run_id: str | None = None) -> str:
        id = self._named(run_id)
        return report.render(*self._load(id), self._store.folder(id))

    async def advice(self, run_id: str) -> str:
        return report.advice(self._load(run_id)[0])

    async def events(self, run_id: str | None = None, since: int = 0) -> list[Event]:
        if not isinstance(since, int):
            raise UsageError(f"since is an event's seq, not {since!r}")
        id = self._named(run_id)
        self._store.load(id)
        return self._store.events(id, since)

    async def config(self, overrides: Overrides) -> dict[str, dict[str, Any]]:
        options, given = self._options(), nested(overrides)
        model = given.pop("model", None) or options.settings.model
        config = options.settings.goal.read(GoalConfig, given)
        sources = options.settings.goal.sources(GoalConfig, given)
        with contextlib.suppress(RLMError):
            model = str(options.choose(model))
        models = {f"models.{role}": config.models.of(role) or model for role in ROLES}

        def source(name: str) -> str:
            found = (where for key, where in sources.items() if f"{key}.".startswith(f"{name}."))
            return ", ".join(dict.fromkeys(found)) or "default"

        values = dict(leaves(config)) | models
        return {name: {"value": value, "source": source(name)} for name, value in values.items()}

    async def wait(self, run_id: str | None = None, timeout: float | None = None) -> Status:
        if not isinstance(timeout, int | float | None):
            raise UsageError(f"timeout is a number of seconds, not {timeout!r}")
        self._refuse_inside_a_run()
        id = self._named(run_id)
        with anyio.move_on_after(timeout):
            while self.is_active(id):
                await anyio.sleep(_POLL_SECONDS)
        return self._status(id)

    def is_active(self, id: str) -> bool:
        lease = self._store.lease()
        return bool(lease and lease.run == id)

    def _ids(self, limit: int) -> list[str]:
        """Looking must not create the state folder."""
        return self._store.ids(limit) if (self._root.path / RUNS).exists() else []

    def _named(self, run_id: str | None) -> str:
        if not (ids := self._ids(1)):
            raise UsageError(f"no goal has been set in {self._root.path.parent}")
        return ids[0] if run_id is None else str(run_id)

    def _status(self, id: str) -> Status:
        run, meter = self._load(id)
        return run.status(meter)

    def _load(self, id: str) -> tuple[Checkpoint, Meter]:
        store = self._store
        run, meter = store.load(id)
        if run.state != "running" or self.is_active(id):
            return run, meter
        with store.transaction():  # Nobody can take the run up meanwhile.
            run, meter = store.load(id)
            if run.state == "running" and not self.is_active(id):
                run.state, run.reason = "halted", "its engine died"
                with contextlib.suppress(UntrustedError):  # To save it would be to sign it.
                    store.load(id, signed=True)
                    conclude(store, run, meter, run.state, run.reason)
        return run, meter

    # Starting

    async def set(self, condition: str, checks: Any, overrides: Overrides) -> Status:
        self._refuse_inside_a_run()
        options, given = self._options(), nested(overrides)
        condition, checks = _text(condition, "the condition"), _commands(checks)
        model = given.pop("model", None)
        config = goal_settings.config(options, given)
        origin = await admit(options.cwd, self._confines)
        settings = goal_settings.at_start(options, model, config)
        await offload(confinement.check, options)
        if self._store.lease():
            await self._halt("replaced by another goal")
            origin = await admit(options.cwd, self._confines)  # It may have just delivered.
        commit = origin.commit
        run = Checkpoint(
            fresh_name(), condition, checks, config, origin, commit, commit, time.time()
        )
        run.overrides, run.settings = merged(options.settings.goal.given, given), settings
        return self._start(run, Meter(), "admitted", condition=condition)

    async def resume(self, run_id: str | None, overrides: Overrides) -> Status:
        id = self._named(run_id)
        run, meter = self._load(id)
        if run.state == "running" and overrides in ({}, {"model": run.settings["model"]}):
            return run.status(meter)
        run, meter = await self._reopen(id, overrides)
        if run.conflict and not run.conflict.answer:
            raise UsageError(f"run {id} waits for a person: {run.conflict.reason}")
        return self._start(run, meter, "resumed")

    async def continue_(self, run_id: str | None, note: str | None, overrides: Overrides) -> Status:
        notes = [_text(note, "the note")] if note else []
        run, meter = await self._reopen(self._named(run_id), overrides)
        run.notes, run.adopting = [*run.notes, *notes], True
        if run.conflict:
            run.conflict.answer = "advised" if notes else "resolved"
        return self._start(run, meter, "resumed", note=note or "")

    async def _reopen(self, id: str, overrides: Overrides) -> tuple[Checkpoint, Meter]:
        self._refuse_inside_a_run()
        if self._status(id).state == "running":
            raise UsageError(f"run {id} is still going; `rlm goal clear` stops it")
        await self.wait(id, _GRACE_SECONDS)  # Its engine may be on the way out.
        options, given = self._options(), nested(overrides)
        run, meter = self._store.load(id, signed=not options.trust)
        if run.state == "achieved":
            raise UsageError(f"run {id} is achieved, so there is nothing to go on with")
        if not run.origin.folder.is_dir():
            raise UsageError(f"run {id} was set in {run.origin.folder}, which is gone")
        refuse_beyond(self._confines, run.origin.top)
        if checks := _commands(given.pop("checks", ())):
            if run.checks and checks != run.checks:
                raise UsageError(f"the checks of run {id} are frozen; set a new goal")
            run.checks = checks
        model = given.pop("model", None)
        run.overrides = merged(run.overrides, given)
        config = goal_settings.config(options, run.overrides).given_prices(unpriced=run.unpriced)
        if run.state == "budget_limited" and not decisions.raised(run.config, config):
            cap = decisions.cap_named(run.reason)
            raise UsageError(f"run {id} needs a higher cap ({run.reason}); raise {cap}")
        run.config = config
        run.settings = goal_settings.on_resume(run, options, model, in_session=bool(self._caller))
        return run, meter

    def _start(self, run: Checkpoint, meter: Meter, event: str, **data: Any) -> Status:
        store, options = self._store, self._options()
        run.state, run.reason, run.borrowed = "running", "", bool(options.lender)
        with store.transaction():
            store.take_lease(run.id)
            store.save(run, meter, event, None, data)
        try:
            self._host(run.id) if self._host and run.borrowed else self._detach(run, options)
        except BaseException:
            store.release_lease(run.id)
            raise
        return run.status(meter)

    def _detach(self, run: Checkpoint, options: Options) -> None:
        module = f"{__package__}.goal_host"
        arguments = [self._root.path, run.id, *["--trust"] * options.trust]
        with self._root.explaining(), (self._store.folder(run.id) / "engine.log").open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=run.origin.folder,
                env={k: v for k, v in os.environ.items() if k not in REDIRECTS}
                | {"RLM_CONFIG_DIR": str(config_dir().absolute())},
                start_new_session=True,
            )
        assert process.stdin
        with process.stdin:  # It begins when this closes.
            self._store.hand_lease(process.pid)
        threading.Thread(target=process.wait, daemon=True).start()

    @property
    def _confines(self) -> Path | None:
        """The one folder that a sandboxed caller may write."""
        options = self._options()
        return options.workspace if self._caller and options.settings.sandbox else None

    def _refuse_inside_a_run(self) -> None:
        own = self._options().environment_of(self._caller) if self._caller else {}
        if INSIDE_A_RUN in os.environ or INSIDE_A_RUN in own:
            raise UsageError("agents inside a goal's run cannot start, stop or wait for goals")

    # Stopping

    async def clear(self) -> Status:
        self._refuse_inside_a_run()
        latest = self._named(None)
        return self._status(await self._halt("cleared") or latest)

    def ask_to_stop(self, id: str, reason: str) -> None:
        self._store.ask_to_stop(id, reason)

    async def _halt(self, reason: str) -> str | None:
        """Returns the run that was active, once its processes are gone."""
        store = self._store
        if not (lease := store.lease()):
            return None
        store.ask_to_stop(lease.run, reason)
        with anyio.move_on_after(_GRACE_SECONDS):
            while lease.held if lease.killable else self.is_active(lease.run):
                await anyio.sleep(_POLL_SECONDS)
            return lease.run
        if not lease.killable:
            raise RLMError(
                f"run {lease.run} has been asked to stop, and has not yet. It is in process "
                f"{lease.pid} on {lease.machine}."
            )
        await offload(_kill, lease)
        run, meter = store.load(lease.run, signed=True)
        if run.state == "running":
            conclude(store, run, meter, "halted", reason)
        return lease.run


def _kill(lease: Lease) -> None:
    """Supervisors see that the engine has gone, and end all that they started."""
    with contextlib.suppress(psutil.Error, ProcessLookupError):
        engine = psutil.Process(lease.pid)
        family = [engine, *engine.children(recursive=True)]
        os.killpg(lease.pid, signal.SIGKILL)
        for survivor in psutil.wait_procs(family, 2)[1]:
            with contextlib.suppress(psutil.Error):
                survivor.kill()


def _text(text: Any, what: str) -> str:
    if not isinstance(text, str) or not text.strip():
        raise UsageError(f"{what} is empty, or is not text")
    if len(text) > _LONGEST_TEXT:
        raise UsageError(f"{what} is over {_LONGEST_TEXT:,} characters; refer to a file instead")
    if "\0" in text or text.encode(errors="replace").decode() != text:
        raise UsageError(f"{what} holds bytes that are not UTF-8 text")
    return text.strip()


def _commands(checks: Any) -> list[str]:
    many = checks if isinstance(checks, list | tuple) else [checks]
    return list(dict.fromkeys(_text(check, "a check") for check in many))
