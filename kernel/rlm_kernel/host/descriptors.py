"""Keeps enough file descriptors for kernels. ZeroMQ aborts the process if it finds none."""

import os
import resource

from rlm_kernel.host.process import KernelError

_WANTED = 10_240
"""The most that macOS allows."""
_SPARE = 64


def make_room_for_a_kernel() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or (used := len(os.listdir("/dev/fd"))) + _SPARE < soft // 2:
        return
    if soft < (most := _WANTED if hard == resource.RLIM_INFINITY else min(hard, _WANTED)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft := most, hard))
    if used + _SPARE > soft:
        raise KernelError(
            f"no more kernels fit under the limit of {soft} open files; raise `ulimit -n`, or "
            "lower --concurrency"
        )
