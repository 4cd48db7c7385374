"""A controller whose database or disk fails still saves the results and lets its pod go, or says that it could not."""

import asyncio
import contextlib

import pytest
from support.emulator import in_virtual_time
from support.simulation import seams
from support.simulation.pods import Engine
from support.simulation.rig import Rig
from support.stored_jobs import add_pod

from podlease.backends.follow import require_released
from podlease.db.reports.costs import costs
from podlease.db.standby import StandbyDatabase
from podlease.errors import NetworkError, ReleaseUnconfirmedError, SupersededError
from podlease.leasing import deadlines
from podlease.lifecycle.monitor.event_ingest import EventIngest
from podlease.lifecycle.sql_ledger import SqlLedger
from podlease.service.access import ADMINISTRATOR
from podlease.service.direct import DirectRunner, refresh_overdue
from podlease.service.jobs import JobService
from podlease.shared.messages import EventPage, PodEvent

DAY = 86400


def break_database(rig, how):
    if how == "unreadable":
        rig.database_out_until = rig.now() + DAY
    else:
        rig.failing_writes = ["refused"] * 10_000


def mend_database(rig):
    rig.database_out_until, rig.failing_writes = 0, []


def command(rig, name):
    """`run` or `cancel` in a process of its own, which gives the job as it would report it."""

    async def work(context):
        service = JobService(context, ADMINISTRATOR, DirectRunner(context))
        with contextlib.suppress(asyncio.CancelledError):
            await (service.drive(1) if name == "run" else service.cancel(1))
        return service.job(1)

    return rig.start("driver", work)


@pytest.mark.parametrize("how", ["unreadable", "unwritable"])
@pytest.mark.parametrize("moment", ["host", "events"], ids=["before the work is sent", "at work"])
@in_virtual_time
async def test_a_job_ends_with_its_results_though_the_database_never_comes_back(how, moment, caplog):
    async with Rig() as rig:
        await rig.submit()
        rig.at(moment, lambda _: break_database(rig, how))
        job = await command(rig, "run").task
        assert (job.status, job.pods[0].state, rig.emulator.pods) == ("completed", "gone", [])
        assert rig.emulator.history[0].deleted_by != "pod" and "not recorded" in caplog.text

        mend_database(rig)
        await asyncio.sleep(120)
        await rig.sweep().task
        assert (rig.job().status, rig.job().artifacts) == ("completed", job.artifacts)
        await rig.witness.check_ending(rig.job())
        assert rig.witness.violations == []


@in_virtual_time
async def test_a_cancel_keeps_what_exists_if_the_database_fails_as_the_work_is_sent():
    async with Rig(Engine(6, 1)) as rig:
        await rig.submit()
        rig.at("uploads", lambda _: break_database(rig, "unreadable"))
        running = command(rig, "run")
        await rig.until_round(2)
        running.interrupt()
        job = await running.task
        assert (job.status, rig.emulator.pods) == ("cancelled", [])
        assert "posts.jsonl" in [each.path for each in job.artifacts]


@pytest.mark.parametrize("how", ["unreadable", "unwritable"])
@in_virtual_time
async def test_what_was_done_without_the_database_is_recorded_once_when_it_is_back(how, caplog):
    async def story(outage):
        caplog.clear()
        async with Rig(Engine(6, 10)) as rig:
            running = rig.drive(await rig.submit())
            await rig.until_round(2)
            if outage:
                break_database(rig, how)
                await rig.until_round(4)
                mend_database(rig)
            await running.task
            job, told = rig.job(), rig.db.events.of_kinds(1, ["progress", "status", "log"])
            assert ("without the database" in caplog.text) == outage
            return job.status, job.pods[0].state, job.artifacts, [event.data for event in told]

    assert await story(outage=True) == await story(outage=False)


@in_virtual_time
async def test_no_pod_is_rented_until_its_lease_can_be_written():
    async with Rig(Engine(6, 10)) as rig:
        running = rig.drive(await rig.submit())
        await rig.until_round(1)
        break_database(rig, "unwritable")
        await rig.until_round(3)
        rig.emulator.delete(rig.emulator.pods[0].id)
        await asyncio.sleep(200)
        assert len(rig.emulator.history) == 1
        mend_database(rig)
        await running.task
        assert (rig.job().status, len(rig.emulator.history), rig.witness.violations) == ("completed", 2, [])


@in_virtual_time
async def test_cancel_releases_the_pod_of_a_run_that_is_suspended_in_a_write():
    async with Rig(Engine(30, 10)) as rig:
        running = rig.drive(await rig.submit())
        await rig.until_round(2)
        running.suspend(200)
        break_database(rig, "unwritable")
        job = await command(rig, "cancel").task
        assert (job.status, rig.emulator.pods) == ("cancelled", []) and job.artifacts

        mend_database(rig)
        await running.task
        assert (rig.job().status, len(rig.emulator.history)) == ("cancelled", 1)


@pytest.mark.parametrize("how", ["unreadable", "unwritable"])
@in_virtual_time
async def test_a_superseded_driver_deletes_nothing_without_the_database(how):
    async with Rig(Engine(30, 10)) as rig:
        first = rig.drive(await rig.submit())
        await rig.until_round(1)
        first.suspend(20)
        second = rig.drive()
        await asyncio.sleep(19)
        break_database(rig, how)
        first.interrupt()
        await first.ended()
        assert isinstance(first.error, SupersededError) and len(rig.emulator.pods) == 1
        mend_database(rig)
        await second.task
        assert (rig.job().status, rig.witness.violations) == ("completed", [])


@in_virtual_time
async def test_a_pod_that_could_not_be_released_is_owned_up_to_without_the_database():
    async with Rig() as rig:
        await rig.submit()
        running = command(rig, "run")
        await rig.until_round(1)
        break_database(rig, "unreadable")
        rig.faults.fail("delete", 500)
        with pytest.raises(ReleaseUnconfirmedError, match=rig.emulator.pods[0].id):
            require_released(await running.task)


@in_virtual_time
async def test_a_full_disk_is_told_at_once_and_the_only_copy_waits_for_room(monkeypatch, caplog):
    async def no_room(*_):
        raise NetworkError("This machine's disk failed: No space left on device")

    async with Rig() as rig:
        running = rig.drive(await rig.submit())
        await rig.until_round(1)
        with monkeypatch.context() as full:
            full.setattr(seams.WitnessedFolder, "write", no_room)
            break_database(rig, "unwritable")
            await rig.until(lambda: "Waiting to try again" in caplog.text, seconds=15)
            await asyncio.sleep(300)
            assert len(rig.emulator.pods) == 1
        mend_database(rig)
        await running.task
        assert (rig.job().status, rig.emulator.pods) == ("completed", [])


@in_virtual_time
async def test_the_reaper_deletes_a_pod_whose_lease_is_over_though_it_cannot_record_that():
    async with Rig() as rig:
        refusing = rig.faults.fail("delete", 500)
        await rig.run()
        refusing.end()
        break_database(rig, "unwritable")
        (reaped,) = (await rig.sweep().task)["runpod"].reaped
        assert (reaped.confirmed, rig.emulator.pods) == (True, [])


@in_virtual_time
async def test_a_short_timeout_does_not_cut_the_default_hold_short():
    async with Rig() as rig:
        running = rig.drive(await rig.submit(timeout=60))
        await rig.until_round(1)
        running.kill()
        await asyncio.sleep(1790)
        await rig.drive().task
        job = rig.job()
        assert job.status == "completed"
        assert job.cost_usd < deadlines.worst_case(
            rig.db.jobs.definition(1).params, job.pods[0].price_per_hour
        )


@in_virtual_time
async def test_a_list_of_jobs_finds_out_that_an_unattended_pod_has_ended_itself():
    async with Rig() as rig:
        running = rig.drive(await rig.submit(hold=20))
        await rig.until_round(1)
        running.kill()
        await asyncio.sleep(120)
        await rig.start("reaper", refresh_overdue).task
        assert (rig.job().reason, rig.job().pods[0].state) == ("lease_expired", "gone")


@in_virtual_time
async def test_a_pod_past_its_deadline_is_neither_live_nor_gone_and_its_cost_stops():
    async with Rig() as rig:
        running = rig.drive(await rig.submit(timeout=60))
        await rig.until_round(1)
        running.kill()
        assert rig.job().pods[0].state == "live"
        await asyncio.sleep(DAY)
        (pod,) = rig.job().pods
        assert pod.state == "unconfirmed"
        assert pod.billed_seconds == pytest.approx((pod.deadline - pod.created_at).total_seconds(), abs=0.01)
        assert costs(rig.db).total.total_usd == pod.cost_usd


@in_virtual_time
async def test_a_log_that_lagged_when_the_database_failed_loses_and_repeats_no_event(monkeypatch):
    def take(db, numbers, log_bytes_left):
        page = EventPage(
            events=[journal[number - 1] for number in numbers],
            now=0,
            disk_id="disk",
            more=False,
            log_bytes_left=log_bytes_left,
        )
        EventIngest(db, SqlLedger(db, 1, epoch), db.leases.of_job(1)[0]).take(page)

    def snapshot(number):
        return PodEvent(number=number, at=0, kind="snapshot", data={"number": number, "stored": False})

    journal = [
        PodEvent(number=n, at=0, kind="log", data={"source": "engine", "text": f"{n}"}) for n in (1, 2)
    ]
    journal += [snapshot(3), snapshot(4)]
    async with Rig() as rig:
        add_pod(rig.db, await rig.submit(), 0, work_sent=True)
        epoch, standby = rig.db.jobs.take(1, None), StandbyDatabase(rig.db, 1, ["snapshot"])
        standby.remember()
        take(standby, [1, 3], log_bytes_left=1)
        monkeypatch.setattr(standby, "remember", lambda: None)  # The database can't be read any more.
        standby.stand_in()
        take(standby, [1, 2, 3, 4], log_bytes_left=0)
        standby.hand_back()
        stored = rig.db.events.of_kinds(1, ["log", "snapshot"])
        assert [each.data.get("text") or each.data["number"] for each in stored] == ["1", 3, "2", 4]
        assert rig.db.leases.of_job(1)[0].log_cursor is None
