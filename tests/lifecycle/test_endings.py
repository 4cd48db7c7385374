"""Cancels, failed teardowns, and a database or key that fails under a running job."""

import asyncio

import pytest
from support.emulator import in_virtual_time
from support.simulation.pods import Engine, Quirks
from support.simulation.rig import Rig

from podlease.errors import SupersededError
from podlease.testing.machines.faults import Host


@in_virtual_time
async def test_a_failed_teardown_is_owned_up_to_and_does_not_hide_the_jobs_error():
    async with Rig(Engine(exit_code=7)) as rig:
        refusing = rig.faults.fail("delete", 500)
        job = await rig.run()
        assert (job.reason, job.exit_code, job.pods[0].state) == ("engine_failed", 7, "unconfirmed")
        assert f"pod {job.pods[0].id} is gone" in rig.notices()[-1]
        refusing.end()
        await rig.sweep().task
        assert (rig.emulator.pods, rig.job().pods[0].state) == ([], "gone")


@pytest.mark.parametrize("bucket", [False, True])
@in_virtual_time
async def test_the_artifacts_are_listed_while_a_deletion_is_still_failing(bucket):
    async with Rig(bucket=bucket) as rig:
        rig.faults.fail("delete", 500)
        driver = rig.drive(await rig.submit())
        await rig.until(lambda: rig.db.jobs.get(1).result is not None)
        await asyncio.sleep(5)
        early, prefix = rig.job(), rig.db.jobs.get(1).snapshot_prefix
        await driver.task
        assert not early.ended and early.artifacts and early.artifacts == rig.job().artifacts
        assert (rig.db.jobs.get(1).snapshot_prefix, rig.job().status) == (prefix, "completed")


@in_virtual_time
async def test_no_second_pod_is_rented_while_the_first_may_live():
    async with Rig(quirks=[Quirks(free_disk=10)]) as rig:
        rig.faults.fail("delete", 500)
        job = await rig.run()
        assert (job.reason, len(rig.emulator.history)) == ("bad_host", 1)


@pytest.mark.parametrize("cancels", [1, 2, 40])
@in_virtual_time
async def test_a_cancel_collects_and_a_second_skips_that_but_never_the_release(cancels):
    async with Rig() as rig:
        running = rig.drive(await rig.submit())
        await rig.until_round(1)
        await asyncio.sleep(1)
        for _ in range(cancels):
            running.interrupt()
            await asyncio.sleep(0.02)
        await running.ended()
        assert running.task.cancelled()
        assert (rig.job().status, rig.job().pods[0].state, rig.emulator.pods) == ("cancelled", "gone", [])
        assert len(rig.job().artifacts) == 1
        assert bool(list(rig.home.rglob("manifest.json"))) == (cancels == 1)


@in_virtual_time
async def test_a_controller_that_wakes_after_an_attach_deletes_nothing():
    async with Rig(Engine(3, 10)) as rig:
        first = rig.drive(await rig.submit())
        await rig.until_round(1)
        first.suspend(5)
        second = rig.drive()
        first.interrupt()
        await first.ended()
        assert (type(first.error), len(rig.emulator.pods)) == (SupersededError, 1)
        await second.task
        assert (rig.job().status, [each.rounds_run for each in rig.machines]) == ("completed", [[1, 2, 3]])


@pytest.mark.parametrize("steps", range(1, 6))
@in_virtual_time
async def test_a_controller_that_wakes_after_an_attach_leaves_the_results_alone(steps):
    async with Rig() as rig:
        rig.at("blobs", lambda process: process.suspend(30), steps=steps)
        first = rig.drive(await rig.submit())
        await rig.until(lambda: first.suspended)
        await rig.drive().task
        await first.ended()
        await rig.witness.check_ending(rig.job())
        assert (rig.job().status, rig.witness.violations) == ("completed", [])


@in_virtual_time
async def test_a_create_that_is_sent_after_its_lease_was_closed_reopens_it():
    async with Rig() as rig:
        rig.at("create", lambda process: process.suspend(400), steps=2)
        first = rig.drive(await rig.submit())
        await rig.until(lambda: first.suspended)
        await rig.drive().task
        assert [lease.state for lease in rig.db.leases.of_job(1)] == ["closed", "closed"]
        await first.ended()
        assert (len(rig.emulator.pods), rig.job().pods[0].state) == (1, "unconfirmed")
        await rig.sweep().task
        assert (rig.emulator.pods, rig.db.leases.unclosed()) == ([], [])


@in_virtual_time
async def test_taking_a_job_is_tried_again_when_the_answer_is_lost():
    async with Rig() as rig:
        rig.failing_writes.append("unconfirmed")
        assert (await rig.run()).status == "completed"


@in_virtual_time
async def test_a_swap_waits_out_the_database():
    async with Rig(quirks=[Quirks(free_disk=10)]) as rig:

        def fail_once_checked(_):
            if any(lease.measured for lease in rig.db.leases.of_job(1)):
                rig.database_out_until = rig.now() + 200
            else:
                rig.at("write", fail_once_checked)

        rig.at("write", fail_once_checked)
        job = await rig.run()
        assert [pod.end_reason for pod in job.pods] == ["bad_host", "completed"]


@in_virtual_time
async def test_a_job_left_before_it_had_a_pod_is_not_said_to_have_a_snapshot():
    async with Rig() as rig:
        rig.at("catalog", lambda process: process.kill())
        rig.drive(await rig.submit())
        await asyncio.sleep(700)
        await rig.sweep().task
        assert (rig.job().reason, rig.job().pods) == ("lease_expired", [])
        assert "before any pod" in rig.job().message


@pytest.mark.parametrize("answer", [400, 500])
@in_virtual_time
async def test_a_write_that_fails_after_a_failed_create_leaves_no_second_open_lease(answer):
    async with Rig() as rig:
        rig.faults.fail("create", answer, times=1)
        rig.at("create", lambda _: rig.failing_writes.extend([None] * (answer == 500) + ["refused"]))
        running = rig.drive(await rig.submit())
        await rig.until_round(1)
        assert [lease.state for lease in rig.db.leases.of_job(1)].count("open") == 1
        await running.task
        assert rig.job().status == "completed"


@in_virtual_time
async def test_a_last_write_whose_answer_is_lost_is_no_error():
    async with Rig() as rig:

        def lose_the_last(_):
            if rig.db.leases.of_job(1)[0].state == "closed" and not rig.job().ended:
                rig.failing_writes.append("unconfirmed")
            rig.at("write", lose_the_last)

        rig.at("delete", lose_the_last)
        assert (await rig.run()).status == "completed"


@pytest.mark.parametrize("moment", ["health", "events"])
@in_virtual_time
async def test_a_key_that_is_refused_for_a_while_does_not_end_a_job_that_has_its_pod(moment):
    async with Rig(quirks=[Quirks(Host(boot_delay=8))]) as rig:

        def refuse(_):
            rig.faults.fail("list", 401, seconds=8)
            rig.offline_until = rig.now() + 0.1

        rig.at(moment, refuse)
        assert (await rig.run()).status == "completed"


@in_virtual_time
async def test_a_key_that_is_refused_before_the_rental_fails_the_job_by_name():
    async with Rig() as rig:
        rig.faults.fail("any", 401)
        job = await rig.run()
        assert job.reason == "provider_refused"
        assert "RUNPOD_API_KEY" in job.message


@in_virtual_time
async def test_a_pod_that_finished_and_then_lost_its_disk_is_not_given_the_work_again():
    async with Rig(bucket=True) as rig:
        running = rig.drive(await rig.submit())
        await rig.until_round(1)
        running.kill()
        pod = rig.emulator.pods[0]
        pod.host.proxy = "down"
        second = rig.drive()
        await rig.until(lambda: rig.machines[0].saved_at)
        rig.emulator.restart(pod.id, keep_disk=False)
        pod.host.proxy = "up"
        await second.task
        assert (rig.job().status, rig.machines[0].rounds_run, rig.witness.violations) == (
            "completed",
            [1, 2, 3],
            [],
        )
        assert rig.machines[0].disk.order is None
