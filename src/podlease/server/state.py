"""What every route of a running server works with."""

import asyncio
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request

from podlease.context import Context
from podlease.server.listings import Listings
from podlease.service.access import Principal
from podlease.service.credentials import Credentials
from podlease.service.jobs import JobService
from podlease.service.runner import JobRunner

MAX_UPLOAD_BYTES = 5 * 2**30


@dataclass(frozen=True)
class ServerState:
    """The parts of one server that outlive a request."""

    context: Context
    runner: JobRunner
    token: str = field(repr=False)
    max_upload_bytes: int = MAX_UPLOAD_BYTES
    # This is set when the server is shutting down, so that streams which would never end let go.
    stopping: asyncio.Event = field(default_factory=asyncio.Event)
    listings: Listings = field(default_factory=Listings, repr=False)

    @property
    def credentials(self) -> Credentials:
        return Credentials(self.context, self.token)

    def service_for(self, principal: Principal) -> JobService:
        return JobService(self.context, principal, self.runner)


async def _state_of(request: Request) -> ServerState:
    state: ServerState = request.app.state.podlease
    return state


State = Annotated[ServerState, Depends(_state_of)]


async def _service_of(request: Request, state: State) -> JobService:
    """The service for the principal that the middleware, or the dashboard's login, put on the request."""
    service = state.service_for(request.state.principal)
    service.endpoints.server_url = str(request.base_url)
    return service


Jobs = Annotated[JobService, Depends(_service_of)]
