"""Jobs and pods written straight into a store, with whatever times and prices a test needs."""

import itertools
from datetime import UTC, datetime

from sqlalchemy import update

from podlease.db import schema
from podlease.db.records import JobDefinition, NewEvent, Submission
from podlease.jobs.resolved import resolve
from podlease.jobs.spec import JobSpec
from podlease.leasing.lease import Lease
from podlease.market.agreement import agree
from podlease.market.demand import demand_for
from podlease.market.offer import catalog_offer

HOUR = 3600
MIDNIGHT = datetime(2026, 3, 10, tzinfo=UTC).timestamp()

_numbers = itertools.count(1)


def set_columns(db, table, row_id, **columns):
    """Write what no named write would."""
    if columns:
        with db.connections.write() as connection:
            connection.execute(update(table).where(table.c.id == row_id).values(**columns))


def add_job(db, name="job", *, tier="small", budget=None, **columns):
    params = resolve(JobSpec(run="true", tier=tier, budget=budget), db.tiers.get(tier))
    definition = JobDefinition(params=params, demand=demand_for(params, None, rented=True), disk_gb=20)
    key = f"key-{next(_numbers)}"
    submitted = {
        field: columns.pop(field) for field in list(columns) if field in Submission.__dataclass_fields__
    }
    defaults = {"key": key, "provider": "runpod", "account": "account", "runner": "temporal"}
    job_id = db.jobs.add(definition, Submission(**defaults | submitted))
    set_columns(db, schema.jobs, job_id, name=name, **columns)
    return job_id


def add_pod(db, job_id, asked_at, ended_at=None, *, price=1.0, gpu_type="NVIDIA L40S", **columns):
    """Gives the lease's id. Without `ended_at` the pod still bills."""
    number = next(_numbers)
    sold = {"gpu_type": gpu_type, "cloud": "SECURE", "price_per_hour": price}
    offer = catalog_offer(provider="runpod", count=1, stock="HIGH", memory_gb=48, **sold)
    lease = {
        "id": f"lease-{number}",
        "pod_id": f"pod{number}",
        "token": f"pod-token-{number}",
        "agreement": agree(offer, db.jobs.definition(job_id).demand),
        "asked_at": asked_at,
        "ended_at": ended_at,
        "deadline": asked_at + 3 * HOUR,
        "deadline_limit": "timeout",
        "listed": True,
        **({} if ended_at is None else {"state": "closed", "end_reason": "completed"}),
    }
    db.leases.add(
        job_id, None, Lease(**{"provider": "runpod", "account": "account", **sold, **lease, **columns})
    )
    return lease["id"]


def add_events(db, job_id, lease_id, *events):
    """Each is (time, kind, data)."""
    new = [NewEvent(kind, data, at, lease_id, at) for at, kind, data in events]
    db.leases.change(job_id, None, lease_id, lambda lease: setattr(lease, "cursor", len(new)), new)


def phase(at, name, state="start"):
    return at, "phase", {"name": name, "state": state}


def log(at, text, source="engine"):
    return at, "log", {"source": source, "text": text}
