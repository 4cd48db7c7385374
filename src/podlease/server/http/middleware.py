"""What is checked before a request's body is read: its token and its size."""

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from podlease.errors import NetworkError
from podlease.parsing.yaml_reader import MAX_DOCUMENT_BYTES
from podlease.server.auth import CHALLENGE, authenticate
from podlease.server.http.openai_errors import is_openai_path
from podlease.server.http.problems import answer, problem
from podlease.server.state import ServerState
from podlease.shared.formatting import binary_size

MAX_BODY_BYTES = MAX_DOCUMENT_BYTES
_NO_TOKEN = "The API needs the header `Authorization: Bearer TOKEN`, with your PODLEASE_TOKEN."
_UNCHECKED = "The token can't be checked, as the database does not answer. Try again shortly."


def needs_token(path: str) -> bool:
    """Whether the path is one of an API's, whose requests all carry a bearer token."""
    return path.startswith("/api") or is_openai_path(path)


class TokenAndSizeMiddleware:
    """Limits the size of every body, and puts the principal on each request under /api and /v1 or refuses it.

    The dashboard and /metrics authenticate their own requests.
    """

    def __init__(self, app: ASGIApp, state: ServerState) -> None:
        self._app, self._state = app, state

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, path = Request(scope), scope["path"]
        if needs_token(path):
            try:
                request.state.principal = await authenticate(request, self._state.credentials)
            except NetworkError:
                return await answer(problem(503, _UNCHECKED))(scope, receive, send)
            if request.state.principal is None:
                refusal = answer(problem(401, _NO_TOKEN), CHALLENGE)
                return await refusal(scope, receive, send)
            # `curl -d` calls JSON a form. No cookie counts here, so a real form gains nothing by this.
            if path != "/v1/files":
                MutableHeaders(scope=scope)["Content-Type"] = "application/json"

        if path == "/api/uploads":
            limit, fix = self._state.max_upload_bytes, "Download large data in `setup` instead."
        elif path == "/v1/files":
            limit, fix = self._state.max_upload_bytes, "Split the requests into several batches."
        else:
            limit, fix = MAX_BODY_BYTES, "Send files to /api/uploads."
        too_large = f"The body is larger than {binary_size(limit)}, which is the limit. {fix}"
        if int(request.headers.get("Content-Length", 0)) > limit:
            return await answer(problem(413, too_large))(scope, receive, send)
        received = 0

        async def counting() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > limit:
                raise HTTPException(413, too_large)
            return message

        return await self._app(scope, counting, send)
