"""Replaces what podlease has worked out that a pod cost with what its provider has charged for it."""

import contextlib
import functools

from podlease.db.database import Database
from podlease.leasing.lease import Lease
from podlease.leasing.release import NO_ANSWER
from podlease.providers import GPUProvider

# A pod's last charges take a while to show.
SETTLE_SECONDS = 300
_LOOK_BACK_SECONDS = 30 * 24 * 3600
# A provider adds its charges up by the day.
_DAY_SECONDS = 24 * 3600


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
