"""`sh`."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

from rlm_kernel.mounts import Runtime
from rlm_kernel.toolbox.records import Completed


class Commands:
    def __init__(self, runtime: Runtime) -> None:
        pass

    def sh(
        self,
        cmd: str | Sequence[Any],
        timeout: float | None = None,
        check: bool = False,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, object] | None = None,
        input: str | bytes | None = None,
    ) -> Completed:
        """Run a shell command, or a list of arguments. Returns .returncode, .stdout, .stderr.

        `env` adds to the environment (None removes). `check` raises if the command fails.
        """
        command = cmd if isinstance(cmd, str) else _arguments(cmd)
        data = input.encode() if isinstance(input, str) else input
        with subprocess.Popen(
            command,
            shell=isinstance(cmd, str),
            cwd=cwd,
            env=None if env is None else _environment(env),
            stdin=subprocess.DEVNULL if data is None else subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            process_group=0,
        ) as process:
            try:
                stdout, stderr = map(_text, process.communicate(data, timeout))
            except BaseException as error:
                # Killing only the shell would leave its pipeline running.
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
                if isinstance(error, subprocess.TimeoutExpired):
                    error.stdout, error.stderr = _text(error.stdout), _text(error.stderr)  # type: ignore[assignment]
                    _quote(error)
                raise
        if check and process.returncode:
            failure = subprocess.CalledProcessError(process.returncode, command, stdout, stderr)
            _quote(failure)
            raise failure
        return Completed(process.returncode, stdout, stderr)


def _environment(changes: Mapping[str, object]) -> dict[str, str]:
    merged = {**os.environ, **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def _quote(error: Any) -> None:
    """A traceback is all that the model sees of an error, so put the output's end in it."""
    for output in filter(None, map(str.rstrip, (error.stdout, error.stderr))):
        error.add_note(output[-2000:])


def _text(data: bytes | None) -> str:
    return (data or b"").decode(errors="replace")


def _arguments(parts: Sequence[Any]) -> list[str]:
    if not isinstance(parts, Sequence) or isinstance(parts, bytes):
        raise TypeError(f"the command must be text or a list, not {type(parts).__name__}")
    if not parts:
        raise ValueError("the command is empty")
    for index, part in enumerate(parts):
        if not isinstance(part, str | bytes | os.PathLike | int | float):
            raise TypeError(f"argument {index} of the command is {part!r}; give text or a path")
    return [str(part) if isinstance(part, int | float) else os.fsdecode(part) for part in parts]
