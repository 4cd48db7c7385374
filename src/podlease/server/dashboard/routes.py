"""The dashboard's routes, and who may use them."""

import re
from collections.abc import Awaitable, Callable, Coroutine
from http import HTTPStatus
from typing import Annotated, Any, Literal, cast

from fastapi import APIRouter, Depends, FastAPI, Form, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from fastapi.routing import APIRoute
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException as RoutingError
from starlette.staticfiles import StaticFiles

from podlease.errors import NotFoundError, PodleaseError
from podlease.jobs.views import Artifact
from podlease.server.api.events import log_response
from podlease.server.api.jobs import SearchText
from podlease.server.auth import authenticate
from podlease.server.dashboard.pages import LogChoice, Pages
from podlease.server.dashboard.rendering import STATIC, render
from podlease.server.dashboard.sessions import Sessions, from_elsewhere
from podlease.server.http.downloads import artifact_response
from podlease.server.http.problems import problem_of
from podlease.server.http.zipping import zip_response
from podlease.server.state import Jobs, ServerState
from podlease.service.jobs import MAX_JOB_ID

_OWN_PAGE = re.compile(r"/(jobs/[0-9]+)?(\?[\w=&%+.*~-]*)?", re.ASCII)
_API_PATHS = ("/api/", "/v1/")
_LONGEST_NAME = 200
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
        visit = {"principal": request.state.principal, "server_url": str(request.base_url).rstrip("/")}
        return render(template, form_key=sessions.form_key(request), now=now(), **visit, **values)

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

    @private.get("/logout")
    async def logout_form(request: Request) -> Response:
        return page(request, "logout.html", {})

    @private.post("/logout")
    async def logout(request: Request, key: Field = "") -> Response:
        if from_elsewhere(request) or not (sessions.gave_form(key) or request.state.has_token):
            raise HTTPException(403, _STALE_FORM)
        response = RedirectResponse("/login", 303)
        await sessions.end(request, response)
        return response

    @private.get("/")
    @private.get("/jobs")
    def overview(
        request: Request,
        service: Jobs,
        show: Literal["all", "active", "completed", "failed", "cancelled"] = "all",
        q: SearchText = "",
        before: Number = None,
    ) -> Response:
        return page(request, "overview.html", pages.overview(service, show, q.strip(), before))

    @private.get("/jobs/{job_id}")
    def job(
        request: Request,
        service: Jobs,
        job_id: int,
        log: Number = None,
        log_from: Number = None,
        line: Number = None,
        find: SearchText = "",
        artifacts: Number = None,
    ) -> Response:
        choice = LogChoice(before=log, start=log_from, line=line, find=find.strip())
        return page(request, "job.html", pages.job(service, job_id, choice, (artifacts or 1) - 1))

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

    @private.get("/jobs/{job_id}/artifacts.zip")
    async def all_artifacts(service: Jobs, job_id: int) -> Response:
        return await zip_response(service, job_id)

    # Artifacts go by number, so that no name that a pod chose is ever part of an address.
    @private.get("/jobs/{job_id}/artifacts/{number}")
    async def artifact(request: Request, service: Jobs, job_id: int, number: int) -> Response:
        def find() -> list[Artifact]:
            service.require_job(job_id)
            return service.reports.artifact_page(job_id, number - 1, 1)[0] if 0 < number <= MAX_JOB_ID else []

        if not (found := await run_in_threadpool(find)):
            raise NotFoundError(f"Job {job_id} has no artifact {number}.")
        # A browser saves no folders, so they go into the name, where they tell files of one name apart.
        name = found[0].path.replace("/", "_")[-_LONGEST_NAME:]
        return await artifact_response(request, service, job_id, found[0], name)

    app.include_router(public)
    app.include_router(private)
    app.mount(STATIC, StaticFiles(packages=[(__package__, "static")]))
    _tell_browsers_with_pages(app)


def _tell_browsers_with_pages(app: FastAPI) -> None:
    """Answer a browser with a page, where it asks for an address outside the API that has none."""
    as_problem = app.exception_handlers[RoutingError]

    @app.exception_handler(RoutingError)
    async def no_page(request: Request, error: RoutingError) -> Response:
        is_browser = "text/html" in request.headers.get("Accept", "")
        if is_browser and error.status_code in (404, 405) and not request.url.path.startswith(_API_PATHS):
            return _error_page(error.status_code, "There is no page at this address.")
        return await cast("Awaitable[Response]", as_problem(request, error))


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
