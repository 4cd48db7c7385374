"""Moves batches along in the background: starts each one's job, stops it at the window's end, and takes its results.

Every server does this. One claims a batch for a step, and another takes it over if the claim runs out. Each
step can be run again, so a claim only saves work.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from pathlib import Path

from podlease.concurrency import every, first_of, in_background
from podlease.context import Context
from podlease.db.batches import BatchRecord
from podlease.engines.openai_input import LineFault
from podlease.errors import PodleaseError
from podlease.service.access import ADMINISTRATOR, principal_with_id
from podlease.service.batches.files import purge_files
from podlease.service.batches.finishing import finish
from podlease.service.batches.starting import end_without_job, start
from podlease.service.jobs import JobService
from podlease.service.runner import JobRunner

# A step that fails keeps its claim, so this is also the pause before it is tried again.
CLAIM_SECONDS = 30
_BATCHES_AT_ONCE = 3
_PURGE_SECONDS = 10

log = logging.getLogger(__name__)

Scratch = Callable[[], contextlib.AbstractAsyncContextManager[Path]]


class BatchAdvancer:
    """One server's background work on batches. `scratch` lends a folder on this machine."""

    def __init__(self, context: Context, runner: JobRunner, scratch: Scratch) -> None:
        self._context, self._batches = context, context.db.batches
        self._runner, self._scratch = runner, scratch

    async def run(self) -> None:
        """Work until cancelled."""
        lanes = [every(1, self.advance_all) for _ in range(_BATCHES_AT_ONCE)]
        await first_of(*lanes, every(_PURGE_SECONDS, lambda: purge_files(self._context)))

    async def advance_all(self) -> None:
        """Take a step with each batch that needs one, and that no other server is working on."""
        while batch := await asyncio.to_thread(self._batches.claim_next, CLAIM_SECONDS):
            try:
                async with in_background(self._keep_claim(batch.id)), self._scratch() as scratch:
                    await self._advance(batch, scratch)
            except Exception as error:
                is_a_bug = not isinstance(error, PodleaseError)
                log.warning("%s will be tried again: %s", batch.id, error, exc_info=is_a_bug)
            else:
                self._batches.keep_claim(batch.id, 0)

    async def _advance(self, batch: BatchRecord, scratch: Path) -> None:
        context = self._context
        # A job that has begun goes on if its user is removed, so its batch must still end.
        overseer = JobService(context, ADMINISTRATOR, self._runner)
        if batch.job_id is not None and batch.job_ended_at is not None:
            await finish(context, overseer, batch, batch.job_id, scratch)
        elif batch.job_id is not None:
            await overseer.cancel(batch.job_id)
        elif owner := principal_with_id(context.db, batch.owner_id):
            await start(context, JobService(context, owner, self._runner), batch, scratch)
        else:
            fault = LineFault("job_refused", "The batch's user was removed before it started.")
            end_without_job(context, batch, "failed", [fault])

    async def _keep_claim(self, batch_id: str) -> None:
        while True:
            await asyncio.sleep(CLAIM_SECONDS / 3)
            with contextlib.suppress(PodleaseError):
                self._batches.keep_claim(batch_id, CLAIM_SECONDS)
