"""Measures saving and resuming a 512 MB namespace, beside a bare ipykernel, dill and Kishu.

"Durable" is a cell and its commit. Figures are medians of interleaved samples, but for those in
the columns of dill and Kishu, most of which are one sample.
"""

import argparse
import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from benchmarks import subjects
from benchmarks.measure import KIB, MIB, Sample, duration, interleaved, size, table, timed
from benchmarks.subjects import Dill, Kishu, Rlm

_Subject = TypeVar("_Subject", Rlm, Dill)
_QUICK, _SLOW = 101, 9
"""How many samples to take of what lasts milliseconds, and of what lasts about a second."""
_NOOP, _INCREMENT = "pass", "x += 1"
_APPEND, _READ = "rows.append({'id': len(rows), 'name': 'new', 'score': 0.5})", "rows[0]['id']"
_READERS = "len(rows)", "rows[0]", "best = [row['id'] for row in rows if row['score'] > 70_000]"
_OTHER_READER = "__import__('random').choice(rows)"
_MENTIONS = {
    "`rows` in a comment": "x += 1  # rows",
    "`docker exec` in a string": "line = 'docker exec'",
}
_PROCESS_STATE = """
import logging, textwrap, warnings, helpers
logging.basicConfig(level="INFO"); warnings.simplefilter("ignore", pd.errors.PerformanceWarning)
pd.options.display.float_format = "{:.2f}".format; textwrap.fill = str.upper; helpers.SEEN.append(1)
"""
_UNITS: dict[str, Callable[[float], str]] = {"seconds": duration, "written": size, "memory": size}


@dataclass(frozen=True)
class Line:
    measure: str
    field: str
    """Which of a sample's figures it is about."""
    ours: Sample
    limit: float
    """A multiple of the peer's figure, or with no peer, the figure itself."""
    peer: tuple[str, Sample] | None = None
    dill: Sample | None = None
    kishu: Sample | None = None

    def cells(self) -> list[str]:
        show, figure = _UNITS[self.field], getattr(self.ours, self.field)
        if self.peer is None:
            held, judged = figure <= self.limit, ["", "", f"≤ {show(self.limit)}"]
        else:
            theirs = getattr(self.peer[1], self.field)
            held, ratio = figure <= self.limit * theirs, figure / theirs
            judged = [f"{self.peer[0]}: {show(theirs)}", f"{ratio:.2f}×", f"≤ {self.limit:g}×"]
            if self.limit < 1 and (1 / self.limit).is_integer():
                judged[1:] = f"{1 / ratio:.1f}× faster", f"≥ {1 / self.limit:g}× faster"
        others = [show(getattr(one, self.field)) if one else "" for one in (self.dill, self.kishu)]
        return [self.measure, show(figure), *judged, "held" if held else "**missed**", *others]


class Bench:
    """Starts each subject when a row first needs it."""

    def __init__(self, top: Path, scale: float, kishu: str | None, stack: contextlib.ExitStack):
        self.scale, self.kishu_python = scale, kishu
        self._top, self._stack = top, stack
        self.kishus_first_save: Sample | None = None

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._top))

    @contextlib.contextmanager
    def anew(self, kind: Callable[[Path], _Subject]) -> Iterator[_Subject]:
        with (
            tempfile.TemporaryDirectory(dir=self._top) as folder,
            contextlib.closing(kind(Path(folder))) as subject,
        ):
            yield subject

    @cached_property
    def rlm(self) -> Rlm:
        subject = self._stack.enter_context(contextlib.closing(Rlm(self.folder())))
        subject.fill(self.scale)
        return subject

    @cached_property
    def bare(self) -> Dill:
        subject = self._stack.enter_context(contextlib.closing(Dill(self.folder())))
        subject.build(self.scale)
        return subject

    @cached_property
    def kishu(self) -> Kishu | None:
        if self.kishu_python is None:
            return None
        subject = Kishu(self.folder(), self.kishu_python)
        self._stack.callback(subject.close)
        self.kishus_first_save = subject.fill(self.scale)
        return subject

    def on_kishu(self, code: str) -> Sample | None:
        return self.kishu.reply(code) if self.kishu else None

    def start_bare(self) -> Sample:
        return subjects.start_bare(self._top)


def start(bench: Bench) -> Iterator[Line]:
    takers = [lambda: subjects.start_rlm(bench.folder()), bench.start_bare]
    if python := bench.kishu_python:
        takers.append(lambda: subjects.start_kishu(bench.folder(), python))
    ours, bare, *kishu = interleaved(_SLOW, *takers)
    yield Line("Start to first result", "seconds", ours, 1.3, ("bare", bare), None, *kishu)
    command = [Path(sys.executable).with_name("rlm"), "--help"]
    ours, bare = interleaved(
        _SLOW, lambda: timed(lambda: subprocess.check_output(command)), bench.start_bare
    )
    yield Line("`rlm --help`", "seconds", ours, 0.3, ("bare start", bare))


def first_save(bench: Bench) -> Iterator[Line]:
    def with_rlm() -> Sample:
        with bench.anew(Rlm) as subject:
            return subject.fill(bench.scale)

    def with_dill() -> Sample:
        with bench.anew(Dill) as subject:
            subject.build(bench.scale)
            return subject.first_save()

    ours, dill = interleaved(_SLOW, with_rlm, with_dill)
    kishu = bench.kishu and bench.kishus_first_save
    held = "the namespace", Sample(0, memory=bench.bare.holds)
    yield Line("First save", "seconds", ours, 1 / 5, ("dill", dill), dill, kishu)
    yield Line("First save, peak memory", "memory", ours, 1.5, held, dill, kishu)


def noop(bench: Bench) -> Iterator[Line]:
    replies = [bench.rlm.reply, bench.bare.reply, *([bench.kishu.reply] if bench.kishu else [])]
    ours, bare, *kishu = interleaved(_QUICK, *(partial(reply, _NOOP) for reply in replies))
    yield Line("Reply to a no-op cell", "seconds", ours, 1.3, ("bare", bare), None, *kishu)


def increment(bench: Bench) -> Iterator[Line]:
    takers = partial(bench.rlm.durable, _INCREMENT), partial(bench.bare.reply, _NOOP)
    ours, bare = interleaved(_QUICK, *takers)
    others = bench.bare.durable(_INCREMENT), bench.on_kishu(_INCREMENT)
    yield Line("`x += 1`, durable", "seconds", ours, 2, ("bare no-op", bare), *others)
    yield Line("`x += 1`, written", "written", ours, 64 * KIB, None, *others)


def element(bench: Bench) -> Iterator[Line]:
    cells = (f"array[{n * 1_000_003} % len(array)] += 1" for n in itertools.count())
    subject = bench.rlm
    (ours,) = interleaved(3 * _SLOW, lambda: subject.durable(next(cells)))
    dill, kishu = bench.bare.durable(next(cells)), bench.on_kishu(next(cells))
    yield Line("One array element, durable", "seconds", ours, 1 / 100, ("dill", dill), dill, kishu)
    yield Line("One array element, written", "written", ours, 2 * MIB, None, dill, kishu)


def append(bench: Bench) -> Iterator[Line]:
    ours, dumps = interleaved(_SLOW, partial(bench.rlm.durable, _APPEND), bench.bare.pickle_rows)
    others = bench.bare.durable(_APPEND), bench.on_kishu(_APPEND)
    peer = "`pickle.dumps`", dumps
    yield Line("Append to the dicts, durable", "seconds", ours, 1.2, peer, *others)
    yield Line("Append to the dicts, written", "written", ours, MIB, None, *others)


def read(bench: Bench) -> Iterator[Line]:
    subject, bare = bench.rlm, bench.bare
    for name, code in zip(("`len(rows)`", "`rows[0]`", "A comprehension"), _READERS, strict=True):
        ours, theirs = interleaved(
            _QUICK, partial(subject.durable, code), partial(bare.reply, code)
        )
        yield Line(f"{name}, durable", "seconds", ours, 2, ("bare", theirs))
    takers = partial(subject.reply, _READ), partial(bare.reply, _READ)
    ours, theirs = interleaved(_QUICK, *takers)
    yield Line(
        "Read the dicts, reply", "seconds", ours, 1.3, ("bare", theirs), None, bench.on_kishu(_READ)
    )
    ours, dumps = interleaved(_SLOW, partial(subject.durable, _OTHER_READER), bare.pickle_rows)
    others = bare.durable(_OTHER_READER), bench.on_kishu(_OTHER_READER)
    yield Line("Any other read, durable", "seconds", ours, 0.7, ("`pickle.dumps`", dumps), *others)
    yield Line("Any other read, written", "written", ours, 64 * KIB, None, *others)


def mention(bench: Bench) -> Iterator[Line]:
    for name, code in _MENTIONS.items():
        ours, plain = interleaved(
            _QUICK, *(partial(bench.rlm.durable, c) for c in (code, _INCREMENT))
        )
        yield Line(f"{name}, durable", "seconds", ours, 1.1, ("`x += 1`", plain))


def instances(bench: Bench) -> Iterator[Line]:
    make = f"[Item(n) for n in range({int(100_000 * bench.scale)})]"
    with (
        contextlib.closing(Rlm(bench.folder())) as many,
        contextlib.closing(Rlm(bench.folder())) as one,
    ):
        for subject, count in ((many, 21), (one, 1)):
            subject.durable("class Item:\n    def __init__(self, n): self.n = n")
            for index in range(count):
                subject.durable(f"items_{index} = {make}")
        takers = (partial(subject.durable, "items_0[0].n += 1") for subject in (many, one))
        ours, alone = interleaved(2 * _SLOW, *takers)
    measure = "One instance, beside 20 lists of its class"
    yield Line(measure, "seconds", ours, 1.2, ("with no other list", alone))


def resume(bench: Bench) -> Iterator[Line]:
    (bench.rlm.folder / "helpers.py").write_text("SEEN = []")
    bench.rlm.durable(_PROCESS_STATE)
    ours, bare = interleaved(2 * _SLOW, bench.rlm.resume, bench.start_bare)
    others = bench.bare.resume(), bench.kishu.resume() if bench.kishu else None
    yield Line("Resume and read `x`", "seconds", ours, 0.9, ("bare start", bare), *others)
    yield Line("Resume, kernel's memory", "memory", ours, 100 * MIB, None, *others)


def _against_base(bench: Bench, case: str, factor: int, cells: list[str]) -> Iterator[Line]:
    with (
        bench.anew(Rlm) as grown,
        contextlib.closing(Rlm(bench.folder())) as base,
    ):
        base.fill(bench.scale)
        grown.fill(bench.scale * factor)
        for code in cells:
            grown.reply(code)
        takers = partial(grown.durable, _INCREMENT), partial(base.durable, _INCREMENT)
        ours, plain = interleaved(_QUICK, *takers)
        yield Line(f"`x += 1` {case}", "seconds", ours, 1.5, ("base case", plain))
        ours, plain = interleaved(_SLOW, grown.resume, base.resume)
        yield Line(f"Resume {case}", "seconds", ours, 1.5, ("base case", plain))


def larger(bench: Bench) -> Iterator[Line]:
    return _against_base(bench, "at 10× the size", 10, [])


def more_names(bench: Bench) -> Iterator[Line]:
    count = int(5000 * bench.scale)
    cell = "\n".join(f"name_{n} = [{n}, 'value {n}']" for n in range(count))
    return _against_base(bench, f"at {count:,} names", 1, [cell or _NOOP])


def more_cells(bench: Bench) -> Iterator[Line]:
    count = int(10_000 * bench.scale)
    return _against_base(bench, f"at cell {count:,}", 1, [_INCREMENT] * count)


# They run in this order: `resume` closes the session that the rows before it share.
_ROWS: dict[str, Callable[[Bench], Iterator[Line]]] = {
    "start": start,
    "first-save": first_save,
    "noop": noop,
    "increment": increment,
    "element": element,
    "append": append,
    "read": read,
    "mention": mention,
    "instances": instances,
    "resume": resume,
    "size": larger,
    "names": more_names,
    "cells": more_cells,
}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.namespace", description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="shrinks sizes, names and cells")
    parser.add_argument("--only", nargs="+", choices=_ROWS, metavar="ROW", help=", ".join(_ROWS))
    parser.add_argument(
        "--kishu",
        metavar="PYTHON",
        type=os.path.abspath,
        help="the interpreter of an environment with kishu, ipykernel, numpy and pandas",
    )
    parser.add_argument("--folder", help="where to write (default: the temporary folder)")
    arguments = parser.parse_args()
    if sys.platform != "linux":
        parser.error("bytes written and peak memory are read from /proc, so this needs Linux")
    if arguments.scale <= 0:
        parser.error("--scale must be above 0")
    return arguments


def main() -> None:
    arguments, lines = _arguments(), list[Line]()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # The warm-up compiles what kernels import.
    with contextlib.ExitStack() as stack:
        top = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=arguments.folder))).resolve()
        os.environ["RLM_CONFIG_DIR"] = str(top / "config")
        bench = Bench(top, arguments.scale, arguments.kishu, stack)
        for name, row in _ROWS.items():
            if name in (arguments.only or _ROWS):
                began = time.perf_counter()
                lines += row(bench)
                print(f"{name}: {time.perf_counter() - began:.0f} s", file=sys.stderr)
    header = ["Measure", "rlm", "Peer", "Ratio", "Target", "Result", "dill"]
    header += ["Kishu"] if arguments.kishu else []
    print(table(header, (line.cells()[: len(header)] for line in lines)))
    if arguments.scale != 1:
        print(f"\nAt scale {arguments.scale:g}. The targets are for scale 1.")


if __name__ == "__main__":
    main()
