"""The planner's three jobs: the first plan, amendments, and plans for recovery."""

from collections.abc import Awaitable, Callable, Sequence

from rlm.goal import decisions, openspec, preflight, prompts
from rlm.goal.misdirected import misdirected
from rlm.goal.ports import AgentFailed
from rlm.goal.replies import Plan, TaskSpec
from rlm.goal.site import Ending, Site
from rlm.goal.state import Task
from rlm_subagents.returns import Mismatch

_ASK_FOR_CRITERIA = 'Say how to check it: continue with a note, or with --check "COMMAND".'
_VACUOUS = (
    "Every check passes before any work is done, so they cannot show that the goal was reached. "
    "Give one that fails now. Answer again."
)


async def decompose(site: Site) -> None:
    await preflight.refuse_checks_that_cannot_start(site)
    run, vacuous = site.run, False

    async def vet(plan: Plan) -> None:
        nonlocal vacuous
        vacuous = False
        decisions.vet(plan.tasks, {}, run.config.max_tasks)
        if plan.checks and not run.checks:
            results = await site.test(plan.checks, run.head, site.gate)
            vacuous = not decisions.failures(results)
            if vacuous:
                raise Mismatch(_VACUOUS)

    try:
        plan = await _consult(site, "plan", prompts.first_plan(run), vet)
    except AgentFailed:
        if not vacuous:
            raise
        reason = f"the planner's checks pass before any work is done. {_ASK_FOR_CRITERIA}"
        raise Ending("halted", reason) from None
    if not (checks := run.checks or plan.checks):
        raise Ending("halted", f"nothing about this goal can be checked. {_ASK_FOR_CRITERIA}")
    run.checks = checks
    _adopt(site, plan.tasks, "planned", checks=checks)


async def amend(site: Site) -> None:
    run, requests = site.run, site.run.requests
    room = run.config.max_tasks - sum(task.round == run.round for task in run.tasks.values())

    async def vet(plan: Plan) -> None:
        decisions.vet(plan.tasks, run.tasks, room)

    specs: list[TaskSpec] = []
    refusal = "the planner changed nothing"
    if run.amendments >= run.config.max_amendments:
        refusal = "max_amendments is used up"
    else:
        try:
            specs = (await _consult(site, "amendment", prompts.amendment(run, room), vet)).tasks
        except AgentFailed as failure:
            refusal = str(failure)
        run.amendments += 1
    run.requests = []
    if specs:
        _adopt(site, specs, "amended", requests=[text for _, text in requests])
    else:
        site.enter("next", "amendment_declined", reason=refusal)


async def replan(site: Site) -> None:
    run = site.run
    if not (kind := decisions.recovery(run.replans, run.config)):
        raise Ending("unmet", "recovery is exhausted")

    def specs_of(plan: Plan) -> list[TaskSpec]:
        return decisions.renamed(plan.tasks, run.tasks, run.round + 1)

    async def vet(plan: Plan) -> None:
        decisions.vet(specs_of(plan), run.tasks, run.config.max_tasks)

    try:
        specs = specs_of(await _consult(site, f"{kind} replan", prompts.replan(run, kind), vet))
    except AgentFailed as failure:
        run.replans.append(kind)
        site.record("replan_failed", kind=kind, reason=str(failure))
    else:
        run.replans.append(kind)
        run.round += 1
        _adopt(site, specs, "replanned", kind=kind)


async def _consult(
    site: Site, subject: str, brief: str, vet: Callable[[Plan], Awaitable[None]]
) -> Plan:
    site.check_budget()
    checkout = await site.check_out(site.scratch("planner"), site.run.head)

    async def vet_with_commands(plan: Plan) -> None:
        commands = [*plan.checks, *(command for spec in plan.tasks for command in spec.commands)]
        if reason := await misdirected(commands, site.git):
            raise Mismatch(f"{reason} Answer again.")
        await vet(plan)

    return await site.ask("planner", subject, checkout, brief, Plan, vet_with_commands)


def _adopt(site: Site, specs: Sequence[TaskSpec], event: str, **data: object) -> None:
    run = site.run
    for spec in specs:
        for name, text in openspec.change(spec, run.condition).items():
            site.ports.journal.write(run.id, name, text)
    run.tasks |= {spec.id: Task(spec, run.round) for spec in specs}
    site.schedule()
    site.enter("next", event, tasks=[spec.id for spec in specs], **data)
