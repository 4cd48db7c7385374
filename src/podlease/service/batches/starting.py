"""Starts a batch: checks its file, plans its job, and submits that. A batch that can't start rents nothing."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from podlease.context import Context
from podlease.db.batches import BatchRecord
from podlease.db.user_budget import OverBudgetError
from podlease.engines.openai_input import LineFault, check_file
from podlease.errors import InputError, NotFoundError, PodleaseError, is_outage
from podlease.jobs.file.load import JobFile, Places
from podlease.jobs.inputs.pinned import FetchedInput
from podlease.jobs.inputs.upload import pack_upload
from podlease.lifecycle.planning.plan import Plan
from podlease.service.batches.files import local_copy
from podlease.service.batches.job_for_batch import INPUT_NAME, job_fields, job_spec, tier_and_model
from podlease.service.batches.objects import BatchErrors, BatchRequest, BatchStatus, Outcome
from podlease.service.jobs import JobService
from podlease.service.runner import Idempotency
from podlease.storage.folder import disk_errors, flush

log = logging.getLogger(__name__)


class _RefusedError(InputError):
    """The batch can't be run, for these reasons."""

    def __init__(self, *faults: LineFault) -> None:
        self.faults = faults


async def start(context: Context, jobs: JobService, batch: BatchRecord, scratch: Path) -> None:
    """Give the batch its job, or end it. However often this is run, the batch gets one job at most."""
    db = context.db
    # No request's own key has a line break, so none is the same as this.
    once = Idempotency(f"batch\n{batch.id}", None)
    job_id = await asyncio.to_thread(jobs.replayed, once)
    if job_id is None:
        try:
            if _end_if_over(context, batch):
                return
            with _faults_of_our_own(batch):
                plan = await _plan(context, jobs, batch, scratch)
            if _end_if_over(context, batch):
                return
            try:
                job_id = await jobs.submit(plan, {}, once)
            except OverBudgetError:
                has_own_budget = "budget" in (batch.request["metadata"] or {})
                if has_own_budget or not _budget_that_fits(context, batch, plan):
                    raise
                return  # Another job took part of what was left, so the next step plans a smaller budget.
        except InputError as error:
            if is_outage(error):
                raise
            refusal = [LineFault("job_refused", str(error))]
            end_without_job(
                context, batch, "failed", error.faults if isinstance(error, _RefusedError) else refusal
            )
            return
        for text in dict.fromkeys([*plan.notes, *plan.warnings]):
            db.events.add(job_id, "notice", text=text)
    if not db.batches.set_job(batch.id, job_id):  # This server was held up, and another has ended the batch.
        await jobs.cancel(job_id)


def _end_if_over(context: Context, batch: BatchRecord) -> bool:
    """End a batch that has no job if it was cancelled or has expired by now, and say whether it was."""
    latest = context.db.batches.get(batch.id) or batch
    if latest.cancel_asked_at is not None:
        end_without_job(context, batch, "cancelled")
    elif context.db.now() >= batch.expires_at:
        end_without_job(context, batch, "expired")
    else:
        return False
    return True


def end_without_job(
    context: Context, batch: BatchRecord, status: BatchStatus, faults: Sequence[LineFault] = ()
) -> None:
    outcome = Outcome(status=status, errors=BatchErrors(data=list(faults)) if faults else None)
    context.db.batches.end(batch, outcome.model_dump())


@contextlib.contextmanager
def _faults_of_our_own(batch: BatchRecord) -> Iterator[None]:
    """Fail the batch on a bug, which every later try would meet too."""
    try:
        yield
    except PodleaseError:
        raise
    except Exception:
        log.exception("%s could not be planned", batch.id)
        message = "The server met a fault of its own as it read the file. Its log has the traceback."
        raise _RefusedError(LineFault("server_error", message)) from None


async def _plan(context: Context, jobs: JobService, batch: BatchRecord, scratch: Path) -> Plan:
    request, packed = BatchRequest.model_validate(batch.request), scratch / "inputs.tar"
    path = await local_copy(context, batch.input_file_id, scratch)
    with disk_errors():
        checked = await asyncio.to_thread(check_file, path, request.endpoint)
    faults = checked.faults
    try:
        tier, model = tier_and_model(checked.model or "", jobs.tier_models())
    except NotFoundError as error:
        if checked.model is not None:
            faults = [LineFault("model_not_found", str(error), checked.model_line, "body.model"), *faults]
    if faults:
        raise _RefusedError(*sorted(faults, key=lambda fault: fault.line or 0))
    context.db.batches.set_requests(batch.id, checked.requests)
    try:
        spec, fetched = job_spec(context, batch.id, request, tier, model), FetchedInput({INPUT_NAME: path})
        with disk_errors():
            inputs = await asyncio.to_thread(pack_upload, spec, None, packed, fetched=fetched)
        await asyncio.to_thread(flush, packed)
        places, parameters = Places("The batch's job"), job_fields(request.metadata or {})
        job_file = JobFile(spec, Path("/nonexistent"), places, parameters=parameters)
        plan = await jobs.plan(job_file, inputs, packed, {})
        if spec.budget is None and (budget := _budget_that_fits(context, batch, plan)):
            capped = replace(job_file, spec=spec.model_copy(update={"budget": budget}))
            plan = await jobs.plan(capped, inputs, packed, {})
            plan.notes.append(
                f"The batch has `budget: {budget:.2f}`, to fit what is left of your monthly budget."
            )
        return plan
    except InputError as error:
        if error.keys != ("model",) or is_outage(error):
            raise
        fault = LineFault("invalid_model", error.detail or str(error), checked.model_line, "body.model")
        raise _RefusedError(fault) from None


def _budget_that_fits(context: Context, batch: BatchRecord, plan: Plan) -> float | None:
    """A budget for a job that is expected to fit its user's monthly budget, though its worst case does not.

    Code that was written for OpenAI sets no budget. Half of what is left is kept for the user's other jobs,
    unless this one may need it.
    """
    user, estimate = context.db.users.with_id(batch.owner_id), plan.estimate
    left = None if user is None else context.db.users.month(user).left
    if left is None or estimate is None or not estimate.usd <= left < plan.worst_case_usd:
        return None
    return math.floor(100 * min(left, max(left / 2, 2 * estimate.usd_high))) / 100
