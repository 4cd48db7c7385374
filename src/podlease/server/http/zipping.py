"""Sends all of a job's artifacts as one zip, which is made as it is sent and never held or stored."""

import contextlib
import hashlib
import re
import zipfile
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from datetime import datetime
from typing import IO, cast

from fastapi import HTTPException, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from podlease.errors import NotFoundError
from podlease.jobs.views import Artifact
from podlease.server.http.downloads import attachment
from podlease.service.jobs import JobService
from podlease.shared.paths import is_inside
from podlease.storage.export import DamagedError
from podlease.storage.local_names import names_for

ZIP = "application/zip"
# Some program or system takes each of these for the end of a name, a folder's separator or a drive.
_MISLEADING = re.compile(r"[\x00-\x1f\\\ud800-\udfff]|^[A-Za-z]:")
_REGULAR_FILE = 0o100644 << 16

Reader = Callable[[Artifact], AsyncIterator[bytes]]


async def zip_response(service: JobService, job_id: int) -> Response:
    """The job's artifacts as an attachment. A fault after the first bytes breaks the connection off."""
    job = await run_in_threadpool(service.job, job_id)
    if job.removed_at is not None:
        raise NotFoundError(f"Job {job_id} was removed, so its artifacts are gone.")
    if not (job.ended or job.artifacts):
        raise HTTPException(409, f"Job {job_id} has no artifacts until its work is over.")
    written_at = job.ended_at or job.created_at
    pieces = zip_stream(job.artifacts, lambda artifact: service.read_artifact(job_id, artifact), written_at)
    # This is read before the status is sent, so that an outage or a lost store can be reported.
    first = await anext(pieces)

    async def body() -> AsyncIterator[bytes]:
        async with contextlib.aclosing(pieces):
            yield first
            async for piece in pieces:
                yield piece

    headers = {**attachment(f"job-{job_id}.zip"), "X-Accel-Buffering": "no"}
    return StreamingResponse(body(), headers=headers, media_type=ZIP)


async def zip_stream(files: Sequence[Artifact], read: Reader, written_at: datetime) -> AsyncGenerator[bytes]:
    """The pieces of a zip of these files. Raises `DamagedError`, before the zip is whole, if one is damaged.

    Nothing is compressed: weights and Parquet would not shrink, and the server's cores also drive jobs.
    """
    outlet = _Outlet()
    with zipfile.ZipFile(outlet, "w") as archive:
        for file in files:
            entry = zipfile.ZipInfo(_safe_name(file.path), written_at.timetuple()[:6])
            # With the size known beforehand, `zipfile` turns to ZIP64 for a file that needs it.
            entry.file_size, entry.external_attr = file.size, _REGULAR_FILE
            digest = hashlib.sha256()
            with archive.open(entry, "w") as member:
                async with contextlib.aclosing(cast("AsyncGenerator[bytes]", read(file))) as pieces:
                    async for piece in pieces:
                        await run_in_threadpool(_add, piece, member, digest.update)
                        yield outlet.take()
            if digest.hexdigest() != file.sha256:
                raise DamagedError(f"The stored copy of {file.path} does not match its SHA-256.")
    yield outlet.take()


class _Outlet:
    """A file that can't seek, and that keeps what is written to it until that is taken."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def write(self, piece: bytes) -> int:
        self._pieces.append(piece)
        return len(piece)

    def take(self) -> bytes:
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)

    def flush(self) -> None:
        """Do nothing: `zipfile` asks for this method, and for `close`."""

    close = flush


def _add(piece: bytes, member: IO[bytes], add_to_digest: Callable[[bytes], None]) -> None:
    member.write(piece)
    add_to_digest(piece)


def _safe_name(path: str) -> str:
    """The path itself or, if unpacking it could leave the folder, the name that `fetch` falls back on."""
    names = names_for(path, clashes=False)
    return next(name for name in names if is_inside(name) and not _MISLEADING.search(name))
