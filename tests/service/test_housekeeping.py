"""`rm` and `prune`, on jobs that are written straight into a database, a folder and a real MinIO."""

import hashlib
import json
import time

import pytest
from support.minio import settings_for
from support.server import TOKEN, idle_server
from support.stored_jobs import add_job, add_pod, set_columns
from typer.testing import CliRunner

from podlease import InputError, NotFoundError
from podlease.backends import fetching
from podlease.backends.in_process import open_in_process
from podlease.backends.remote import open_remote
from podlease.cli import app
from podlease.db import counters, schema
from podlease.db.database import Database
from podlease.db.reports import totals
from podlease.jobs.file.load import JobFile
from podlease.settings import Settings

DAY = 86400
CONTENT = b"x" * 1000
DIGEST = hashlib.sha256(CONTENT).hexdigest()


def add_ended(db, home, *, days_ago=0, **columns):
    """A completed job with one artifact, whose stored copy lies under `home` unless that is None."""
    ended_at = time.time() - days_ago * DAY
    job_id = add_job(db, status="completed", ended_at=ended_at, runner="direct")
    prefix = f"jobs/{db.jobs.get(job_id).key}/{add_pod(db, job_id, ended_at - 3600, ended_at)}/"
    artifacts = [{"path": "sub/a.txt", "size": len(CONTENT), "sha256": DIGEST}]
    set_columns(db, schema.jobs, job_id, **{"artifacts": artifacts, "snapshot_prefix": prefix, **columns})
    if home is not None:
        (home / prefix / "blobs").mkdir(parents=True)
        (home / prefix / "blobs" / DIGEST).write_bytes(CONTENT)
    return job_id, prefix


@pytest.fixture
async def backend(tmp_path):
    async with open_in_process(Settings(home=tmp_path)) as opened:
        yield opened


async def test_a_removal_frees_the_store_and_the_default_folder_and_keeps_costs_and_out(backend, tmp_path):
    job_id, _ = add_ended(backend.context.db, tmp_path)
    _, default = await fetching.fetch(backend, await backend.job(job_id), None, replace=False)
    _, out = await fetching.fetch(backend, await backend.job(job_id), tmp_path / "out", replace=False)
    (default / "notes.txt").write_text("mine")

    assert (await backend.remove([job_id], dry_run=True)).freed_bytes == 2000
    assert (await backend.job(job_id)).removed_at is None
    assert (await backend.remove([job_id], dry_run=False)).freed_bytes == 2000

    job = await backend.job(job_id)
    assert (job.artifacts, job.cost_usd, job.removed_at is None) == ([], 1.0, False)
    assert (await backend.costs("tier", None, None)).total.total_usd == pytest.approx(1.0)
    assert not any((tmp_path / "jobs").iterdir())
    assert [path.name for path in default.iterdir()] == ["notes.txt"]
    assert (out / "sub/a.txt").read_bytes() == CONTENT
    with pytest.raises(NotFoundError, match="was removed"):
        await fetching.fetch(backend, job, None, replace=False)
    with pytest.raises(NotFoundError, match="was removed"):
        await backend.plan(JobFile.of({"run": "true"}, tmp_path), resume=job_id)


async def test_no_job_is_removed_if_one_runs_or_may_still_have_a_pod(backend, tmp_path):
    db = backend.context.db
    ended, running, billing = (
        add_ended(db, tmp_path)[0],
        add_job(db, status="running"),
        add_ended(db, tmp_path)[0],
    )
    add_pod(db, billing, time.time())
    for other, why in ((running, "is running"), (billing, "not confirmed gone"), (99, "no job 99")):
        with pytest.raises(InputError, match=why):
            await backend.remove([ended, other], dry_run=False)
    assert [job.id for job in (await backend.prune(0, dry_run=False)).jobs] == [ended]


async def test_a_checkpoint_is_left_while_a_resumed_job_needs_it_and_a_later_prune_frees_it(
    backend, tmp_path
):
    db = backend.context.db
    first, prefix = add_ended(db, tmp_path)
    second = add_job(db, status="running", resumed_from=first)
    definition = db.jobs.definition(second).model_copy(update={"resume": prefix})
    set_columns(db, schema.jobs, second, definition=definition.model_dump(mode="json", by_alias=True))

    (removal,) = (await backend.remove([first], dry_run=False)).jobs
    assert (removal.freed_bytes, removal.left_bytes, removal.needed_by) == (0, 1000, [second])
    # It ends before a snapshot of its own, so the first job's is all that it has.
    set_columns(db, schema.jobs, second, status="failed", ended_at=time.time(), snapshot_prefix=prefix)
    assert (await backend.prune(30 * DAY, dry_run=False)).freed_bytes == 0
    await backend.remove([second], dry_run=False)
    assert (tmp_path / prefix / "blobs" / DIGEST).exists()
    assert (await backend.prune(30 * DAY, dry_run=False)).freed_bytes == 1000
    assert (await backend.prune(0, dry_run=False)).jobs == []


async def test_a_groups_members_go_with_their_parent_and_not_alone(backend, tmp_path):
    db = backend.context.db
    parent, _ = add_ended(db, tmp_path, days_ago=1, group_kind="sweep")
    member, _ = add_ended(db, tmp_path, days_ago=3, parent=parent)
    row = {"job_id": member, "parent": parent, "number": 1, "replaced": False, "start_ups": {}, "relayed": 0}
    with db.connections.write() as connection:
        connection.execute(schema.members.insert(), row | {"price_per_hour": 1, "weight": 1, "least_usd": 0})
    with pytest.raises(InputError, match=f"member of job {parent}"):
        await backend.remove([member], dry_run=False)
    assert (await backend.prune(2 * DAY, dry_run=False)).jobs == []
    assert [job.id for job in (await backend.remove([parent], dry_run=False)).jobs] == [parent, member]
    assert not any((tmp_path / "jobs").iterdir())


async def test_a_job_in_the_bucket_is_freed_there_once_the_bucket_is_set(
    backend, tmp_path, bucket, bucket_env
):
    job_id, prefix = add_ended(backend.context.db, None)
    await bucket.write(f"{prefix}slots/0", CONTENT)
    await bucket.write(
        f"{prefix}index.json", index := json.dumps({f"blobs/{DIGEST}": [[0, 0, 1000]]}).encode()
    )
    await bucket.write("results/a.txt", CONTENT)
    assert "MINIO_*" in (await backend.remove([job_id], dry_run=False)).jobs[0].note
    home = {"home": tmp_path, "database_url": backend.context.settings.database_url}
    async with open_in_process(settings_for(bucket_env).model_copy(update=home)) as with_bucket:
        assert (await with_bucket.prune(DAY, dry_run=False)).freed_bytes == 1000 + len(index)
    assert list(await bucket.objects("")) == ["results/a.txt"]


async def test_a_server_removes_and_prunes(tmp_path):
    with idle_server(Settings(home=tmp_path)) as api:
        old, new = add_ended(api.db, tmp_path, days_ago=31)[0], add_ended(api.db, tmp_path)[0]
        running = add_job(api.db, status="running")
        assert [api.http.delete(f"/api/jobs/{each}").status_code for each in (running, 99)] == [409, 404]
        async with open_remote(Settings(url=api.url, token=TOKEN, home=tmp_path / "client")) as remote:
            with pytest.raises(InputError, match="is running"):
                await remote.remove([new, running], dry_run=False)
            assert [job.id for job in (await remote.prune(30 * DAY, dry_run=False)).jobs] == [old]
            assert api.http.get(f"/api/jobs/{new}/artifacts/sub/a.txt").content == CONTENT
            assert (await remote.remove([new], dry_run=False)).freed_bytes == 1000
        assert api.http.get(f"/api/jobs/{new}/artifacts/sub/a.txt").status_code == 404


@pytest.fixture
def db(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PODLEASE_HOME", str(tmp_path))
    database = Database.open(Settings(home=tmp_path).database_url, time.time)
    yield database
    database.close()


def podlease(*words, **options):
    return CliRunner().invoke(app, words, prog_name="podlease", **options)


def test_last_is_the_newest_job_and_an_age_needs_its_unit(db, tmp_path):
    assert "no job yet" in podlease("status", "last").output
    add_ended(db, tmp_path, days_ago=31)
    add_ended(db, tmp_path)
    assert json.loads(podlease("status", "last", "--json").stdout)["id"] == 2
    assert "has no unit" in str(podlease("prune", "--older-than", "30").exception)
    assert podlease("prune", "--older-than", "30d", "--dry-run").stdout.startswith("Would remove job 1 and")
    assert podlease("rm", "1", "last", "2").stdout.startswith("Removed 2 jobs (1, 2) and freed 2")
    asked = {"_PODLEASE_COMPLETE": "complete_bash", "COMP_WORDS": "podlease logs ", "COMP_CWORD": "2"}
    assert podlease(env=asked).stdout.split() == ["last", "2", "1"]


def test_several_jobs_are_cancelled_although_one_is_unknown(db, monkeypatch):
    monkeypatch.setattr("podlease.cli.output.streams.protect_exit_code", lambda urgent: None)
    for _ in range(4):
        add_job(db, runner="direct", provider="local", account="local")
    ran = podlease("cancel", "1", "99", "last", "--json")
    assert [(job["id"], job["status"]) for job in json.loads(ran.stdout)] == [
        (1, "cancelled"),
        (4, "cancelled"),
    ]
    assert isinstance(ran.exception, NotFoundError)
    assert [job["id"] for job in json.loads(podlease("cancel", "--all", "--json").stdout)] == [3, 2]
    assert json.loads(podlease("cancel", "--all", "--json").stdout) == []
    assert "Name the jobs" in str(podlease("cancel").exception)


async def test_removing_jobs_leaves_the_totals_of_metrics_as_they_were(backend, tmp_path):
    db = backend.context.db
    counted, _ = add_ended(db, tmp_path, days_ago=9)
    db.events.add(counted, "reaped", why="the job has ended")
    counters.count_settled(db.connections)
    add_ended(db, tmp_path, days_ago=9)

    await backend.remove([counted], dry_run=False)
    await backend.prune(DAY, dry_run=False)
    assert [db.jobs.get(job_id).removed_at is None for job_id in (1, 2)] == [False, False]
    assert (totals.jobs_by_status(db)["completed"], totals.reaped_count(db)) == (2, 1)
