"""The form that an error takes under /v1, where OpenAI's clients read it."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, Field
from starlette.responses import Response

from podlease.service.schemas import Problem

_MEANINGS = {
    400: "The request is refused, for the reason in `message`",
    401: "The API key is missing or wrong",
    404: "No such file, batch or model",
    409: "The batch has ended",
    413: "The body is over the limit",
    416: "The range lies outside the file",
    503: "The database or the bucket does not answer. Try again",
}


class OpenAIErrorDetail(BaseModel):
    """What went wrong."""

    message: str
    type: str = Field(description="`invalid_request_error` or `server_error`")
    param: str | None = Field(description="The parameter at fault, if one is")
    code: str | None


class OpenAIError(BaseModel):
    """The body of every error under /v1."""

    error: OpenAIErrorDetail


def is_openai_path(path: str) -> bool:
    return path == "/v1" or path.startswith("/v1/")


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """The `responses` of a route under /v1 that may answer with errors of these statuses."""
    return {status: {"description": _MEANINGS[status], "model": OpenAIError} for status in statuses}


def openai_answer(found: Problem, headers: Mapping[str, str]) -> Response:
    """A problem as OpenAI would report it, with 400 for every refused request."""
    places = [fault.parameter or (fault.pointer or "").removeprefix("#").strip("/") for fault in found.errors]
    detail = OpenAIErrorDetail.model_construct(
        message=found.detail,
        type="server_error" if found.status >= 500 else "invalid_request_error",
        param=next((place.replace("/", ".") for place in places if place), None),
        code="invalid_api_key" if found.status == 401 else None,
    )
    if found.status == 409:  # The `openai` package would take it for a lock, and try again.
        headers = {**headers, "x-should-retry": "false"}
    status = 400 if found.status == 422 else found.status
    return Response(json.dumps({"error": dict(detail)}), status, headers, "application/json")
