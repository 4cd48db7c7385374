"""The `jobs` table: each write is a named step in a job's life."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Row, bindparam, delete, func, insert, select

from podlease.db import outbox, user_budget
from podlease.db.connections import LOCK_JOB, UPDATE_JOB, Connections
from podlease.db.events import append_events
from podlease.db.records import UNDER_WAY, JobDefinition, JobRecord, NewEvent, Submission
from podlease.db.schema import jobs, leases, messages
from podlease.errors import NotFoundError, SupersededError
from podlease.jobs.views import ENDED, Artifact, MissingOutput, Status
from podlease.shared.messages import Result
from podlease.shared.reasons import Reason

MAX_JOB_ID = 2**31 - 1

_RECORDS = select(*(jobs.c[each.name].label(each.name) for each in fields(JobRecord)))
_RECORD = _RECORDS.where(jobs.c.id == bindparam("job"))
_LOCK_TO_TAKE = LOCK_JOB.add_columns(jobs.c.attempt_started_at)


class Jobs:
    """Reads and writes jobs."""

    def __init__(self, connections: Connections, now: Callable[[], float]) -> None:
        self._connections, self._now = connections, now

    def get(self, job_id: int) -> JobRecord:
        with self._connections.read() as connection:
            row = connection.execute(_RECORD, {"job": job_id}).first() if 0 < job_id <= MAX_JOB_ID else None
        if row is None:
            raise no_such_job(job_id)
        return _record(row)

    def definition(self, job_id: int) -> JobDefinition:
        with self._connections.read() as connection:
            stored = connection.scalar(select(jobs.c.definition).where(jobs.c.id == job_id))
        return JobDefinition.model_validate(stored)

    def unfinished(self) -> list[JobRecord]:
        query = _RECORDS.where(jobs.c.status.in_(UNDER_WAY)).order_by(jobs.c.id)
        with self._connections.read() as connection:
            return [_record(row) for row in connection.execute(query)]

    def add(self, definition: JobDefinition, submission: Submission) -> int:
        """Store a new job as `queued`, and give its id. Raises `OverBudgetError` if its owner can't pay."""
        with self._connections.write() as connection:
            return self.add_in(connection, definition, submission)

    def add_in(self, connection: Connection, definition: JobDefinition, submission: Submission) -> int:
        """As `add`, in the caller's transaction."""
        params = definition.params
        if submission.parent is None:  # A parent's cap covers its members.
            user_budget.require_room(connection, submission.owner_id, params.spending_limit, self._now())
        row = {
            **asdict(submission),
            "name": params.name,
            "tier": params.tier,
            "engine": params.engine,
            "model": params.model,
            "definition": definition.model_dump(mode="json", by_alias=True),
            "group_kind": definition.group and definition.group.kind,
            "parameters": definition.parameters or None,
            "status": "queued",
            "epoch": 0,
            "progress": {},
            "usage": {},
            "artifacts": [],
            "cancel_heard": False,
            "capacity_reserved": False,
            "last_event": 0,
            "created_at": self._now(),
        }
        job_id: int = connection.execute(insert(jobs).returning(jobs.c.id), row).scalar_one()
        append_events(connection, job_id, [NewEvent("status", {"status": "queued"}, self._now())])
        return job_id

    def take(
        self,
        job_id: int,
        driver: str | None,
        *,
        unless_past: int | None = None,
        attempt_started_at: float | None = None,
    ) -> int:
        """Become the job's one driver, and give the new epoch. Raises `SupersededError` if the job has ended.

        It also does so if the job's epoch is no longer `unless_past`, or if an attempt that started later
        than this one has taken the job, as happens when this one was held up on its way.
        """
        with self._connections.write() as connection:
            epoch, status, last_started_at = connection.execute(_LOCK_TO_TAKE, {"job": job_id}).one()
            late = attempt_started_at is not None and attempt_started_at < (last_started_at or 0)
            if status in ENDED or late or unless_past not in (None, epoch):
                raise SupersededError(
                    f"Job {job_id} has ended, or has just been taken by another controller."
                )
            values = {
                "epoch": epoch + 1,
                "driver": driver,
                "driver_seen_at": self._now(),
                "attempt_started_at": attempt_started_at or last_started_at,
            }
            connection.execute(UPDATE_JOB, {"job": job_id, **values})
        return int(epoch + 1)

    def mark_driver_seen(self, job_id: int, epoch: int) -> None:
        self._update(job_id, epoch, driver_seen_at=self._now())

    def leave(self, job_id: int, epoch: int) -> None:
        """Record that the driver has left the job to its pod on purpose."""
        self._update(job_id, epoch, driver=None)

    def ask_cancel(self, job_id: int) -> None:
        """Record a request to cancel, where whoever drives the job will see it."""
        self._update(job_id, None, cancel_asked_at=self._now())

    def mark_cancel_heard(self, job_id: int, epoch: int | None) -> None:
        """Record that a controller is acting on a cancel, so that no other takes the job over to do so."""
        asked_at = func.coalesce(jobs.c.cancel_asked_at, self._now())
        with self._connections.write_as_driver(job_id, epoch) as connection:
            connection.execute(
                UPDATE_JOB.values(cancel_asked_at=asked_at, cancel_heard=True), {"job": job_id}
            )

    def set_out_dir(self, job_id: int, folder: Path) -> None:
        self._update(job_id, None, out_dir=str(folder))

    def set_status(self, job_id: int, epoch: int, status: Status) -> None:
        with self._connections.write_as_driver(job_id, epoch) as connection:
            self._set_status(connection, job_id, status, {})

    def decide(self, job_id: int, epoch: int, result: Result) -> None:
        """Record how the job ends. This comes before the release, and `end` comes after it."""
        self._update(job_id, epoch, result=asdict(result))

    def list_early(
        self, job_id: int, epoch: int, artifacts: Sequence[Artifact], snapshot_prefix: str
    ) -> None:
        """Record the outputs that are stored already, for a job that can't end until its pod is deleted."""
        listed = [each.model_dump() for each in artifacts]
        self._update(job_id, epoch, artifacts=listed, snapshot_prefix=snapshot_prefix)

    def end(
        self,
        job_id: int,
        epoch: int,
        result: Result,
        artifacts: Sequence[Artifact] = (),
        snapshot_prefix: str | None = None,
        missing: Sequence[MissingOutput] = (),
    ) -> None:
        """Give the job its final status, after which nobody can take it."""
        delivered = {
            "artifacts": [each.model_dump() for each in artifacts],
            "snapshot_prefix": snapshot_prefix,
            "missing": [each.model_dump() for each in missing],
        }
        with self._connections.write_as_driver(job_id, epoch) as connection:
            self.end_in(connection, job_id, result, delivered)

    def set_outputs(
        self, job_id: int, artifacts: Sequence[Artifact], missing: Sequence[MissingOutput]
    ) -> None:
        """Record the outputs of an ended job, once its results have been built from its checkpoint."""
        listed, absent = [each.model_dump() for each in artifacts], [each.model_dump() for each in missing]
        self._update(job_id, None, artifacts=listed, missing=absent)

    def end_if_unrented(self, job_id: int, result: Result) -> bool:
        """End a queued job for which no pod was ever asked. Its driver, if it has one, can then rent none."""
        with self._connections.write() as connection:
            _, status = connection.execute(LOCK_JOB, {"job": job_id}).one()
            if status != "queued" or connection.scalar(select(leases.c.id).filter_by(job_id=job_id).limit(1)):
                return False
            self.end_in(connection, job_id, result, {})
        return True

    def _update(self, job_id: int, epoch: int | None, **values: Any) -> None:
        with self._connections.write_as_driver(job_id, epoch) as connection:
            connection.execute(UPDATE_JOB, {"job": job_id, **values})

    def end_in(self, connection: Connection, job_id: int, result: Result, values: dict[str, Any]) -> None:
        """End a job in the caller's transaction, and set these columns with it."""
        status: Status = "failed"
        if result.reason is None:
            status = "completed"
        elif result.reason == Reason.CANCELLED:
            status = "cancelled"
        ending = {
            "reason": result.reason,
            "message": result.message and result.message.replace("\0", ""),
            "exit_code": result.exit_code,
            "ended_at": self._now(),
            "sealed_secrets": None,
        }
        self._set_status(connection, job_id, status, values | ending)
        connection.execute(delete(messages).where(messages.c.job_id == job_id))
        if connection.scalar(select(jobs.c.parent).filter_by(id=job_id)) is None:  # a group is told of once
            outbox.post(connection, job_id, "", self._now())

    def _set_status(
        self, connection: Connection, job_id: int, status: Status, values: dict[str, Any]
    ) -> None:
        if_changed = UPDATE_JOB.where(jobs.c.status != status)
        if connection.execute(if_changed, {"job": job_id, "status": status, **values}).rowcount:
            append_events(connection, job_id, [NewEvent("status", {"status": status}, self._now())])


def no_such_job(job_id: int) -> NotFoundError:
    return NotFoundError(f"There is no job {job_id}. `podlease jobs` lists them.")


def _record(row: Row[Any]) -> JobRecord:
    values = row._asdict()
    if values["result"] is not None:
        values["result"] = Result(**values["result"])
    return JobRecord(**values)
