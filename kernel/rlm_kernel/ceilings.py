"""Ceilings on what a kernel and its subprocesses may use. Its supervisor applies them."""

import os
import resource
import sys
from collections.abc import Mapping
from typing import NamedTuple

_VARIABLE = "RLM_CEILINGS"


class Ceilings(NamedTuple):
    """0 stands for none. Memory and CPU time are for each process."""

    memory_mb: int = 0
    cpu_seconds: int = 0
    max_processes: int = 0

    def environment(self) -> dict[str, str]:
        """Every way of starting a kernel carries variables."""
        return {_VARIABLE: " ".join(map(str, self))}

    @classmethod
    def carried_by(cls, environment: Mapping[str, str]) -> "Ceilings":
        return cls(*map(int, environment.get(_VARIABLE, "").split()))

    @classmethod
    def received(cls) -> "Ceilings":
        return cls.carried_by({_VARIABLE: os.environ.pop(_VARIABLE, "")})

    def with_memory(self, megabytes: int) -> "Ceilings":
        return self._replace(memory_mb=min(self.memory_mb or megabytes, megabytes))

    def unenforceable(self) -> list[str]:
        # Other systems accept a memory limit, and then let `mmap` pass it.
        return ["memory_mb"] if self.memory_mb and sys.platform != "linux" else []

    def impose(self) -> None:
        # Unlike RLIMIT_AS, RLIMIT_DATA leaves out address space that is only reserved.
        _lower(resource.RLIMIT_DATA, self.memory_mb << 20, self.memory_mb << 21)
        # At the soft limit comes SIGXCPU, which names the cause. At the hard, SIGKILL.
        _lower(resource.RLIMIT_CPU, self.cpu_seconds, self.cpu_seconds + 1)


def _lower(kind: int, soft: int, hard: int) -> None:
    if (present := resource.getrlimit(kind)[1]) != resource.RLIM_INFINITY:
        soft, hard = min(soft, present), min(hard, present)
    if soft:
        resource.setrlimit(kind, (soft, hard))
