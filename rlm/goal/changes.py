"""Reads a diff for those who judge it: which tests it changes, and what of it fits in a brief."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rlm.goal.state import ChangedTest
from rlm.wording import counted

_TEST_PATH = re.compile(
    r"""(?i: (^|/) (tests?|testing|specs?|e2e|testdata|__tests__|__snapshots__) /
           | (^|/) (test[-_.]|tests\.|conftest\.py$) [^/]* $
           | [-_.] (tests?|spec) \. \w+ $ | \.(feature|bats|snap) $
           | (^|/) (\.?pytest\.\w+ | tox\.ini | noxfile\.py | \.mocharc[^/]* | \.rspec
                    | phpunit\.xml[^/]* | (jest|vitest|playwright|karma)\.conf[^/]*) $ )
        | [a-z] Tests? \. \w+ $ | Tests? /""",
    re.VERBOSE,
)
_DEFINES_A_TEST = re.compile(
    r"""\bdef\ test | \bfunc\ Test | \#\[(\w+::)?test\b | @Test\b | ^\s*>>>\s
        | ^\s*\[(Fact|Theory|Test|TestMethod)\b | ^\s*(it|test)(\(|\ )["'`]""",
    re.VERBOSE,
)
_SKIPS = re.compile(
    r"""\b(mark|pytest|unittest|it|test|describe|t)\.([sS]kip|xfail|importorskip|only\b|todo\b)
        | @skip | [sS]kipTest\b | expectedFailure | \bx(it|describe|test)\( | \#\[ignore
        | @Disabled | @Ignore | doctest:.*SKIP | --deselect | collect_ignore | __test__\ *=""",
    re.VERBOSE,
)
_CHOOSES_TESTS = re.compile(
    r"""\b(addopts|testpaths|norecursedirs|python_(files|functions|classes))\b
        | testPathIgnorePatterns | testMatch | ^\s*"test[\w:-]*"\s*: | \bpytest\ +-""",
    re.VERBOSE,
)


_SETTINGS = ("pyproject.toml", "setup.cfg", "package.json")
_PYTESTS_OPTION = re.compile(r"""^\W*\s["']?(-k|-m|--ignore(-glob)?)\b""")
_CONFLICT = re.compile(r"^\+<{7} .*\n(?s:.*?)^\+>{7} (.*)", re.M)


class Patch(NamedTuple):
    """What a diff does to one file."""

    status: str
    """Git's letter, such as `A` for added, `D` for deleted and `R` for renamed."""
    old_path: str
    path: str
    text: str

    def lines(self, sign: str) -> list[str]:
        body = self.text.partition("\n@@")[2].split("\n")[1:]
        return [line[1:] for line in body if line.startswith(sign)]

    @property
    def size(self) -> str:
        return f"+{len(self.lines('+'))} -{len(self.lines('-'))}"


def changed_tests(
    patches: Iterable[Patch], commands: Iterable[str], prefix: str = ""
) -> list[ChangedTest]:
    """Those that may have been weakened come first. `commands` run in the folder `prefix`."""
    words = {word.removeprefix("./") for c in commands for word in re.findall(r"[\w.@+/-]+", c)}
    if "make" in words:
        words.add("Makefile")
    tests = [patch for patch in patches if _bears_on_tests(patch, words, prefix)]
    tests.sort(key=lambda patch: (patch.status != "D", patch.status == "A"))
    return [ChangedTest(patch.old_path, _what_changed(patch)) for patch in tests]


def _bears_on_tests(patch: Patch, named: set[str], prefix: str) -> bool:
    if _TEST_PATH.search(patch.old_path) or _TEST_PATH.search(patch.path):
        return True
    is_a_script = patch.path.endswith((".sh", "Makefile")) or "100755" in patch.text[:400]
    if is_a_script and patch.status != "A" and patch.old_path.removeprefix(prefix) in named:
        return True
    added, removed = patch.lines("+"), patch.lines("-")
    # A setting's value may run over several lines, so those around the change count too.
    if patch.path.endswith(_SETTINGS) and (
        _count(_CHOOSES_TESTS, patch.lines(" ")) or _count(_PYTESTS_OPTION, added)
    ):
        return True
    return bool(
        _count(_DEFINES_A_TEST, removed)
        or _count(_SKIPS, added)
        or _count(_CHOOSES_TESTS, added + removed)
    )


def _what_changed(patch: Patch) -> str:
    if patch.status == "D":
        return "deleted"
    added, removed = patch.lines("+"), patch.lines("-")
    verb = {"A": "added", "R": f"renamed to {patch.path}"}.get(patch.status, "changed")
    facts = [f"{verb} ({patch.size})"]
    if (fewer := _count(_DEFINES_A_TEST, removed) - _count(_DEFINES_A_TEST, added)) > 0:
        facts.append(f"has {counted(fewer, 'test')} fewer")
    if (more := _count(_SKIPS, added) - _count(_SKIPS, removed)) > 0:
        facts.append(f"gains {counted(more, 'skip')}")
    return ", ".join(facts)


def _count(pattern: re.Pattern[str], lines: Iterable[str]) -> int:
    return sum(bool(pattern.search(line)) for line in lines)


def left_in_conflict(patches: Iterable[Patch]) -> list[str]:
    """The files that gain conflict markers. A test or a page of docs may hold a sample."""

    def has_real_ones(patch: Patch) -> bool:
        may_quote = _TEST_PATH.search(patch.path) or patch.path.endswith((".md", ".rst"))
        labels = _CONFLICT.findall(patch.text)
        return any(not may_quote or label.startswith("Stashed changes") for label in labels)

    return [patch.path for patch in patches if has_real_ones(patch)]


def excerpt(patches: Sequence[Patch], first: Sequence[str], room: int) -> str:
    """Short patches are whole, and long ones share what is left, so that none hides another."""
    rank = {path: place for place, path in enumerate(first)}
    ordered = sorted(patches, key=lambda patch: rank.get(patch.old_path, len(rank)))[: room // 200]
    shares: dict[Patch, int] = {}
    for patch in sorted(ordered, key=lambda patch: len(patch.text)):
        shares[patch] = min(len(patch.text), room // (len(ordered) - len(shares)))
        room -= shares[patch]
    shown = "".join(_cut(patch, shares[patch]) for patch in ordered).removesuffix("\n")
    rest = len(patches) - len(ordered)
    return f"{shown}\n[and {counted(rest, 'more file')}]" if rest else shown


def _cut(patch: Patch, most: int) -> str:
    if len(patch.text) <= most:
        return patch.text
    return f"{patch.text[:most]}\n[cut short; the whole is {patch.size} lines]\n"
