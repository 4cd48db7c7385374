"""The dashboard's side of a login: its cookie, and the key that its forms carry."""

import hmac
from urllib.parse import urlsplit

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool

from podlease.server.auth import identify, stop_rechecking
from podlease.server.state import ServerState
from podlease.service.access import Principal
from podlease.service.credentials import LOGIN_SECONDS, digest_of

_COOKIE = "podlease_session"
_TAG_CHARS = 32


class Sessions:
    """Begins, checks and ends the dashboard's logins. They are kept in the database, so any server knows them."""

    def __init__(self, state: ServerState) -> None:
        self._credentials, self._token = state.credentials, state.token

    async def principal(self, request: Request) -> Principal | None:
        """Who is logged in."""
        return await identify(request, lambda: self._credentials.principal_of_login(_login(request)))

    async def begin(self, request: Request, response: Response, token: str) -> bool:
        """Log in whoever has this token, in place of the browser's earlier login. Says whether anyone has it."""
        if (login := await run_in_threadpool(self._credentials.begin_login, token)) is None:
            return False
        await run_in_threadpool(self._credentials.end_login, _login(request))
        # It is lax, so that a link to a job works from a chat or a mail. No GET changes anything.
        response.set_cookie(
            _COOKIE,
            login,
            max_age=LOGIN_SECONDS,
            httponly=True,
            samesite="lax",
            secure="https" in (request.url.scheme, urlsplit(request.headers.get("Origin", "")).scheme),
        )
        return True

    async def end(self, request: Request, response: Response) -> None:
        stop_rechecking(request)
        await run_in_threadpool(self._credentials.end_login, _login(request))
        response.delete_cookie(_COOKIE, httponly=True)

    def form_key(self, request: Request) -> str | None:
        """What this login's forms must carry, or None for a request without a login's cookie."""
        return self._signed(digest_of(_login(request))[:_TAG_CHARS]) if _login(request) else None

    def sent_form(self, request: Request, key: str) -> bool:
        """Whether `key` came from a form that this login was given."""
        expected = self.form_key(request)
        return expected is not None and _same(key, expected)

    def gave_form(self, key: str) -> bool:
        """Whether `key` came from a form of any login. A tab may be older than its browser's latest login."""
        return _same(key, self._signed(key[:_TAG_CHARS]))

    def _signed(self, tag: str) -> str:
        message = f"dashboard form {tag}".encode(errors="replace")
        return tag + hmac.new(self._token.encode(), message, "sha256").hexdigest()


def from_elsewhere(request: Request) -> bool:
    """Whether a browser says that a page of another origin sent this."""
    return request.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none")


def _login(request: Request) -> str:
    return request.cookies.get(_COOKIE, "")


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode(errors="replace"))
