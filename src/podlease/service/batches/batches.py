"""What a user asks of batches. Each call only reads or writes a row, and `advancing` does the long work."""

import asyncio
from typing import Any

from podlease.context import Context
from podlease.db.batches import BatchRecord
from podlease.errors import InputError
from podlease.parsing import units
from podlease.service.access import own_name, visible_batch, visible_file
from podlease.service.batches.files import new_id
from podlease.service.batches.job_for_batch import job_spec, models
from podlease.service.batches.objects import (
    Batch,
    BatchRequest,
    BatchStatus,
    ListOf,
    Model,
    ParameterError,
    RequestCounts,
)
from podlease.service.jobs import JobService


class BatchEndedError(InputError):
    """The batch has ended, so it can't be cancelled."""


class BatchService:
    """What the principal of a `JobService` can do with batches. A method that is not `async` blocks."""

    def __init__(self, context: Context, jobs: JobService) -> None:
        self._context, self._db, self._jobs, self._principal = context, context.db, jobs, jobs.principal

    def create(self, request: BatchRequest, idempotency_key: str | None) -> Batch:
        """Store a batch as `validating`. A request that repeats a key gets that key's batch."""
        key = idempotency_key and own_name(self._principal, idempotency_key)
        # This is asked first, since the file may have been deleted since the batch was made.
        if earlier := self._replayed(request, key):
            return earlier
        file = visible_file(self._db, self._principal, request.input_file_id)
        if file.purpose != "batch":
            raise ParameterError("input_file_id", f"{file.id} is a batch's output. Name a file of requests.")
        batch_id, window = new_id(self._context, "batch_"), units.seconds(request.completion_window)
        job_spec(self._context, batch_id, request, None, None)  # This refuses bad `metadata`.
        self._db.batches.add(batch_id, self._principal.id, request.model_dump(), window, key)
        return self._replayed(request, key) or self.get(batch_id)

    def get(self, batch_id: str) -> Batch:
        return _shown(visible_batch(self._db, self._principal, batch_id))

    def page(self, after: str | None, limit: int) -> ListOf[Batch]:
        found = self._db.batches.page(self._principal.only_owner, after, limit + 1)
        return ListOf[Batch].first(limit, [_shown(batch) for batch in found])

    async def cancel(self, batch_id: str) -> Batch:
        """Ask the batch to end. It keeps the answers that it has."""
        batch = await asyncio.to_thread(self.get, batch_id)
        if batch.status in ("completed", "failed", "expired"):
            raise BatchEndedError(f"The batch has ended as {batch.status}, so it can't be cancelled.")
        await asyncio.to_thread(self._db.batches.ask_cancel, batch_id)
        if batch.job_id is not None:  # The pod stops billing now, however busy the servers are.
            await self._jobs.cancel(batch.job_id)
        return await asyncio.to_thread(self.get, batch_id)

    def models(self) -> ListOf[Model]:
        listed = models(self._jobs.tier_models())
        return ListOf[Model].first(len(listed), listed)

    def _replayed(self, request: BatchRequest, key: str | None) -> Batch | None:
        if key is None or (earlier := self._db.batches.with_key(key)) is None:
            return None
        if BatchRequest.model_validate(earlier.request) != request:
            raise InputError(
                f"This Idempotency-Key made {earlier.id}, from a different request. Use a new key for a new batch."
            )
        return _shown(earlier)


def cancelled_at(batch: BatchRecord) -> float | None:
    """When somebody cancelled the batch or its job. A job that was stopped for the window's end does not count."""
    asked_at = batch.cancel_asked_at or batch.job_cancel_asked_at
    return asked_at if batch.cancel_asked_at or (asked_at or 0) < batch.expires_at else None


def _shown(batch: BatchRecord) -> Batch:
    times = {
        "created_at": batch.created_at,
        "expires_at": batch.expires_at,
        "in_progress_at": batch.job_created_at,
        "finalizing_at": batch.job_ended_at,
        "cancelling_at": cancelled_at(batch),
    }
    state: dict[str, Any]
    if batch.outcome is not None:
        state = batch.outcome
        times[f"{state['status']}_at"] = batch.ended_at
    else:
        total = batch.requests or 0
        done = min((batch.job_progress or {}).get("done") or 0, total)
        state = {"status": _status(batch), "request_counts": RequestCounts(total=total, completed=done)}
    shown = {name: None if moment is None else int(moment) for name, moment in times.items()}
    shown |= {"job_id": batch.job_id}
    return Batch.model_validate({**batch.request, **state, **shown, "id": batch.id, "model": batch.job_model})


def _status(batch: BatchRecord) -> BatchStatus:
    """The status of a batch that has not ended."""
    if cancelled_at(batch) is not None:
        return "cancelling"
    if batch.job_id is None:
        return "validating"
    return "in_progress" if batch.job_ended_at is None else "finalizing"
