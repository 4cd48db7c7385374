"""A worker: it runs the workflows and activities of its installation's task queue."""

import asyncio
import contextlib
import logging
from datetime import timedelta
from typing import NoReturn

from temporalio.worker import Worker

from podlease.concurrency import every, in_background, shielded, uninterrupted
from podlease.context import Context
from podlease.db.admission import Limits
from podlease.errors import InputError
from podlease.runners import json_logging
from podlease.runners.temporal.activities import JobActivities
from podlease.runners.temporal.background import background_tasks
from podlease.runners.temporal.client import Temporal
from podlease.runners.temporal.eviction import EvictingRunner
from podlease.runners.temporal.group_activities import GroupActivities
from podlease.runners.temporal.group_workflow import GroupWorkflow
from podlease.runners.temporal.orphans import OrphanedJobs
from podlease.runners.temporal.vault import Vault
from podlease.runners.temporal.workflow import JobWorkflow, ReapWorkflow
from podlease.shared.open_files import allow_open_files

log = logging.getLogger(__name__)

# A job with a pod holds one, as does a parent, and a queued job none. The largest group fits on one worker.
_SLOTS = 1500
# For a release that is under way to finish. Every other step is left at once.
_GRACE_SECONDS = 8


async def run_worker(context: Context) -> None:
    """Work until cancelled. Jobs under way are then left, with their pods, to the next worker."""
    settings = context.settings
    if settings.temporal_address is None:
        raise InputError(
            "A worker needs TEMPORAL_ADDRESS, and the PODLEASE_DATABASE_URL of its server. "
            "For one machine, `podlease serve` alone is enough: it has a worker of its own."
        )
    context.providers_named()
    allow_open_files(65536)  # Each job under way holds a socket or two.
    with json_logging.hiding(json_logging.keys_of(settings)):
        vault = Vault(settings, context.db, may_change_key=False)
        temporal = Temporal(context, settings.temporal_address)
        if context.files.bucket is None:
            log.warning("With no bucket (MINIO_*), the server and all workers must share %s", settings.home)
        async with background_tasks(context, temporal, has_local_pods=True):
            await work(context, temporal, vault)


async def work(context: Context, temporal: Temporal, vault: Vault) -> NoReturn:
    """Waits for Temporal while it is down, and starts afresh if it turns the worker away."""
    context.db.admission.limits = Limits(context.settings.max_pods, context.settings.max_usd_per_hour)
    await every(1, lambda: _run_worker_once(context, temporal, vault))


async def _run_worker_once(context: Context, temporal: Temporal, vault: Vault) -> None:
    runner = EvictingRunner()
    worker = Worker(
        await temporal.check(),
        task_queue=temporal.task_queue,
        workflows=[JobWorkflow, GroupWorkflow, ReapWorkflow],
        activities=[
            *JobActivities(context, vault).definitions(),
            *GroupActivities(context).definitions(),
            OrphanedJobs(context, temporal).reap_activity,
        ],
        unsandboxed_workflow_runner=runner,
        max_concurrent_activities=_SLOTS,
        # An activity hears of a cancel only in the answer to a heartbeat.
        max_heartbeat_throttle_interval=timedelta(seconds=1),
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),
        graceful_shutdown_timeout=timedelta(seconds=_GRACE_SECONDS),
    )
    running = asyncio.ensure_future(worker.run())
    log.info("Working", extra={"temporal": temporal.address, "task_queue": temporal.task_queue})
    try:
        # Again and again, in case Temporal has lost its state.
        async with in_background(every(30, temporal.schedule_reaper)):
            await shielded(running)
    finally:
        await uninterrupted(_stop(worker, running, runner))


async def _stop(worker: Worker, running: asyncio.Task[None], runner: EvictingRunner) -> None:
    # A shutdown reports to Temporal, and would wait for as long as that is down.
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_GRACE_SECONDS + 4):
            if not running.done():
                await worker.shutdown()
                await asyncio.wait([running])
    running.cancel()
    await asyncio.to_thread(runner.evict_all)
