"""A job's database with a standby: a copy of the job's rows in memory, which stands in while the real one fails.

A full disk, a damaged file or another process's lock must not keep a driver from saving its results and
releasing its pod. The steps run on the copy as they do on the database, and what they did is handed back later.
"""

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection, bindparam, insert, select, update

from podlease.db.connections import UPDATE_JOB, Connections, DatabaseError
from podlease.db.database import Database
from podlease.db.events import append_events
from podlease.db.jobs import Jobs
from podlease.db.leases import LEASES
from podlease.db.records import JobRecord, NewEvent
from podlease.db.schema import events, jobs, leases, metadata
from podlease.leasing.lease import Lease
from podlease.world import monotonic

# A read that takes a second to fail has blocked the event loop for that long, so the next one waits.
_SLOW_READ_SECONDS, _REST_SECONDS = 1, 30

Row = dict[str, Any]

# These run before every step, so they are built once.
_JOB = select(jobs).where(jobs.c.id == bindparam("job"))
_LEASES = LEASES.where(leases.c.job_id == bindparam("job"))
_NEW_EVENTS = select(events).where(
    events.c.job_id == bindparam("job"),
    events.c.number.between(bindparam("first"), bindparam("last")),
    events.c.kind.in_(bindparam("kinds", expanding=True)),
)


class StandbyDatabase(Database):
    """The database as one job's driver sees it. Its members are the real one's, or else the copy's.

    The copy holds only the events of `kinds`, which are those that the steps read back.
    """

    def __init__(self, real: Database, job_id: int, kinds: Sequence[str]) -> None:
        self._real, self._job_id, self._kinds = real, job_id, kinds
        self._job: Row = {}
        self._leases: dict[str, Lease] = {}
        self._events: list[Row] = []
        self._rest_until = float("-inf")
        self.standing_in = False
        self._use(real)

    def remember(self) -> None:
        """Read what a copy would be made of, since a damaged database can't be read when it is needed."""
        if self.standing_in:
            return
        first = self._job.get("last_event", 0) + 1
        with self._real.connections.read() as connection:
            job, found = self._job_row(connection), self._leases_by_id(connection)
            span = {
                "job": self._job_id,
                "first": first,
                "last": job["last_event"],
                "kinds": list(self._kinds),
            }
            rows = (
                connection.execute(_NEW_EVENTS, span).mappings().all() if first <= job["last_event"] else []
            )
        self._job, self._leases = job, found
        self._events += map(dict, rows)

    def stand_in(self, opened: Sequence[Lease] = (), given_work: Sequence[Lease] = ()) -> None:
        """Switch to the copy. The driver names the leases that it opened or gave work, which may be unread."""
        try:
            self.remember()
        except DatabaseError:
            if not self._job:
                raise
        last = max((lease.number for lease in self._leases.values()), default=0)
        for number, lease in enumerate(opened, last + 1):
            self._leases.setdefault(lease.id, replace(lease, number=number))
        for lease in given_work:
            if not (known := self._leases[lease.id]).work_sent:
                known.work_sent, known.disk_id = True, lease.disk_id
        copy = Database(Connections("sqlite://"), self.now)
        metadata.create_all(copy.connections.engine)
        with copy.connections.write() as connection:
            connection.execute(insert(jobs), self._job)
            for lease in self._leases.values():
                connection.execute(insert(leases), vars(lease))
            if self._events:
                connection.execute(insert(events), self._events)
        copy.jobs = _CopiedJobs(copy.connections, self)
        self._use(copy)
        self.standing_in = True

    def hand_back(self) -> None:
        """Write what was done on the copy to the database, and switch to that.

        Raises `DatabaseError` while it still fails, and `SupersededError` if the job has another driver.
        """
        if not self.standing_in:
            return
        with (
            self._real.connections.write_as_driver(self._job_id, self._job["epoch"]) as real,
            self.connections.read() as copy,
        ):
            stored, job = self._leases_by_id(real), self._job_row(copy)
            self._append_new_events(real, copy)
            for lease in self._leases_by_id(copy).values():
                # What the reaper has found out meanwhile stands.
                theirs, changes = stored.get(lease.id), _changes(vars(self._leases[lease.id]), vars(lease))
                if "cursor" in changes:  # The log's cursor has a meaning only beside this one.
                    changes["log_cursor"] = lease.log_cursor
                if changes and theirs and theirs.state != "closed" and theirs.pod_id in (None, lease.pod_id):
                    real.execute(update(leases).where(leases.c.id == lease.id), changes)
            changes = _changes(self._job, job) | {"driver_seen_at": self.now()}
            changes.pop("last_event", None)
            real.execute(UPDATE_JOB, {"job": self._job_id, **changes})
        self.drop_copy()

    def drop_copy(self) -> None:
        """Switch to the database, and forget what was done on the copy."""
        if self.standing_in:
            self.connections.close()
            self._use(self._real)
            self.standing_in = False

    def recorded_job(self) -> JobRecord | None:
        """The job as the real database has it, or None if that can't be read."""
        began = monotonic()
        if began >= self._rest_until:
            with contextlib.suppress(DatabaseError):
                return self._real.jobs.get(self._job_id)
            if monotonic() - began > _SLOW_READ_SECONDS:
                self._rest_until = monotonic() + _REST_SECONDS
        return None

    def was_taken(self, recorded: JobRecord) -> bool:
        """Whether another controller has taken or ended the job since the copy was made."""
        return recorded.ended or recorded.epoch != self._job["epoch"]

    def _append_new_events(self, real: Connection, copy: Connection) -> None:
        # The database may have got further through a pod's events than it had when it was last read.
        # The log may lag behind the other events, so the two are counted apart.
        is_new = (events.c.job_id == self._job_id) & (events.c.number > self._job["last_event"])
        of_pods = select(events.c.lease_id, events.c.kind).where(is_new, events.c.pod_at.is_not(None))
        ahead = Counter((row.lease_id, row.kind == "log") for row in real.execute(of_pods))
        query = select(events).where(is_new).order_by(events.c.number)
        for page in copy.execute(query).partitions(500):
            new = []
            for row in page:
                stream = (row.lease_id, row.kind == "log")
                if row.pod_at is not None and ahead[stream] > 0:
                    ahead[stream] -= 1
                else:
                    new.append(NewEvent(row.kind, row.data, row.at, row.lease_id, row.pod_at))
            append_events(real, self._job_id, new)

    def _job_row(self, connection: Connection) -> Row:
        row = connection.execute(_JOB, {"job": self._job_id}).one()
        return dict(zip(jobs.c.keys(), row, strict=True))

    def _leases_by_id(self, connection: Connection) -> dict[str, Lease]:
        return {row.id: Lease(*row) for row in connection.execute(_LEASES, {"job": self._job_id})}

    def _use(self, database: Database) -> None:
        vars(self).update({name: each for name, each in vars(database).items() if not name.startswith("_")})


class _CopiedJobs(Jobs):
    """The copy's jobs. For as long as the real database can be read, it tells of a new driver or a cancel."""

    def __init__(self, connections: Connections, standby: StandbyDatabase) -> None:
        super().__init__(connections, standby.now)
        self._standby = standby

    def get(self, job_id: int) -> JobRecord:
        job, recorded = super().get(job_id), self._standby.recorded_job()
        if recorded is None or job.ended:
            return job
        if self._standby.was_taken(recorded):
            return replace(recorded, epoch=max(recorded.epoch, job.epoch + 1))
        return replace(job, cancel_asked_at=job.cancel_asked_at or recorded.cancel_asked_at)


def _changes(before: Row, after: Row) -> Row:
    return {name: value for name, value in after.items() if value != before[name]}
