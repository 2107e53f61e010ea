"""`report.md`."""

from collections.abc import Iterator
from pathlib import Path

from rlm.goal.decisions import cap_named
from rlm.goal.markdown import bullets, code, fenced, plain, sections, table
from rlm.goal.state import Check, Checkpoint, Meter
from rlm.wording import dollars


def render(run: Checkpoint, meter: Meter, folder: Path) -> str:
    tasks = run.tasks.values()
    results = {check.command: check for check in run.results}
    excursions = ((t.id, path) for t in tasks for path in t.excursions)
    bodies = {
        "Verdict": f"**{run.state}**: {plain(run.reason)}" if run.reason else f"**{run.state}**",
        "Gaps": bullets(map(plain, run.gaps)),
        "Checks": "\n\n".join(_check(command, results.get(command)) for command in run.checks),
        "Tasks": table(
            ("Task", "Wave", "State", "Setbacks", "Title"),
            ((t.id, t.wave, t.state, t.setbacks, t.spec.title) for t in tasks),
        ),
        "Blocked and skipped": "\n\n".join(
            f"{code(t.id)} is {t.state}:\n\n" + fenced("\n".join(t.findings))
            for t in run.in_state("blocked", "skipped")
        ),
        "Excursions": table(("Task", "Path"), excursions) or "None.",
        "Merges": table(
            ("Task", "By", "Commit"),
            ((t.id, t.merged_by, t.merged_as[:10]) for t in run.in_state("merged")),
        ),
        "Remaining debt": _debt(run),
        "Spend": _spend(run, meter),
        "Next steps": bullets(_next_steps(run, folder)),
    }
    return f"# Goal {run.id}\n\n{fenced(run.condition)}\n\n{sections(bodies)}\n"


def _check(command: str, result: Check | None) -> str:
    if result is None:
        return f"{code(command)} has not been run."
    verdict = f"{code(command)} {result.failure or 'passed'}."
    return f"{verdict}\n\n{fenced(result.output)}" if result.output else verdict


def _debt(run: Checkpoint) -> str:
    rows = [(d.id, d.task, d.path, d.severity, d.text) for d in run.debt if d.status == "open"]
    shown = table(("Id", "Task", "Path", "Severity", "Text"), rows) or "None."
    return f"{shown}\n\nThe sweep was {plain(run.sweep)}." if run.sweep else shown


def _spend(run: Checkpoint, meter: Meter) -> str:
    rows = (
        (role, used.requests, f"{used.total_tokens:,}", dollars(used).removeprefix("$"))
        for role, used in (meter.spend | {"total": meter.total}).items()
    )
    shown = table(("Role", "Calls", "Tokens", "USD"), rows)
    unpriced = " Some models have no known price, and count as free." if run.unpriced else ""
    return f"{shown}\n\nIt took {meter.seconds:,.0f} s.{unpriced}"


def advice(run: Checkpoint) -> str:
    """The one thing to do next."""
    if run.state == "achieved":
        return "" if run.delivered else f"Merge the work: `git merge {run.branch}`."
    if run.state == "budget_limited":
        flag = cap_named(run.reason).replace("_", "-")
        return f"Go on with `rlm goal resume {run.id}` and a higher --{flag}."
    if run.state == "unmet":
        return f"Commit to `{run.branch}`, or give advice: `rlm goal continue {run.id} [NOTE]`."
    if run.state == "running":
        return ""
    if run.conflict or not run.checks:
        return f"Go on with `rlm goal continue {run.id} [NOTE]`."
    return f"Go on with `rlm goal resume {run.id}`."


def _next_steps(run: Checkpoint, folder: Path) -> Iterator[str]:
    if first := advice(run):
        yield first
    for task in run.in_state("blocked"):
        yield f"The work on {code(task.id)} is in {code(str(folder / 'worktrees' / task.id))}."
    if run.head != run.base:
        yield f"See the changes: `git diff {run.base[:10]} {run.head[:10]}`."
    yield f"See the agents: `rlm stack -s {run.session}`."
