"""One job over two providers of different shapes: Vast.ai and RunPod."""

import asyncio

import pytest
from support.emulator import in_virtual_time
from support.simulation.pods import Engine, Quirks
from support.simulation.rig import Rig

from podlease.jobs.file.load import JobFile
from podlease.jobs.inputs.pack import pack_inputs
from podlease.lifecycle import reaper
from podlease.lifecycle.planning.planner import plan_job
from podlease.lifecycle.planning.submit import submit
from podlease.testing import Host

BOTH = "runpod,vast"


async def in_a_controller(rig, work):
    return await rig.start("command", work).task


async def plan_and_submit(rig, folder, providers=BOTH, **job):
    async def work(context):
        job_file = JobFile.of({"run": "engine", "model": "none", "gpu": "L40S", **job}, folder)
        inputs = pack_inputs(job_file, folder / "inputs.tar")
        plan = await plan_job(context, job_file, inputs, {}, provider_name=providers)
        await submit(context, plan, folder / "inputs.tar", runner="direct")
        return plan, {name: provider.account for name, provider in context.providers.items()}

    return await in_a_controller(rig, work)


@pytest.mark.parametrize("order", [("vast", "runpod"), ("runpod", "vast")])
@in_virtual_time
async def test_a_job_swaps_from_one_provider_to_the_other(tmp_path, order):
    async with Rig(Engine(3, 20), providers=BOTH) as rig:
        plan, accounts = await plan_and_submit(rig, tmp_path)
        assert {offer.provider for offer in plan.ranking.accepted} == set(order)
        if order[0] == "runpod":  # Vast has the cheapest offers, so it must be down at first
            rig.faults.fail("create", "unreachable", times=1)
        driver = rig.drive()
        await rig.until_round(2)
        rig.emulator.delete(rig.emulator.pods[0].id)
        await driver.task

        leases = rig.db.leases.of_job(1)
        assert accounts["runpod"] != accounts["vast"]
        assert [(each.provider, each.account) for each in leases] == [
            (name, accounts[name]) for name in order
        ]
        assert [[pod.id for pod in rig.emulator.of[name].history] for name in order] == [
            [each.pod_id] for each in leases
        ]
        assert [(each.state, each.end_reason) for each in leases] == [
            ("closed", "pod_lost"),
            ("closed", "completed"),
        ]
        assert (rig.job().status, rig.db.jobs.get(1).provider) == ("completed", order[1])
        assert 1 not in rig.machines[1].rounds_run
        assert (rig.emulator.pods, rig.witness.violations) == ([], [])


@in_virtual_time
async def test_the_reaper_sweeps_each_provider_of_a_job(tmp_path):
    # Neither pod can end itself: the first comes late of an unanswered create, and no container starts.
    async with Rig(quirks=[Quirks(Host(never_starts="no image"))] * 2, providers=BOTH) as rig:
        await plan_and_submit(rig, tmp_path, cloud="SECURE")
        rig.faults.fail("create", 500, times=1, takes_effect=True, late=100)
        driver = rig.drive()
        await rig.until(lambda: len(rig.emulator.pods) == 2)
        driver.kill()
        await asyncio.sleep(3000)
        left = {name: [pod.id for pod in each.pods] for name, each in rig.emulator.of.items()}
        assert [len(pods) for pods in left.values()] == [1, 1]

        async def reap(context):
            context.settings = context.settings.model_copy(update={"provider": "runpod"})
            names = reaper.providers_to_sweep(context)[::-1]  # The last sweep closes the job.
            return {name: await reaper.sweep(context, context.provider(name)) for name in names}

        sweeps = await in_a_controller(rig, reap)
        assert {name: [pod.pod_id for pod in sweep.reaped] for name, sweep in sweeps.items()} == left
        assert (rig.emulator.pods, rig.db.leases.unclosed(), rig.job().status) == ([], [], "failed")


@in_virtual_time
async def test_a_swap_does_not_rent_the_machine_that_failed_again(tmp_path):
    async with Rig(quirks=[Quirks(Host(never_starts="no image"))], providers="vast") as rig:
        await plan_and_submit(rig, tmp_path, "vast")
        await rig.drive().task
        first, second = rig.emulator.history
        assert rig.job().status == "completed"
        assert (
            rig.emulator.of["vast"].contract(first).machine
            != rig.emulator.of["vast"].contract(second).machine
        )
