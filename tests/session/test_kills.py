"""SIGKILL at any instant leaves a whole commit."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager

import pytest

import rlm
from rlm.session import upkeep
from rlm.session.root import StateRoot
from tests.session import stepper
from tests.support import is_gone, run, wait_until


class Host:
    def __init__(self, process):
        self.process = process
        self.reports = []

    def next_flush(self):
        while True:
            self.reports.append(report := json.loads(self.process.stdout.readline()))
            if report["flushed"]:
                return report

    def kill(self):
        self.process.kill()
        self.reports += map(json.loads, self.process.stdout.readlines())
        assert self.process.wait() == -signal.SIGKILL


@contextmanager
def start_host(missing):
    with subprocess.Popen([sys.executable, stepper.__file__], stdout=subprocess.PIPE) as process:
        try:
            assert json.loads(process.stdout.readline()) == {"missing": missing}
            yield Host(process)
        finally:
            process.kill()


def check_store(flushed):
    """Returns the cells whose effects are missing from the end."""
    with rlm.Session.open("test", read_only=True) as store:
        n, trail, blocks, stream = map(store.get, ("n", "trail", "blocks", "stream"))
        log, report = store.log(), store.restore_report
    assert trail[-1] == n
    assert [int.from_bytes(blocks[i << 20 :][:8]) for i in range(3)] == [n] * 3
    assert stream == random.Random(n).randbytes(900_000)
    assert flushed <= set(trail)
    assert trail[1:] == [record.cell for record in log[1:] if record.saved]
    assert report.missing_cells == [record.cell for record in log[1:] if record.cell > n]
    assert report.lost == {}
    return report.missing_cells


def kill_kernel(host, report):
    os.kill(report["kernel"], signal.SIGKILL)
    while (revived := host.next_flush())["kernel"] == report["kernel"]:
        pass
    since = host.reports[host.reports.index(report) + 1 :]
    told = " ".join(notice for one in since for notice in one["notices"])
    assert "restarted" in told
    lost = [one["cell"] for one in since if not one["flushed"]]
    assert len(lost) <= 1
    assert all(f"by cell {cell} are missing" in told for cell in lost)
    return revived, "kernel, cell lost" if lost else "kernel, nothing lost"


LONG = [pytest.mark.long, pytest.mark.timeout(3600)]


@pytest.mark.parametrize(
    ("kills", "seed"), [(12, 12), *(pytest.param(250, seed, marks=LONG) for seed in range(8))]
)
def test_a_kill_at_any_instant_leaves_a_whole_commit(session, project, kills, seed):
    run(session, stepper.SETUP)
    session.close()
    root, chance = StateRoot(project / ".rlm"), random.Random(seed)
    flushed, missing, outcomes = set(), [], Counter()

    def reach_a_random_instant(host):
        started = time.monotonic()
        report = host.next_flush()
        time.sleep(chance.uniform(0, 1.5) * (time.monotonic() - started))
        return report

    for _ in range(kills // 2):
        with start_host(missing) as host:
            host.next_flush()
            revived, outcome = kill_kernel(host, reach_a_random_instant(host))
            reach_a_random_instant(host)
            host.kill()
        wait_until(lambda kernel=revived["kernel"]: is_gone(kernel))
        flushed |= {report["cell"] for report in host.reports if report["flushed"]}
        missing = check_store(flushed)
        assert len(missing) <= 1
        outcomes.update([outcome, "host, cell lost" if missing else "host, nothing lost"])
        assert upkeep.verify(root, ["test"])[1] == []
        if chance.random() < 0.2:  # Or checking the whole history each time would take hours.
            upkeep.collect(root, keep=3, thin=["test"])
    print(dict(outcomes))


def test_flush_raises_for_a_cell_whose_kernel_died_before_it_was_saved(session):
    run(session, "x = 1")
    # A library's hook runs in the kernel itself, and so only once the cell has returned.
    run(session, "import os, numpy.random\nnumpy.random.get_state = lambda **_: os._exit(9)\nx = 2")
    with pytest.raises(rlm.StoreError, match="cell 2 is not saved"):
        session.flush()
    assert session.restore_report.missing_cells == [2]
    assert session.get("x") == 1
