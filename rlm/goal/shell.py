"""The one place where a run executes a command that a config, a user or a model supplied."""

import os
from collections.abc import Callable
from pathlib import Path

import anyio

from rlm.goal.state import Check
from rlm.settings import Settings
from rlm_kernel.host.process import Birth, Process, kernel_environment, launch_plain
from rlm_namespace.masking import mask

INSIDE_A_RUN = "RLM_IN_GOAL"
_KEPT_BYTES = 6000


async def run_command(
    settings: Settings, confine: Callable[[Birth], Birth], command: str, cwd: Path, timeout: float
) -> Check:
    """It is confined and supervised as a kernel is, so nothing that it starts outlives it."""
    if "\0" in command or not command.strip():
        return Check(command, "is empty or holds a NUL character, and cannot be run", "")
    environment = kernel_environment(settings.pass_env) | {INSIDE_A_RUN: "1"}
    process = Process(lambda birth: launch_plain(confine(birth), command), cwd, environment)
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
    return Check(command, failure, cut + mask(tail.decode(errors="replace")).strip())
