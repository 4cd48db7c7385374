"""Whole jobs on the Vast.ai emulator, in virtual time: what they cost, stopped pods, and bids."""

import asyncio
from dataclasses import replace

import pytest
from support.emulator import in_virtual_time
from support.simulation.pods import Engine, Quirks
from support.simulation.rig import Rig

from podlease.db.reports.costs import costs
from podlease.estimate.forecast import Forecast
from podlease.estimate.network import read_network
from podlease.estimate.speed import Load
from podlease.jobs.file.load import JobFile
from podlease.jobs.inputs.pack import pack_inputs
from podlease.lifecycle.charges import SETTLE_SECONDS
from podlease.lifecycle.planning.planner import plan_job
from podlease.models.sizing.fit import ModelFacts
from podlease.testing import Host
from podlease.testing.vast import Machine

DAY = 86_400
# The image's 21 GB cost $0.21 on these.
DEAR_TRAFFIC = [Machine(number, "L40S", 0.7 + number / 100, traffic_cost=0.01) for number in (1, 2, 3)]


def vast_of(rig, machines=None):
    vast = rig.emulator.of["vast"]
    if machines is not None:
        vast.machines[:] = machines
    return vast


def endings(job):
    return [pod.end_reason for pod in job.pods]


@in_virtual_time
async def test_cost_counts_disk_and_traffic_and_then_becomes_what_vast_charged():
    async with Rig(Engine(2, 30), [Quirks(Host(pull_seconds=30))], providers="vast") as rig:
        vast = vast_of(rig, DEAR_TRAFFIC)
        vast.traps.download_gb = 100  # The engine's own downloads, which no plan foresees.
        job = await rig.run()
        (pod,), price = job.pods, 0.71 + 50 * 0.2 / 720
        assert job.cost_usd == pytest.approx(pod.billed_seconds * price / 3600 + 0.21, abs=1e-4)
        assert costs(rig.db).total.total_usd == pytest.approx(job.cost_usd, abs=2e-6)

        await rig.sweep().task
        assert rig.job().cost_usd == job.cost_usd  # Vast has not shown its last charges yet.
        await asyncio.sleep(SETTLE_SECONDS)
        await rig.sweep().task
        assert rig.job().cost_usd == round(vast.bill()[pod.id], 3) > job.cost_usd + 0.9
        assert costs(rig.db).total.total_usd == pytest.approx(rig.job().cost_usd, abs=2e-6)


@in_virtual_time
async def test_the_budget_pays_for_the_traffic_first():
    async with Rig(Engine(100, 30), providers="vast") as rig:
        vast = vast_of(rig, DEAR_TRAFFIC)
        job = await rig.run(budget=0.24)
        assert job.reason == "budget"
        assert 0.23 < sum(vast.bill().values()) <= job.cost_usd <= 0.24
        assert ((await rig.run(budget=0.2)).reason, len(vast.history)) == ("budget", 1)
        vast.machines.append(Machine(4, "L40S", 1.3, traffic_cost=0))
        await asyncio.sleep(60)
        assert (await rig.run(budget=0.2)).pods[0].agreement["machine_id"] == "4"


@pytest.mark.parametrize(("download_gb", "most"), [(20, 0.5), (100, 1.25)])
@in_virtual_time
async def test_traffic_that_was_not_expected_is_taken_from_the_pods_time(download_gb, most):
    async with Rig(Engine(100, 30), providers="vast") as rig:
        vast = vast_of(rig, DEAR_TRAFFIC)
        vast.traps.download_gb = download_gb
        job = await rig.run(budget=0.5)
        (bill,) = vast.bill().values()
        assert (job.reason, [each.path for each in job.artifacts]) == ("budget", ["posts.jsonl"])
        assert bill <= most and job.cost_usd == pytest.approx(bill, abs=0.02)


@in_virtual_time
async def test_a_plan_prices_the_jobs_own_disk_and_files(tmp_path):
    (tmp_path / "data").write_bytes(bytes(10**6))
    job_file = JobFile.of({"run": "x", "model": "none", "disk": "360GB", "files": ["data"]}, tmp_path)
    inputs = replace(pack_inputs(job_file, tmp_path / "inputs.tar"), size=10**10)
    async with Rig(providers="vast") as rig:
        vast_of(rig, DEAR_TRAFFIC[:1])
        plan = await rig.start("plan", lambda context: plan_job(context, job_file, inputs, {})).task
    offer = plan.ranking.first_choice
    # The pod downloads its image and 10 GB of files, and is taken to send 20 GB back.
    assert (offer.price_per_hour, offer.traffic_usd) == (0.81, 0.51)
    free = replace(offer, traffic_usd=0)
    without = replace(plan, ranking=replace(plan.ranking, accepted=[free]))
    assert plan.worst_case_usd == pytest.approx(without.worst_case_usd + 3 * 0.51)

    network = read_network(ModelFacts("a/b", None, None, {}), [], 1)
    forecast = Forecast(units=9, unit="row", load=Load(9, 9, 9, 0, 9), answer_range=(9, 9), network=network)
    with_traffic, plain = (forecast.estimate(each, 3600, 0.5, pods=2) for each in (offer, free))
    assert (with_traffic.usd - plain.usd, with_traffic.fits, plain.fits) == (pytest.approx(1.02), False, True)


@in_virtual_time
async def test_the_reaper_destroys_a_stopped_pod_before_its_deadline():
    async with Rig(Engine(9, 60), providers="vast") as rig:
        driver = rig.drive(await rig.submit())
        await rig.until_round(1)
        driver.kill()
        await asyncio.sleep(120)
        assert (await rig.sweep().task)["vast"].reaped == []
        rig.emulator.stop(rig.emulator.pods[0].id)
        (reaped,) = (await rig.sweep().task)["vast"].reaped
        assert (reaped.why, reaped.confirmed) == ("it is stopped, and its disk bills on", True)
        assert (rig.emulator.pods, rig.job().reason) == ([], "lease_expired")


@pytest.mark.parametrize("charges_are_readable", [True, False])
@in_virtual_time
async def test_a_pod_that_lay_stopped_for_days_is_not_taken_to_have_billed_its_gpu(charges_are_readable):
    async with Rig(Engine(9, 60), providers="vast") as rig:
        driver = rig.drive(await rig.submit())
        await rig.until_round(1)
        driver.kill()
        rig.emulator.stop(rig.emulator.pods[0].id)
        if not charges_are_readable:
            rig.faults.fail("billing", 403)
        await asyncio.sleep(3 * DAY)
        await rig.sweep().task
        (bill,) = vast_of(rig).bill().values()
        assert bill > 1 and rig.emulator.pods == []
        assert rig.job().cost_usd == pytest.approx(bill, abs=0.002 if charges_are_readable else 1.5)


@pytest.mark.parametrize(
    ("quirks", "trap", "ended"),
    [
        ([], "false_failures", ["completed"]),
        ([], "stopped_creates", ["bad_host", "completed"]),
        ([Quirks(Host(never_starts="OCI runtime create failed: no GPU"))], None, ["bad_host", "completed"]),
        ([Quirks(Host(cost_factor=9))], None, ["bad_host", "completed"]),
        (
            [Quirks(Host(never_starts="OCI runtime create failed: python3: executable file not found"))],
            None,
            ["image_failed"],
        ),
    ],
)
@in_virtual_time
async def test_a_failed_start_is_seen_at_once_and_its_machine_is_avoided(quirks, trap, ended):
    async with Rig(quirks=quirks, providers="vast") as rig:
        vast = vast_of(rig)
        if trap:
            setattr(vast.traps, trap, 1)
        job = await rig.run()
        assert (endings(job), vast.pods, len(vast.history)) == (ended, [], len(ended))
        assert rig.clock < 60
        if "bad_host" in ended:
            await rig.run()
            assert [vast.contract(pod).machine.id for pod in vast.history] == [1, 4, 4]


@in_virtual_time
async def test_a_host_that_goes_offline_is_waited_for_and_then_swapped():
    async with Rig(Engine(3, 20), providers="vast") as rig:
        driver = rig.drive(await rig.submit())
        await rig.until_round(1)
        vast_of(rig).go_offline(rig.emulator.pods[0].id)
        await driver.task
        assert (endings(rig.job()), rig.emulator.pods) == (["pod_unreachable", "completed"], [])


@in_virtual_time
async def test_an_outbid_job_resumes_elsewhere_with_no_swap_and_then_rents_on_demand():
    async with Rig(Engine(6, 20), providers="vast") as rig:
        vast = vast_of(rig)
        driver = rig.drive(await rig.submit(spot=True, watchdogs={"swaps": 0}))
        for number in (2, 4):
            await rig.until_round(number)
            await asyncio.sleep(5)
            vast.outbid(vast.pods[0].id, seconds=8)
        await driver.task

        contracts = [vast.contract(pod) for pod in vast.history]
        assert (rig.job().status, endings(rig.job())) == ("completed", ["outbid", "outbid", "completed"])
        assert [(each.machine.id, each.is_bid) for each in contracts] == [(1, True), (4, True), (1, False)]
        assert [machine.rounds_run for machine in rig.machines] == [[1, 2], [3, 4], [5, 6]]
        assert "The job was outbid 2 times, so it rents on demand." in rig.notices()
        assert (vast.pods, rig.witness.violations) == ([], [])


@in_virtual_time
async def test_outbid_pods_share_the_jobs_one_budget():
    async with Rig(Engine(100, 20), providers="vast") as rig:
        vast = vast_of(rig, DEAR_TRAFFIC)
        driver = rig.drive(await rig.submit(spot=True, budget=0.5))
        for number in (2, 4):
            await rig.until_round(number)
            vast.outbid(vast.pods[0].id)
        await driver.task
        assert (rig.job().reason, endings(rig.job())) == ("budget", ["outbid", "outbid"])
        assert sum(vast.bill().values()) <= 0.5


@pytest.mark.parametrize("swept", [False, True])
@in_virtual_time
async def test_a_job_that_was_outbid_with_nobody_there_can_be_attached_to(swept):
    async with Rig(Engine(3, 20), providers="vast") as rig:
        driver = rig.drive(await rig.submit(spot=True))
        await rig.until_round(2)
        driver.kill()
        vast_of(rig).outbid(rig.emulator.pods[0].id)
        await asyncio.sleep(120 if swept else 1200)
        if swept:
            await rig.sweep().task
            assert rig.emulator.pods == []
        await rig.drive().task
        assert (rig.job().status, endings(rig.job())) == ("completed", ["outbid", "completed"])
