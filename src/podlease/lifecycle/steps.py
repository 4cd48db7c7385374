"""The steps of a job's story, for one driver. All that a step knows comes from the database and storage."""

import asyncio
import contextlib
import functools
import re
from collections.abc import Mapping
from dataclasses import replace

from podlease.concurrency import first_of, in_background
from podlease.context import Context
from podlease.db.admission import OverLimitError
from podlease.db.records import NewEvent
from podlease.errors import (
    FaultError,
    HostError,
    InputError,
    JobError,
    NotFoundError,
    PodRestartedError,
    ReleaseUnconfirmedError,
)
from podlease.jobs.views import Status
from podlease.leasing import deadlines
from podlease.leasing.lease import Lease
from podlease.leasing.release import NO_ANSWER, release_all, try_release
from podlease.leasing.rent import Renter
from podlease.lifecycle import endpoints, orders
from podlease.lifecycle.charges import follow_charges
from podlease.lifecycle.groups.stock import rent_in_turn
from podlease.lifecycle.monitor import watchdogs
from podlease.lifecycle.monitor.event_ingest import EventIngest
from podlease.lifecycle.monitor.slow_download import DownloadTerms
from podlease.lifecycle.monitor.watch import Watch
from podlease.lifecycle.pod_link.at_work import load_unless_at_work
from podlease.lifecycle.pod_link.host_check import host_problems, host_warnings
from podlease.lifecycle.pod_link.session import LEASE_EXPIRED, PodSession
from podlease.lifecycle.pod_link.share import keep_share_current, send_share
from podlease.lifecycle.pod_link.transfer import send
from podlease.lifecycle.results import Results
from podlease.lifecycle.sql_ledger import SqlLedger
from podlease.lifecycle.story import CANCELLED
from podlease.shared.messages import LeaseTerms, Result
from podlease.shared.reasons import SWAP_REASONS, Reason
from podlease.storage.export import DamagedError
from podlease.storage.folder import read_file
from podlease.storage.job_files import blob_key, job_prefix

# How long a pod that is being given up may take to answer.
SALVAGE_PATIENCE_SECONDS = 10
_STRAY_POLL_SECONDS = 5
_MAX_UNANSWERED = 3


class JobSteps:
    """The steps that `story.Steps` describes, as one driver runs them.

    A `NetworkError` from a step means that the database or the storage is out, so the step should be run again.
    """

    def __init__(self, context: Context, job_id: int, epoch: int, secrets: Mapping[str, str]) -> None:
        self._context, self._db, self._id, self._secrets = context, context.db, job_id, secrets
        job = self._db.jobs.get(job_id)
        self._definition = self._db.jobs.definition(job_id)
        self._inputs_key = self._definition.inputs_key or job.key
        self._params = self._definition.params
        self._providers = context.providers_of(job)
        self._queues = job.runner == "temporal"
        self.ledger = SqlLedger(self._db, job_id, epoch, self._params)
        self.results = Results(context, job, self._definition, self.ledger)

    async def decided_result(self) -> Result | None:
        self.ledger.check_driver()
        job = self._db.jobs.get(self._id)
        if job.result is not None:
            return job.result
        # A pod that bills can't be left alone until the bucket is back. `start` looks again.
        is_billing = any(lease.state != "closed" for lease in self._db.leases.of_job(self._id))
        result = await (self.results.finished_if_quick() if is_billing else self.results.finished())
        if result is not None:
            return result
        if job.cancel_asked_at is not None:
            raise JobError(Reason.CANCELLED, str(CANCELLED.message))
        return None

    async def acquire(self) -> None:
        """Raises `OverLimitError` while a server's job must queue for its pod."""
        if self._queues:
            self._reserve()
        try:
            await rent_in_turn(self._db, self._id, self._acquire, self.ledger.note)
        except OverLimitError as full:
            unanswered = [
                each for each in self._db.leases.of_job(self._id) if each.end_reason == Reason.UNANSWERED
            ]
            if len(unanswered) >= _MAX_UNANSWERED:
                raise JobError(
                    Reason.PROVIDER_UNREACHABLE, "No request for a pod got a clear answer."
                ) from None
            # Two jobs that each kept their reservation while they waited for more could wait for ever.
            self._db.admission.requeue(self._id, self.ledger.fence, full.price)
            self._status("queued")
            self.ledger.note(f"{full} Waiting for other pods to end.")
            raise

    def _reserve(self) -> None:
        """Reserve room for a pod. A job that waits for its user's own limit says so once, as they can act on it."""
        try:
            self._db.admission.reserve(self._id, self.ledger.fence)
        except OverLimitError as full:
            if full.is_own_limit:
                text, last = (
                    f"{full} Waiting for one of your pods to end.",
                    self._db.events.last(self._id, "notice"),
                )
                if last is None or last.data["text"] != text:
                    self.ledger.note(text)
            raise

    async def _acquire(self) -> None:
        leases = self._db.leases.of_job(self._id)
        if leases and leases[-1].state == "open":
            session = self._session()
            if session.lease.ready_at is not None:
                health = await session.call(session.agent.health)
                if health.stage == "agent":
                    return
            elif session.lease.pod_id is not None:
                await session.ask_provider()
        else:
            await self._check_may_rent(leases)
            self._status("provisioning")
            if leases and leases[-1].end_reason == Reason.OUTBID and orders.has_stopped_bidding(leases):
                self.ledger.note(f"The job was outbid {deadlines.MAX_OUTBIDS} times, so it rents on demand.")
        config = orders.provider_config(
            self._id, self._definition, self._db.leases.of_job(self._id), orders.recent_failures(self._db)
        )
        try:
            await first_of(Renter(self._providers, config, self.ledger).rent(), self._release_late_pods())
        except InputError as error:  # such as a key that was revoked after the job was planned
            raise JobError(Reason.PROVIDER_REFUSED, str(error)) from error

    async def check_host(self) -> None:
        session = self._session()
        if session.lease.checked:
            return
        self._status("starting")
        report = await session.call(session.agent.host)
        problems = host_problems(report, session.lease.agreement, self._definition.needs_bytes)
        self.ledger.record(session.lease, lambda lease: lease.record_host_check(report, passed=not problems))
        if problems:
            raise HostError(Reason.BAD_HOST, f"The host failed its check: {'; '.join(problems)}.")
        for warning in host_warnings(report):
            self.ledger.note(warning)

    async def start(self) -> None:
        session = self._session()
        health = await session.call(session.agent.health)
        await session.call(lambda: session.agent.set_terms(self._terms(session)))
        load = functools.partial(self._load, session)
        if health.disk_id != session.lease.disk_id:
            if not re.fullmatch(r"[\w-]{1,64}", health.disk_id):
                raise HostError(Reason.BAD_HOST, "The pod sent a malformed name for its disk.")
            if await session.prepare(self.results.verdict()) is not None:
                raise JobError(Reason.POD_LOST, "The pod lost its disk after the work had ended.")
            restarts = []
            if session.lease.work_sent:
                self.ledger.note("The pod restarted without its disk. Resuming from the last snapshot.")
                await session.prepare(self.results.keep_past_lost_disk(session))
                restarts = [
                    NewEvent("phase", {"name": "restart", "state": "start"}, self._now(), session.lease.id, 0)
                ]
            self.ledger.record(session.lease, lambda lease: lease.start_on_disk(health.disk_id), restarts)
        elif session.lease.inputs_sent:
            return
        elif session.lease.work_sent:
            load = functools.partial(load_unless_at_work, session, load)
        try:
            await session.prepare(load())
        except (DamagedError, NotFoundError) as error:
            raise JobError(Reason.STORAGE_DAMAGED, str(error)) from error
        self.ledger.record(session.lease, lambda lease: lease.mark_inputs_sent(self._now()))

    async def watch(self) -> None:
        with endpoints.replaced_unless_idle(self._db, self._id):
            session = self._session()
            sharing = keep_share_current(session, self._db, self._id, self._definition.share)
            provider = self._providers[session.lease.provider]
            charging = follow_charges(provider, session, self.ledger, lambda: self._terms(session))
            await first_of(
                self._watch(session).until_finished(), self._release_late_pods(), sharing, charging
            )

    async def until_self_sufficient(self) -> None:
        """Return when the pod can be left alone, which for an endpoint is once its model answers."""
        if self._params.is_endpoint:
            await endpoints.until_serving(self._db, self._id)

    async def collect(self) -> Result:
        self._status("collecting")
        session = self._session()
        return await session.attend(self.results.collect(session))

    async def salvage(self, result: Result) -> Result:
        is_gone = result.reason == Reason.LEASE_EXPIRED  # so nothing bills while the bucket is waited for
        finished = await (self.results.finished() if is_gone else self.results.finished_if_quick())
        if finished is not None:
            return finished
        if result.reason in (Reason.POD_LOST, Reason.OUTBID, Reason.POD_UNREACHABLE, Reason.LEASE_EXPIRED):
            return result
        with contextlib.suppress(FaultError, PodRestartedError):
            session = self._session()
            session.patience = SALVAGE_PATIENCE_SECONDS
            if session.lease.work_sent:
                session.check_deadline()
                self._status("collecting")
                await session.call(lambda: session.agent.stop(self._as_it_counts(result)))
                await self._watch(session).until_finished(stopping=True)
                return await session.attend(self.results.collect(session))
        return result

    async def may_swap(self, fault: Result) -> bool:
        if self.results.heard_verdict() is not None:
            return False
        if fault.reason == Reason.OUTBID:  # It can't happen for ever, as the job soon stops bidding.
            return True
        earlier = self._swaps(self._db.leases.of_job(self._id)[:-1])
        if (
            fault.reason == Reason.STUCK and Reason.STUCK in earlier
        ):  # twice is the job's doing, not the hosts'
            return False
        return len(earlier) < self._params.watchdogs.swaps

    async def release(self, result: Result, *, final: bool) -> bool:
        if final:
            result = self._as_it_counts(result)
            self._db.jobs.decide(self._id, self.ledger.fence, result)
        records, reason = self._db.leases.of_job(self._id), result.reason or Reason.COMPLETED
        if records:
            at_fault = result.owner == "gpu_type"
            self.ledger.releasing(records[-1], reason, result.message, gpu_type_at_fault=at_fault)
        if not final:
            self.ledger.note(f"Replacing the pod ({reason}): {result.message}")
            return await self._release_every_pod(reason, final=False)
        async with in_background(self.results.list_if_held_up()):
            return await self._release_every_pod(reason, final=True)

    async def _release_every_pod(self, reason: str, *, final: bool) -> bool:
        for _ in range(2):  # an earlier driver that wakes meanwhile may have news of a create
            # A request that never showed a pod can't hold a swap up: such a pod gets no work.
            records = [each for each in self._db.leases.of_job(self._id) if final or each.pod_id is not None]
            if not await self._release([each for each in records if each.state != "closed"], reason):
                return False
        return True

    async def close(self, result: Result) -> None:
        await self.results.close(self._as_it_counts(result))

    async def retry_releases(self) -> None:
        """Try once more for each pod that was given up, and is not confirmed gone."""
        for record in self._db.leases.of_job(self._id):
            if record.state == "releasing":
                lease = replace(record, ended_at=await self.results.latest_billed_time(record))
                with contextlib.suppress(*NO_ANSWER):
                    await try_release(self._providers[lease.provider], lease, self.ledger, set())

    def _as_it_counts(self, result: Result) -> Result:
        return endpoints.endpoint_result(self._db, self._id, result) if self._params.is_endpoint else result

    async def _release(self, records: list[Lease], reason: str) -> bool:
        leases = [replace(each, ended_at=await self.results.latest_billed_time(each)) for each in records]
        try:
            await release_all(self._providers, leases, self.ledger, reason)
        except ReleaseUnconfirmedError as error:
            self.ledger.note(str(error))
            return False
        return True

    async def _check_may_rent(self, leases: list[Lease]) -> None:
        """Refuse a further pod where an earlier driver, or the reaper, would not have rented one."""
        if leases and leases[-1].end_reason == Reason.LEASE_EXPIRED:
            raise JobError(Reason.LEASE_EXPIRED, LEASE_EXPIRED)
        # These may still bill, so they go before anything that can wait for the bucket.
        unconfirmed = [lease for lease in leases if lease.state != "closed" and lease.pod_id is not None]
        are_gone = await self._release(unconfirmed, Reason.REPLACED)
        if await self.results.verdict() is not None:
            raise JobError(Reason.POD_LOST, "The pod was gone before its results had come home.")
        if len(self._swaps(leases)) > self._params.watchdogs.swaps:
            raise JobError(
                leases[-1].end_reason or Reason.BAD_HOST, leases[-1].end_message or "No swaps are left."
            )
        if deadlines.run_left(self._params, leases) <= 0:
            raise JobError(Reason.TIMEOUT, "The job's timeout ran out on its earlier pods.")
        if not are_gone:
            raise JobError(
                unconfirmed[-1].end_reason or Reason.BAD_HOST, "An earlier pod may still be alive."
            )

    async def _release_late_pods(self) -> None:
        """Delete the pods that unanswered requests turn out to have made. Runs until cancelled."""
        while True:
            await asyncio.sleep(_STRAY_POLL_SECONDS)
            with contextlib.suppress(*NO_ANSWER):
                leases = self._db.leases.of_job(self._id)
                strays = [
                    each
                    for each in leases
                    if each.state == "releasing" and each.end_reason == Reason.UNANSWERED
                ]
                for stray in strays:
                    await try_release(self._providers[stray.provider], stray, self.ledger, set())
                if not strays and leases and leases[-1].ready_at is not None:
                    await asyncio.Event().wait()

    async def _load(self, session: PodSession) -> None:
        files, prefix = self._context.files, self.results.prefix(session.lease)
        saved, restore = (
            await self.results.last_snapshot(),
            files.spool(prefix) / f"restore-{self.ledger.epoch}.tar",
        )
        valid_for = session.lease.deadline - self._now() + orders.GRANT_SLACK_SECONDS
        order = await orders.order_for(
            self._context,
            self._definition,
            self._secrets,
            run_seconds=deadlines.run_left(self._params, self._db.leases.of_job(self._id)),
            restore=await files.pack(saved, restore) if saved is not None and saved.files else None,
            bucket=files.bucket.grant(prefix, valid_for) if files.bucket else None,
            valid_for=valid_for,
            lease=session.lease,
        )
        await send_share(session, self._db, self._id, self._definition.share)
        self.ledger.record(session.lease, Lease.mark_work_sent)
        missing = await session.call(lambda: session.agent.order(order))
        inputs = functools.partial(files.stream, f"{job_prefix(self._inputs_key)}inputs.tar")
        for digest, read in ((order.inputs, inputs), (order.restore, functools.partial(read_file, restore))):
            if digest is not None and digest in missing:
                await send(session, digest, read)
        restore.unlink(missing_ok=True)
        carried = {
            str(file.digest): str(file.prefix)
            for file in self._definition.pinned
            if file.name in order.uploads
        }
        for digest in carried.keys() & missing:
            await send(session, digest, functools.partial(files.stream, blob_key(carried[digest], digest)))

    def _watch(self, session: PodSession) -> Watch:
        earlier = self._db.leases.of_job(self._id)[:-1]
        swaps = self._swaps(earlier)
        is_local = self._providers[session.lease.provider].capabilities.is_this_machine
        return Watch(
            session,
            EventIngest(self._db, self.ledger, session.lease),
            self.results,
            watchdogs.for_local(self._params.watchdogs) if is_local else self._params.watchdogs,
            run_seconds=deadlines.run_left(self._params, earlier),
            swap_if_slow=Reason.SLOW_POD not in swaps and len(swaps) < self._params.watchdogs.swaps,
            note=self.ledger.note,
            set_status=self._status,
            has_bucket=self._context.files.bucket is not None,
            download_terms=None if is_local else DownloadTerms.of(session.lease, self._params),
        )

    def _session(self) -> PodSession:
        leases = self._db.leases.of_job(self._id)
        if not leases or leases[-1].state != "open":
            if leases and leases[-1].end_reason == Reason.LEASE_EXPIRED:
                raise JobError(Reason.LEASE_EXPIRED, LEASE_EXPIRED)
            raise HostError(Reason.POD_LOST, "The job's pod has been released.")
        session = PodSession(self._providers[leases[-1].provider], self.ledger, leases[-1], self._params)
        session.has_only_copy = self.results.are_only_on_pod
        return session

    def _terms(self, session: PodSession) -> LeaseTerms:
        lease, params = session.lease, self._params
        return LeaseTerms(
            lease.deadline - self._now(), lease.deadline_limit, params.watchdogs.lease, params.hold
        )

    @staticmethod
    def _swaps(leases: list[Lease]) -> list[str | None]:
        return [lease.end_reason for lease in leases if lease.end_reason in SWAP_REASONS]

    def _status(self, status: Status) -> None:
        self._db.jobs.set_status(self._id, self.ledger.fence, status)

    def _now(self) -> float:
        return self._context.world.now()
