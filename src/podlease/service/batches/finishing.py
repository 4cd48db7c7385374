"""Ends a batch whose job has ended: stores its output and error files, and settles its status."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from podlease.context import Context
from podlease.db.batch_files import FileRecord
from podlease.db.batches import BatchRecord
from podlease.engines.openai_input import LineFault
from podlease.engines.openai_output import RESULTS_FILE, Tally, add_unanswered, split_results
from podlease.errors import InputError, NotFoundError
from podlease.jobs.views import Artifact, Job
from podlease.service.batches.batches import cancelled_at
from podlease.service.batches.files import local_copy, new_id, store_content
from podlease.service.batches.objects import (
    BatchErrors,
    BatchRequest,
    BatchStatus,
    BatchUsage,
    Outcome,
    RequestCounts,
)
from podlease.service.jobs import JobService
from podlease.shared.reasons import Reason
from podlease.storage.export import DamagedError, download
from podlease.storage.folder import disk_errors
from podlease.storage.job_files import job_prefix

# For this long after a job's end, results that can't be built or read are tried again. An outage has no limit.
PATIENCE_SECONDS = 3600
_UNANSWERED = {
    "cancelled": "The batch was cancelled before this request was answered.",
    "expired": "The batch ran out of time before this request was answered.",
    "failed": "The batch failed before this request was answered. Its `errors` say why.",
}


async def finish(context: Context, jobs: JobService, batch: BatchRecord, job_id: int, scratch: Path) -> None:
    """Give each request a line in one of the two files, and end the batch. This can be run again."""
    results, output, errors = (scratch / name for name in (RESULTS_FILE, "output.jsonl", "error.jsonl"))
    total = batch.requests or 0
    try:
        await _fetch_results(jobs, job_id, results)
        trouble = None
    except (InputError, DamagedError) as error:
        if context.db.now() < (batch.job_ended_at or 0) + PATIENCE_SECONDS:
            raise
        trouble = str(error)
    job = await asyncio.to_thread(jobs.job, job_id)
    with disk_errors():
        results.touch()
        tally = await asyncio.to_thread(split_results, results, total, output, errors)
    status = _status(batch, job, tally)
    if tally.unanswered:
        with contextlib.suppress(NotFoundError), disk_errors():  # A lost input must not cost the answers.
            asked = await local_copy(context, batch.input_file_id, scratch)
            why = (f"batch_{status}", _UNANSWERED[status])
            await asyncio.to_thread(add_unanswered, errors, asked, tally, *why)
    output_file, error_file = [await _store(context, batch, job_id, path) for path in (output, errors)]
    outcome = Outcome(
        status=status,
        errors=_errors(job, status, tally, trouble),
        request_counts=RequestCounts(total=total, completed=tally.succeeded, failed=total - tally.succeeded),
        usage=_usage(tally),
        output_file_id=output_file and output_file.id,
        error_file_id=error_file and error_file.id,
    )
    context.db.batches.end(batch, outcome.model_dump(), [file for file in (output_file, error_file) if file])


async def _fetch_results(jobs: JobService, job_id: int, target: Path) -> None:
    """Write the job's results at `target`, if it has any. What is there is fetched even if more is owed."""

    async def read(artifact: Artifact, offset: int) -> AsyncIterator[bytes]:
        async for piece in jobs.read_artifact(job_id, artifact, offset):
            yield piece
            await asyncio.sleep(0)  # Reading this machine's disk never lets the loop turn.

    try:
        if (await asyncio.to_thread(jobs.job, job_id)).status != "completed":
            await jobs.rebuild_results(job_id)
    finally:
        for artifact in (await asyncio.to_thread(jobs.job, job_id)).artifacts:
            if artifact.path == RESULTS_FILE:
                with disk_errors():
                    await download(artifact, read, target)


def _status(batch: BatchRecord, job: Job, tally: Tally) -> BatchStatus:
    """How the batch ends. As at OpenAI, it is `completed` if each request got an answer or an error of its own."""
    if cancelled_at(batch) is not None:
        return "cancelled"
    if not tally.unanswered and job.reason != Reason.TOO_MANY_FAILED:
        return "completed"
    is_late = (batch.job_cancel_asked_at or batch.job_ended_at or 0) >= batch.expires_at
    if job.reason == Reason.TIMEOUT or (is_late and job.reason in (Reason.CANCELLED, Reason.NO_CAPACITY)):
        return "expired"
    return "cancelled" if job.reason == Reason.CANCELLED else "failed"


def _errors(job: Job, status: BatchStatus, tally: Tally, trouble: str | None) -> BatchErrors | None:
    faults = []
    if status != "completed" and job.reason not in (None, Reason.CANCELLED):
        faults.append(LineFault(str(job.reason), job.message or f"Job {job.id} ended as {job.reason}."))
    if tally.unanswered and (trouble or job.reason is None):
        message = trouble or f"The results of job {job.id} lack {tally.unanswered:,} of the requests."
        faults.append(LineFault(Reason.RESULTS_INCOMPLETE, message))
    return BatchErrors(data=faults) if faults else None


def _usage(tally: Tally) -> BatchUsage:
    tokens = tally.tokens
    return BatchUsage(
        input_tokens=tokens["input"],
        input_tokens_details={"cached_tokens": tokens["cached"]},
        output_tokens=tokens["output"],
        output_tokens_details={"reasoning_tokens": tokens["reasoning"]},
        total_tokens=tokens["input"] + tokens["output"],
    )


async def _store(context: Context, batch: BatchRecord, job_id: int, path: Path) -> FileRecord | None:
    """Store a file among the job's own, and give the row for it. An empty file is not stored."""
    if not (size := path.stat().st_size):
        return None
    key = f"{job_prefix(context.db.jobs.get(job_id).key)}batch/{path.name}"
    await store_content(context, key, path)
    now, kept = context.db.now(), BatchRequest.model_validate(batch.request).output_expires_after
    return FileRecord(
        id=new_id(context, "file-"),
        owner_id=batch.owner_id,
        purpose="batch_output",
        filename=f"{batch.id}_{path.name}",
        size=size,
        key=key,
        created_at=now,
        expires_at=None if kept is None else now + kept.seconds,
        job_id=job_id,
    )
