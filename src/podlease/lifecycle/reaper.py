"""Deletes the pods whose lease is in this database and is over, and closes the jobs that nobody drives.

A pod with an unknown lease is someone else's, whatever its name. A sweep that can't read the database or
list the pods raises, and touches nothing. If only some machines are silent, it sweeps the others first.
"""

import asyncio
import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from podlease.concurrency import all_of
from podlease.context import Context
from podlease.db.connections import DatabaseError
from podlease.db.groups import Groups
from podlease.db.records import JobRecord
from podlease.errors import HostError, InputError, NetworkError, PodleaseError, SupersededError
from podlease.leasing.agent_client import AgentClient
from podlease.leasing.deadlines import LATE_POD_SECONDS, may_have_ended_itself, pull_ceiling
from podlease.leasing.lease import Lease
from podlease.leasing.ledger import Ledger, MemoryLedger
from podlease.leasing.listing import Listing, PartialListingError
from podlease.leasing.readiness import is_still_pulling
from podlease.leasing.release import NO_ANSWER, absence_proves, pods_of, try_release
from podlease.lifecycle.charges import record_charges
from podlease.lifecycle.driver import is_driven
from podlease.lifecycle.groups.abandoned import close_if_over
from podlease.lifecycle.pod_link.session import LEASE_EXPIRED
from podlease.lifecycle.results import Results
from podlease.lifecycle.sql_ledger import SqlLedger
from podlease.lifecycle.steps import JobSteps
from podlease.lifecycle.story import CANCELLED
from podlease.providers import GPUInstance, GPUProvider
from podlease.providers.registry import provider_names
from podlease.shared.messages import Result
from podlease.shared.reasons import Reason

# A pod that an unanswered request made may show up after its job has ended.
_IN_USE_SECONDS = 3600
_PAUSES = (0, 0.5, 2, 5)
_NEVER_BEGUN = "The job's controller went away before any pod had been given the work. Run it again."


@dataclass(frozen=True)
class Reaped:
    """A pod whose lease is over, and whether its deletion was confirmed."""

    pod_id: str | None
    job_id: int
    gpu_type: str | None
    price_per_hour: float
    why: str
    confirmed: bool = False


@dataclass
class Sweep:
    """What one sweep of a provider found and did."""

    reaped: list[Reaped] = field(default_factory=list)
    closed_jobs: list[int] = field(default_factory=list)
    # Named like ours, with a lease that this database does not know. Never deleted unasked.
    strangers: list[GPUInstance] = field(default_factory=list)


def providers_to_sweep(context: Context) -> list[str]:
    """The providers that the settings name, and any that may still have a pod of this database's."""
    db = context.db
    names = {
        *provider_names(context.settings.provider),
        *db.leases.providers_asked_since(db.now() - _IN_USE_SECONDS),
    }
    names |= {each.provider for each in db.leases.unclosed()} | {job.provider for job in db.jobs.unfinished()}
    return sorted(names)


def has_our_name(provider: GPUProvider, pod: GPUInstance) -> bool:
    return re.fullmatch(rf"{re.escape(provider.pod_prefix)}-j\w+", pod.name) is not None


async def sweep(
    context: Context,
    provider: GPUProvider,
    *,
    dry_run: bool = False,
    only_job: int | None = None,
    but_job: int | None = None,
) -> Sweep:
    """Delete the provider's pods whose lease is over, and close its jobs that nobody drives."""
    db, report = context.db, Sweep()
    # Read before the listing begins: only then does a lease's absence from it say anything.
    leases, now = db.leases.unclosed(provider.name), context.world.now()
    partial, unseen = None, set[int]()
    try:
        listing = await provider.listing.fresh()
    except PartialListingError as error:
        partial, listing = error, Listing(0, 0, error.pods)
        unseen = {lease.job_id for lease in leases if lease.machine_id in error.unknown_machines}
    known = db.leases.named([pod.lease_id for pod in listing.pods if pod.lease_id])
    unclosed, ours = {lease.id for lease in leases}, {lease.id for lease in known}
    leases += [lease for lease in known if lease.state == "closed" and lease.id not in unclosed]
    report.strangers = [
        pod for pod in listing.pods if pod.lease_id not in ours and has_our_name(provider, pod)
    ]

    only, spared = (None if each is None else set(Groups(db).family(each)) for each in (only_job, but_job))

    def wanted(job_id: int) -> bool:
        return (only is None or job_id in only) and job_id not in (spared or ()) and job_id not in unseen

    async def reap(lease: Lease) -> None:
        if (why := await _why_over(context, provider, lease, listing, now)) is not None:
            pods = listing.of_lease(lease.id)
            found = Reaped(
                pods[0].instance_id if pods else lease.pod_id,
                lease.job_id,
                lease.gpu_type,
                lease.price_per_hour,
                why,
            )
            try:
                confirmed = not dry_run and await _delete(context, provider, lease, listing, why)
            except (
                DatabaseError
            ):  # The lease is known to be over, so its pod goes even if that can't be recorded.
                confirmed = await _try_until_gone(provider, replace(lease), MemoryLedger(), set())
            if pods or not (confirmed or dry_run):
                report.reaped.append(replace(found, confirmed=confirmed))

    for ending in await asyncio.gather(
        *(reap(lease) for lease in leases if wanted(lease.job_id)), return_exceptions=True
    ):
        if ending is not None:
            raise ending
    # A parent comes after its members, so that one sweep can close them all.
    for job in [] if dry_run else sorted(db.jobs.unfinished(), key=lambda each: each.group_kind is not None):
        # A parent has no pod, and its last member may be any provider's.
        is_ours = job.provider == provider.name or job.group_kind is not None
        if is_ours and wanted(job.id) and job.runner == "direct" and not is_driven(job, context.world.now()):
            with contextlib.suppress(NetworkError, InputError, SupersededError):
                if job.group_kind is not None:
                    if await close_if_over(context, job):
                        report.closed_jobs.append(job.id)
                elif (result := await _outcome(context, provider, job)) is not None:
                    await settle(context, job, result)
                    report.closed_jobs.append(job.id)
    if not dry_run:
        await record_charges(db, provider)
    if partial is not None:
        raise partial
    return report


async def settle(context: Context, job: JobRecord, result: Result, *, salvage: bool = False) -> None:
    """Take a job that nobody drives, release its pods and close it. A manifest outranks `result`."""
    epoch = context.db.jobs.take(job.id, None, unless_past=job.epoch)
    steps = JobSteps(context, job.id, epoch, {})
    result = await (steps.salvage(result) if salvage else steps.results.finished()) or result
    await steps.release(result, final=True)
    await steps.close(result)


async def _why_over(
    context: Context, provider: GPUProvider, lease: Lease, listing: Listing, now: float
) -> str | None:
    job, pods = context.db.jobs.get(lease.job_id), listing.of_lease(lease.id)
    if not pods and (lease.state == "closed" or (lease.account != provider.account and now < lease.deadline)):
        return None
    if lease.state != "open" or job.ended:
        return "the job has ended" if job.ended else "its lease was given up"
    if now >= lease.deadline:
        return "its deadline has passed"
    if _bills_while_stopped(provider, pods) and not is_driven(job, now):
        return "it is stopped, and its disk bills on"
    if lease.ready_at is None and now >= lease.asked_at + _boot_allowance(context, job, now):
        # This database may be a copy, made before the pod answered the controller that really has it.
        with contextlib.suppress(NetworkError, HostError):
            if pods:
                await AgentClient(provider.channel, replace(lease, url=pods[0].url)).health()
                return None
        boot = context.db.jobs.definition(job.id).params.watchdogs.boot
        if (
            pods
            and now < lease.asked_at + pull_ceiling(boot) + boot
            and await is_still_pulling(provider, pods[0].instance_id, watched=is_driven(job, now))
        ):
            return None
        return "it never answered"
    return None


def _bills_while_stopped(provider: GPUProvider, pods: list[GPUInstance]) -> bool:
    return provider.capabilities.bills_stopped_pods and bool(pods) and pods[0].status == "stopped"


def _boot_allowance(context: Context, job: JobRecord, now: float) -> float:
    # A driver counts `boot` from when it has found the pod, which after an unanswered create is late.
    searching = LATE_POD_SECONDS if is_driven(job, now) else 0
    return 2 * context.db.jobs.definition(job.id).params.watchdogs.boot + searching


async def _delete(context: Context, provider: GPUProvider, record: Lease, listing: Listing, why: str) -> bool:
    db, ledger = context.db, SqlLedger(context.db, record.job_id)
    if record.state == "closed":
        db.leases.change(record.job_id, None, record.id, Lease.reopen)
    lease, deleted = replace(record, ended_at=None), set[str]()
    results = Results(context, db.jobs.get(record.job_id), db.jobs.definition(record.job_id), ledger)
    manifest = await results.manifest_if_quick(record)
    finished = manifest.result if manifest is not None and manifest.result.owner == "job" else None
    # A job that was outbid can still be attached to, and then goes on with another pod.
    is_outbid = db.now() < record.deadline and any(map(record.is_outbid, listing.of_lease(record.id)))
    unfinished = Reason.OUTBID if is_outbid else Reason.LEASE_EXPIRED
    ledger.releasing(lease, unfinished if finished is None else finished.reason or Reason.COMPLETED)
    if not pods_of(listing, lease, ledger):
        lease.ended_at = await results.latest_billed_time(record)
    gone = await _try_until_gone(provider, lease, ledger, deleted)
    if gone and _bills_while_stopped(provider, listing.of_lease(lease.id)):
        db.leases.change(record.job_id, None, record.id, Lease.end_by_deadline)
    if gone and deleted:
        db.events.add(record.job_id, "reaped", record.id, id=lease.pod_id, why=why)
    return gone


async def _try_until_gone(provider: GPUProvider, lease: Lease, ledger: Ledger, deleted: set[str]) -> bool:
    for pause in _PAUSES:
        await asyncio.sleep(pause)
        with contextlib.suppress(*NO_ANSWER):
            if await try_release(provider, lease, ledger, deleted):
                return True
            if lease.pod_id is None:
                break
    return False


async def _outcome(context: Context, provider: GPUProvider, job: JobRecord) -> Result | None:
    """How a job without a driver has ended. None while it can still be attached to."""
    db, now = context.db, context.world.now()
    if job.parent is not None and not Groups(db).has_turn(job.id):
        return None
    leases, params = db.leases.of_job(job.id), db.jobs.definition(job.id).params
    providers = context.providers_of(job)
    for lease in leases:
        if (
            lease.state != "closed"
            and now < lease.deadline
            and lease.account != providers[lease.provider].account
        ):
            return None  # this controller can't see the pod
    if job.result is not None:
        return job.result
    if (finished := await JobSteps(context, job.id, job.epoch, {}).results.finished()) is not None:
        return finished
    worked = any(each.work_sent for each in leases)
    expired = Result(Reason.LEASE_EXPIRED, LEASE_EXPIRED if worked else _NEVER_BEGUN)
    expired = expired if job.cancel_asked_at is None else CANCELLED
    if not leases or leases[-1].state != "open":
        given_up = bool(leases) and leases[-1].end_reason == Reason.LEASE_EXPIRED
        left_for = now - (job.driver_seen_at or job.created_at)
        return expired if given_up or left_for >= params.watchdogs.lease else None
    if not may_have_ended_itself(params, leases[-1], now, in_touch=False):
        return None
    pods = (await provider.listing_of(leases[-1]).fresh()).of_lease(leases[-1].id)
    gone = pods[0].status == "stopped" if pods else absence_proves(provider, leases[-1], now)
    return expired if gone else None


async def sweep_quietly(
    context: Context, names: Iterable[str], *, only_job: int | None = None, but_job: int | None = None
) -> None:
    """Sweep these providers beside other work, which a failure of a sweep must not spoil."""

    async def sweep_one(name: str) -> None:
        with contextlib.suppress(PodleaseError):  # The provider's key may not be set.
            await sweep(context, context.provider(name), only_job=only_job, but_job=but_job)

    await all_of(*map(sweep_one, names))
