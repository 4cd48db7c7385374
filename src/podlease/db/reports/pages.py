"""A part of a job's log or of its artifacts, read without reading the rest."""

import heapq
import json
from collections.abc import Iterator
from typing import Any

from sqlalchemy import Column, Text, cast, func, select

from podlease.db.database import Database
from podlease.db.schema import events, jobs
from podlease.jobs.log_text import LOG_KINDS
from podlease.jobs.views import Artifact, Event, MissingOutput

_LARGEST_BATCH = 128


def log_events(db: Database, job_id: int, beyond: int | None, *, backwards: bool) -> Iterator[Event]:
    """The log's events after that number, or backwards those before it. They are read as they are taken."""

    def of_kind(kind: str) -> Iterator[Event]:  # One kind at a time, so that the index gives the order too.
        number, last, size = events.c.number, beyond, 2
        query = select(events).filter_by(job_id=job_id, kind=kind)
        query = query.order_by(number.desc() if backwards else number)
        while True:
            rest = query if last is None else query.where(number < last if backwards else number > last)
            with db.connections.read() as connection:
                rows = connection.execute(rest.limit(size)).all()
            yield from (Event.model_validate(row, from_attributes=True) for row in rows)
            if len(rows) < size:
                return
            # An event may hold one line or a thousand. Doubling reads few more than are wanted.
            last, size = rows[-1].number, min(2 * size, _LARGEST_BATCH)

    return heapq.merge(*map(of_kind, LOG_KINDS), key=lambda event: event.number, reverse=backwards)


def artifact_page(db: Database, job_id: int, offset: int, limit: int) -> tuple[list[Artifact], int]:
    """Some of the job's artifacts, and how many it has. The database cuts the list."""
    items, count = _list_page(db, jobs.c.artifacts, job_id, offset, limit)
    return [Artifact(**item) for item in items], count


def first_missing(db: Database, job_id: int, limit: int) -> tuple[list[MissingOutput], int]:
    """The first of the outputs that the job lacks, and how many it lacks."""
    items, count = _list_page(db, jobs.c.missing, job_id, 0, limit)
    return [MissingOutput(**item) for item in items], count


def _list_page(
    db: Database, column: Column[Any], job_id: int, offset: int, limit: int
) -> tuple[list[Any], int]:
    sqlite = db.connections.engine.dialect.name == "sqlite"
    each = (func.json_each if sqlite else func.json_array_elements)(column)
    item = each.table_valued("value", joins_implicitly=True)
    page = select(cast(item.c.value, Text)).select_from(jobs, item).where(jobs.c.id == job_id)
    with db.connections.read() as connection:
        count = connection.scalar(select(func.json_array_length(column)).filter_by(id=job_id))
        texts = connection.scalars(page.offset(offset).limit(limit))
        return [json.loads(text) for text in texts], count or 0
