"""A kernel is given up for its own silence alone."""

import asyncio
import os
import time

from rlm_kernel.host.watchdog import move_on_after_silence


def finishes(work, folder):
    async def watched():
        with move_on_after_silence(folder, 0.05, every=0.005):
            await work()
            return True
        return False

    return asyncio.run(watched())


def test_silence_ends_the_wait(project):
    assert not finishes(lambda: asyncio.sleep(30), project)


def test_signs_of_life_prolong_it_whatever_the_clock_says(project):
    async def save():
        for moment in range(1, 30):
            os.utime(project, (moment, moment))
            await asyncio.sleep(0.005)

    assert finishes(save, project)


def test_time_in_which_the_host_did_not_run_is_not_silence(project):
    async def suspended():
        time.sleep(0.1)
        await asyncio.sleep(0.01)

    assert finishes(suspended, project)
