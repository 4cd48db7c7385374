"""What is true of all jobs and pods together."""

from dataclasses import dataclass
from typing import get_args

from sqlalchemy import func

from podlease.db import counters
from podlease.db.database import Database
from podlease.db.leases import IS_UNCLOSED, LEASES
from podlease.db.reports.jobs import pod_view
from podlease.db.schema import jobs, leases
from podlease.jobs.views import ENDED, Pod, Status
from podlease.leasing.lease import Lease
from podlease.shared.reasons import SWAP_REASONS


@dataclass(frozen=True)
class UnreleasedPod:
    """A pod that is not known to be gone."""

    pod: Pod
    lease: Lease
    job_name: str
    job_status: str
    # How long the pod waits, with no heartbeat and no headway, before it deletes itself.
    # For an endpoint, it is how long the pod waits for a call.
    lease_seconds: float | None

    @property
    def job_ended(self) -> bool:
        return self.job_status in ENDED


def unreleased_pods(db: Database, owner_id: int | None = None) -> list[UnreleasedPod]:
    """The pods that are not known to be gone. Those whose deletion is unconfirmed come first."""
    idle = jobs.c.definition["params", "engine_config", "idle"].as_float()
    window = func.coalesce(idle, jobs.c.definition["params", "watchdogs", "lease"].as_float())
    query = LEASES.add_columns(jobs.c.name, jobs.c.status, window).join_from(leases, jobs).where(IS_UNCLOSED)
    if owner_id is not None:
        query = query.where(jobs.c.owner_id == owner_id)
    held, now = [], db.now()
    with db.connections.read() as connection:
        for *columns, name, status, lease_seconds in connection.execute(query):
            lease = Lease(*columns)
            held.append(UnreleasedPod(pod_view(lease, now), lease, name, status, lease_seconds))
    return sorted(held, key=lambda each: (each.pod.state == "live", each.lease.number))


def jobs_by_status(db: Database) -> dict[str, int]:
    return dict.fromkeys(get_args(Status), 0) | counters.totals(db.connections, "jobs")


def swaps_by_reason(db: Database) -> dict[str, int]:
    return dict.fromkeys(SWAP_REASONS, 0) | counters.totals(db.connections, "swaps")


def reaped_count(db: Database) -> int:
    return counters.totals(db.connections, "reaped").total()


def latest_closed_leases(db: Database, limit: int) -> list[Lease]:
    """The closed ones among the latest `limit` leases that had a pod."""
    query = LEASES.where(leases.c.pod_id.is_not(None)).order_by(leases.c.number.desc()).limit(limit)
    with db.connections.read() as connection:
        return [Lease(*row) for row in connection.execute(query) if row.state == "closed"]
