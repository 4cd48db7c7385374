"""Who is asking, and what they may see and do. Every rule of access is in this file."""

from dataclasses import dataclass

from podlease.db.database import Database
from podlease.db.jobs import no_such_job
from podlease.db.records import NO_USER, JobRecord, Owner
from podlease.errors import ForbiddenError


@dataclass(frozen=True)
class Principal:
    """The person or program that makes a request."""

    # What a principal owns is stored with this id. A name may pass to a new user, and an id never does.
    id: int
    name: str
    is_admin: bool = False

    @property
    def owner(self) -> Owner:
        """What is recorded on a job that this principal submits."""
        return Owner(self.id, self.name)

    @property
    def only_owner(self) -> int | None:
        """The id to which a list or a sum must be limited. It is None for an administrator, who sees all."""
        return None if self.is_admin else self.id

    def may_see(self, owner_id: int) -> bool:
        return self.only_owner in (None, owner_id)


# This is whoever holds the server's token, or runs a command against the database itself.
ADMINISTRATOR = Principal(NO_USER.id, NO_USER.name, is_admin=True)


def visible_job(db: Database, principal: Principal, job_id: int) -> JobRecord:
    """The job's row, or `NotFoundError`. Every request that names a job passes through here.

    Another user's job gives the very error of a job that does not exist.
    """
    job = db.jobs.get(job_id)
    if not principal.may_see(job.owner_id):
        raise no_such_job(job_id)
    return job


def require_administrator(principal: Principal, action: str) -> None:
    """Raise `ForbiddenError` for an ordinary user. `action` completes "Only an administrator may"."""
    if not principal.is_admin:
        raise ForbiddenError(f"Only an administrator may {action}, and {principal.name} is not one.")


def own_name(principal: Principal, name: str) -> str:
    """A name that a sender chose, such as an idempotency key, set apart from the same name of other users.

    The administrator's names stay as they are, so that those which release 0.1.0 stored are still found.
    """
    return name if principal.id == ADMINISTRATOR.id else f"{principal.id}\n{name}"
