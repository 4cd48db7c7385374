"""Puts the server's routes together."""

import logging

from fastapi import APIRouter, FastAPI, HTTPException
from fastapi.concurrency import run_in_threadpool

from podlease.errors import PodleaseError
from podlease.server import dashboard, metrics
from podlease.server.api import (
    costs,
    destinations,
    events,
    housekeeping,
    jobs,
    market,
    reap,
    reference,
    streams,
    submit,
    users,
)
from podlease.server.auth import RevocationMiddleware
from podlease.server.endpoints import EndpointMiddleware
from podlease.server.http.middleware import TokenAndSizeMiddleware
from podlease.server.http.problems import answer_with_problems, documented
from podlease.server.openai_api import routes as openai_routes
from podlease.server.state import ServerState, State
from podlease.service.access import ADMINISTRATOR
from podlease.shared.messages import VERSION

_ABOUT = (
    "Runs each job on a GPU pod rented for that job alone. Every route under `/api` needs the header "
    "`Authorization: Bearer TOKEN`, and every error is an RFC 9457 problem. The routes under `/v1` take the "
    "same header, and follow OpenAI's Batch API, errors included."
)

log = logging.getLogger(__name__)
health = APIRouter()


@health.get("/healthz", responses=documented(503))
async def check_health(state: State) -> dict[str, str]:
    """Fails when the database or Temporal does. It needs no token, so the cause is only in the server's log."""
    service, part = state.service_for(ADMINISTRATOR), "The database"
    try:
        await run_in_threadpool(service.check_database)
        part = "Temporal"
        await service.check_runner()
    except PodleaseError as error:
        log.warning("Unhealthy: %s", error)
        raise HTTPException(503, f"{part} does not answer.") from None
    return {"status": "ok"}


def create_app(state: ServerState) -> FastAPI:
    app = FastAPI(
        title="podlease",
        version=VERSION,
        description=_ABOUT,
        # FastAPI's own pages load their scripts from another host.
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.state.podlease = state
    app.add_middleware(TokenAndSizeMiddleware, state=state)
    app.add_middleware(RevocationMiddleware)
    app.add_middleware(EndpointMiddleware, state=state)
    answer_with_problems(app)
    for routes in (submit, jobs, streams, events, market, reap, housekeeping, destinations, costs, users):
        app.include_router(routes.router, prefix="/api", responses=documented(401, 503))
    app.include_router(openai_routes.router)
    app.include_router(health)
    reference.publish(app)
    metrics.mount(app, state)
    dashboard.mount(app, state)
    return app
