"""Tells one hand's edits of a file from another's: those of `setup`, or of a merge's sides."""

import io
import re
from collections import Counter, defaultdict
from typing import NamedTuple

from rlm.goal.git.runner import Runner

_HUNK = re.compile(rb"^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@", re.M)
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


class _Hunk(NamedTuple):
    replaced: range
    lines: list[bytes]


def is_text(blob: bytes) -> bool:
    """Whether its lines can be merged. Those of a pointer to an LFS object cannot."""
    return b"\0" not in blob[:8000] and not blob.startswith(_LFS_POINTER)


def is_dropped(base: bytes, side: bytes, other: bytes, merged: bytes) -> bool:
    """Whether a merge lacks what one side did. It goes by words, as lines are often combined."""
    if side in (base, merged):
        return False
    if merged in (base, other, b""):
        return True
    versions = base, side, other, merged
    if not all(map(is_text, versions)):
        return False
    old, ours, theirs, new = (Counter(re.findall(rb"[\w\x80-\xff]+", one)) for one in versions)
    return any(new[word] <= min(old[word], theirs[word]) for word in ours - old)


async def without_setup(git: Runner, committed: str, prepared: str, edited: str) -> str:
    """The blob `edited`, less what `prepared` had changed. Where both did, the agent wins.

    A three-way merge would call lines that merely adjoin a conflict, as when both append.
    """
    blobs = [await git.output("cat-file", "blob", id) for id in (committed, prepared, edited)]
    if not all(map(is_text, blobs)):
        return edited
    old, base, new = (io.BytesIO(blob).readlines() for blob in blobs)
    work = await _hunks(git, prepared, edited, new)
    touched = {number for hunk in work for number in hunk.replaced}
    undoing = await _hunks(git, prepared, committed, old)
    undoing = [hunk for hunk in undoing if not hunk.lines or touched.isdisjoint(hunk.replaced)]
    dropped = touched.union(*(hunk.replaced for hunk in undoing))
    before: dict[int, list[bytes]] = defaultdict(list)
    for hunk in (*undoing, *work):
        before[hunk.replaced.start] += hunk.lines
    lines: list[bytes] = []
    for number in range(len(base) + 1):
        lines += before[number] + ([] if number in dropped else base[number : number + 1])
    ended = [line if line.endswith(b"\n") else line + b"\n" for line in lines[:-1]]
    return await git.text("hash-object", "-w", "--stdin", input=b"".join(ended + lines[-1:]))


async def _hunks(git: Runner, old: str, new: str, new_lines: list[bytes]) -> list[_Hunk]:
    flags = "-U0", "--inter-hunk-context=0", "--text", "--no-ext-diff", "--no-textconv"
    found = _HUNK.findall(await git.output("diff", *flags, old, new))
    spans = ((_span(*numbers[:2]), _span(*numbers[2:])) for numbers in found)
    return [_Hunk(gone, new_lines[come.start : come.stop]) for gone, come in spans]


def _span(first: bytes, count: bytes) -> range:
    """Lines count from 1, and an empty span is named for the line before it."""
    length = int(count or 1)
    start = int(first) - bool(length)
    return range(start, start + length)
