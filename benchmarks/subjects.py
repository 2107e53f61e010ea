"""rlm and its peers, each holding the same namespace."""

import contextlib
import json
import os
import time
from dataclasses import replace
from pathlib import Path

import rlm
from benchmarks import measure
from benchmarks.measure import MIB, BareKernel, Sample, timed

_IMPORTS = "import numpy as np, pandas as pd"


def workload(scale: float) -> str:
    """512 MB at scale 1. It is random, so that it neither repeats nor compresses away."""

    def scaled(count: int) -> int:
        return max(1, int(count * scale))

    # The string is first, so that the bytes it is made from do not set the peak.
    return f"""
text = np.random.default_rng(0).bytes({scaled(32 * MIB)}).hex()
array = np.random.default_rng(1).random({scaled(32 * MIB)})
frame = pd.DataFrame(np.random.default_rng(2).random(({scaled(2 * MIB)}, 8)), copy=False)
rows = [{{"id": i, "name": f"row {{i}}", "score": i / 7}} for i in range({scaled(500_000)})]
x = 0
"""


class Rlm:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._session = self._open()
        self._pids = [os.getpid(), _kernel_pid(self._session)]

    def _open(self) -> rlm.Session:
        return rlm.Session.open(root=self.folder / ".rlm", cwd=self.folder)

    def fill(self, scale: float) -> Sample:
        """The first save, less the cell's own time. Memory is host and kernel's rise to a peak."""
        self.durable(_IMPORTS)
        measure.reset_peak_memory(self._pids)
        before, written = measure.memory(self._pids), measure.bytes_written(self._pids)
        start = time.perf_counter()
        cell = _run(self._session, workload(scale))
        self._session.flush()
        return Sample(
            time.perf_counter() - start - cell.duration,
            measure.bytes_written(self._pids) - written,
            measure.peak_memory(self._pids) - before,
        )

    def reply(self, code: str) -> Sample:
        sample = timed(lambda: _run(self._session, code))
        self._session.flush()
        return sample

    def durable(self, code: str) -> Sample:
        def work() -> None:
            _run(self._session, code)
            self._session.flush()

        return timed(work, self._pids)

    def resume(self) -> Sample:
        """Leaves the session closed."""
        self.close()
        start = time.perf_counter()
        with self._open() as session:
            _run(session, "x")
            seconds = time.perf_counter() - start
            return Sample(seconds, memory=measure.peak_memory([_kernel_pid(session)]))

    def close(self) -> None:
        self._session.close()


def _run(session: rlm.Session, code: str) -> rlm.CellResult:
    result = session.execute(code, timeout=900)
    if result.status != "ok":
        raise RuntimeError(f"{code}: {result.text}")
    return result


def _kernel_pid(session: rlm.Session) -> int:
    return int(_run(session, "__import__('os').getpid()").result or "")


def start_rlm(folder: Path) -> Sample:
    start = time.perf_counter()
    with rlm.Session.open(root=folder / ".rlm", cwd=folder) as session:
        _run(session, "1")
        return Sample(time.perf_counter() - start)


def start_bare(folder: Path) -> Sample:
    start = time.perf_counter()
    with contextlib.closing(BareKernel(folder)):
        return Sample(time.perf_counter() - start)


class Peer:
    """A bare kernel that holds the workload, and a way to save it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.kernel = self._start()
        self.holds = 0
        """The memory that the workload takes."""

    def _start(self) -> BareKernel:
        return BareKernel(self._folder)

    def _load(self) -> str:
        raise NotImplementedError

    def reply(self, code: str) -> Sample:
        return timed(lambda: self.kernel.run(code), [self.kernel.pid])

    def resume(self) -> Sample:
        load, start = self._load(), time.perf_counter()
        with contextlib.closing(self._start()) as kernel:
            kernel.run(load)
            kernel.run("x")
            return Sample(time.perf_counter() - start, memory=measure.peak_memory([kernel.pid]))

    def close(self) -> None:
        self.kernel.close()


class Dill(Peer):
    """Also the bare kernel. Its dump is not synced to disk, which is in its favour."""

    _DUMP = "__import__('dill').dump_module('session.pkl')"

    def build(self, scale: float) -> None:
        self.kernel.run(f"{_IMPORTS}, dill")
        before = measure.memory([self.kernel.pid])
        self.kernel.run(workload(scale))
        self.holds = measure.memory([self.kernel.pid]) - before

    def first_save(self) -> Sample:
        pids = [self.kernel.pid]
        measure.reset_peak_memory(pids)
        empty, sample = measure.memory(pids) - self.holds, self.reply(self._DUMP)
        return replace(sample, memory=measure.peak_memory(pids) - empty)

    def durable(self, code: str) -> Sample:
        return self.reply(f"{code}\n{self._DUMP}")

    def pickle_rows(self) -> Sample:
        dumps = "lambda: __import__('pickle').dumps(rows, 5)"
        return Sample(self.kernel.value(f"__import__('timeit').timeit({dumps}, number=1)"))

    def _load(self) -> str:
        if not (self._folder / "session.pkl").exists():
            self.kernel.run(self._DUMP)
        return "__import__('dill').load_module('session.pkl')"


class Kishu(Peer):
    """It commits in a hook, before the reply. Its test mode lets it run with no browser."""

    def __init__(self, folder: Path, python: str) -> None:
        self._python = python
        notebook = {"cells": [], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}
        (folder / "bench.ipynb").write_text(json.dumps(notebook))
        super().__init__(folder)

    def _start(self) -> BareKernel:
        env = {"ENV_KISHU_TEST_MODE": "1", "KISHU_PATH_ROOT": str(self._folder)}
        kernel = BareKernel(self._folder, self._python, env)
        try:
            # Silent, because its hook after a cell fails if its hook before that cell never ran.
            kernel.run("__import__('kishu').init_kishu('bench.ipynb')", silent=True)
        except BaseException:
            kernel.close()
            raise
        return kernel

    def fill(self, scale: float) -> Sample:
        pids, clock = [self.kernel.pid], "__import__('time').perf_counter()"
        self.kernel.run(_IMPORTS)
        measure.reset_peak_memory(pids)
        before = measure.memory(pids)
        sample = self.reply(f"began = {clock}\n{workload(scale)}\ntook = {clock} - began")
        peak = measure.peak_memory(pids) - before
        return Sample(sample.seconds - self.kernel.value("took"), sample.written, peak)

    def _load(self) -> str:
        commit = self.kernel.value("_kishu._kishu_branch.get_head().commit_id")
        return f"_kishu.checkout({commit!r}, skip_notebook=True)"


def start_kishu(folder: Path, python: str) -> Sample:
    start = time.perf_counter()
    with contextlib.closing(Kishu(folder, python)) as kishu:
        kishu.kernel.run("1")
        return Sample(time.perf_counter() - start)
