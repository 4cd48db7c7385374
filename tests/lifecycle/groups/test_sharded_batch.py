"""A sharded batch on scripted pods, in virtual time. Each test ends with the check of every row."""

import asyncio

import pytest
from support.simulation import group_rig, shards
from support.simulation.pods import Quirks
from support.simulation.shards import Batch, sharded

from podlease.lifecycle.groups import steps
from podlease.lifecycle.groups.group import Group
from podlease.shared.messages import Result
from podlease.testing import Host
from podlease.testing.virtual_time import run_virtual

DIED = Result("llm_errors", "The model server died.", owner="host")


def run(batch, pods, quirks=(), **job):
    async def main():
        async with sharded(batch, pods, quirks, **job) as rig:
            await group_rig.drive(rig).task
            return rig.job(), rig.machines

    return run_virtual(main)


def test_the_others_take_over_from_a_slow_pod_and_all_end_together():
    batch = Batch(160, 1)
    job, machines = run(batch, 4, [Quirks(), Quirks(), Quirks(slowness=10)], start_up=2)
    ideal = batch.rows * batch.row_seconds / 3.1
    assert job.status == "completed" and (job.progress.done, job.progress.total) == (160, 160)
    assert max(each.ended_at for each in machines) - machines[-1].began_at < 1.25 * ideal
    assert batch.asked.total() <= 1.03 * batch.rows
    assert all(each.ended_at - each.began_at - each.busy_seconds < 3 for each in machines)


def test_a_pod_that_was_told_to_end_is_given_no_rows_of_a_pod_that_works():
    """It may have ended already, and those rows would then need a pod of their own."""
    late = Quirks(Host(boot_delay=2), slowness=10)
    job, machines = run(Batch(60, 0.05), 3, [Quirks(), Quirks(), late], start_up=1)
    assert (job.status, len(machines)) == ("completed", 3)


def test_a_member_that_fails_for_good_leaves_only_its_unanswered_rows_to_the_others():
    batch = Batch(60, 1, part_seconds=0)
    job, machines = run(batch, 3, [Quirks(), Quirks(ends_with=(9, DIED))], watchdogs={"swaps": 0}, start_up=2)
    assert job.status == "completed" and len(machines) == 3 and batch.asked.total() == 60
    assert sorted(member.status for member in job.roster) == ["completed", "completed", "failed"]


def test_rows_left_after_the_others_have_ended_get_a_pod_of_their_own():
    batch = Batch(4, 1, part_seconds=0)
    quirks = [Quirks(), Quirks(slowness=30, ends_with=(2, DIED))]
    job, machines = run(batch, 2, quirks, watchdogs={"swaps": 0}, start_up=1)
    assert job.status == "completed" and len(machines) == 3


def test_rows_get_a_pod_although_the_last_member_ends_in_the_middle_of_a_poll(monkeypatch):
    refresh, relay = Group.refresh, steps.relay_events
    monkeypatch.setattr(Group, "refresh", lambda group, ids=None: ids and refresh(group, ids))
    monkeypatch.setattr(steps, "relay_events", lambda group: refresh(group) or relay(group))
    test_rows_left_after_the_others_have_ended_get_a_pod_of_their_own()


def test_a_fault_of_the_job_stops_every_member_and_keeps_their_answers():
    broken = Quirks(ends_with=(5, Result("engine_failed", "The engine failed.", 1)))
    job, _ = run(Batch(120, 1), 3, [Quirks(), broken], start_up=2)
    assert job.reason == "engine_failed" and 0 < job.progress.done < 60
    assert "results.jsonl" in [artifact.path for artifact in job.artifacts]


def test_with_no_controller_each_pod_finishes_its_own_share():
    async def main():
        async with sharded(batch, 2, [Quirks(), Quirks(slowness=3)], start_up=2) as rig:
            await group_rig.drive(rig, detach=True).task
            await asyncio.sleep(200)
            assert [each.busy_seconds for each in rig.machines] == [40, 120]
            await group_rig.drive(rig).task
            assert rig.job().status == "completed" and len(rig.machines) == 2

    batch = Batch(40, 2)
    run_virtual(main)


def test_a_member_without_stock_is_given_up_once_its_pod_would_come_too_late():
    async def main():
        async with sharded(Batch(30, 2), 3) as rig:
            rig.at("create", lambda _: rig.faults.no_stock.update({"SECURE", "COMMUNITY"}), nth=2)
            await group_rig.drive(rig).task
            assert rig.job().status == "completed" and len(rig.machines) == 1
            assert sum("Not needed" in notice for notice in rig.notices()) == 2

    run_virtual(main)


@pytest.mark.parametrize("lost_after", [16, 17])
def test_the_rows_of_a_member_that_was_dismissed_as_the_others_ended_are_still_asked(lost_after):
    async def main():
        async with sharded(batch, 2, [Quirks(), Quirks(slowness=5)], start_up=10) as rig:
            driver = group_rig.drive(rig)
            await rig.until(lambda: batch.asked.total() == 2)
            await asyncio.sleep(lost_after)
            rig.faults.no_stock.update({"SECURE", "COMMUNITY"})
            rig.machines[1]._end(DIED)
            await rig.until(lambda: any("Not needed" in notice for notice in rig.notices()))
            rig.faults.no_stock.clear()
            await driver.task
            assert (rig.job().status, len(rig.machines)) == ("completed", 3)

    batch = Batch(2, 30)
    run_virtual(main)


@pytest.mark.parametrize("seed", range(8))
def test_no_row_is_lost_or_delivered_twice_under_faults(seed):
    assert shards.play(shards.from_seed(seed)).violations == []
