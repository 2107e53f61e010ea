"""Runs programs with a reopen and without, and finds where they part.

To run one that a failure printed: `python -m tests.namespace.differential FILE`.
"""

import contextlib
import itertools
import os
import random
import re
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import rlm
from rlm_namespace.errors import StoreError
from tests.namespace.programs import Program, listing, parse

CELL_SECONDS = 20
HANG_SECONDS = 45
HASH_SEED = "1234"
_ADDRESS = re.compile(r"\b0x[0-9a-fA-F]{6,}")
# The members of a set, and a decimal context's flags, which Python lists in no promised order.
_UNORDERED = re.compile(r"(?<=\{)[^{}:]+(?=\})|(?<=flags=\[)[\w, ]+")
_MISHAP = re.compile(r"kernel died|kernel was restarted|is not saved")


class Seen(NamedTuple):
    stdout: str
    result: str | None
    error: str | None


Transcript = dict[Program, list[Seen]]


class Accident(Exception):
    """A hang, a crash or an unsaved cell, which spoils the session for every program in it."""

    def __init__(self, what: str, program: Program | None) -> None:
        super().__init__(what)
        self.program = program


class TooSlow(Accident):
    """A cell that is slow without any reopen, which is its own doing."""


@dataclass(frozen=True)
class Difference:
    program: Program
    index: int
    """The first cell that differs."""
    straight: Seen
    resumed: Seen
    reasons: tuple[str, ...]
    """What was said of the program's variables. With none, the promise is broken."""

    def __str__(self) -> str:
        parts = zip(Seen._fields, self.straight, self.resumed, strict=True)
        return f"{self.program.name} differs at: {self.program.cells[self.index]}" + "".join(
            f"\n  {part}, straight: {_excerpt(one, other)}"
            f"\n  {part}, resumed:  {_excerpt(other, one)}"
            for part, one, other in parts
            if one != other
        )


def _excerpt(text: str | None, other: str | None) -> str:
    pairs = enumerate(itertools.zip_longest(text or "", other or ""))
    start = max(0, next((index for index, (a, b) in pairs if a != b), 0) - 60)
    return repr(text and text[start : start + 240])


class Run:
    """A session that records what its programs show, and that cannot hang the test."""

    def __init__(self, session: rlm.Session, folder: Path, seen: Transcript | None = None) -> None:
        self.seen = {program: list(cells) for program, cells in (seen or {}).items()}
        self._session, self._folder = session, folder
        self._is_resumed = seen is not None
        first = session.execute("__import__('os').getpid()")
        self._kernel = int(first.result)
        self._notices = list(first.notices)
        self._lost = dict(session.restore_report.lost)
        if missing := session.restore_report.missing_cells:
            session.close()
            raise Accident(f"cells {missing} were never saved", None)

    @classmethod
    def start(cls, parent: Path) -> Self:
        folder = Path(tempfile.mkdtemp(dir=parent)).resolve()
        return cls(rlm.Session.open("straight", cwd=folder, root=folder / ".rlm"), folder)

    def fork(self) -> "Run":
        """A fresh kernel on the stored state, while this one goes on."""
        with self._watched("forking"):
            copy = self._session.fork("resumed")
        return Run(copy, self._folder, self.seen)

    def reopen(self) -> "Run":
        self.close()
        again = rlm.Session.open("straight", cwd=self._folder, root=self._folder / ".rlm")
        return Run(again, self._folder, self.seen)

    def close(self) -> None:
        with self._watched("closing"):
            self._session.close()

    def first_halves(self, programs: Sequence[Program]) -> None:
        for program in programs:
            self.seen[program] = [self._execute(cell, program) for cell in program.before]

    def second_halves(self) -> None:
        for program, seen in self.seen.items():
            seen += [self._execute(cell, program) for cell in program.after]
        self._lost |= self._session.restore_report.lost

    def differences_from(self, straight: "Run", control: "Run | None" = None) -> list[Difference]:
        """The first in each program, but none in a cell on which two straight runs disagree."""
        found = []
        for program, seen in self.seen.items():
            expected = straight.seen[program]
            again = (control or straight).seen[program]
            for index in range(program.reopen, len(seen)):
                if seen[index] != expected[index] == again[index]:
                    reasons = self._said_of(program, straight)
                    found.append(Difference(program, index, expected[index], seen[index], reasons))
                    break
        return found

    def _said_of(self, program: Program, straight: "Run") -> tuple[str, ...]:
        names = program.variables | program.imports
        if reasons := {reason for name, reason in self._lost.items() if name in names}:
            return tuple(sorted(reasons))
        # What both runs are told is not about the reopen. And a notice that mentions `torch` must
        # not excuse every program that imports it.
        notices = sorted(set(self._notices) - set(straight._notices))
        return tuple(one for one in notices if program.variables & set(re.findall(r"\w+", one)))

    def _execute(self, cell: str, program: Program) -> Seen:
        with self._watched(f"`{cell}`", program):
            result = self._session.execute(cell, timeout=CELL_SECONDS)
            self._session.flush()
        if result.status == "timeout" and not self._is_resumed:
            raise TooSlow(cell, program)
        if result.status not in ("ok", "error") or any(map(_MISHAP.search, result.notices)):
            raise Accident(f"`{cell}` gave: {result.text}", program)
        # An error brings hints, which mention variables but tell of no loss. The report does.
        if result.error:
            self._lost |= self._session.restore_report.lost
        else:
            self._notices += result.notices
        shown = result.result and self._masked(result.result)
        return Seen(self._masked(result.stdout), shown, result.error and result.error.type)

    def _masked(self, text: str) -> str:
        text = _UNORDERED.sub(lambda found: ", ".join(sorted(found[0].split(", "))), text)
        return _ADDRESS.sub("0x…", text).replace(str(self._folder), "…")

    @contextlib.contextmanager
    def _watched(self, step: str, program: Program | None = None) -> Iterator[None]:
        """A cell's timeout does not cover its save, so a kernel that hangs there is killed."""
        hung = threading.Event()

        def kill() -> None:
            hung.set()
            os.kill(self._kernel, signal.SIGKILL)

        timer = threading.Timer(HANG_SECONDS, kill)
        timer.start()
        try:
            yield
        except StoreError as error:
            raise Accident(f"{step} was not saved: {error}", program) from error
        finally:
            timer.cancel()
        if hung.is_set():
            raise Accident(f"{step} hung", program)


def run_straight(programs: Sequence[Program], parent: Path) -> Run:
    with contextlib.closing(Run.start(parent)) as run:
        run.first_halves(programs)
        run.second_halves()
    return run


def run_reopened(programs: Sequence[Program], parent: Path) -> Run:
    with contextlib.closing(Run.start(parent)) as first:
        first.first_halves(programs)
        with contextlib.closing(first.reopen()) as second:
            second.second_halves()
    return second


def run_forked(programs: Sequence[Program], parent: Path) -> tuple[Run, Run]:
    """Straight and resumed for the price of two kernels. They share a folder."""
    with contextlib.closing(Run.start(parent)) as straight:
        straight.first_halves(programs)
        with contextlib.closing(straight.fork()) as resumed:
            straight.second_halves()
            resumed.second_halves()
    return straight, resumed


def reproduction(programs: Sequence[Program]) -> str:
    command = "python -m tests.namespace.differential FILE"
    return f"To see it again, put this in a file and run `{command}`:\n{listing(programs)}"


def chosen_seed(*, fresh: bool) -> int:
    seed = int(os.environ.get("TEST_SEED") or (random.randrange(10**9) if fresh else 0))
    print(f"TEST_SEED={seed}")
    return seed


if __name__ == "__main__":
    given = [parse(sys.argv[1], Path(sys.argv[1]).read_text())]
    os.environ.setdefault("PYTHONHASHSEED", HASH_SEED)
    with tempfile.TemporaryDirectory() as scratch:
        reopened = run_reopened(given, Path(scratch))
        for one in reopened.differences_from(run_straight(given, Path(scratch))):
            sys.exit(f"{one}\n  named: {', '.join(one.reasons) or 'no'}")
