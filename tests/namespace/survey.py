"""Compares many programs in one session, and traces each difference to the least that shows it."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tests.namespace.differential import (
    Accident,
    Difference,
    Run,
    TooSlow,
    reproduction,
    run_forked,
    run_straight,
)
from tests.namespace.programs import Program

_WANTS_A_NAME = {"NameError", "ImportError", "ModuleNotFoundError"}
_MAX_TRACED = 6
"""Tracing takes several kernels, so later faults are printed as they were found."""


@dataclass
class Survey:
    folder: Path
    seeding: str = "pass"
    """The first cell of every session."""
    counts: Counter[str] = field(default_factory=Counter)
    named: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    faults: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {what}" for what, count in self.counts.items())
        reasons = (f"{len(who)} named: {why} ({', '.join(who)})" for why, who in self.named.items())
        return "\n  ".join((f"{counts}, {len(self.faults)} faults", *reasons))

    def compare(self, batch: Sequence[Program]) -> None:
        try:
            self._compare(batch)
        except Accident as accident:
            self._recover(batch, accident)

    def _recover(self, batch: Sequence[Program], accident: Accident) -> None:
        culprits = [accident.program] if accident.program in batch else batch
        if isinstance(accident, TooSlow):
            self.counts["too slow"] += len(culprits)
        else:
            names = ", ".join(program.name for program in culprits)
            self.faults.append(f"{names}: {accident}\n{reproduction(self._seeded(culprits))}")
        if rest := [program for program in batch if program not in culprits]:
            self.compare(rest)

    def _compare(self, batch: Sequence[Program]) -> None:
        straight, resumed = run_forked(self._seeded(batch), self.folder)
        ran = {program for program in batch if _really_ran(program, straight)}
        found = [one for one in resumed.differences_from(straight) if one.program in ran]
        if not all(one.reasons for one in found):
            control = run_straight(self._seeded(batch), self.folder)
            steady = [
                one for one in resumed.differences_from(straight, control) if one.program in ran
            ]
            ran -= {one.program for one in found} - {one.program for one in steady}
            found = steady
        self.counts["compared"] += len(ran)
        self.counts["unable to run or repeat"] += len(batch) - len(ran)
        named = {one.program for one in found if one.reasons}
        # What a named loss does to its neighbours, as through the random state, is named too.
        neighbours = [program for program in batch if program not in named]
        for difference in found:
            for reason in {re.sub(r" from cell \d+|^its ", "", one) for one in difference.reasons}:
                self.named[reason].append(difference.program.name)
            if not difference.reasons:
                self._trace(difference, neighbours)

    def _trace(self, difference: Difference, batch: list[Program]) -> None:
        program = difference.program
        if len(self.faults) >= _MAX_TRACED:
            self.faults.append(f"{difference}\nUntraced. {reproduction(self._seeded([program]))}")
            return
        if not self._repeats_itself(program, difference.index):
            self.counts.update({"compared": -1, "unable to run or repeat": 1})
            return
        sliced = program.sliced_for(difference.index)
        for suspect, company in ((sliced, [sliced]), (program, [program]), (program, batch)):
            if again := self._shown_by(suspect, company):
                least = self._seeded(self._fewest(suspect, company))
                self.faults.append(f"{again}\n{reproduction(least)}")
                return
        self.counts["that did not differ again"] += 1

    def _repeats_itself(self, program: Program, index: int) -> bool:
        """A few groups in a random order, as polars gives, often agree with one control run."""
        first, *others = (run_straight(self._seeded([program]), self.folder) for _ in range(4))
        return all(other.seen[program][index] == first.seen[program][index] for other in others)

    def _fewest(self, program: Program, company: list[Program]) -> list[Program]:
        """Bisect for the neighbour whose change to the process makes `program` differ."""
        others = [one for one in company if one != program]
        if len(others) > 1:
            for half in (others[: len(others) // 2], others[len(others) // 2 :]):
                fewer = [one for one in company if one == program or one in half]
                if self._shown_by(program, fewer):
                    return self._fewest(program, fewer)
        return company

    def _shown_by(self, program: Program, company: Sequence[Program]) -> Difference | None:
        straight, resumed = run_forked(self._seeded(company), self.folder)
        unnamed = (one for one in resumed.differences_from(straight) if not one.reasons)
        return next((one for one in unnamed if one.program == program), None)

    def _seeded(self, programs: Sequence[Program]) -> list[Program]:
        return [Program("seeding", (self.seeding,), reopen=1), *programs]


def _really_ran(program: Program, straight: Run) -> bool:
    return not _WANTS_A_NAME & {seen.error for seen in straight.seen[program]}
