"""The `users` and `logins` tables. Neither holds a token or a cookie, only its digest."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, delete, func, insert, select, update

from podlease.db.connections import Connections
from podlease.db.schema import installation, logins, users
from podlease.db.user_budget import Month, month_of
from podlease.errors import InputError, NotFoundError

_IS_CURRENT = users.c.token_digest.is_not(None)


class NameTakenError(InputError):
    """Another user has this name."""


@dataclass(frozen=True)
class UserRecord:
    """A user's row. `schema.users` explains the fields."""

    id: int
    name: str
    token_digest: str
    admin: bool
    monthly_budget: float | None
    max_pods: int | None
    created_at: float


class Users:
    """Reads and writes the users. One who was removed is never found."""

    def __init__(self, connections: Connections, now: Callable[[], float]) -> None:
        self._connections, self._now = connections, now

    def all(self) -> list[UserRecord]:
        return self._read()

    def with_id(self, user_id: int) -> UserRecord | None:
        return next(iter(self._read(users.c.id == user_id)), None)

    def with_token(self, token_digest: str) -> UserRecord | None:
        return next(iter(self._read(users.c.token_digest == token_digest)), None)

    def add(self, name: str, token_digest: str, **settings: Any) -> UserRecord:
        row = {"name": name, "token_digest": token_digest, "created_at": self._now()}
        with self._connections.write() as connection:
            connection.execute(select(installation.c.id).with_for_update())  # a missing row has no lock
            if connection.scalar(select(users.c.id).where(_is_named(name))) is not None:
                raise NameTakenError(
                    f"There is a user named {name} already. `podlease users rotate {name}` gives them a new token."
                )
            added = connection.execute(insert(users).returning(users), row | settings).one()
        return UserRecord(**added._asdict())

    def change(self, name: str, **columns: Any) -> UserRecord:
        """Set these columns, and give the row. With None for `token_digest`, this removes the user."""
        this = update(users).where(_is_named(name))
        with self._connections.write() as connection:
            row = connection.execute(this.values(name=users.c.name, **columns).returning(users)).first()
        if row is None:
            raise NotFoundError(f"There is no user named {name}. `podlease users list` lists them.")
        return UserRecord(**row._asdict())

    def month(self, user: UserRecord) -> Month:
        with self._connections.read() as connection:
            return month_of(connection, user.id, user.monthly_budget, self._now())

    def _read(self, *conditions: ColumnElement[bool]) -> list[UserRecord]:
        query = select(users).where(_IS_CURRENT, *conditions).order_by(users.c.name)
        with self._connections.read() as connection:
            return [UserRecord(**row._asdict()) for row in connection.execute(query)]


def _is_named(name: str) -> ColumnElement[bool]:
    """Names that differ only in their case mean one user, so that nobody is mistaken for another."""
    return _IS_CURRENT & (func.lower(users.c.name) == name.lower())


class Logins:
    """Reads and writes the dashboard's logins."""

    def __init__(self, connections: Connections, now: Callable[[], float]) -> None:
        self._connections, self._now = connections, now

    def add(self, digest: str, seconds: float) -> None:
        """Store a login that lasts this long, and delete those that have expired."""
        with self._connections.write() as connection:
            connection.execute(delete(logins).where(logins.c.expires_at <= self._now()))
            connection.execute(insert(logins), {"digest": digest, "expires_at": self._now() + seconds})

    def is_live(self, digest: str) -> bool:
        query = select(logins.c.digest).where(logins.c.digest == digest, logins.c.expires_at > self._now())
        with self._connections.read() as connection:
            return connection.scalar(query) is not None

    def end(self, digest: str) -> None:
        with self._connections.write() as connection:
            connection.execute(delete(logins).where(logins.c.digest == digest))
