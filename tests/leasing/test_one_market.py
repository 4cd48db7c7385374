"""The user's own machines and rented pods in one market, in virtual time.

The SSH hosts are box1, with one L40S, and box2, with two.
"""

import asyncio

import httpx
import pytest
from support.emulator import in_virtual_time
from support.simulation.pods import Engine, Quirks
from support.simulation.rig import Rig

from podlease.errors import NetworkError
from podlease.jobs.file.load import JobFile
from podlease.jobs.inputs.pack import pack_inputs
from podlease.lifecycle.planning.planner import plan_job
from podlease.lifecycle.planning.submit import submit
from podlease.service import direct, reaping
from podlease.testing import Host

BOTH = "runpod,ssh"


async def planned(rig, folder, *, submitting=False, **job):
    async def work(context):
        job_file = JobFile.of({"run": "engine", "model": "none", **job}, folder)
        plan = await plan_job(context, job_file, pack_inputs(job_file, folder / "inputs.tar"), {})
        if submitting:
            await submit(context, plan, folder / "inputs.tar", runner="direct")
        return plan

    return await rig.start("command", work).task


def break_provider(rig, monkeypatch, name, how, calls=None):
    """Have one provider's API hang, or answer with a status, at those calls or at all."""
    emulator = rig.emulator.of[name]
    handle = emulator.handle

    async def broken(request):
        if calls is not None and emulator.route(request).call not in calls:
            return await handle(request)
        if how == "hang":
            await asyncio.sleep(10**5)
        return httpx.Response(how, json={"detail": "broken"})

    monkeypatch.setattr(emulator, "handle", broken)


def providers_of(rig, job_id=1):
    return [lease.provider for lease in rig.db.leases.of_job(job_id)]


@in_virtual_time
async def test_jobs_fill_the_free_machines_first_and_then_rent(tmp_path):
    async with Rig(Engine(3, 60), providers=BOTH) as rig:
        drivers = []
        for job_id in range(1, 5):
            await planned(rig, tmp_path, submitting=True)
            drivers.append(rig.drive(job_id))
            await rig.until(lambda count=job_id: len(rig.emulator.pods) == count)
        await asyncio.gather(*(driver.task for driver in drivers))
        assert [providers_of(rig, job_id) for job_id in range(1, 5)] == [["ssh"]] * 3 + [["runpod"]]
        assert [(rig.job(n).status, rig.job(n).cost_usd > 0) for n in (1, 4)] == [
            ("completed", False),
            ("completed", True),
        ]
        assert rig.emulator.pods == []


@in_virtual_time
async def test_a_job_swaps_from_its_free_machine_to_a_rented_pod(tmp_path):
    async with Rig(Engine(3, 20), providers=BOTH) as rig:
        await planned(rig, tmp_path, submitting=True, gpu={"type": "L40S", "count": 2})
        driver = rig.drive()
        await rig.until_round(2)
        rig.emulator.delete(rig.emulator.pods[0].id)
        await driver.task
        assert (rig.job().status, providers_of(rig)) == ("completed", ["ssh", "runpod"])
        assert 1 not in rig.machines[1].rounds_run
        assert (rig.emulator.pods, rig.witness.violations) == ([], [])


@pytest.mark.parametrize(
    ("job", "kept", "note"),
    [
        ({"image": "my/own:1"}, "runpod", "ssh are left out: the job names an `image`"),
        ({"gpu": "none"}, "ssh", "runpod are left out: the job has `gpu: none`"),
    ],
)
@in_virtual_time
async def test_a_provider_that_could_not_run_the_job_is_left_out(tmp_path, job, kept, note):
    async with Rig(providers=BOTH) as rig:
        plan = await planned(rig, tmp_path, **job)
        assert {offer.provider for offer in plan.ranking.accepted} == {plan.definition.providers} == {kept}
        assert note in " ".join(plan.notes)


@pytest.mark.parametrize("how", [500, 429, 401, "hang"])
@in_virtual_time
async def test_a_provider_that_is_down_is_left_out_and_a_job_shown_as_free_stays_free(
    tmp_path, monkeypatch, how
):
    async with Rig(providers=BOTH) as rig:
        break_provider(rig, monkeypatch, "runpod", how)
        plan = await planned(rig, tmp_path, submitting=True)
        assert rig.clock < 40
        assert "The offers of runpod are left out" in " ".join(plan.notes)
        assert (plan.worst_case_usd, plan.definition.providers) == (0, "ssh")
        await rig.drive().task
        assert rig.job().status == "completed"


@in_virtual_time
async def test_a_provider_that_asks_for_a_short_pause_keeps_its_place_in_the_market(tmp_path, monkeypatch):
    async with Rig(providers=BOTH) as rig:
        break_provider(rig, monkeypatch, "runpod", 429)
        asyncio.get_running_loop().call_later(10, monkeypatch.undo)
        plan = await planned(rig, tmp_path)
        assert {offer.provider for offer in plan.ranking.accepted} == {"ssh", "runpod"}


@in_virtual_time
async def test_a_job_that_only_the_provider_that_is_down_could_run_is_not_called_bad_input(
    tmp_path, monkeypatch
):
    async with Rig(providers=BOTH) as rig:
        break_provider(rig, monkeypatch, "runpod", 500)
        with pytest.raises(NetworkError, match="500"):
            await planned(rig, tmp_path, gpu="H100")


@pytest.mark.parametrize("how", [401, 500])
@in_virtual_time
async def test_a_provider_that_refuses_or_fumbles_every_create_does_not_stop_the_next(
    tmp_path, monkeypatch, how
):
    async with Rig(providers="runpod,vast") as rig:
        await planned(rig, tmp_path, submitting=True, gpu="L40S")
        break_provider(rig, monkeypatch, "vast", how, ["create"])
        await rig.drive().task
        assert (rig.job().status, providers_of(rig)[-1]) == ("completed", "runpod")
        assert rig.emulator.pods == []


@in_virtual_time
async def test_with_the_free_machines_full_a_short_outage_of_the_other_is_waited_out(tmp_path, monkeypatch):
    async with Rig(Engine(10, 20), providers=BOTH) as rig:
        two_cards = {"type": "L40S", "count": 2}
        for _ in range(2):
            await planned(rig, tmp_path, submitting=True, gpu=two_cards)
        rig.drive(1)
        await rig.until(lambda: rig.emulator.pods)
        break_provider(rig, monkeypatch, "runpod", 500)
        asyncio.get_running_loop().call_later(25, monkeypatch.undo)
        await rig.drive(2).task
        assert (rig.job(2).status, providers_of(rig, 2)) == ("completed", ["runpod"])
        assert sum("runpod are left out" in notice for notice in rig.notices(2)) == 1


@in_virtual_time
async def test_reap_sweeps_the_others_before_it_fails_for_one_that_is_down(tmp_path, monkeypatch):
    async with Rig(quirks=[Quirks(Host(never_starts="no image"))], providers="ssh,vast") as rig:
        await planned(rig, tmp_path, submitting=True, gpu="L40S", image="my/own:1")
        driver = rig.drive()
        await rig.until(lambda: rig.emulator.pods)
        driver.kill()
        await asyncio.sleep(3000)
        break_provider(rig, monkeypatch, "ssh", 500)
        with pytest.raises(NetworkError, match=r"(?s)on ssh were not checked.*were deleted on vast: 1"):
            await rig.start("reaper", lambda context: reaping.reap(context, "ssh,vast", dry_run=False)).task
        assert rig.emulator.pods == []


@in_virtual_time
async def test_looking_at_a_job_sweeps_every_provider_that_it_has_used(tmp_path):
    # Neither pod can end itself: the first comes late of an unanswered create, and no container starts.
    async with Rig(quirks=[Quirks(Host(never_starts="no image"))] * 2, providers="runpod,vast") as rig:
        await planned(rig, tmp_path, submitting=True, gpu="L40S", cloud="SECURE")
        rig.faults.fail("create", 500, times=1, takes_effect=True, late=100)
        driver = rig.drive()
        await rig.until(lambda: all(each.pods for each in rig.emulator.of.values()))
        driver.kill()
        await asyncio.sleep(3000)
        await rig.start("status", lambda context: direct.refresh(context, context.db.jobs.get(1))).task
        assert rig.emulator.pods == []
