"""The server's limits hold across workers that have none of their own."""

import itertools

import pytest
from support.cluster import steps, until

from podlease.errors import InputError
from podlease.service.access import principal_with_id
from podlease.service.jobs import JobService

L40S = {"gpu": {"type": "L40S", "fallback": False}, "cloud": "SECURE"}


def rented_for(cluster):
    return [int(pod.request["name"].rpartition("-j")[2]) for pod in cluster.rentals.history]


async def test_a_job_past_its_users_limit_says_why_it_waits(cluster):
    await cluster.start()
    ada = cluster.db.users.add("ada", "digest", admin=False, max_pods=1)
    cluster.service = JobService(cluster.context, principal_with_id(cluster.db, ada.id), cluster.runner)
    await cluster.submit()
    await cluster.submit()
    await cluster.queues(2)
    await cluster.service.cancel(2)
    (notice,) = cluster.db.events.of_kinds(2, ["notice"])
    assert "Your limit on pods at once, which is 1," in notice.data["text"]
    cluster.open_gate()
    await cluster.ended(1)
    assert rented_for(cluster) == [1]


async def test_jobs_past_the_limit_on_pods_wait_and_can_be_cancelled_for_nothing(cluster):
    await cluster.start(max_pods=2)
    for _ in range(4):
        await cluster.submit()
    await cluster.queues(4)
    await until(lambda: len(cluster.rentals.pods) >= 2)
    assert sorted(rented_for(cluster)) == [1, 2]

    await cluster.service.cancel(3)
    assert [cluster.job(job_id).status for job_id in (3, 4)] == ["cancelled", "queued"]
    cluster.open_gate()
    assert [(await cluster.ended(job_id)).status for job_id in (1, 2, 4)] == ["completed"] * 3
    first, second, last = cluster.rentals.history
    assert last.created_at >= min(first.deleted_at, second.deleted_at)
    assert steps(await cluster.history(4)).count("acquire") == 1
    assert "terminate_pod" not in steps(await cluster.history(3))


async def test_jobs_past_the_limit_on_usd_an_hour_run_in_the_order_they_came(cluster):
    await cluster.start(max_usd_per_hour=1.5)
    with pytest.raises(InputError, match=r"this server allows \$1\.50 for all pods together"):
        await cluster.submit(gpu={"type": "H100 80GB HBM3", "fallback": False}, max_price=9)
    for _ in range(3):
        await cluster.submit(**L40S)
    await cluster.queues(3)
    cluster.open_gate()

    assert [(await cluster.ended(job_id)).status for job_id in (1, 2, 3)] == ["completed"] * 3
    assert rented_for(cluster) == [1, 2, 3]
    for earlier, later in itertools.pairwise(cluster.rentals.history):
        assert earlier.cost + later.cost > 1.5
        assert later.created_at >= earlier.deleted_at
