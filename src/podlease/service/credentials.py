"""Tokens and logins: how each is made, and whose it is.

Nothing is cached, so a token that is rotated or removed fails at once on every server.
"""

import hashlib
import hmac
import re
import secrets

from podlease.context import Context
from podlease.db.users import UserRecord
from podlease.service.access import ADMINISTRATOR, Principal

LOGIN_SECONDS = 7 * 86400
_LOGIN = re.compile(r"(?P<user_id>[0-9]{1,9})\.[0-9a-f]{64}")


def new_token() -> str:
    return f"plt_{secrets.token_urlsafe(32)}"


def digest_of(secret: str) -> str:
    """What is stored in place of a secret. Secrets are 256 random bits, so they need no salt or slow hash."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


class Credentials:
    """Checks tokens, and begins, checks and ends logins. A method may block on the database.

    A login is stored under a digest of its secret together with its user's token. So it ends with that token.
    """

    def __init__(self, context: Context, server_token: str) -> None:
        self._db, self._server_digest = context.db, digest_of(server_token)

    def is_server_token(self, token: str) -> bool:
        """Whether this is the server's own token, which needs no database."""
        return bool(token.strip()) and hmac.compare_digest(digest_of(token.strip()), self._server_digest)

    def principal_of_token(self, token: str) -> Principal | None:
        if self.is_server_token(token):
            return ADMINISTRATOR
        return _principal(self._db.users.with_token(digest_of(token.strip())))

    def begin_login(self, token: str) -> str | None:
        """The secret of a new login for whoever has this token, or None if nobody has it."""
        if (principal := self.principal_of_token(token)) is None:
            return None
        login = f"{principal.id}.{secrets.token_hex(32)}"
        self._db.logins.add(digest_of(login + digest_of(token.strip())), LOGIN_SECONDS)
        return login

    def principal_of_login(self, login: str) -> Principal | None:
        principal, digest = self._claimed_by(login)
        return principal if principal is not None and self._db.logins.is_live(digest) else None

    def end_login(self, login: str) -> None:
        principal, digest = self._claimed_by(login)
        if principal is not None:
            self._db.logins.end(digest)

    def _claimed_by(self, login: str) -> tuple[Principal | None, str]:
        """Whose a login says it is, and the digest under which it is stored if that is true."""
        if (found := _LOGIN.fullmatch(login)) is None:
            return None, ""
        if int(found["user_id"]) == ADMINISTRATOR.id:
            return ADMINISTRATOR, digest_of(login + self._server_digest)
        user = self._db.users.with_id(int(found["user_id"]))
        return _principal(user), "" if user is None else digest_of(login + user.token_digest)


def _principal(user: UserRecord | None) -> Principal | None:
    return None if user is None else Principal(user.id, user.name, user.admin)
