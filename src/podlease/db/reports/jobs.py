"""Jobs as users see them, read from their rows."""

import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Select, select

from podlease.db.database import Database
from podlease.db.jobs import MAX_JOB_ID
from podlease.db.leases import LEASES
from podlease.db.reports.charges import billed_seconds
from podlease.db.reports.families import Families
from podlease.db.reports.speeds import past_job, seconds_left
from podlease.db.schema import jobs, leases, members
from podlease.estimate.projection import project
from podlease.jobs.views import Job, Pod, Usage
from podlease.leasing.lease import Lease

_LONG_LISTS = ("artifacts", "missing")
_SHOWN = [column for column in jobs.c if column.name in Job.model_fields and column.name not in _LONG_LISTS]
_STATES = {"open": "live", "releasing": "unconfirmed", "closed": "gone"}


def job_view(db: Database, job_id: int) -> Job:
    db.jobs.get(job_id)
    job = _jobs(
        db, select(*_SHOWN, jobs.c.artifacts, jobs.c.missing).where(jobs.c.id == job_id), rosters=True
    )[0]
    if job.status == "completed" and job.usage.calls and not job.members and (past := past_job(db, job_id)):
        return job.model_copy(update={"projection": project(past.observed)})
    return job


def job_summary(db: Database, job_id: int) -> Job:
    """The job without its artifacts."""
    db.jobs.get(job_id)
    return _jobs(db, select(*_SHOWN).where(jobs.c.id == job_id), rosters=True)[0]


def job_views(
    db: Database,
    *,
    statuses: Sequence[str] = (),
    tier: str | None = None,
    name: str = "",
    before: int | None = None,
    limit: int = 50,
    owner_id: int | None = None,
) -> list[Job]:
    """Newest first, without their artifacts, and without members. `before` is the last id of the previous page."""
    query = select(*_SHOWN).where(jobs.c.parent.is_(None)).order_by(jobs.c.id.desc()).limit(limit)
    if owner_id is not None:
        query = query.where(jobs.c.owner_id == owner_id)
    if statuses:
        query = query.where(jobs.c.status.in_(statuses))
    if tier is not None:
        query = query.where(jobs.c.tier == tier)
    if name:
        query = query.where(jobs.c.name.regexp_match(_in_any_case(name)))
    if before is not None and before <= MAX_JOB_ID:
        query = query.where(jobs.c.id < max(before, 0))
    return _jobs(db, query)


def pod_view(lease: Lease, now: float) -> Pod:
    same = ("provider", "gpu_type", "cloud", "price_per_hour", "end_reason", "end_message", "data_center")
    seconds, is_overdue = billed_seconds(lease, now), lease.state == "open" and now > lease.deadline
    return Pod.model_validate(
        {
            **{name: getattr(lease, name) for name in (*same, "agreement", "measured")},
            "id": lease.pod_id,
            "lease_id": lease.id,
            "state": "unconfirmed" if is_overdue else _STATES[lease.state],
            "billed_seconds": round(seconds, 2),
            "cost_usd": round(lease.cost(lease.asked_at + seconds), 6),
            "created_at": _time(lease.asked_at),
            "deadline": _time(lease.deadline),
        }
    )


def _jobs(db: Database, query: Select[Any], *, rosters: bool = False) -> list[Job]:
    now, pods = db.now(), defaultdict(list)
    with db.connections.read() as connection:
        rows = connection.execute(query).mappings().all()
        ids = [row["id"] for row in rows]
        families = Families(connection, ids)
        of_members = select(members.c.job_id).where(members.c.parent.in_(ids))
        of_these = LEASES.where(
            leases.c.job_id.in_(select(jobs.c.id).where(jobs.c.id.in_(ids)).union(of_members))
        )
        for lease in (Lease(*row) for row in connection.execute(of_these.order_by(leases.c.number))):
            if lease.pod_id is not None or lease.state != "closed":
                pods[lease.job_id].append(pod := pod_view(lease, now))
                if (parent := families.parent_of(lease.job_id)) is not None:
                    pods[parent].append(pod)
        left = {
            row["id"]: seconds_left(connection, row["id"], pods[row["id"]][-1].lease_id, now)
            for row in rows
            if row["status"] == "running"
            and row["progress"].get("done")
            and pods[row["id"]]
            and not families.members(row["id"])
        }
    views = []
    for row in rows:
        cost, usage = (
            sum(pod.cost_usd for pod in pods[row["id"]]),
            families.usage(row["id"]) or Usage(**row["usage"]),
        )
        tokens = usage.prompt_tokens + usage.completion_tokens
        derived = {
            "pods": pods[row["id"]],
            "missing": row.get("missing") or [],
            "parameters": row["parameters"] or {},
            "usage": usage,
            "members": families.members(row["id"]),
            "roster": families.roster(row["id"], pods) if rosters else [],
            "cost_usd": round(cost, 6),
            "cost_per_million_tokens": round(cost / tokens * 1e6, 4) if tokens else None,
            "created_at": _time(row["created_at"]),
            "ended_at": row["ended_at"] and _time(row["ended_at"]),
        }
        if (seconds := left.get(row["id"])) is not None:
            to_come = seconds * pods[row["id"]][-1].price_per_hour / 3600
            derived |= {"seconds_left": round(seconds, 1), "projected_usd": round(cost + to_come, 6)}
        views.append(Job.model_validate({"artifacts": [], **row, **derived}))
    return views


def _in_any_case(text: str) -> str:
    """A pattern for the text in any letter case. SQLite's own rules, and some of PostgreSQL's, know only ASCII."""
    cases = ({form for form in (each, each.lower(), each.upper()) if len(form) == 1} for each in text)
    return "".join(f"[{re.escape(''.join(sorted(forms)))}]" for forms in cases)


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
