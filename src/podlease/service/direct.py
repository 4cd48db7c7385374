"""The service's side of the direct runner, which drives a job in the process that asks for it."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping

from podlease.context import Context
from podlease.db.database import Database
from podlease.db.groups import Groups
from podlease.db.records import JobRecord
from podlease.db.standby import StandbyDatabase
from podlease.errors import InputError, NetworkError, PodleaseError, SupersededError, unreleased
from podlease.leasing.deadlines import may_have_ended_itself
from podlease.lifecycle.driver import check_account, is_driven
from podlease.lifecycle.endpoints import catch_up
from podlease.lifecycle.planning.plan import Plan
from podlease.lifecycle.planning.submit import submit
from podlease.lifecycle.reaper import sweep_quietly
from podlease.providers.registry import provider_names
from podlease.runners.direct import drive, standby_for
from podlease.runners.direct_group import drive_group
from podlease.service.runner import Idempotency
from podlease.settings import environment
from podlease.world import monotonic

# A driver has this long to notice a cancel, before the one who cancels takes the job over.
_NOTICE_SECONDS = 3
_SWEEP_SECONDS = 20
_LISTING_SECONDS = 5


class DirectRunner:
    """The `JobRunner` without a server. No request crosses a network to it, so none is ever repeated."""

    on_server = False

    def __init__(self, context: Context) -> None:
        self._context, self._db = context, context.db

    def replayed(self, idempotency: Idempotency) -> None:
        return None

    async def submit(self, plan: Plan, secrets: Mapping[str, str], idempotency: Idempotency | None) -> int:
        """Store the job without its secrets, which its driver reads from the environment."""
        return await submit(self._context, plan, plan.packed, runner="direct")

    async def cancel(self, job: JobRecord) -> None:
        """Cancel the job and wait for its end. If no driver acts on the cancel, this process does."""
        if job.ended:
            await refresh(self._context, job)
            return
        self._db.jobs.ask_cancel(job.id)
        asked = monotonic()
        while not (job := self._db.jobs.get(job.id)).ended:
            unheard = not job.cancel_heard and monotonic() - asked > _NOTICE_SECONDS
            if job.runner == "direct" and (unheard or not is_driven(job, self._db.now())):
                await check_account(self._context, job)
                self._db.jobs.mark_cancel_heard(job.id, None)
                with contextlib.suppress(SupersededError):
                    await (drive_group if job.group_kind else drive)(self._context, job.id, {})
            await asyncio.sleep(0.1)

    async def check(self) -> None:
        """This runner needs nothing beside the database."""


def _has_unclosed(db: Database, job_id: int) -> bool:
    """Whether a pod of the job, or of a member of it, is not known to be gone."""
    family = set(Groups(db).family(job_id))
    return any(lease.job_id in family for lease in db.leases.unclosed())


@contextlib.contextmanager
def _owning_up(db: StandbyDatabase, job_id: int) -> Iterator[None]:
    """Turn an outage that ends a driver into `ReleaseUnconfirmedError`, unless its pods are known to be gone."""
    try:
        yield
    except NetworkError as error:
        all_gone = False
        with contextlib.suppress(NetworkError):
            all_gone = not _has_unclosed(db, job_id)
        if all_gone:
            raise
        raise unreleased(job_id, error) from error


async def cancel_unrecorded(context: Context, db: StandbyDatabase, job_id: int) -> None:
    """Take the job and cancel it on the standby, for a database that can't be written."""
    if db.jobs.get(job_id).group_kind is not None:
        at_work = [member.id for member in Groups(db).members(job_id) if member.is_at_work]
        cancels = (cancel_unrecorded(context, standby_for(context, each), each) for each in at_work)
        for failure in filter(None, await asyncio.gather(*cancels, return_exceptions=True)):
            raise failure
        return
    with _owning_up(db, job_id):
        db.stand_in()
        db.jobs.mark_cancel_heard(job_id, None)
        await drive(context, job_id, {}, db=db)


async def drive_here(context: Context, db: StandbyDatabase, job: JobRecord, *, detach: bool) -> None:
    """Drive the job in this process, and meanwhile look for pods that earlier runs left behind."""
    if job.ended:
        await refresh(context, job)
        return
    if job.runner != "direct":
        raise InputError(f"Job {job.id} is run by a server's workers. Set PODLEASE_URL to that server.")
    if job.parent is not None:
        raise InputError(
            f"Job {job.id} is a member of job {job.parent}. Follow that: `podlease attach {job.parent}`."
        )
    providers, environ = context.providers_of(job), environment()
    names = context.db.jobs.definition(job.id).params.secrets
    secrets = {name: environ[name] for name in names if environ.get(name)}
    sweeping = asyncio.ensure_future(sweep_quietly(context, providers, but_job=job.id))
    try:
        with _owning_up(db, job.id):
            if job.group_kind is not None:
                await drive_group(context, job.id, secrets, detach=detach)
            else:
                await drive(context, job.id, secrets, detach=detach, db=db)
        await asyncio.wait([sweeping], timeout=_SWEEP_SECONDS)
    finally:
        sweeping.cancel()
        await asyncio.wait([sweeping])


async def refresh_overdue(context: Context) -> None:
    """Record what has become of the pods that nobody attends, and that may have ended themselves by now."""
    db, now = context.db, context.db.now()
    overdue = set()
    for lease in db.leases.unclosed():
        job, params = db.jobs.get(lease.job_id), db.jobs.definition(lease.job_id).params
        unattended = job.runner == "direct" and not job.ended and not is_driven(job, now)
        if unattended and may_have_ended_itself(params, lease, now, in_touch=False):
            overdue.add(job.parent or job.id)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_LISTING_SECONDS):
            await asyncio.gather(*(refresh(context, db.jobs.get(job_id)) for job_id in overdue))


async def refresh(context: Context, job: JobRecord) -> str | None:
    """Record what has become of a job that nobody drives. If it goes on unseen, give a note on that."""
    db = context.db
    needs_sweep = _has_unclosed(db, job.id) if job.ended else not is_driven(job, db.now())
    if needs_sweep:
        with contextlib.suppress(PodleaseError, TimeoutError):
            names = provider_names(db.jobs.definition(job.id).providers or job.provider)
            async with asyncio.timeout(_SWEEP_SECONDS):
                await sweep_quietly(context, names, only_job=job.id)
    job = db.jobs.get(job.id)
    job = job if job.ended or job.parent is None else db.jobs.get(job.parent)
    if job.ended or job.runner != "direct" or is_driven(job, db.now()):
        return None
    if db.jobs.definition(job.id).params.is_endpoint:
        with contextlib.suppress(InputError):  # The provider's key may not be set.
            if await catch_up(db, context.provider(job.provider), job.id, job.epoch):
                return None
    return (
        f"Nothing is following job {job.id}, so its state and log are as they were last seen. "
        f"`podlease attach {job.id}` picks it up."
    )
