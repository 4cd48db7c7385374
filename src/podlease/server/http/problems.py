"""Every error as an RFC 9457 problem."""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import compile_path
from starlette.types import Receive, Scope, Send

from podlease.errors import (
    ForbiddenError,
    InputError,
    MissingRoutingError,
    NotFoundError,
    PodleaseError,
    is_outage,
)
from podlease.parsing.yaml_reader import Keys
from podlease.server.http.openai_errors import is_openai_path, openai_answer
from podlease.service.schemas import NO_ROUTING, PROBLEM_JSON, Fault, Problem, pointer_to

_MAX_FAULTS = 20
_MEANINGS = {
    400: "The request can't be read",
    401: "The bearer token is missing or wrong",
    403: "Only an administrator may do this",
    404: "No such job, artifact, tier or user",
    409: "The job is not in a state for this, or the name is taken",
    413: "The body is over the limit",
    416: "The range lies outside the file",
    422: "The request is refused, for the reasons in `detail`",
    500: "The job's tier has no routing row",
    503: "The database, Temporal, the bucket or the provider does not answer. Try again",
}

log = logging.getLogger(__name__)


class BodyError(InputError):
    """What is wrong with a request's body, each fault with its place."""

    def __init__(self, found: Iterable[tuple[Keys, str]]) -> None:
        self.faults = [Fault(pointer=pointer_to(keys), detail=text) for keys, text in found][:_MAX_FAULTS]
        super().__init__("\n".join(fault.detail for fault in self.faults))


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """The `responses` of a route that may answer with problems of these statuses."""
    content = {PROBLEM_JSON: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {status: {"description": _MEANINGS[status], "content": content} for status in statuses}


def problem(status: int, detail: str, faults: Sequence[Fault] = ()) -> Problem:
    return Problem(title=HTTPStatus(status).phrase, status=status, detail=detail, errors=list(faults))


def problem_of(error: PodleaseError) -> Problem:
    """The problem, with its HTTP status, that stands for one of podlease's errors."""
    if isinstance(error, MissingRoutingError):
        return Problem(type=NO_ROUTING, title="The tier has no routing row", status=500, detail=str(error))
    if isinstance(error, ForbiddenError):
        return problem(403, str(error))
    if isinstance(error, NotFoundError):
        return problem(404, str(error))
    if isinstance(error, InputError) and not is_outage(error):
        return problem(422, str(error), error.faults if isinstance(error, BodyError) else ())
    return problem(503, str(error))


class _ProblemResponse(Response):
    """A problem, which takes the form of OpenAI's errors if it answers a request under /v1."""

    def __init__(self, found: Problem, headers: Mapping[str, str]) -> None:
        document = found.model_dump(exclude_none=True, exclude=None if found.errors else {"errors"})
        # This uses json's own encoder, since a detail may quote half of a Unicode character.
        super().__init__(json.dumps(document), found.status, headers, PROBLEM_JSON)
        self._for_openai = openai_answer(found, headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        respond = self._for_openai if is_openai_path(scope["path"]) else super().__call__
        await respond(scope, receive, send)


def answer(found: Problem, headers: Mapping[str, str] | None = None) -> Response:
    retry = {"Retry-After": "5"} if found.status == 503 else {}
    return _ProblemResponse(found, {**retry, **(headers or {})})


def answer_with_problems(app: FastAPI) -> None:
    """Make the app answer every exception with a problem."""

    @app.exception_handler(PodleaseError)
    async def ours(request: Request, error: PodleaseError) -> Response:
        found = problem_of(error)
        if found.status >= 500:
            log.warning("%s %r answered %d: %s", request.method, request.url.path, found.status, error)
        return answer(found)

    @app.exception_handler(HTTPException)
    async def refused(request: Request, error: HTTPException) -> Response:
        detail, headers = error.detail, dict(error.headers or {})
        if error.status_code == 405:
            headers["Allow"] = _allowed(request) or headers.get("Allow", "")
            detail = f"This path takes {headers['Allow']}, not {request.method}."
        elif detail == HTTPStatus.NOT_FOUND.phrase:
            detail = "There is nothing at this path. /docs lists the routes."
        return answer(problem(error.status_code, detail), headers)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        faults = [_fault(each) for each in error.errors()[:_MAX_FAULTS]]
        return answer(problem(422, "\n".join(fault.detail for fault in faults), faults))

    @app.exception_handler(ClientDisconnect)
    async def cut_off(request: Request, error: ClientDisconnect) -> Response:
        return answer(problem(400, "The body was cut off."))

    @app.exception_handler(Exception)
    async def unexpected(request: Request, error: Exception) -> Response:
        return answer(problem(500, "The server met a fault of its own. Its log has the traceback."))


def _allowed(request: Request) -> str:
    """The methods that the request's path takes. The router names only those of its first route."""
    for template, methods in request.app.openapi()["paths"].items():
        if compile_path(template)[0].match(request.scope["path"]):
            return ", ".join(sorted(methods)).upper()
    return ""


def _fault(found: Mapping[str, Any]) -> Fault:
    """One of pydantic's errors as a fault, without the value that was sent."""
    place, *keys = found["loc"]
    if found["type"] == "json_invalid":
        return Fault(pointer="#", detail=f"The body is not valid JSON: {found['ctx']['error']}.")
    name = ".".join(map(str, keys))[:100] or place
    detail = f"{name}: {found['msg'].removeprefix('Value error, ').removesuffix('.')}."
    if place == "body":
        return Fault(pointer=pointer_to(keys), detail=detail)
    return Fault(parameter=str(keys[0]), detail=detail)
