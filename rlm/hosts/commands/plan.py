"""Commands of workstreams."""

import re

from rlm.api.systems.plan.driver import Driver
from rlm.hosts.commands.table import Desk, Rest, command
from rlm.hosts.plan_views import described
from rlm.plan.workstream import Workstream
from rlm_namespace.errors import UsageError

_RUN = re.compile(r"run(?: --review[= ](editor|auto))?")
_USAGE = "usage: /workstream plan | run [--review=editor|auto] | status | reset"


@command("workstream")
async def _workstream(desk: Desk, action: Rest = Rest("status")) -> str:  # noqa: B008
    """Work in reviewed batches: plan, run, status or reset."""
    stage = desk.user.stage
    match " ".join(action.split()):
        case "plan":
            return await Driver(stage).start()
        case "status":
            return described(await desk.core.live.plan.report())
        case "reset":
            return await Driver(stage).reset()
        case words if found := _RUN.fullmatch(words):
            await Driver(stage, auto=found[1] == "auto").run()
            return ""
        case words if re.match(r"run [^-]", words):
            raise UsageError("/workstream run takes no path: it runs the plan of this session")
    raise UsageError(_USAGE)


@command("todos")
async def _todos(desk: Desk) -> str:
    """Show the whole plan. The model does not see it."""
    return (await desk.core.live.plan.do(Workstream.whole_text)).rstrip()
