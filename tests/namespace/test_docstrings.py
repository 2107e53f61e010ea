"""The examples in libraries' docstrings do the same with a reopen, or the difference is named.

`-rP` shows the seed and the counts. `TEST_SEED` fixes the seed, and `DOCSTRINGS` sets the least
number of programs to compare from each library that has so many.
"""

import itertools
import os

import pytest

from tests.namespace import differential
from tests.namespace.docstrings import Library, programs_of
from tests.namespace.programs import parse
from tests.namespace.survey import Survey

LIBRARIES = [
    *map(Library, ("numpy", "pandas", "scipy", "sklearn", "xarray", "networkx", "matplotlib")),
    *map(Library, ("polars", "pyarrow")),
    Library("torch", generators=("numpy.random.seed", "torch.manual_seed")),
    Library("sympy", generators=("sympy.core.random.seed",)),
    Library("decimal", source="_pydecimal", generators=()),
    *(
        Library(name, generators=())
        for name in ("mpmath", "toolz", "statistics", "difflib", "collections", "enum")
    ),
]
BATCH = 40


@pytest.fixture(autouse=True)
def repeatable(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Threads add up floats in any order.


def check(library, folder, seed, count):
    if not library.is_installed:
        pytest.skip(f"{library.name} is not installed")
    wanted = int(os.environ.get("DOCSTRINGS", count))
    programs = programs_of(library, seed)
    survey = Survey(folder, library.seeding)
    while (missing := wanted - survey.counts["compared"]) > 0:
        # With some to spare, since a few will not run and another batch takes two kernels.
        if not (batch := list(itertools.islice(programs, min(BATCH, missing + 2)))):
            break
        survey.compare(batch)
    print(f"{library.name}: {survey}")
    if survey.faults:
        pytest.fail("\n\n".join(survey.faults), pytrace=False)
    assert survey.counts["compared"]


@pytest.mark.parametrize("library", LIBRARIES, ids=lambda library: library.name)
def test_a_sample_of_docstrings(library, tmp_path):
    check(library, tmp_path, differential.chosen_seed(fresh=False), count=2)


@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("library", LIBRARIES, ids=lambda library: library.name)
def test_many_docstrings(library, tmp_path):
    check(library, tmp_path, differential.chosen_seed(fresh=True), count=115)


def survey_of(folder, **programs):
    survey = Survey(folder)
    survey.compare([parse(name, "\n---\n".join(cells)) for name, cells in programs.items()])
    return survey


def test_only_a_difference_that_nothing_named_is_a_fault(tmp_path):
    planted = ["import os", "pids = {os.getpid(): 'mine'}", "# reopen", "pids[os.getpid()]"]
    survey = survey_of(
        tmp_path,
        planted=["needless = 1", *planted],
        exact=["kept = [1]", "# reopen", "kept"],
        named=["lazy = (n for n in range(3))", "# reopen", "next(lazy)"],
        unsteady=["import uuid", "# reopen", "uuid.uuid4()"],
        incomplete=["one = 1", "# reopen", "one + absent"],
    )
    [fault] = survey.faults
    assert fault.startswith("planted differs") and "needless" not in fault
    assert fault.endswith("\n---\n".join(planted))
    assert survey.named == {"generator": ["named"]}
    assert survey.counts == {"compared": 3, "unable to run or repeat": 2}


def test_a_crash_is_a_fault_and_spares_the_other_programs(tmp_path):
    survey = survey_of(
        tmp_path,
        crashing=["import os", "# reopen", "os._exit(3)"],
        exact=["kept = [1]", "# reopen", "kept"],
    )
    [fault] = survey.faults
    assert fault.startswith("crashing: `os._exit(3)`") and survey.counts["compared"] == 1
