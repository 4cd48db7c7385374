"""The `counters` table: running totals over past jobs, so that reading them does not take longer as they grow.

A total is its counter plus what the jobs that are not `counted` add to it. So it is right whoever wrote those
jobs, and however long ago `count_settled` last ran.
"""

from collections import Counter
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, exists, func, select, text, union_all, update

from podlease.db.connections import Connections
from podlease.db.schema import counters, jobs, leases
from podlease.jobs.views import ENDED
from podlease.shared.reasons import SWAP_REASONS

_BATCH = 500
_IS_UNCOUNTED = jobs.c.counted.is_(None)
# SQLite and PostgreSQL spell this alike, though SQLAlchemy has a construct for each.
_ADD = text(
    "INSERT INTO counters (name, label, total) VALUES (:name, :label, :more) "
    "ON CONFLICT (name, label) DO UPDATE SET total = counters.total + excluded.total"
)


def add(connection: Connection, name: str, more: int, label: str = "") -> None:
    """Raise a counter in the caller's transaction."""
    connection.execute(_ADD, {"name": name, "label": label, "more": more})


def _statuses(which: ColumnElement[bool]) -> Select[Any, int]:
    return select(jobs.c.status, func.count()).where(which).group_by(jobs.c.status)


def _swaps(which: ColumnElement[bool]) -> Select[Any, int]:
    """Pods that were given up for a fault, and followed by another pod."""
    later = leases.alias()
    followed = exists().where(
        later.c.job_id == leases.c.job_id, later.c.number > leases.c.number, later.c.pod_id.is_not(None)
    )
    of_jobs = leases.c.job_id.in_(select(jobs.c.id).where(which))
    query = select(leases.c.end_reason, func.count()).where(of_jobs, leases.c.end_reason.in_(SWAP_REASONS))
    return query.where(followed).group_by(leases.c.end_reason)


_OF_JOBS = {"jobs": _statuses, "swaps": _swaps}


def totals(connections: Connections, name: str) -> Counter[str]:
    """The totals of `jobs` by status, of `swaps` by reason, or of `reaped` pods, by their labels."""
    parts = [select(counters.c.label, counters.c.total).where(counters.c.name == name)]
    if name in _OF_JOBS:
        parts.append(_OF_JOBS[name](_IS_UNCOUNTED))
    found = Counter[str]()
    with connections.read() as connection:
        # In one statement, so that a job which is counted meanwhile is in just one of the parts.
        for label, total in connection.execute(union_all(*parts)):
            found[label] += total
    return found


def count_settled(connections: Connections) -> int:
    """Move some jobs that have ended, and whose pods are gone, into the counters. Gives their number."""
    has_pod = exists().where(leases.c.job_id == jobs.c.id, leases.c.state != "closed")
    settled = select(jobs.c.id).where(_IS_UNCOUNTED, jobs.c.status.in_(ENDED), ~has_pod).limit(_BATCH)
    with connections.read() as connection:
        if connection.execute(settled).first() is None:  # the usual case, which need not wait for writers
            return 0
    with connections.write() as connection:
        ids = connection.scalars(settled.with_for_update(skip_locked=True)).all()
        for name, query in _OF_JOBS.items():
            # Sorted, so that two of these transactions never wait for each other's counters.
            for label, more in sorted(connection.execute(query(jobs.c.id.in_(ids))).all()):
                add(connection, name, more, label)
        connection.execute(update(jobs).where(jobs.c.id.in_(ids)).values(counted=True))
    return len(ids)
