"""Declares workstreams."""

from rlm.plan import commands, driver
from rlm.plan.service import MOUNT, PlanState
from rlm.plugin import Host, System


class Plans(PlanState):
    async def idle(self, host: Host) -> None:
        await driver.Driver(host).settle()


SYSTEM = System(
    "plan",
    Plans,
    functions=(
        *(Plans.start, Plans.edit, Plans.read, Plans.run, Plans.current, Plans.fail, Plans.status),
        *(Plans._write, Plans._validate, Plans._watching, Plans._divert),
    ),
    mounts=(MOUNT,),
    commands=(commands.workstream, commands.todos),
    cli="rlm.plan.cli:register",
    uses=("memory",),
    fork=driver.make_fork,
)
