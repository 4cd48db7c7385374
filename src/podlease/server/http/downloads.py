"""Sends an artifact so that a browser never runs it: a pod wrote it, and it may hold anything."""

import asyncio
import contextlib
import functools
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import cast
from urllib.parse import quote

from fastapi import HTTPException, Request, Response
from fastapi.responses import StreamingResponse

from podlease.errors import NotFoundError
from podlease.jobs.views import Artifact
from podlease.service.jobs import JobService

INERT = {"X-Content-Type-Options": "nosniff", "Content-Security-Policy": "sandbox; default-src 'none'"}
OCTETS = "application/octet-stream"


def attachment(name: str) -> dict[str, str]:
    """The headers with which a browser saves an answer under this name."""
    fallback = re.sub(r"[^A-Za-z0-9._-]", "_", name)
    exact = quote(name, safe="", errors="replace")
    return {
        **INERT,
        "Content-Disposition": f"attachment; filename=\"{fallback}\"; filename*=UTF-8''{exact}",
        "Cache-Control": "private, no-cache",
    }


async def artifact_response(
    request: Request, service: JobService, job_id: int, artifact: Artifact, name: str | None = None
) -> Response:
    """The file as an attachment, or the one range of it that the request asks for."""
    read, name = functools.partial(service.read_artifact, job_id, artifact), name or artifact.path
    return await file_response(request, read, name=name, size=artifact.size, version=artifact.sha256)


async def file_response(
    request: Request, read: Callable[[int], AsyncIterator[bytes]], *, name: str, size: int, version: str
) -> Response:
    """The same for any stored file. `read` takes the offset to start from, and `version` is the ETag."""
    tag = f'"{version}"'
    headers = {**attachment(name.rpartition("/")[2]), "Accept-Ranges": "bytes", "ETag": tag}
    wanted = None
    if request.headers.get("If-Range", tag) == tag:
        wanted = _range(request.headers.get("Range", ""), size)
    start, end = wanted or (0, size)
    headers["Content-Length"] = str(end - start)
    if wanted:
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
    pieces = cast("AsyncGenerator[bytes]", read(start))
    try:  # This is read before the status is sent, so that a missing file or an outage can be reported.
        first = await anext(pieces, b"")
    except NotFoundError:
        raise NotFoundError(f"The stored copy of {name} is no longer there.") from None
    return StreamingResponse(_up_to(end - start, first, pieces), 206 if wanted else 200, headers, OCTETS)


def _range(header: str, size: int) -> tuple[int, int] | None:
    """The start and the exclusive end that a `Range` asks for. Several ranges, or a malformed one, give None."""
    found = re.fullmatch(r"bytes=([0-9]{0,20})-([0-9]{0,20})", header.strip(), re.IGNORECASE)
    if not found or not (found[1] or found[2]):
        return None
    if not found[1]:
        start, end = max(0, size - int(found[2])), size
    elif found[2] and int(found[2]) < int(found[1]):
        return None
    else:
        start, end = int(found[1]), min(size, int(found[2] or size) + 1)
    if start >= size:
        raise HTTPException(416, f"The file has {size:,} bytes.", {"Content-Range": f"bytes */{size}"})
    return start, end


async def _up_to(left: int, piece: bytes, rest: AsyncGenerator[bytes]) -> AsyncIterator[bytes]:
    """The first `left` bytes of `piece` and what follows it."""
    async with contextlib.aclosing(rest):
        while piece and left > 0:
            yield piece[:left]
            left -= len(piece)
            await asyncio.sleep(0)  # A file on disk and a quick reader would never let the loop turn.
            piece = await anext(rest, b"") if left > 0 else b""
