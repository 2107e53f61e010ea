"""`/goal`. `rlm goal` does the same, and waits."""

from typing import TYPE_CHECKING

from rlm import text
from rlm.goal import views
from rlm.goal.phrase import Phrase, parse_line
from rlm.goal.records import Status
from rlm.goal.service import GoalService
from rlm.plugin import Host, Rest, command
from rlm_namespace.errors import UsageError

if TYPE_CHECKING:
    from rlm.goal.control import Goals

STARTS = ("set", "resume", "continue")


@command("goal")
async def goal(host: Host, condition: Rest = Rest("")) -> str:  # noqa: B008
    """Work unattended until it holds. Also clear, resume, continue, runs."""
    goals, phrase = host.service(GoalService).goals, parse_line(condition)
    if phrase.verb not in STARTS:
        return await shown(goals, phrase, await look(goals, phrase), host.ui.width)
    run = await start(goals, phrase)
    started = f"Goal {run.id} is running. /goal shows it, and /goal clear stops it."
    return "\n".join([*phrase.doubts, started])


async def start(goals: "Goals", phrase: Phrase) -> Status:
    flags = dict(phrase.flags)
    if phrase.verb == "set":
        return await goals.set(phrase.text, flags.pop("checks", ()), flags)
    if phrase.verb == "resume":
        return await goals.resume(phrase.run_id, flags)
    return await goals.continue_(phrase.run_id, phrase.text, flags)


async def look(goals: "Goals", phrase: Phrase) -> list[Status]:
    """The runs that `status`, `clear` or `runs` is about, once it is done."""
    if phrase.flags:
        raise UsageError("flags go with a condition, or with resume or continue")
    if phrase.run_id:
        return [await goals.status(phrase.run_id)]
    if phrase.verb == "runs" or not (latest := goals.latest()):
        return await goals.runs()
    return [await goals.clear() if phrase.verb == "clear" else latest]


async def shown(goals: "Goals", phrase: Phrase, found: list[Status], width: int | None) -> str:
    if not found:
        return "No goal has been set here."
    if phrase.verb != "runs":
        return views.status(found[0], await goals.advice(found[0].id), width)
    if phrase.run_id:
        return text.inert(await goals.report(phrase.run_id)).rstrip()
    return views.runs(found, width) + "\nAdd a run's id to see its report."
