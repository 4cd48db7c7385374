"""Groups on real Temporal and PostgreSQL, with pods on the emulator."""

from dataclasses import replace

from support.cluster import until
from support.histories import record
from support.minio import running_minio

from podlease.jobs.file.load import JobFile
from podlease.jobs.inputs.pack import pack_inputs
from podlease.jobs.spec import JobSpec
from podlease.runners.temporal.client import workflow_id

GATED = """
echo $N >> $FOLDER/starts; cp data.txt $PODLEASE_OUTPUT_DIR; echo at-the-gate
until [ -e $FOLDER/gate ]; do sleep 0.2; done; echo "{\\"n\\": $N}" > $PODLEASE_OUTPUT_DIR/summary.json
"""


async def submit_sweep(cluster, **fields):
    (cluster.folder / "data.txt").write_text("shared")
    job = {"run": GATED, "files": ["data.txt"], "env": {"FOLDER": str(cluster.folder)}, **fields}
    job_file, packed = JobFile(JobSpec.model_validate(job), cluster.folder), cluster.folder / "inputs.tar"
    plan = await cluster.service.plan(job_file, pack_inputs(job_file, packed), packed, {})
    return await cluster.service.submit(replace(plan, packed=packed), {})


async def read(cluster, job, path):
    artifact = next(each for each in job.artifacts if each.path == path)
    return b"".join([piece async for piece in cluster.service.read_artifact(job.id, artifact)]).decode()


async def test_a_group_outlives_the_worker_that_drove_it_and_all_of_its_members(cluster, cli):
    with running_minio() as minio:
        cluster.settings |= {name.lower(): value for name, value in minio.new_bucket().items()}
        doomed = cli.start("worker", env=cluster.env | {"PODLEASE_HOME": str(cli.home)})
        await cluster.start(workers=0)
        parent = await submit_sweep(cluster, sweep={"env.N": [1, 2, 3]}, pods=2, budget=1)
        await cluster.prints(parent, "at-the-gate", times=2)
        stored = await cluster.context.files.bucket.sizes("jobs/")
        assert sum(key.endswith("inputs.tar") for key in stored) == 1

        cluster.add_worker(home=cluster.folder / "second")
        doomed.kill()
        cluster.open_gate()
        job = await cluster.ended(parent)

        assert (job.status, job.members, len(job.pods)) == ("completed", [2, 3, 4], 3)
        assert (cluster.starts, len(cluster.rentals.history), cluster.rentals.pods) == (3, 3, [])
        assert await read(cluster, job, "3/data.txt") == "shared"
        rows = [line.split(",") for line in (await read(cluster, job, "sweep.csv")).splitlines()]
        assert [(row[2], row[-1]) for row in rows] == [("env.N", "n"), *zip("123", "123", strict=True)]
        client = await cluster.runner.temporal.check()
        for member in job.members:
            described = await client.get_workflow_handle(workflow_id(cluster.db.jobs.get(member))).describe()
            assert described.parent_id == workflow_id(cluster.db.jobs.get(parent))
        record("group-completed", await cluster.history(parent))
        await cluster.aclose()


async def test_the_members_of_a_terminated_group_are_cancelled_before_it_ends(cluster, eager_reaper):
    await cluster.start(workers=1, max_pods=1)
    parent = await submit_sweep(cluster, sweep={"env.N": [1, 2, 3]}, pods=2)
    await cluster.prints(parent, "at-the-gate")
    await (await cluster.workflow(parent)).terminate()
    job = await cluster.ended(parent)
    assert (job.reason, [each.status for each in job.roster]) == ("terminated", ["cancelled"] * 3)
    assert (len(cluster.rentals.history), cluster.rentals.pods) == (1, [])
    assert [each.path for each in job.artifacts] == ["sweep.csv", "1/data.txt"]


async def test_a_group_is_cancelled_with_or_without_a_worker(cluster):
    await cluster.start(workers=0)
    unstarted = await submit_sweep(cluster, sweep={"env.N": [1, 2]})
    await cluster.service.cancel(unstarted)
    assert cluster.job(unstarted).status == "cancelled"

    cluster.add_worker()
    parent = await submit_sweep(cluster, sweep={"env.N": [1, 2]})
    await until(lambda: cluster.rentals.pods)
    await (await cluster.workflow(parent)).cancel()
    job = await cluster.ended(parent)
    record("group-cancelled", await cluster.history(parent))
    assert (job.status, [each.status for each in job.roster]) == ("cancelled", ["cancelled"] * 2)
    assert (len(cluster.rentals.history), cluster.rentals.pods) == (1, [])
