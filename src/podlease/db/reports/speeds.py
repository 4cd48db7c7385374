"""How fast jobs have gone: those that ended, for estimates, and one that runs, for its time left."""

from collections import defaultdict
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, or_, select

from podlease.db.database import Database
from podlease.db.leases import LEASES
from podlease.db.records import JobDefinition
from podlease.db.schema import events, jobs, leases
from podlease.estimate.measuring import Observed
from podlease.jobs.views import Usage
from podlease.leasing.lease import Lease
from podlease.shared.reasons import Reason

_LATEST_JOBS = 30
# A job in which more calls failed was not timed at its work.
_MOST_FAILURES = 0.1


@dataclass(frozen=True)
class PastJob:
    """An ended job whose work was all done on one pod."""

    id: int
    owner_id: int
    definition: JobDefinition
    observed: Observed


def past_jobs(db: Database, model: str) -> list[PastJob]:
    """The latest jobs of a model that worked to their end or to a limit of theirs, newest first."""
    worked = or_(jobs.c.status == "completed", jobs.c.reason.in_([Reason.TIMEOUT, Reason.BUDGET]))
    return _past(db, worked & (jobs.c.model == model))


def past_job(db: Database, job_id: int) -> PastJob | None:
    return next(iter(_past(db, jobs.c.id == job_id)), None)


def seconds_left(connection: Connection, job_id: int, lease_id: str, now: float) -> float | None:
    """How long the rest takes at the pace since the pod's first report, which holds what a checkpoint gave."""
    reports = (
        select(events.c.at, events.c.data)
        .where(events.c.job_id == job_id, events.c.kind == "progress", events.c.lease_id == lease_id)
        .limit(5)  # A report of a round has no count.
    )
    ends = [
        next((row for row in connection.execute(reports.order_by(order)) if "done" in row.data), None)
        for order in (events.c.number, events.c.number.desc())
    ]
    first, last = ends
    if first is None or last is None or last.data["done"] <= first.data["done"] or not last.data.get("total"):
        return None
    each: float = (last.at - first.at) / (last.data["done"] - first.data["done"])
    left: int = max(0, last.data["total"] - last.data["done"])
    # The time since the last report has gone into the work, but a job that stalls does not count down.
    return max(0.0, left * each - min(max(0.0, now - last.at), each))


def _past(db: Database, which: ColumnElement[bool]) -> list[PastJob]:
    query = select(*jobs.c["id", "owner_id", "definition", "usage"]).where(which).order_by(jobs.c.id.desc())
    worked: dict[int | None, list[Lease]] = defaultdict(list)
    with db.connections.read() as connection:
        rows = connection.execute(query.limit(_LATEST_JOBS)).all()
        of_these = LEASES.where(leases.c.job_id.in_([row[0] for row in rows]), leases.c.run_seconds > 0)
        for lease in (Lease(*row) for row in connection.execute(of_these)):
            worked[lease.job_id].append(lease)
    found = []
    for job_id, owner_id, stored, counts in rows:
        definition, usage = JobDefinition.model_validate(stored), Usage(**counts)
        answered = usage.prompt_tokens and usage.failures < _MOST_FAILURES * usage.calls
        if definition.forecast is None or not answered or len(worked[job_id]) != 1:
            continue
        lease = worked[job_id][0]
        observed = Observed(
            forecast=definition.forecast,
            eager=definition.skips_compilation or bool(definition.forecast.eager),
            gpu_type=lease.gpu_type,
            price_per_hour=lease.price_per_hour,
            usage=usage,
            startup_seconds=max(0.0, (lease.run_at or lease.asked_at) - lease.asked_at),
            run_seconds=lease.run_seconds,
            traffic_usd=lease.traffic_usd,
        )
        found.append(PastJob(job_id, owner_id, definition, observed))
    return found
