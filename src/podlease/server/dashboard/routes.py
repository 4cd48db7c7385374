"""The dashboard's routes, and who may use them."""

import re
from collections.abc import Callable, Coroutine
from http import HTTPStatus
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, FastAPI, Form, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from fastapi.routing import APIRoute
from starlette.concurrency import run_in_threadpool
from starlette.staticfiles import StaticFiles

from podlease.errors import NotFoundError, PodleaseError
from podlease.jobs.views import Artifact
from podlease.server.api.events import log_response
from podlease.server.auth import authenticate
from podlease.server.dashboard.pages import Pages
from podlease.server.dashboard.rendering import STATIC, render
from podlease.server.dashboard.sessions import Sessions, from_elsewhere
from podlease.server.http.downloads import artifact_response
from podlease.server.http.problems import problem_of
from podlease.server.state import Jobs, ServerState
from podlease.service.jobs import MAX_JOB_ID

_OWN_PAGE = re.compile(r"/(jobs/[0-9]+)?(\?[\w=&]*)?", re.ASCII)
_STALE_FORM = "This form came from another site or an earlier login. Go back, reload the page and try again."

Number = Annotated[int | None, Query(ge=1, le=MAX_JOB_ID)]
Field = Annotated[str, Form()]


class _NoLoginError(Exception):
    """The request has neither a session nor the token, so it gets the login page."""


class _PageRoute(APIRoute):
    """A route that reports errors as a page, where the API would as JSON."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handler(request: Request) -> Response:
            try:
                return await handle(request)
            except _NoLoginError:
                query = request.url.query and f"?{request.url.query}"
                return _login_page(request.url.path.removesuffix("/cancel") + query)
            except RequestValidationError as error:
                fault = error.errors()[0]
                return _error_page(400, f"This address has a bad `{fault['loc'][-1]}`. {fault['msg']}.")
            except HTTPException as error:
                if error.status_code == 416:  # A download manager needs its headers.
                    raise
                return _error_page(error.status_code, error.detail)
            except PodleaseError as error:
                return _error_page(problem_of(error).status, str(error))

        return handler


def mount(app: FastAPI, state: ServerState) -> None:
    now = state.context.world.now
    sessions, pages = Sessions(state), Pages()

    async def logged_in(request: Request) -> None:
        by_token = await authenticate(request, state.credentials)
        request.state.has_token = by_token is not None
        request.state.principal = by_token or await sessions.principal(request)
        if request.state.principal is None:
            raise _NoLoginError

    async def own_form(request: Request, key: Field = "") -> None:
        # Another site can't make a browser send the token's header, so a script that has it needs no key.
        trusted = sessions.sent_form(request, key) or request.state.has_token
        if from_elsewhere(request) or not trusted:
            raise HTTPException(403, _STALE_FORM)

    def page(request: Request, template: str, values: dict[str, Any]) -> Response:
        return render(template, form_key=sessions.form_key(request), now=now(), **values)

    public = APIRouter(route_class=_PageRoute, include_in_schema=False)
    private = APIRouter(route_class=_PageRoute, include_in_schema=False, dependencies=[Depends(logged_in)])

    @public.get("/login")
    async def login_form() -> Response:
        return _login_page("/", status=200)

    @public.post("/login")
    async def login(request: Request, token: Field = "", then: Field = "/") -> Response:
        if from_elsewhere(request):
            raise HTTPException(403, _STALE_FORM)
        response = RedirectResponse(_own_page(then), 303)
        return response if await sessions.begin(request, response, token) else _login_page(then, wrong=True)

    @private.post("/logout")
    async def logout(request: Request, key: Field = "") -> Response:
        if from_elsewhere(request) or not (sessions.gave_form(key) or request.state.has_token):
            raise HTTPException(403, _STALE_FORM)
        response = RedirectResponse("/login", 303)
        await sessions.end(request, response)
        return response

    @private.get("/")
    def overview(
        request: Request,
        service: Jobs,
        show: Literal["all", "active", "completed", "failed", "cancelled"] = "all",
        before: Number = None,
    ) -> Response:
        return page(request, "overview.html", pages.overview(service, show, before))

    @private.get("/jobs/{job_id}")
    def job(
        request: Request, service: Jobs, job_id: int, log: Number = None, artifacts: Number = None
    ) -> Response:
        shown = pages.job(service.reports, job_id, log, (artifacts or 1) - 1)
        if shown["job"].engine == "endpoint":  # Only the service knows its address and its end.
            shown["job"] = service.job(job_id)
        return page(request, "job.html", shown)

    @private.post("/jobs/{job_id}/cancel", dependencies=[Depends(own_form)])
    async def cancel(service: Jobs, job_id: int) -> Response:
        if not await run_in_threadpool(service.has_ended, job_id):
            await service.cancel(job_id)
        return RedirectResponse(f"/jobs/{job_id}", 303)

    @private.get("/jobs/{job_id}/log")
    async def whole_log(service: Jobs, job_id: int) -> Response:
        response = await log_response(state, service, job_id)
        response.headers["Content-Disposition"] = f'attachment; filename="job-{job_id}.log"'
        response.headers["Cache-Control"] = "no-store"
        return response

    # Artifacts go by number, so that no name that a pod chose is ever part of an address.
    @private.get("/jobs/{job_id}/artifacts/{number}")
    async def artifact(request: Request, service: Jobs, job_id: int, number: int) -> Response:
        def find() -> list[Artifact]:
            service.require_job(job_id)
            return service.reports.artifact_page(job_id, number - 1, 1)[0] if 0 < number <= MAX_JOB_ID else []

        if not (found := await run_in_threadpool(find)):
            raise NotFoundError(f"Job {job_id} has no artifact {number}.")
        return await artifact_response(request, service, job_id, found[0])

    app.include_router(public)
    app.include_router(private)
    app.mount(STATIC, StaticFiles(packages=[(__package__, "static")]))


def _own_page(address: str) -> str:
    """The address if it is one of the dashboard's pages, and else the first page."""
    return address if _OWN_PAGE.fullmatch(address) else "/"


def _login_page(then: str, *, wrong: bool = False, status: int = 401) -> Response:
    response = render("login.html", status, then=_own_page(then), wrong=wrong)
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _error_page(status: int, detail: str) -> Response:
    return render("error.html", status, heading=HTTPStatus(status).phrase, detail=detail)
