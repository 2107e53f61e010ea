"""Resumes a run again and again, and is killed each time at a later step of finishing a batch."""

import os
import signal
import sys

import anyio

import rlm
from rlm.agent import providers, sdk
from rlm.plan import running
from rlm.plan.driver import Driver
from rlm.plan.plan_files import PlanFiles
from rlm.runtime.hosting import EventUI, SessionHost
from rlm.session.evaluator import Evaluator
from tests.support import tree_of

STEPS = [
    (SessionHost, "turn"),
    (running, "begin_review"),
    (running, "intend"),
    (SessionHost, "branch"),
    (PlanFiles, "tick"),
    (running, "advance"),
]


def die_after(owner, name):
    step = getattr(owner, name)

    def dying(*arguments):
        step(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    async def dying_later(*arguments):
        await step(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(owner, name, dying_later if owner is SessionHost else dying)


async def resume(name, model, base_url):
    async with rlm.AsyncSession.open(name, model=model, base_url=base_url) as session:
        await Driver(SessionHost(tree_of(session), EventUI()), auto=True).run()


if __name__ == "__main__":
    sdk.Client(providers.choose(*sys.argv[2:]))  # Its imports then serve every process.
    Evaluator.warm = lambda self: None  # No batch has a cell.
    for step in STEPS:
        if not (child := os.fork()):
            die_after(*step)
            anyio.run(resume, *sys.argv[1:])
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        input()
