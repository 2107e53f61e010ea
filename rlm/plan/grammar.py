"""Reads a plan from Markdown, and ticks its boxes. All of it is pure."""

import bisect
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from rlm.plan.boxes import nearly_begins
from rlm.plan.markdown import Box, Heading, normalised, outline
from rlm.plan.records import Batch, PlanError, Problem, TooComplex

MAX_BYTES = 1 << 20
_MAX_NAME_BYTES = 120
_MAX_REPORTED = 50
# In scripts such as Devanagari and Thai, vowels are marks.
_WORD = r"(?:[\p{L}\p{N}][[\p{Mn}\p{Mc}]--\p{Variation_Selector}]*)+"


@dataclass(frozen=True)
class Section:
    heading: Heading
    text: str
    boxes: Sequence[Box]

    @property
    def name(self) -> str:
        return normalised(self.heading.text)

    @property
    def key(self) -> str:
        return folded(self.heading.text)

    @property
    def done(self) -> bool:
        return all(box.task.done for box in self.boxes)


@dataclass(frozen=True)
class Plan:
    data: bytes
    title: str
    preamble: str
    sections: Sequence[Section]

    @property
    def filename(self) -> str:
        return f"{name_for(self.title)}.md"

    @property
    def boxes(self) -> list[Box]:
        return [box for section in self.sections for box in section.boxes]

    @property
    def pending(self) -> Section | None:
        return next((section for section in self.sections if not section.done), None)

    def batch(self, section: Section) -> Batch:
        tasks = [box.task for box in section.boxes]
        index = bisect.bisect(self.sections, section.heading, key=lambda one: one.heading)
        return Batch(self.preamble, section.text, tasks, index, len(self.sections))

    def ticked(self, section: Section) -> bytes:
        return self._marked((box for box in section.boxes if not box.task.done), b"x")

    def cleared(self) -> bytes:
        return self._marked(self.boxes, b" ")

    def _marked(self, boxes: Iterable[Box], mark: bytes) -> bytes:
        lines = self.data.splitlines(keepends=True)  # For bytes, it ends lines as Markdown does.
        for box in boxes:
            markers, bracket, rest = lines[box.line - 1].partition(b"[")
            lines[box.line - 1] = markers + bracket + mark + rest[rest.index(b"]") :]
        return b"".join(lines)


def digest(*parts: str | bytes) -> str:
    joined = b"\0".join(part.encode() if isinstance(part, str) else part for part in parts)
    return hashlib.sha256(joined).hexdigest()


def folded(text: str) -> str:
    return normalised(normalised(text).casefold())


def name_for(title: str) -> str:
    import regex  # Most sessions have no plan, and it is slow to load.

    name = "_".join(regex.findall(_WORD, normalised(title), regex.V1))
    return name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore").rstrip("_")


def parse(data: bytes, called: str = "the plan") -> Plan:
    plan, problems = examine(data)
    if problems:
        lines = [f"line {one.line}: {one.message}" for one in problems[:_MAX_REPORTED]]
        if len(problems) > _MAX_REPORTED:
            lines.append(f"and {len(problems) - _MAX_REPORTED} more")
        raise PlanError("invalid_plan", "\n  ".join([f"{called} is invalid:", *lines]))
    return plan


@lru_cache(maxsize=2)  # A run reads each revision at every check.
def examine(data: bytes) -> tuple[Plan, list[Problem]]:
    """As much of the plan as can be read, and all that is wrong with it."""
    if problem := _unreadable(data):
        return Plan(data, "", "", []), [problem]
    text = re.sub(r"\r\n?", "\n", data.decode("utf-8-sig"))
    lines = text.split("\n")
    try:
        titles, headings, boxes, slips = outline(text)
    except TooComplex as error:
        return Plan(data, "", "", []), [error.problem]

    starts = [1, *(heading.line for heading in headings), len(lines) + 1]
    preamble, *texts = ("\n".join(lines[a - 1 : b - 1]) for a, b in itertools.pairwise(starts))
    cuts = [bisect.bisect_left(boxes, (line,)) for line in starts]
    early, *shares = (boxes[a:b] for a, b in itertools.pairwise(cuts))
    sections = list(map(Section, headings, map(str.rstrip, texts), shares))
    problems = [
        *_title_problems(titles, headings),
        *_batch_problems(sections, early, len(text.rstrip().split("\n")), slips),
        *slips,
    ]
    title = normalised(titles[0].text) if titles else ""
    plan = Plan(data, title, preamble.rstrip().lstrip("\n"), sections)
    return plan, sorted(problems, key=lambda problem: problem.line)


def _unreadable(data: bytes) -> Problem | None:
    if len(data) > MAX_BYTES:
        return Problem(1, "too_large", "a plan has at most 1 MiB")
    try:
        data.decode()
        at = data.find(b"\0")
    except UnicodeDecodeError as error:
        at = error.start
    if at < 0:
        return None
    line = len(data[: at + 1].splitlines())
    return Problem(line, "not_utf8", "this is not UTF-8 text; save the plan as UTF-8")


def _title_problems(titles: Sequence[Heading], headings: Sequence[Heading]) -> Iterator[Problem]:
    if not titles:
        yield Problem(1, "no_title", "there is no title; begin with one, as in `# Title`")
        return
    title, *others = titles
    if not name_for(title.text):
        yield Problem(title.line, "empty_title", "the title needs a letter or a digit")
    if headings and headings[0].line < title.line:
        yield Problem(title.line, "late_title", "the title must come before the first batch")
    for other in others:
        message = f"a second title, after line {title.line}; a batch begins with `##`"
        yield Problem(other.line, "extra_title", message)


def _batch_problems(
    sections: Sequence[Section], early: Sequence[Box], last_line: int, slips: Sequence[Problem]
) -> Iterator[Problem]:
    for box in early:
        message = "a checkbox before the first batch; move it under a `##` heading"
        yield Problem(box.line, "preamble_task", message)
    if not sections:
        yield Problem(last_line, "no_batch", "there is no batch; begin one with `## Heading`")
    seen: dict[str, int] = {}
    unclear = {slip.line for slip in slips if slip.code == "unclear_task"}
    for section in sections:
        line = section.heading.line
        if not section.key:
            yield Problem(line, "empty_heading", "this batch's heading is empty")
        elif (first := seen.setdefault(section.key, line)) != line:
            message = f"this heading repeats line {first}; case and spacing do not count"
            yield Problem(line, "duplicate_heading", message)
        if not section.boxes and unclear.isdisjoint(
            range(line, line + section.text.count("\n") + 1)
        ):
            yield Problem(line, "no_tasks", f"this batch has no checkbox; {_hint(section)}")


def _hint(section: Section) -> str:
    for number, line in enumerate(section.text.split("\n"), section.heading.line):
        if nearly_begins(line):
            return f"line {number} counts only as `- [ ] task`, outside code and HTML"
    if section.heading.underlined:
        return "if the dashes below it are a rule, put a blank line before them"
    return "add one, as in `- [ ] task`"
