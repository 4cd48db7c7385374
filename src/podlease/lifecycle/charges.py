"""Corrects what podlease has worked out that a pod costs by what its provider has charged for it."""

import asyncio
import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace

from podlease.db.database import Database
from podlease.errors import HostError, PodRestartedError, SupersededError
from podlease.leasing.deadlines import hold_to_budget
from podlease.leasing.lease import Lease
from podlease.leasing.release import NO_ANSWER
from podlease.lifecycle.pod_link.session import PodSession
from podlease.lifecycle.sql_ledger import SqlLedger
from podlease.providers import GPUProvider
from podlease.shared.messages import LeaseTerms

# A pod's last charges take a while to show.
SETTLE_SECONDS = 300
POLL_SECONDS = 120
# The charges that a provider shows are taken to be this old.
_LAG_SECONDS = 60
# A pod whose charges have used the budget up still gets this long to stop its work and hand its files over.
_LAST_SECONDS = 60
# Charges are rounded, so a smaller difference than this is no news.
_ROUNDING_USD = 0.001
_LOOK_BACK_SECONDS = 30 * 24 * 3600
# A provider adds its charges up by the day.
_DAY_SECONDS = 24 * 3600


async def follow_charges(
    provider: GPUProvider, session: PodSession, ledger: SqlLedger, terms: Callable[[], LeaseTerms]
) -> None:
    """Take traffic that was not expected out of a working pod's time. Runs until cancelled."""
    lease, sent_deadline = session.lease, session.lease.deadline
    while provider.capabilities.reports_charges:
        await asyncio.sleep(POLL_SECONDS)
        # Whatever is wrong with the pod is for its watch to find out, and to judge.
        with contextlib.suppress(*NO_ANSWER, HostError, PodRestartedError, SupersededError):
            charges, now = await provider.charges(lease.asked_at - _DAY_SECONDS), provider.world.now()
            unexpected = charges.get(lease.pod_id or "", 0.0) - lease.cost(now - _LAG_SECONDS)
            if unexpected > _ROUNDING_USD:
                held = replace(lease, traffic_usd=lease.traffic_usd + unexpected)
                hold_to_budget(held, ledger.budget_left())
                deadline = max(held.deadline, now + _LAST_SECONDS)
                pay = functools.partial(Lease.pay_for_traffic, usd=held.traffic_usd, deadline=deadline)
                ledger.record(lease, pay)
                pay(lease)
            if lease.deadline < sent_deadline:
                await session.agent.set_terms(terms())
                sent_deadline = lease.deadline
    await asyncio.Event().wait()


async def record_charges(db: Database, provider: GPUProvider) -> None:
    """Record the charge of each pod that has been gone for a while. Without one, podlease's own figure stands."""
    if not provider.capabilities.reports_charges:
        return
    now = db.now()
    leases = db.leases.uncharged(provider.name, now - _LOOK_BACK_SECONDS, now - SETTLE_SECONDS)
    if not leases:
        return
    with contextlib.suppress(*NO_ANSWER):
        charges = await provider.charges(min(lease.asked_at for lease in leases) - _DAY_SECONDS)
        for lease in leases:
            if (usd := charges.get(lease.pod_id or "")) is not None:
                db.leases.change(
                    lease.job_id, None, lease.id, functools.partial(Lease.record_charge, usd=usd)
                )
