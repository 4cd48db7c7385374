"""Authentication: who a request is from, for how long that holds, and where the server's own token is kept."""

import asyncio
import contextlib
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from fastapi.concurrency import run_in_threadpool
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from podlease.concurrency import first_of
from podlease.errors import InputError, NetworkError
from podlease.server.http.problems import answer, problem
from podlease.service.access import ADMINISTRATOR, Principal
from podlease.service.credentials import Credentials, new_token

TOKEN_FILE = "token"
RECHECK_SECONDS = 0.5
CHALLENGE = {"WWW-Authenticate": "Bearer"}


async def authenticate(request: HTTPConnection, credentials: Credentials) -> Principal | None:
    """Who sent the request, by the token in its `Authorization` header."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        return None
    if credentials.is_server_token(token):  # It can't change while the server runs.
        return ADMINISTRATOR
    return await identify(request, lambda: credentials.principal_of_token(token))


async def identify(request: HTTPConnection, look_up: Callable[[], Principal | None]) -> Principal | None:
    """The principal that `look_up` finds. The request may go on only for as long as it finds the same."""
    principal = await run_in_threadpool(look_up)
    if principal is not None:
        request.state.is_still_valid = lambda: look_up() == principal
    return principal


def stop_rechecking(request: HTTPConnection) -> None:
    """Let a request finish that ends its own token or login."""
    request.state.is_still_valid = None


class RevocationMiddleware:
    """Ends an open request, such as a stream, a download or an upload, when its token or login ends.

    It does so too when its user stops or starts being an administrator.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        state, has_begun = HTTPConnection(scope).state, False
        state.is_still_valid = None

        async def sending(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        async def serve() -> bool:
            await self._app(scope, receive, sending)
            return False

        async def watch() -> bool:
            while True:
                await asyncio.sleep(RECHECK_SECONDS)
                with contextlib.suppress(NetworkError):  # A database that is out revokes nothing.
                    check = state.is_still_valid
                    if check and not await run_in_threadpool(check) and state.is_still_valid:
                        return True

        was_revoked = await first_of(serve(), watch())
        # An answer that has begun is left unfinished, so the connection drops and no client takes it for whole.
        if was_revoked and not has_begun:
            refusal = problem(401, "The token or login of this request was ended while it was under way.")
            await answer(refusal, CHALLENGE)(scope, receive, send)
        return None


def kept_token(home: Path) -> str | None:
    """The token that an earlier start made."""
    path = home / TOKEN_FILE
    try:
        kept = path.read_bytes().strip()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}. Set PODLEASE_TOKEN instead.") from None
    if not re.fullmatch(rb"[!-~]+", kept):
        raise InputError(f"{path} holds no token. Delete it to get a new one, or set PODLEASE_TOKEN.")
    return kept.decode()


def make_token(home: Path) -> str:
    """A new token, kept where only this user can read it. If another start has just made one, that one."""
    token = new_token()
    try:
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=home) as draft:  # It is made with mode 0600.
            draft.write(f"{token}\n")
            draft.flush()
            os.fsync(draft.fileno())
            os.link(draft.name, home / TOKEN_FILE)
    except OSError as error:
        if kept := kept_token(home):
            return kept
        raise InputError(f"Can't keep a token in {home}: {error.strerror}. Set PODLEASE_TOKEN.") from None
    return token
