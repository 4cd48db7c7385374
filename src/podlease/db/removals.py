"""Which ended jobs have been removed, and whose stored files other jobs still need."""

from collections.abc import Callable

from sqlalchemy import ColumnElement, select, update

from podlease.db.connections import UPDATE_JOB, Connections
from podlease.db.records import UNDER_WAY, JobDefinition
from podlease.db.schema import batch_files, jobs
from podlease.jobs.views import ENDED


class Removals:
    """Records the removal of a job's files. The job's row, pods and costs stay."""

    def __init__(self, connections: Connections, now: Callable[[], float]) -> None:
        self._connections, self._now = connections, now

    def due(self, ended_before: float) -> list[int]:
        """The jobs that ended before that time and still hold files, and those whose removal is unfinished."""
        is_old: ColumnElement[bool] = jobs.c.status.in_(ENDED) & (jobs.c.ended_at <= ended_before)
        is_old &= jobs.c.parent.is_(None)  # A member goes with its group.
        query = select(jobs.c.id).where(jobs.c.freed.is_(None), is_old | jobs.c.removed_at.is_not(None))
        with self._connections.read() as connection:
            return list(connection.scalars(query.order_by(jobs.c.id)))

    def mark_removed(self, job_id: int) -> None:
        """Stop listing a job's files. This comes before they are deleted, so none is listed and absent."""
        values = {"removed_at": self._now(), "artifacts": [], "snapshot_prefix": None}
        with self._connections.write() as connection:
            connection.execute(UPDATE_JOB.where(jobs.c.removed_at.is_(None)), {"job": job_id, **values})
            connection.execute(update(batch_files).filter_by(job_id=job_id).values(expires_at=self._now()))

    def mark_freed(self, job_id: int) -> None:
        with self._connections.write() as connection:
            connection.execute(UPDATE_JOB, {"job": job_id, "freed": True})

    def needs(self) -> list[tuple[int, str]]:
        """Each job that needs another job's files, with the storage prefix under which they lie."""
        running = select(jobs.c.id, jobs.c.definition).where(jobs.c.status.in_(UNDER_WAY))
        # A resumed job that took no snapshot of its own ends with that of the job that it resumed.
        borrowing = select(jobs.c.id, jobs.c.snapshot_prefix).where(
            jobs.c.resumed_from.is_not(None), jobs.c.snapshot_prefix.is_not(None)
        )
        with self._connections.read() as connection:
            found = [
                (job_id, prefix)
                for job_id, stored in connection.execute(running).all()
                for prefix in JobDefinition.model_validate(stored).borrowed_prefixes
            ]
            return found + [(job_id, prefix) for job_id, prefix in connection.execute(borrowing)]
