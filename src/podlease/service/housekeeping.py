"""Frees the files that ended jobs hold, in this machine's folder and in the bucket."""

import shutil
from collections import defaultdict
from collections.abc import Sequence

from podlease.context import Context
from podlease.db.groups import Groups
from podlease.db.records import JobRecord
from podlease.db.reports.jobs import job_view
from podlease.errors import InputError
from podlease.service.schemas import Cleanup, Removal
from podlease.storage.export import remove_copies
from podlease.storage.job_files import job_prefix

_ELSEWHERE = (
    "The files of job {job_id} are not on this machine. If it used a bucket, set the same MINIO_* settings "
    "and run `podlease rm {job_id}` again."
)


class JobInUseError(InputError):
    """The job has not ended, or its pod may still be there."""


def why_in_use(context: Context, job: JobRecord) -> str | None:
    """Why a job can't be removed yet, if it can't."""
    if not job.ended:
        return f"Job {job.id} is {job.status}, so it was not removed. `podlease cancel {job.id}` ends it."
    leases = [lease for each in Groups(context.db).family(job.id) for lease in context.db.leases.of_job(each)]
    if any(lease.state != "closed" for lease in leases):
        return f"Job {job.id} was not removed, as its pod is not confirmed gone. Run `podlease reap` first."
    if batch := context.db.batches.awaiting(job.id):
        return f"Job {job.id} was not removed, as a server has yet to give its results to {batch.id}."
    return None


async def remove_jobs(context: Context, jobs: Sequence[JobRecord], *, dry_run: bool) -> Cleanup:
    """Remove all of these jobs, or none if one is in use. What another job needs of them is left.

    A group's members go with their parent, whose artifacts are stored with them.
    """
    db, named = context.db, {job.id for job in jobs}
    for job in jobs:
        if job.parent is not None and job.parent not in named and job.removed_at is None:
            raise JobInUseError(
                f"Job {job.id} is a member of job {job.parent}. `podlease rm {job.parent}` removes both."
            )
    if problems := [why for job in jobs if (why := why_in_use(context, job))]:
        raise JobInUseError("\n".join(problems))
    removed_ids = {each for job in jobs for each in Groups(db).family(job.id)}
    jobs = [db.jobs.get(job_id) for job_id in sorted(removed_ids)]
    needs: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
    for job_id, prefix in db.removals.needs():
        if job_id not in removed_ids:
            needs[prefix.split("/")[1]].append((job_id, prefix))
    removals = [await _remove(context, job, needs[job.key], dry_run=dry_run) for job in jobs]
    return Cleanup(jobs=removals, freed_bytes=sum(each.freed_bytes for each in removals), dry_run=dry_run)


async def _remove(
    context: Context, job: JobRecord, needs: list[tuple[int, str]], *, dry_run: bool
) -> Removal:
    db, folder, bucket, top = context.db, context.files.folder, context.bucket, job_prefix(job.key)
    artifacts = job_view(db, job.id).artifacts
    here = await folder.sizes(top)
    # The bucket's own listing has a pod's slots, which are what takes the room.
    there = {} if bucket is None else {key: each.size for key, each in (await bucket.objects(top)).items()}
    needed = tuple(prefix for _, prefix in needs)
    stored = [*here.items(), *there.items()]
    left = sum(size for key, size in stored if key.startswith(needed))
    freed = sum(size for _, size in stored) - left
    # Only podlease's own folder for the job is cleared. One that the user chose is never touched.
    copies = context.settings.home / "artifacts" / str(job.id)
    freed += await remove_copies(artifacts, copies, dry_run=dry_run)
    is_elsewhere = bucket is None and bool(artifacts) and not any("/blobs/" in key for key in here)
    is_elsewhere = is_elsewhere and job.group_kind is None and (job.snapshot_prefix or "").startswith(top)
    if not dry_run:
        db.removals.mark_removed(job.id)
        await folder.delete([key for key in here if not key.startswith(needed)])
        if bucket is not None:
            await bucket.delete([key for key in there if not key.startswith(needed)])
        if not needs:
            shutil.rmtree(folder.root / top, ignore_errors=True)
        if not needs and not is_elsewhere:
            db.removals.mark_freed(job.id)
    borrowers = sorted({job_id for job_id, _ in needs})
    return Removal(
        id=job.id,
        freed_bytes=freed,
        left_bytes=left,
        needed_by=[each for each in borrowers if context.only_owner in (None, db.jobs.get(each).owner_id)],
        note=_ELSEWHERE.format(job_id=job.id) if is_elsewhere else None,
    )
