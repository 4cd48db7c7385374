"""The `leases` table. A stored lease changes only through the named transitions of `Lease`."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import fields, replace
from typing import Any

from sqlalchemy import ColumnElement, Select, bindparam, delete, func, insert, select, update

from podlease.db import group_budget
from podlease.db.admission import Admission
from podlease.db.connections import UPDATE_JOB, Connections
from podlease.db.events import append_events
from podlease.db.records import NewEvent
from podlease.db.schema import jobs, leases
from podlease.leasing.lease import Lease

Transition = Callable[[Lease], object]


def _column(name: str) -> ColumnElement[Any]:
    if name not in ("provider", "account"):
        return leases.c[name]
    of_job = select(jobs.c[name]).where(jobs.c.id == leases.c.job_id).correlate(leases).scalar_subquery()
    return func.coalesce(leases.c[name], of_job).label(name)


# Each row of this query makes a `Lease(*row)`.
LEASES = select(*(_column(each.name) for each in fields(Lease)))
IS_UNCLOSED = leases.c.state.in_(("open", "releasing"))

_OLDEST_FIRST = LEASES.order_by(leases.c.number)
_OF_JOB = _OLDEST_FIRST.where(leases.c.job_id == bindparam("job"))
_LOCK = LEASES.where(leases.c.id == bindparam("lease")).with_for_update()
_UPDATE = update(leases).where(leases.c.id == bindparam("lease"))


class Leases:
    """Reads and writes leases. Lists come oldest first."""

    def __init__(self, connections: Connections, admission: Admission) -> None:
        self._connections, self._admission = connections, admission

    def of_job(self, job_id: int) -> list[Lease]:
        return self._read(_OF_JOB, job=job_id)

    def unclosed(self, provider: str | None = None) -> list[Lease]:
        found = self._read(_OLDEST_FIRST.where(IS_UNCLOSED))
        return [lease for lease in found if provider in (None, lease.provider)]

    def named(self, lease_ids: Collection[str]) -> list[Lease]:
        return self._read(_OLDEST_FIRST.where(leases.c.id.in_(lease_ids)))

    def ended_since(self, moment: float, reasons: Collection[str]) -> list[Lease]:
        """The leases that were closed since then, for one of the reasons."""
        found = self._read(LEASES.where(leases.c.ended_at > moment, leases.c.end_reason.in_(reasons)))
        return sorted(found, key=lambda lease: lease.number)

    def uncharged(self, provider: str, since: float, until: float) -> list[Lease]:
        """The provider's leases whose pods ended between two times, and whose charges are not recorded."""
        is_uncharged = leases.c.charged_usd.is_(None) & leases.c.pod_id.is_not(None)
        return self._read(
            LEASES.where(leases.c.ended_at.between(since, until), leases.c.provider == provider, is_uncharged)
        )

    def providers_asked_since(self, moment: float) -> set[str]:
        """The providers that have been asked for a pod since then."""
        query = select(_column("provider")).where(leases.c.asked_at > moment).distinct()
        with self._connections.read() as connection:
            return set(connection.scalars(query))

    def add(self, job_id: int, epoch: int, lease: Lease) -> None:
        """Raises `OverLimitError` for a server's job whose pod would go over the limits.

        The lease of a member gets its share of the group's budget, which may bring its deadline forward.
        """
        with self._connections.write_as_driver(job_id, epoch) as connection:
            self._admission.reserve_in(connection, job_id, lease.price_per_hour)
            if (parent := connection.scalar(select(jobs.c.parent).filter_by(id=job_id))) is not None:
                group_budget.reserve_share(connection, parent, lease)
            row = {**vars(lease), "job_id": job_id}
            del row["number"]
            connection.execute(insert(leases), row)
            connection.execute(
                UPDATE_JOB, {"job": job_id, "provider": lease.provider, "account": lease.account}
            )

    def next_share(self, job_id: int, now: float) -> float | None:
        """The USD that a member's next lease would get of its group's budget. None for a job that is no member."""
        with self._connections.read() as connection:
            parent = connection.scalar(select(jobs.c.parent).filter_by(id=job_id))
            return None if parent is None else group_budget.next_share(connection, parent, job_id, now)

    def free_budget(self, parent: int, now: float) -> float:
        """The USD of a group's budget that are neither spent nor reserved."""
        with self._connections.read() as connection:
            return group_budget.free_budget(connection, parent, now)

    def change(
        self,
        job_id: int,
        epoch: int | None,
        lease_id: str,
        transition: Transition,
        events: Sequence[NewEvent] = (),
    ) -> Lease | None:
        """Apply a transition to the stored lease, with nobody writing in between, and give the changed lease.

        `events` are stored in the same transaction, so they and the cursor that follows them always agree.
        """
        with self._connections.write_as_driver(job_id, epoch) as connection:
            if (row := connection.execute(_LOCK, {"lease": lease_id}).first()) is None:
                return None
            before = Lease(*row)
            after = replace(before)
            transition(after)
            changes = {name: value for name, value in vars(after).items() if value != getattr(before, name)}
            if changes:
                connection.execute(_UPDATE, {"lease": lease_id, **changes})
            append_events(connection, job_id, events)
        return after

    def move_to_account(self, lease_id: str, account: str) -> None:
        """Record that another key of the same account lists the lease's pod."""
        with self._connections.write() as connection:
            connection.execute(_UPDATE, {"lease": lease_id, "account": account})

    def remove(self, lease_id: str) -> None:
        with self._connections.write() as connection:
            connection.execute(delete(leases).where(leases.c.id == lease_id))

    def _read(self, query: Select[*tuple[Any, ...]], **values: Any) -> list[Lease]:
        with self._connections.read() as connection:
            return [Lease(*row) for row in connection.execute(query, values)]
