"""A worker: it runs the workflows and activities of its installation's task queue."""

import asyncio
import contextlib
import logging
from datetime import timedelta
from typing import NoReturn

from temporalio.worker import Worker

from podlease.errors import InputError
from podlease.lifecycle.context import Context
from podlease.runners import logs
from podlease.runners.temporal.activities import JobActivities
from podlease.runners.temporal.connection import Temporal
from podlease.runners.temporal.eviction import EvictingRunner
from podlease.runners.temporal.rescue import Rescue
from podlease.runners.temporal.upkeep import beside, every, upkeep
from podlease.runners.temporal.vault import Vault
from podlease.runners.temporal.workflow import JobWorkflow, ReapWorkflow
from podlease.store.room import Limits
from podlease.store.shared import Shared
from podlease.world import uninterrupted

log = logging.getLogger(__name__)

# A job with a pod holds one, and a queued job none.
_SLOTS = 500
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
    context.provider()
    with logs.hiding(logs.keys_of(settings)):
        vault = Vault(settings, Shared(context.store), may_change_key=False)
        temporal = Temporal(context, settings.temporal_address)
        if context.archive.bucket is None:
            log.warning("With no bucket (MINIO_*), the server and all workers must share %s", settings.home)
        async with upkeep(context, temporal, has_local_pods=True):
            await work(context, temporal, vault)


async def work(context: Context, temporal: Temporal, vault: Vault) -> NoReturn:
    """Waits for Temporal while it is down, and starts afresh if it turns the worker away."""
    context.store.limits = Limits(context.settings.max_pods, context.settings.max_usd_per_hour)
    await every(1, lambda: _shift(context, temporal, vault))


async def _shift(context: Context, temporal: Temporal, vault: Vault) -> None:
    runner = EvictingRunner()
    worker = Worker(
        await temporal.check(),
        task_queue=temporal.task_queue,
        workflows=[JobWorkflow, ReapWorkflow],
        activities=[*JobActivities(context, vault).definitions(), Rescue(context, temporal).reap_activity],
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
        async with beside(every(30, temporal.schedule_reaper)):
            await asyncio.shield(running)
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
