"""Jobs outlive their worker, Temporal and the database."""

import asyncio
import gc
import json
import signal
from types import CoroutineType

import pytest
from support.cluster import steps, until
from support.minio import running_minio
from support.postgres import shared_postgres
from support.stored_jobs import set_columns
from support.temporal import running_temporal

from podlease.db import schema
from podlease.errors import NetworkError
from podlease.runners.temporal.workflow import JobWorkflow
from podlease.testing.machines.faults import Host

SECRET = "value-of-the-jobs-secret"


async def finish_on_their_first_pods(cluster, count):
    cluster.open_gate()
    for job_id in range(1, count + 1):
        job = await cluster.ended(job_id)
        assert (job.status, [each.path for each in job.artifacts]) == ("completed", ["early", "late"])
    assert (cluster.starts, len(cluster.rentals.history), cluster.rentals.pods) == (count, count, [])


async def test_a_killed_worker_is_replaced_with_no_second_pod_and_no_second_run(cluster, cli):
    with running_minio() as minio:
        cluster.settings |= {name.lower(): value for name, value in minio.new_bucket().items()}
        doomed = cli.start("worker", env=cluster.env | {"PODLEASE_HOME": str(cli.home)})
        await cluster.start(workers=0)
        await cluster.at_the_gate(secrets={"KEY": SECRET})
        cluster.rentals.faults.fail("create", "hang", times=1, takes_effect=True)
        await cluster.submit()
        await until(lambda: len(cluster.rentals.pods) == 2)
        doomed.kill()
        assert cluster.db.leases.of_job(2)[0].pod_id is None

        cluster.add_worker(home=cluster.folder / "second")
        cluster.add_worker(home=cluster.folder / "third")
        await finish_on_their_first_pods(cluster, 2)
        assert steps(await cluster.history(1)).count("watch") == 1
        await cluster.aclose()

    lines = [json.loads(line) for line in doomed.err.splitlines()]
    of_steps = {(line["job_id"], line["step"]) for line in lines if "step" in line}
    assert {(1, "plan"), (1, "watch"), (2, "acquire")} <= of_steps
    assert not any(key in doomed.err for key in (SECRET, cluster.rentals.api_key, minio.secret_key))


async def test_workers_that_shut_down_delete_nothing_and_leave_no_story_behind(cluster):
    await cluster.start()
    await cluster.at_the_gate()
    cluster.rentals.faults.next_hosts = [Host(proxy="down")]
    await cluster.submit()
    await until(lambda: any(lease.pod_id for lease in cluster.db.leases.of_job(2)))
    await cluster.stop_workers()

    assert [call for call in cluster.rentals.calls if call.call == "delete"] == []
    assert [(job.status, job.pods[0].state) for job in map(cluster.job, (1, 2))] == [
        ("running", "live"),
        ("provisioning", "live"),
    ]
    unfinished = [each.cr_code for each in gc.get_objects() if type(each) is CoroutineType and each.cr_frame]
    assert JobWorkflow.run.__code__ not in unfinished

    cluster.rentals.pods[1].host.proxy = "up"
    cluster.add_worker()
    await finish_on_their_first_pods(cluster, 2)


async def test_with_no_worker_left_the_server_itself_acts_on_a_cancel(cluster):
    await cluster.start(workers=1)
    await cluster.at_the_gate()
    await cluster.stop_workers()
    set_columns(cluster.db, schema.jobs, 1, driver_seen_at=cluster.db.now() - 60)
    await cluster.service.cancel(1)
    job = await cluster.ended()
    assert (job.status, [each.path for each in job.artifacts]) == ("cancelled", ["early"])
    assert cluster.rentals.pods == []


async def test_while_temporal_is_down_a_cancel_stops_the_bill_and_a_new_job_waits(cluster, cli):
    with running_temporal() as temporal:
        cluster.settings["temporal_address"] = temporal.address
        leaving = cli.start("worker", env=cluster.env)
        await cluster.start(workers=1)
        await cluster.at_the_gate()
        await until(lambda: "Working" in leaving.err)
        leaving.signal(signal.SIGHUP)  # It must still be there, to end with 0 below.
        temporal.stop()
        leaving.signal(signal.SIGTERM)
        with pytest.raises(NetworkError, match=temporal.address):
            await cluster.service.check_runner()
        assert await cluster.submit("true") == 2
        await cluster.service.cancel(1)

        job = await cluster.ended(1)
        assert (job.status, [each.path for each in job.artifacts]) == ("cancelled", ["early"])
        assert (cluster.rentals.pods, cluster.job(2).status) == ([], "queued")
        await until(lambda: leaving.process.poll() is not None)
        assert leaving.process.returncode == 0
        assert all(json.loads(line) for line in leaving.err.splitlines())

        await asyncio.to_thread(temporal.start)
        assert (await cluster.ended(2)).status == "completed"
        assert "terminate_pod" not in steps(await cluster.history(1))
        await cluster.aclose()


async def test_a_job_waits_for_the_database_on_its_pod(cluster, caplog):
    await cluster.start()
    await cluster.at_the_gate()
    with shared_postgres().outage(cluster.settings["database_url"]):
        cluster.open_gate()
        await until(lambda: sum(getattr(each, "step", None) == "watch" for each in caplog.records) >= 2)
        assert len(cluster.rentals.pods) == 1
    await finish_on_their_first_pods(cluster, 1)
