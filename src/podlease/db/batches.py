"""The `batches` table: the batches of the Batch API, each read together with the state of its job."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import ColumnElement, insert, or_, select, update
from sqlalchemy.exc import IntegrityError

from podlease.db.batch_files import FileRecord
from podlease.db.connections import Connections
from podlease.db.schema import batch_files, batches, jobs

_OF_THE_JOB = ("model", "progress", "created_at", "cancel_asked_at", "ended_at")
_RECORDS = select(batches, *(jobs.c[name].label(f"job_{name}") for name in _OF_THE_JOB)).outerjoin(jobs)
_UNDER_WAY = batches.c.ended_at.is_(None)


@dataclass(frozen=True)
class BatchRecord:
    """A batch's row, and some columns of its job's. `schema.batches` explains the fields."""

    id: str
    owner_id: int
    input_file_id: str
    request: dict[str, Any]
    idempotency_key: str | None
    created_at: float
    expires_at: float
    cancel_asked_at: float | None
    requests: int | None
    job_id: int | None
    claimed_until: float | None
    outcome: dict[str, Any] | None
    ended_at: float | None
    job_model: str | None
    job_progress: dict[str, Any] | None
    job_created_at: float | None
    job_cancel_asked_at: float | None
    job_ended_at: float | None


class Batches:
    """Reads and writes batches. A batch that has ended never changes."""

    def __init__(self, connections: Connections, now: Callable[[], float]) -> None:
        self._connections, self._now = connections, now

    def get(self, batch_id: str) -> BatchRecord | None:
        return next(iter(self._read(batches.c.id == batch_id)), None)

    def with_key(self, idempotency_key: str) -> BatchRecord | None:
        return next(iter(self._read(batches.c.idempotency_key == idempotency_key)), None)

    def awaiting(self, job_id: int) -> BatchRecord | None:
        """The batch that has yet to take this job's results."""
        return next(iter(self._read(batches.c.job_id == job_id, _UNDER_WAY)), None)

    def page(self, owner_id: int | None, after: str | None, limit: int) -> list[BatchRecord]:
        """The batches that follow the id `after`, newest first."""
        conditions = [] if owner_id is None else [batches.c.owner_id == owner_id]
        if after is not None:
            conditions.append(batches.c.id < after)
        return self._read(*conditions, limit=limit)

    def add(
        self, batch_id: str, owner_id: int, request: dict[str, Any], window: float, key: str | None
    ) -> None:
        """Store a new batch, unless one with the same idempotency key is stored."""
        row = {"id": batch_id, "owner_id": owner_id, "request": request, "idempotency_key": key}
        now = self._now()
        row |= {"input_file_id": request["input_file_id"], "created_at": now, "expires_at": now + window}
        try:
            with self._connections.write() as connection:
                connection.execute(insert(batches), row)
        except IntegrityError:
            if key is None or self.with_key(key) is None:
                raise

    def claim_next(self, seconds: float) -> BatchRecord | None:
        """The oldest batch that needs work. No other caller gets it for that long."""
        now = self._now()
        is_free = _UNDER_WAY & or_(batches.c.claimed_until.is_(None), batches.c.claimed_until <= now)
        is_over = or_(batches.c.cancel_asked_at.is_not(None), batches.c.expires_at <= now)
        must_stop_job = is_over & jobs.c.cancel_asked_at.is_(None)
        needs_work = or_(batches.c.job_id.is_(None), jobs.c.ended_at.is_not(None), must_stop_job)
        query = select(batches.c.id).outerjoin(jobs).where(is_free, needs_work).order_by(batches.c.id)
        with self._connections.read() as connection:
            candidates = connection.scalars(query.limit(20)).all()
        for batch_id in candidates:
            if self._update(batch_id, is_free, claimed_until=now + seconds):
                return self.get(batch_id)
        return None

    def keep_claim(self, batch_id: str, seconds: float) -> None:
        """Hold the batch for that long from now. With 0, anybody may claim it."""
        self._update(batch_id, claimed_until=self._now() + seconds if seconds else None)

    def ask_cancel(self, batch_id: str) -> None:
        self._update(batch_id, batches.c.cancel_asked_at.is_(None), cancel_asked_at=self._now())

    def set_requests(self, batch_id: str, count: int) -> None:
        self._update(batch_id, requests=count)

    def set_job(self, batch_id: str, job_id: int) -> bool:
        """Record the batch's job. This gives False if the batch has ended meanwhile."""
        return self._update(batch_id, job_id=job_id)

    def end(self, batch: BatchRecord, outcome: dict[str, Any], files: Sequence[FileRecord] = ()) -> None:
        """End the batch and list its files, unless it has ended or got a job since it was read."""
        this = update(batches).where(_UNDER_WAY).filter_by(id=batch.id, job_id=batch.job_id)
        with self._connections.write() as connection:
            if connection.execute(this, {"outcome": outcome, "ended_at": self._now()}).rowcount and files:
                connection.execute(insert(batch_files), [asdict(file) for file in files])

    def _update(self, batch_id: str, *conditions: ColumnElement[bool], **columns: object) -> bool:
        this = update(batches).where(batches.c.id == batch_id, _UNDER_WAY, *conditions)
        with self._connections.write() as connection:
            return bool(connection.execute(this.values(columns)).rowcount)

    def _read(self, *conditions: ColumnElement[bool], limit: int = 1) -> list[BatchRecord]:
        query = _RECORDS.where(*conditions).order_by(batches.c.id.desc()).limit(limit)
        with self._connections.read() as connection:
            return [BatchRecord(**row) for row in connection.execute(query).mappings()]
