"""A job's events: as a stream, in pages, and as its log."""

import json
from collections.abc import AsyncIterator, Collection
from typing import Annotated

from fastapi import APIRouter, Header, Query, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import Field

from podlease.jobs.log_text import LOG_KINDS, LogSource, with_source
from podlease.jobs.views import Event
from podlease.server.api.jobs import JobId
from podlease.server.http.downloads import INERT
from podlease.server.http.problems import documented
from podlease.server.state import Jobs, ServerState, State
from podlease.service.jobs import JobService
from podlease.service.polling import poll_events
from podlease.world import monotonic

_POLL_SECONDS = 0.25
_KEEP_ALIVE_SECONDS = 15
_LAST_NUMBER = 2**31 - 1
_SSE = "text/event-stream"
# The last one stops nginx from holding a stream back.
_STREAMING = {**INERT, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

After = Annotated[int, Query(ge=0, le=_LAST_NUMBER, description="Only events with a higher number")]
Kinds = Annotated[
    tuple[Annotated[str, Field(pattern="^[a-z_]{1,32}$")], ...],
    Query(max_length=32, description="Only these kinds, such as `status`, `log` or `progress`"),
]

router = APIRouter(prefix="/jobs/{job_id}", responses=documented(404, 422))


@router.get(
    "/events",
    response_class=Response,
    responses={200: {"content": {_SSE: {}}}, 204: {"description": "The job has ended, with no more to send"}},
)
async def stream_events(
    job_id: JobId,
    state: State,
    service: Jobs,
    after: After = 0,
    kind: Kinds = (),
    last: Annotated[
        int | None, Header(alias="Last-Event-ID", ge=0, le=_LAST_NUMBER, description="Overrides `after`")
    ] = None,
) -> Response:
    """Server-sent events until the job ends: `id` is the event's number, `event` its kind, `data` all of it."""
    after = after if last is None else last
    ended = await run_in_threadpool(service.has_ended, job_id)
    if ended and not await run_in_threadpool(service.events, job_id, after, kinds=kind or None, limit=1):
        return Response(status_code=204)  # No other answer stops an EventSource from coming back.

    async def frames() -> AsyncIterator[str]:
        spoke_at = monotonic()
        async for page in _pages(state, service, job_id, after, kind or None, follow=True):
            if page or monotonic() - spoke_at >= _KEEP_ALIVE_SECONDS:
                spoke_at = monotonic()
                yield "".join(map(_frame, page)) or ": waiting\n\n"

    return StreamingResponse(frames(), headers=_STREAMING, media_type=_SSE)


@router.get("/history")
def list_events(
    job_id: JobId,
    service: Jobs,
    after: After = 0,
    kind: Kinds = (),
    limit: Annotated[int, Query(ge=1, le=1000)] = 200,
) -> list[Event]:
    """The same events in pages, oldest first. Empty when there are no more for now."""
    return service.events(job_id, after, kinds=kind or None, limit=limit)


@router.get("/logs", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def read_the_log(
    job_id: JobId,
    state: State,
    service: Jobs,
    source: Annotated[tuple[LogSource, ...], Query(description="Only lines from these")] = (),
    follow: Annotated[bool, Query(description="Go on until the job ends")] = False,
) -> Response:
    """The job's log as plain text. Lines that are not the engine's say where they come from."""
    return await log_response(state, service, job_id, source, follow=follow)


@router.get("/logs/error")
def find_the_logs_error(job_id: JobId, service: Jobs) -> list[str]:
    """The lines of a failed program's last traceback or error. Empty if the job's `message` has them."""
    return service.log_error(job_id)


async def log_response(
    state: ServerState,
    service: JobService,
    job_id: int,
    sources: Collection[str] = (),
    *,
    follow: bool = False,
) -> Response:
    await run_in_threadpool(service.require_job, job_id)

    async def texts() -> AsyncIterator[bytes]:
        async for page in _pages(state, service, job_id, 0, LOG_KINDS, follow=follow):
            if text := "".join(_text(event, sources) for event in page):
                yield text.encode(errors="replace")

    return StreamingResponse(texts(), headers=_STREAMING, media_type="text/plain")


def _pages(
    state: ServerState,
    service: JobService,
    job_id: int,
    after: int,
    kinds: Collection[str] | None,
    *,
    follow: bool,
) -> AsyncIterator[list[Event]]:
    """The job's events in pages. With `follow`, they go on until the job ends or the server stops."""

    async def read(after: int) -> list[Event]:
        return await run_in_threadpool(service.events, job_id, after, kinds=kinds)

    async def is_over() -> bool:
        return not follow or state.stopping.is_set() or await run_in_threadpool(service.has_ended, job_id)

    return poll_events(read, is_over, after=after, poll_seconds=_POLL_SECONDS)


def _frame(event: Event) -> str:
    # JSON in ASCII holds no line break of any kind, so a pod's text can't start a frame of its own.
    name = event.kind if event.kind.isidentifier() else "message"
    return f"id: {event.number}\nevent: {name}\ndata: {json.dumps(event.model_dump())}\n\n"


def _text(event: Event, sources: Collection[str]) -> str:
    origin, text = event.data.get("source", "podlease"), str(event.data["text"])
    if sources and origin not in sources:
        return ""
    return with_source(origin, text)
