"""The `batch_files` table: the files of the Batch API. Their content is in storage."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Literal

from sqlalchemy import ColumnElement, delete, exists, insert, or_, select, update

from podlease.db.connections import Connections
from podlease.db.schema import batch_files, batches


@dataclass(frozen=True)
class FileRecord:
    """A file's row. `schema.batch_files` explains the fields."""

    id: str
    owner_id: int
    purpose: Literal["batch", "batch_output"]
    filename: str
    size: int
    key: str
    created_at: float
    expires_at: float | None
    job_id: int | None = None
    listed: bool = True


class BatchFiles:
    """Reads and writes the files' rows. A file that is not listed, or has expired, is found only by `stored`."""

    def __init__(self, connections: Connections, now: Callable[[], float]) -> None:
        self._connections, self._now = connections, now

    def get(self, file_id: str) -> FileRecord | None:
        return next(iter(self._read(self._is_live(), batch_files.c.id == file_id)), None)

    def stored(self, file_id: str) -> FileRecord | None:
        return next(iter(self._read(batch_files.c.id == file_id)), None)

    def page(
        self, owner_id: int | None, purpose: str | None, after: str | None, limit: int, *, oldest_first: bool
    ) -> list[FileRecord]:
        """The files that follow the id `after`, whether or not that file still exists."""
        conditions = [self._is_live()]
        if owner_id is not None:
            conditions.append(batch_files.c.owner_id == owner_id)
        if purpose is not None:
            conditions.append(batch_files.c.purpose == purpose)
        if after is not None:
            conditions.append(batch_files.c.id > after if oldest_first else batch_files.c.id < after)
        return self._read(*conditions, limit=limit, oldest_first=oldest_first)

    def add(self, file: FileRecord) -> None:
        with self._connections.write() as connection:
            connection.execute(insert(batch_files), asdict(file))

    def mark_listed(self, file_id: str, expires_at: float | None) -> None:
        self._update(file_id, listed=True, expires_at=expires_at)

    def mark_deleted(self, file_id: str) -> None:
        self._update(file_id, listed=False, expires_at=self._now())

    def due(self) -> list[FileRecord]:
        """The files that were deleted or have expired, and that no batch under way still reads."""
        is_read = exists().where(batches.c.input_file_id == batch_files.c.id, batches.c.ended_at.is_(None))
        return self._read(batch_files.c.expires_at <= self._now(), ~is_read, limit=1000)

    def forget(self, file_ids: list[str]) -> None:
        """Delete the rows of files whose content is gone."""
        with self._connections.write() as connection:
            connection.execute(delete(batch_files).where(batch_files.c.id.in_(file_ids)))

    def _is_live(self) -> ColumnElement[bool]:
        expiry = batch_files.c.expires_at
        return batch_files.c.listed & or_(expiry.is_(None), expiry > self._now())

    def _update(self, file_id: str, **columns: object) -> None:
        with self._connections.write() as connection:
            connection.execute(update(batch_files).filter_by(id=file_id), columns)

    def _read(
        self, *conditions: ColumnElement[bool], limit: int = 1, oldest_first: bool = True
    ) -> list[FileRecord]:
        order = batch_files.c.id.asc() if oldest_first else batch_files.c.id.desc()
        query = select(batch_files).where(*conditions).order_by(order).limit(limit)
        with self._connections.read() as connection:
            return [FileRecord(**row) for row in connection.execute(query).mappings()]
