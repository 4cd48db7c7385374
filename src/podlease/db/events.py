"""The `events` table: all that happens to a job, numbered from 1 without a gap."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, insert, select

from podlease.db import counters
from podlease.db.connections import UPDATE_JOB, Connections
from podlease.db.records import NewEvent
from podlease.db.schema import events, jobs
from podlease.jobs.views import Event

_LARGE_PAGE = 2000
_MAX_NUMBER = 2**63 - 1
_COUNT = UPDATE_JOB.values(last_event=jobs.c.last_event + bindparam("more")).returning(jobs.c.last_event)
_PAGE = (
    select(events)
    .where(events.c.job_id == bindparam("job"), events.c.number > bindparam("after"))
    .order_by(events.c.number)
    .limit(bindparam("limit"))
)
_PAGE_OF_KINDS = _PAGE.where(events.c.kind.in_(bindparam("kinds", expanding=True)))
_TOTALS = select(jobs.c.progress, jobs.c.usage).where(jobs.c.id == bindparam("job"))


class Events:
    """Reads and writes the events of jobs."""

    def __init__(self, connections: Connections, now: Callable[[], float]) -> None:
        self._connections, self._now = connections, now

    def add(self, job_id: int, kind: str, lease_id: str | None = None, /, **data: Any) -> None:
        with self._connections.write() as connection:
            append_events(connection, job_id, [NewEvent(kind, data, self._now(), lease_id)])

    def after(
        self, job_id: int, number: int = 0, *, kinds: Collection[str] | None = None, limit: int = 200
    ) -> list[Event]:
        """A page of the events that follow the one with that number."""
        query = _PAGE if kinds is None else _PAGE_OF_KINDS
        page = {"job": job_id, "after": min(max(number, 0), _MAX_NUMBER), "limit": limit}
        with self._connections.read() as connection:
            rows = connection.execute(query, page | {"kinds": list(kinds or ())})
            return [Event.model_validate(row, from_attributes=True) for row in rows]

    def last(self, job_id: int, kind: str) -> Event | None:
        query = select(events).where(events.c.job_id == job_id, events.c.kind == kind)
        with self._connections.read() as connection:
            row = connection.execute(query.order_by(events.c.number.desc()).limit(1)).first()
        return None if row is None else Event.model_validate(row, from_attributes=True)

    def of_kinds(self, job_id: int, kinds: Collection[str]) -> Iterator[Event]:
        number = 0
        while page := self.after(job_id, number, kinds=kinds, limit=_LARGE_PAGE):
            yield from page
            if len(page) < _LARGE_PAGE:
                return
            number = page[-1].number


def append_events(connection: Connection, job_id: int, new: Sequence[NewEvent]) -> None:
    """Number and store events in the caller's transaction, and add them to the job's progress and usage."""
    if not new:
        return
    last = connection.execute(_COUNT, {"job": job_id, "more": len(new)}).scalar_one()
    numbered = enumerate(new, last - len(new) + 1)
    rows = [{"job_id": job_id, "number": number, **vars(event)} for number, event in numbered]
    connection.execute(insert(events), rows)
    if reaped := sum(event.kind == "reaped" for event in new):  # A stray can turn up long after its job.
        counters.add(connection, "reaped", reaped)
    if counted := [event for event in new if event.kind in ("progress", "pulse")]:
        progress, usage = connection.execute(_TOTALS, {"job": job_id}).one()
        for event in counted:
            if event.kind == "progress":
                progress.update(event.data)
            else:
                usage.update({n: usage.get(n, 0) + v for n, v in event.data.items() if n != "active"})
        connection.execute(UPDATE_JOB, {"job": job_id, "progress": progress, "usage": usage})
