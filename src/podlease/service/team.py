"""What `podlease users` does: adds, lists, changes and removes users, and rotates their tokens."""

import asyncio
from datetime import UTC, datetime

from podlease.db.database import Database
from podlease.db.users import NameTakenError, UserRecord
from podlease.errors import InputError
from podlease.service.access import ADMINISTRATOR, Principal, require_administrator
from podlease.service.credentials import digest_of, new_token
from podlease.service.team_schemas import IssuedToken, NewUser, RemovedUser, RotatedToken, User, UserSettings

__all__ = ["NameTakenError", "Team"]


class Team:
    """The users of one database. Only an administrator can have one of these."""

    def __init__(self, db: Database, principal: Principal) -> None:
        require_administrator(principal, "manage users")
        self._db = db

    async def users(self) -> list[User]:
        return await asyncio.to_thread(lambda: list(map(self._view, self._db.users.all())))

    async def add(self, new: NewUser) -> IssuedToken:
        token = new_token()
        self._db.users.add(_of_a_user(new.name), digest_of(token), **new.model_dump(exclude={"name"}))
        return IssuedToken(name=new.name, token=token)

    async def change(self, name: str, settings: UserSettings) -> User:
        """Set the fields that were given. A job that was admitted keeps its cap, and its pod."""
        return self._view(self._db.users.change(_of_a_user(name), **settings.model_dump(exclude_unset=True)))

    async def rotate(self, name: str) -> RotatedToken:
        """Replace the user's token, and cancel their endpoints."""
        token = new_token()
        user = self._db.users.change(_of_a_user(name), token_digest=digest_of(token))
        return RotatedToken(name=user.name, token=token, cancelled=self._cancel_endpoints(user))

    async def remove(self, name: str) -> RemovedUser:
        """End the user's token, and cancel their endpoints. Their other jobs go on, so that no work is lost."""
        user = self._db.users.change(_of_a_user(name), token_digest=None)
        cancelled = self._cancel_endpoints(user)
        under_way = [job_id for job_id in self._unfinished(user) if job_id not in cancelled]
        return RemovedUser(name=user.name, cancelled=cancelled, under_way=under_way)

    def _cancel_endpoints(self, user: UserRecord) -> list[int]:
        """Cancel the user's endpoints, and give their ids. A pod takes its endpoint's key until it ends."""
        jobs = self._db.jobs
        endpoints = [
            job_id for job_id in self._unfinished(user) if jobs.definition(job_id).params.is_endpoint
        ]
        for job_id in endpoints:
            jobs.ask_cancel(job_id)
        return endpoints

    def _unfinished(self, user: UserRecord) -> list[int]:
        return [
            job.id for job in self._db.jobs.unfinished() if job.owner_id == user.id and job.parent is None
        ]

    def _view(self, user: UserRecord) -> User:
        month = self._db.users.month(user)
        return User(
            name=user.name,
            admin=user.admin,
            monthly_budget=user.monthly_budget,
            max_pods=user.max_pods,
            spent_usd=month.spent,
            held_usd=month.held,
            left_usd=month.left,
            created_at=datetime.fromtimestamp(user.created_at, UTC),
        )


def _of_a_user(name: str) -> str:
    if name.lower() == ADMINISTRATOR.name:
        raise InputError(
            f"`{ADMINISTRATOR.name}` stands for the server's own token, and can't be a user's name. "
            "To change that token, restart the server with another PODLEASE_TOKEN."
        )
    return name
