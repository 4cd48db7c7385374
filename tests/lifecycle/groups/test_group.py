"""A group under its real driver, between an emulated provider and scripted pods, in virtual time."""

import asyncio
import functools

import pytest
from support.simulation import group_rig
from support.simulation.group_rig import PARENT, drive, most_at_once, submit_sweep
from support.simulation.pods import Engine, Machine, Quirks
from support.simulation.rig import Rig

from podlease.db.groups import Groups
from podlease.errors import InputError, PodleaseError, SupersededError
from podlease.lifecycle import rebuilding
from podlease.lifecycle.groups.sweep import Sweep
from podlease.service.access import ADMINISTRATOR
from podlease.service.direct import DirectRunner
from podlease.service.jobs import JobService
from podlease.shared.messages import Result
from podlease.testing.virtual_time import run_virtual

USD_A_SECOND = 0.79 / 3600


@pytest.fixture(autouse=True)
def the_broken_model_does_not_start(monkeypatch):
    work = Machine._work

    async def load_model_first(machine):
        if machine.params.model != "a/broken":
            return await work(machine)
        await asyncio.sleep(20)
        return machine._end(Result("model_failed", "vLLM could not load the weights."))

    monkeypatch.setattr(Machine, "_work", load_model_first)


def on_a_rig(engine=None, quirks=(), **options):
    """The test gets a rig, and every invariant of a group must hold at its end."""

    def decorate(test):
        async def main():
            async with Rig(engine, quirks, **options) as rig:
                await test(rig)
                for member in Groups(rig.db).family(PARENT)[1:]:
                    rig.witness.check_bounds(member)
                group_rig.check_budget(rig)
                await group_rig.check_ending(rig)
                assert rig.witness.violations == []

        run = functools.wraps(test)(lambda: run_virtual(main))
        del run.__wrapped__
        return run

    return decorate


def endings(rig):
    return [member.reason or member.status for member in rig.job(PARENT).roster]


@on_a_rig(quirks=[Quirks(ends_with=(2, Result("engine_failed", "It broke.")))])
async def test_members_run_at_most_pods_at_once_and_one_failure_stops_no_other(rig):
    await submit_sweep(rig, 4, pods=2)
    await drive(rig).task
    job = rig.job(PARENT)
    assert sorted(endings(rig)) == ["completed"] * 3 + ["engine_failed"]
    assert (job.status, job.reason, most_at_once(rig)) == ("failed", "engine_failed", 2)
    assert job.message.startswith("1 of 4 members did not complete.")
    assert (len(job.pods), job.progress.done, job.progress.total) == (4, 4, 4)
    assert abs(job.cost_usd - sum(rig.job(member).cost_usd for member in job.members)) < 1e-5


@pytest.fixture
def nothing_is_rebuilt(monkeypatch):
    monkeypatch.setattr(rebuilding, "run_engine_code", lambda *_: asyncio.sleep(0))


async def drive_replicates(rig):
    del rig.db.jobs.definition  # The rig caches definitions, and a waiting replicate's changes.
    job = {"simulate": {"document_text": "A plan.", "goal": "Good?"}}
    await group_rig.submit_group(rig, "replicates", [{}] * 3, 3, job)
    await drive(rig).task


@pytest.mark.usefixtures("nothing_is_rebuilt")
@on_a_rig(Engine(rounds=60, sizes={"checkpoint/panel.json": 10}))
async def test_replicates_start_from_the_first_ones_panel_while_that_is_still_at_work(rig):
    await drive_replicates(rig)
    first, *others = (rig.db.jobs.definition(member).resume for member in rig.job(PARENT).members)
    assert (endings(rig), most_at_once(rig)) == (["completed"] * 3, 3)
    assert first is None and others[0] == others[1] is not None


@pytest.mark.usefixtures("nothing_is_rebuilt")
@on_a_rig(quirks=[Quirks(ends_with=(1, Result("engine_failed", "No usable persona.")))])
async def test_a_panel_that_cannot_be_drawn_is_paid_for_once(rig):
    await drive_replicates(rig)
    assert (endings(rig), len(rig.machines)) == (["engine_failed", "cancelled", "cancelled"], 1)


@on_a_rig(quirks=[Quirks(free_disk=10)])
async def test_a_bad_host_swaps_its_member_alone(rig):
    await submit_sweep(rig, 2, pods=2)
    await drive(rig).task
    assert endings(rig) == ["completed"] * 2
    assert sorted(len(rig.job(member).pods) for member in rig.job(PARENT).members) == [1, 2]


@on_a_rig()
async def test_a_model_that_cannot_start_is_paid_for_once(rig):
    await submit_sweep(rig, [{"model": "a/broken"}] * 5 + [{"model": "a/sound"}] * 2, pods=1)
    await drive(rig).task
    assert endings(rig) == ["model_failed"] * 5 + ["completed"] * 2
    assert len(rig.machines) == 3
    assert "member 1 (job 2)" in rig.job(3).message


@on_a_rig()
async def test_members_that_could_all_start_at_once_wait_for_the_first_model(rig):
    await submit_sweep(rig, 8, pods=8, model="a/broken")
    await drive(rig).task
    assert (rig.job(PARENT).reason, len(rig.machines)) == ("model_failed", 1)


@on_a_rig(Engine(rounds=1, round_seconds=100))
async def test_the_rest_start_together_once_the_first_model_has(rig):
    await submit_sweep(rig, 3, pods=3, model="a/sound")
    await drive(rig).task
    assert (rig.job(PARENT).status, most_at_once(rig)) == ("completed", 3)


@on_a_rig(Engine(rounds=8, round_seconds=10), [Quirks(slowness=6)], poll_seconds=10)
async def test_a_member_whose_share_ran_out_carries_on_with_what_the_others_left(rig):
    await submit_sweep(rig, 3, pods=3, budget=round(1000 * USD_A_SECOND, 4))
    await drive(rig).task
    job, slow = rig.job(PARENT), rig.machines[0]
    assert (job.status, rig.job(slow.job_id).reason, len(job.members)) == ("completed", "budget", 3)
    assert rig.job(rig.machines[-1].job_id).resumed_from == slow.job_id
    assert 1 < rig.machines[-1].rounds_run[0] <= slow.rounds_run[-1] + 1


@on_a_rig(Engine(rounds=1, round_seconds=100))
async def test_members_for_which_no_money_is_left_rent_nothing(rig):
    await submit_sweep(rig, 5, pods=1, budget=round(250 * USD_A_SECOND, 4))
    await drive(rig).task
    assert endings(rig) == ["completed"] * 2 + ["budget"] * 3
    assert len(rig.machines) == 3


@on_a_rig(Engine(rounds=1, round_seconds=60))
async def test_a_member_waits_for_stock_while_the_group_has_a_pod(rig):
    await submit_sweep(rig, 2, pods=2, wait_for_stock=0, model="a/sound")
    rig.at("create", lambda _: rig.faults.no_stock.update({"SECURE", "COMMUNITY"}), nth=2)
    driver = drive(rig)
    await rig.until(lambda: any(machine.done_at for machine in rig.machines))
    assert len(rig.machines) == 1
    rig.faults.no_stock.clear()
    await driver.task
    assert endings(rig) == ["completed"] * 2


@on_a_rig()
async def test_a_group_with_no_stock_at_all_gives_up(rig):
    await submit_sweep(rig, 3, pods=3, wait_for_stock=0)
    rig.faults.no_stock.update({"SECURE", "COMMUNITY"})
    await drive(rig).task
    assert endings(rig) == ["no_capacity"] * 3


@on_a_rig(Engine(rounds=20, round_seconds=10))
async def test_one_cancel_ends_all_members_and_keeps_their_work(rig):
    await submit_sweep(rig, 3, pods=2)
    driver = drive(rig)
    await rig.until_round(3)
    rig.db.jobs.ask_cancel(PARENT)
    await driver.task
    job = rig.job(PARENT)
    assert (job.status, endings(rig), len(rig.machines)) == ("cancelled", ["cancelled"] * 3, 2)
    assert [each.path for each in job.artifacts] == ["sweep.csv", "1/posts.jsonl", "2/posts.jsonl"]


@on_a_rig(Engine(rounds=4, round_seconds=10))
async def test_attach_takes_all_members_over_with_their_pods(rig):
    await submit_sweep(rig, 3, pods=2)
    first = drive(rig)
    await rig.until_round(2)
    await drive(rig).task
    assert isinstance(first.error, SupersededError)
    assert (endings(rig), len(rig.machines)) == (["completed"] * 3, 3)


@on_a_rig(bucket=True)
async def test_a_detached_group_works_alone_and_keeps_its_waiting_members_for_attach(rig):
    await submit_sweep(rig, 3, pods=2)
    await drive(rig, detach=True).task
    assert "1 more member waits" in rig.notices()[-1]
    await asyncio.sleep(5000)
    await rig.sweep().task
    assert (endings(rig), rig.job(PARENT).ended) == (["completed", "completed", "queued"], False)
    await drive(rig).task
    assert rig.job(PARENT).status == "completed"


@on_a_rig(bucket=True)
async def test_the_reaper_ends_a_parent_whose_controller_died(rig):
    await submit_sweep(rig, 3, pods=2)
    driver = drive(rig)
    await rig.until(lambda: sum(bool(machine.rounds_run) for machine in rig.machines) == 2)
    driver.kill()
    await asyncio.sleep(5000)
    await rig.sweep().task
    assert endings(rig) == ["completed", "completed", "cancelled"]
    assert rig.job(PARENT).reason == "lease_expired"


def test_a_kind_whose_members_share_their_faults_stops_at_the_first(monkeypatch):
    monkeypatch.setattr(Sweep, "stops_group", lambda _, member: member.reason == "engine_failed")

    @on_a_rig(
        Engine(rounds=20, round_seconds=5), [Quirks(ends_with=(2, Result("engine_failed", "It broke.")))]
    )
    async def run(rig):
        await submit_sweep(rig, 3, pods=2)
        await drive(rig).task
        assert sorted(endings(rig)) == ["cancelled", "cancelled", "engine_failed"]
        assert (rig.job(PARENT).reason, len(rig.machines)) == ("engine_failed", 2)

    run()


@on_a_rig(Engine(rounds=20, round_seconds=10))
async def test_an_interrupt_that_comes_before_attach_has_taken_the_members_still_releases_them(rig):
    await submit_sweep(rig, 2, pods=2)
    first = drive(rig)
    await rig.until_round(2)
    first.kill()
    rig.at("write", lambda process: process.interrupt(), nth=2)
    await drive(rig).ended()
    assert (rig.job(PARENT).status, rig.emulator.pods) == ("cancelled", [])


@on_a_rig(Engine(rounds=1))
async def test_a_sweeps_checkpoint_is_that_of_each_member(rig):
    async def read_all(context):
        service = JobService(context, ADMINISTRATOR, DirectRunner(context))
        return {
            file.path: b"".join([piece async for piece in service.read_artifact(PARENT, file)])
            for file in await service.checkpoint(PARENT)
        }

    await submit_sweep(rig, 2, pods=2)
    await drive(rig).task
    assert await rig.start("reader", read_all).task == {"1/round": b"1", "2/round": b"1"}


def test_fetch_of_a_sweep_builds_the_tables_that_its_members_owe(monkeypatch):
    async def no_room(*_):
        raise PodleaseError("The disk is full.")

    async def write_table(_module, _engine, folder):
        assert (folder / rebuilding.rebuild.INPUTS).read_bytes()
        (folder / rebuilding.rebuild.BUILT / "results.parquet").write_text("table")

    async def fetch(context):
        service = JobService(context, ADMINISTRATOR, DirectRunner(context))
        with pytest.raises(InputError, match="The disk is full"):
            await service.rebuild_results(PARENT)
        monkeypatch.setattr(rebuilding, "run_engine_code", write_table)
        await service.rebuild_results(PARENT)
        return {
            file.path: b"".join([piece async for piece in service.read_artifact(PARENT, file)])
            for file in service.job(PARENT).artifacts
            if file.path.endswith(".parquet")
        }

    async def main():
        async with Rig(Engine(rounds=1, sizes={"output/results.jsonl": 10})) as rig:
            await group_rig.submit_group(rig, "sweep", [{}, {}], 2, {"batch": {"input": "rows"}})
            await drive(rig).task
            assert [each.path for each in rig.job(PARENT).missing] == [
                "1/results.parquet",
                "2/results.parquet",
            ]
            tables = await rig.start("fetch", fetch).task
            assert tables == {"1/results.parquet": b"table", "2/results.parquet": b"table"}
            assert rig.job(PARENT).missing == []
            assert not any(key.endswith("inputs.tar") for key in await rig.files.folder.sizes("jobs/"))

    monkeypatch.setattr(rebuilding, "run_engine_code", no_room)
    run_virtual(main)
