"""Finds out whether a driver that can't write to the database is still the job's one driver."""

import asyncio
import contextlib
from dataclasses import replace

from podlease.context import Context
from podlease.db.standby import StandbyDatabase
from podlease.errors import HostError, PodRestartedError, SupersededError
from podlease.leasing.agent_client import AgentClient
from podlease.leasing.lease import Lease
from podlease.leasing.release import NO_ANSWER, pods_of
from podlease.lifecycle.sql_ledger import SqlLedger
from podlease.providers import GPUProvider

_PAUSES = (0, 1, 4)


async def may_release(context: Context, db: StandbyDatabase, ledger: SqlLedger) -> bool:
    """Whether the driver may delete the job's pod unrecorded. Raises `SupersededError` if the job has another.

    A database that can be read decides. Otherwise the pod does, as it knows the newest driver that has called it.
    """
    ledger.check_driver()
    lease = ledger.current()
    if lease is None or db.recorded_job() is not None:
        return True
    try:
        if await _pod_agrees(context.provider(lease.provider), replace(lease), ledger):
            return True
    except SupersededError:
        ledger.walking_away = True
        raise
    ledger.note(
        f"Neither the database nor {lease.describe()} can say who drives the job, so it was not deleted."
    )
    return False


async def _pod_agrees(provider: GPUProvider, lease: Lease, ledger: SqlLedger) -> bool:
    for pause in _PAUSES:
        await asyncio.sleep(pause)
        with contextlib.suppress(*NO_ANSWER, HostError, PodRestartedError):
            # Boot, which answers until the agent runs, does not know the epoch.
            if (
                lease.url
                and (await AgentClient(provider.channel, lease, ledger.epoch).health()).stage == "agent"
            ):
                return True
        with contextlib.suppress(*NO_ANSWER):
            if lease.listed and not pods_of(await provider.listing_of(lease).fresh(), lease, ledger):
                ledger.close(lease)  # It has gone, so nothing is left to delete.
                return True
    return False
