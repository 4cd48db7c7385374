"""The driver tells a cancel of the job from an interrupt that only asks it to leave."""

import asyncio

import pytest
from support.emulator import in_virtual_time
from support.simulation.rig import Rig

from podlease.errors import SupersededError
from podlease.lifecycle.driver import Driver


@pytest.mark.parametrize("seconds_left", [0, 5], ids=["as its step ends", "during its step"])
@in_virtual_time
async def test_a_driver_that_is_interrupted_to_leave_does_not_cancel_the_job(seconds_left):
    async def attempt(context):
        driver, supervisor = await Driver.take(context, 1, {}), asyncio.current_task()

        async def step():
            supervisor.cancel()
            if seconds_left:
                await asyncio.sleep(seconds_left)

        await driver.supervise(step(), must_leave=lambda: driver.interrupted)

    async with Rig() as rig:
        await rig.submit()
        process = rig.start("driver", attempt)
        await process.ended()
        assert rig.db.jobs.get(1).cancel_asked_at is None
        assert isinstance(process.error, SupersededError)
