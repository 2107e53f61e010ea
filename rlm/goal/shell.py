"""The one place where a run executes a command that a config, a user or a model supplied."""

import os
import subprocess
from collections.abc import Callable
from pathlib import Path

import anyio

from rlm.goal.state import Check
from rlm.settings import Settings
from rlm_kernel.host.process import Process, ProcessLaunch, kernel_environment, launch_plain
from rlm_kernel.host.venv import imported_from_checkout, tracing_imports
from rlm_namespace.masking import mask

INSIDE_A_RUN = "RLM_IN_GOAL"
_KEPT_BYTES = 6000


async def run_command(
    settings: Settings,
    confine: Callable[[ProcessLaunch], ProcessLaunch],
    command: str,
    cwd: Path,
    timeout: float,
) -> Check:
    """It is confined and supervised as a kernel is, so nothing that it starts outlives it."""
    if "\0" in command or not command.strip():
        return Check(command, "is empty or holds a NUL character, and cannot be run", "")
    with tracing_imports() as tracing:
        environment = kernel_environment(settings.pass_env) | {INSIDE_A_RUN: "1"} | tracing

        def launch(launching: ProcessLaunch) -> subprocess.Popen[bytes]:
            launching = confine(launching)
            environment.update(launching.environment)
            return launch_plain(launching, command)

        failure, output = await _outcome(Process(launch, cwd, environment), timeout)
        if file := imported_from_checkout(environment):
            failure = (
                f"imported {file}, so it tested the checkout and not the agents' work. Have it "
                "start `python` by that name alone, or add to $PYTHONPATH in place of replacing it"
            )
    return Check(command, failure, output)


async def _outcome(process: Process, timeout: float) -> tuple[str, str]:
    """How it failed, if it did, and the end of its output."""
    tail, size = b"", 0
    try:
        with anyio.move_on_after(timeout) as clock:
            async with anyio.create_task_group() as tasks:

                async def read() -> None:
                    nonlocal tail, size
                    while True:
                        await anyio.wait_readable(process.output)
                        if not (data := os.read(process.output, 1 << 16)):
                            return
                        tail = (tail + data)[-_KEPT_BYTES:]
                        size += len(data)

                tasks.start_soon(read)
                await process.ended.wait()
                tasks.cancel_scope.deadline = anyio.current_time() + 1  # A stray may hold the pipe.
    finally:
        with anyio.CancelScope(shield=True):
            await process.close()
        os.close(process.output)
    failure = f"failed ({process.how_it_ended()})" if process.exit_code else ""
    if clock.cancelled_caught:
        failure = f"was stopped after {timeout:g} s (check_timeout)"
    cut = f"[{size - len(tail):,} bytes left out]\n" if size > len(tail) else ""
    return failure, cut + mask(tail.decode(errors="replace")).strip()
