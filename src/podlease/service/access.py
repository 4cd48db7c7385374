"""Who is asking, and what they may see and do. Every rule of access is in this file."""

from dataclasses import dataclass, replace

from podlease.context import Context
from podlease.db.batch_files import FileRecord
from podlease.db.batches import BatchRecord
from podlease.db.database import Database
from podlease.db.jobs import no_such_job
from podlease.db.records import NO_USER, JobRecord, Owner
from podlease.errors import ForbiddenError, NotFoundError
from podlease.lifecycle.planning.plan import Plan
from podlease.parsing.units import quoted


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


def context_for(context: Context, principal: Principal) -> Context:
    """The context in which a principal's request is served. `{user}` in an allowed prefix is their name."""
    settings = context.settings
    if "{user}" in (prefixes := settings.allowed_prefixes or ""):
        settings = settings.model_copy(
            update={"allowed_prefixes": prefixes.replace("{user}", principal.name)}
        )
    elif principal.is_admin:
        return context
    return replace(context, settings=settings, only_owner=principal.only_owner)


def visible_job(db: Database, principal: Principal, job_id: int) -> JobRecord:
    """The job's row, or `NotFoundError`. Every request that names a job passes through here.

    Another user's job gives the very error of a job that does not exist.
    """
    job = db.jobs.get(job_id)
    if not principal.may_see(job.owner_id):
        raise no_such_job(job_id)
    return job


def visible_file(db: Database, principal: Principal, file_id: str) -> FileRecord:
    """The row of a file of the Batch API, or `NotFoundError`, as for a job."""
    file = db.batch_files.get(file_id)
    if file is None or not principal.may_see(file.owner_id):
        raise NotFoundError(f"There is no file {quoted(file_id)}. It may have been deleted, or have expired.")
    return file


def visible_batch(db: Database, principal: Principal, batch_id: str) -> BatchRecord:
    """The row of a batch of the Batch API, or `NotFoundError`, as for a job."""
    batch = db.batches.get(batch_id)
    if batch is None or not principal.may_see(batch.owner_id):
        raise NotFoundError(f"There is no batch {quoted(batch_id)}.")
    return batch


def principal_with_id(db: Database, owner_id: int) -> Principal | None:
    """The principal for whom a server works in the background, or None if that user was removed."""
    if owner_id == ADMINISTRATOR.id:
        return ADMINISTRATOR
    user = db.users.with_id(owner_id)
    return None if user is None else Principal(user.id, user.name, user.admin)


def require_administrator(principal: Principal, action: str) -> None:
    """Raise `ForbiddenError` for an ordinary user. `action` completes "Only an administrator may"."""
    if not principal.is_admin:
        raise ForbiddenError(f"Only an administrator may {action}, and {principal.name} is not one.")


def providers_for(context: Context, principal: Principal, names: str | None) -> str | None:
    """Those of the providers in a list with commas, or else in the settings, that the principal may use.

    On a provider that is no sandbox, a job could read other users' files and the server's keys.
    """
    if principal.is_admin:
        return names
    named, opened = context.providers_named(names), _opened_to_users(context)
    allowed = [name for name, provider in named.items() if provider.capabilities.is_sandbox or name in opened]
    if not allowed:
        listed = ",".join(named)
        raise ForbiddenError(
            f"This server runs jobs on `{listed}`, which is no sandbox, so only an administrator may use it. "
            f"Its operator opens it to all users with PODLEASE_ALLOW_USERS={listed}."
        )
    return ",".join(allowed)


def check_registry(context: Context, principal: Principal, plan: Plan) -> None:
    """Keep the account's saved registry logins from users, whose `image` could name a host of their own."""
    names_one = any(each.definition.params.registry for each in (plan, *plan.members))
    if names_one and not principal.is_admin and "registry" not in _opened_to_users(context):
        raise ForbiddenError(
            "`registry` names a login that is saved in the server's account, so only an administrator may use "
            "it. The server's operator opens it to all users with PODLEASE_ALLOW_USERS=registry."
        )


def own_name(principal: Principal, name: str) -> str:
    """A name that a sender chose, such as an idempotency key, set apart from the same name of other users.

    The administrator's names stay as they are, so that those which release 0.1.0 stored are still found.
    """
    return name if principal.id == ADMINISTRATOR.id else f"{principal.id}\n{name}"


def _opened_to_users(context: Context) -> set[str]:
    return {name.strip().lower() for name in (context.settings.allow_users or "").split(",")}
