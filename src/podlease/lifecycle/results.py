"""A job's snapshots and its manifest: bringing them home, and letting the manifest decide."""

import asyncio
import contextlib
from dataclasses import replace

from podlease.context import Context
from podlease.db.records import JobDefinition, JobRecord
from podlease.errors import NetworkError, PodleaseError
from podlease.leasing.deadlines import patience
from podlease.leasing.lease import Lease
from podlease.lifecycle.collect import Collector
from podlease.lifecycle.delivery import Delivery, deliver, unlisted
from podlease.lifecycle.failed_rows import judge_failed_rows
from podlease.lifecycle.monitor.event_ingest import EventIngest
from podlease.lifecycle.monitor.event_schemas import checked_result
from podlease.lifecycle.pod_link.session import LEASE_EXPIRED, PodSession
from podlease.lifecycle.pod_link.transfer import bring_home, latest_snapshot
from podlease.lifecycle.rebuilding import owed_table, rebuild_at_close, with_built
from podlease.lifecycle.sql_ledger import SqlLedger
from podlease.shared.messages import LINGER_SECONDS, Manifest, Result
from podlease.storage.job_files import SavedSnapshot, lease_prefix

_LAST_TRY_SECONDS = 20
_QUICK_SECONDS = 2
_USUAL_RELEASE_SECONDS = 3
# A pod that bills waits this long for an answer from the bucket.
_BUCKET_SECONDS = 5
# The job's end waits this long for the log that a pod left in the bucket.
_UPLOADED_LOG_SECONDS = 120
_SNAPSHOT_KEPT = "The last snapshot is kept: continue with `podlease run FILE --resume {job_id}`."
_NOTHING_KEPT = "No snapshot had come home, so the job must be run again from its start."
_COST_IS_A_BOUND = "Nobody saw when the pod ended, so the cost shown may be more than was billed."


class Results:
    """One job's results, across all of its pods."""

    def __init__(
        self, context: Context, job: JobRecord, definition: JobDefinition, ledger: SqlLedger
    ) -> None:
        self._context = context
        self._db, self._files, self._now = context.db, context.files, context.world.now
        self._job, self._definition, self._ledger = job, definition, ledger
        self._manifests: dict[str, Manifest] = {}
        # An earlier driver may have given its last pod the work while it could not write to the database.
        earlier = self._db.leases.of_job(job.id)[-1:] if job.runner == "direct" else []
        self._inherited = {lease.id for lease in earlier if lease.ready_at is not None}

    def prefix(self, lease: Lease) -> str:
        return lease_prefix(self._job.key, lease.id)

    async def finished(self) -> Result | None:
        """The result of work that has ended for a reason of its own, and whose files are all stored."""
        for lease in self._given_work():
            manifest = await self._manifest(lease)
            if manifest is not None and manifest.result.owner == "job":
                return manifest.result
        return None

    async def finished_if_quick(self) -> Result | None:
        """`finished`, for while a pod bills. A bucket that is out or hangs counts as having no manifest."""
        with contextlib.suppress(NetworkError, TimeoutError):
            lease = self._ledger.current()
            seconds = _BUCKET_SECONDS if lease is None else patience(lease, self._now(), _BUCKET_SECONDS)
            async with asyncio.timeout(seconds):
                return await self.finished()
        return None

    def heard_verdict(self) -> Result | None:
        """How the work ended, if a pod has said that it did so for a reason of its own."""
        for lease in self._given_work():
            activity = EventIngest(self._db, self._ledger, lease).activity
            for result in (activity.result, activity.ending):
                if result is not None and result.owner == "job":
                    return result
        return None

    async def are_only_on_pod(self) -> bool:
        """Whether the work has ended for good, and its files are not known to be stored."""
        if self._definition.params.is_endpoint or self.heard_verdict() is None:
            return False
        return await self.finished_if_quick() is None

    async def verdict(self) -> Result | None:
        """The result of work that must never run again, whether or not its files have come home."""
        if (heard := self.heard_verdict()) is not None:
            return heard
        listing = await self._last_listing()
        return listing[1].result if listing and listing[1].result.owner == "job" else None

    async def last_snapshot(self) -> SavedSnapshot | None:
        """The last whole snapshot, on whichever pod or earlier job it was taken."""
        for lease in self._given_work():
            manifest = self._manifests.get(lease.id)
            if manifest is not None and manifest.files is not None:
                return SavedSnapshot(self.prefix(lease), manifest.files)
            if (saved := await self._files.saved_snapshot(self.prefix(lease))) is not None:
                return saved
        return await self._files.saved_snapshot(self._definition.resume) if self._definition.resume else None

    async def keep_past_lost_disk(self, session: PodSession) -> None:
        """Put the pod's last snapshot out of its reach, before it starts afresh under the same prefix."""
        if self._files.bucket is not None:
            saved = await self._files.saved_snapshot(self.prefix(session.lease))
            if saved is not None:
                await self._files.set_aside(saved, session.check_driver)

    async def save(self, session: PodSession, safe: int) -> int:
        """Copy the pod's latest snapshot to storage, and give its number. It counts only once it is whole."""
        files, prefix = self._files, self.prefix(session.lease)
        snapshot = await latest_snapshot(session, safe)
        if snapshot.number:
            wanted = await files.absent(prefix, snapshot.files, bucket_seconds=_LAST_TRY_SECONDS)
            await bring_home(session, files, prefix, wanted)
            await files.commit(prefix, snapshot, session.check_driver)
            await files.forward(prefix)
        return snapshot.number

    async def save_early(self, session: PodSession, ending: Result) -> None:
        """Bring home the files that a pod has listed so far, while it is still hashing the larger ones."""
        files, prefix = self._files, self.prefix(session.lease)
        snapshot = await latest_snapshot(session)
        session.check_driver()
        verdict = Manifest(ending, snapshot.files, self._now(), missing=snapshot.missing)
        await files.write_manifest(prefix, verdict, early=True)
        wanted = await files.absent(prefix, snapshot.files, bucket_seconds=_QUICK_SECONDS)
        await bring_home(session, files, prefix, wanted)

    async def collect(self, session: PodSession) -> Result:
        lease = session.lease
        ingest = EventIngest(self._db, self._ledger, self._current(lease))
        on_worker, note = self._job.runner != "direct", self._ledger.note
        collector = Collector(session, ingest, self._files, self.prefix(lease), on_worker, self._now, note)
        manifest = self._manifests[lease.id] = await collector.collect()
        return manifest.result

    async def latest_billed_time(self, lease: Lease) -> float | None:
        """The latest that a pod can have lived, if it turns out to have ended itself."""
        heard_at, at = lease.heard_at or lease.asked_at, lease.deadline
        if (
            self._now() - heard_at > LINGER_SECONDS
            and (manifest := await self.manifest_if_quick(lease)) is not None
        ):
            stays = self._definition.params.hold if self._files.bucket is None else LINGER_SECONDS
            at = min(at, manifest.written_at + stays)
        at = max(at, heard_at)
        return at if at < self._now() else None

    async def manifest_if_quick(self, lease: Lease) -> Manifest | None:
        """The lease's manifest if it is at hand: no deletion waits long for a bucket."""
        with contextlib.suppress(NetworkError, TimeoutError):
            async with asyncio.timeout(patience(lease, self._now(), _QUICK_SECONDS)):
                return await self._manifest(lease) if self._may_have_worked(lease) else None
        return None

    async def list_if_held_up(self) -> None:
        """Wait out a usual release, and then list the stored outputs, so that no user waits for a provider."""
        await asyncio.sleep(_USUAL_RELEASE_SECONDS)
        with contextlib.suppress(
            PodleaseError
        ):  # `close` lists them in any case, and the release must go on.
            for lease in self._given_work()[:1]:
                manifest = await self._manifest(lease)
                if manifest is not None and manifest.files is not None:
                    stored = Delivery.of_snapshot(SavedSnapshot(self.prefix(lease), manifest.files))
                    self._db.jobs.list_early(
                        self._job.id, self._ledger.fence, stored.artifacts, self.prefix(lease)
                    )

    async def close(self, result: Result) -> None:
        """End the job with what has come home. The work's own verdict outranks `result`."""
        job = self._db.jobs.get(self._job.id)
        if job.ended and job.epoch == self._ledger.fence:  # the answer to the last try was lost
            return
        saved = await self.last_snapshot()
        await self._finish_logs()
        result, delivery, saved = await self._settle(result, saved)
        if result.message == LEASE_EXPIRED:
            rest = _NOTHING_KEPT if saved is None else _SNAPSHOT_KEPT.format(job_id=job.id)
            result = replace(result, message=f"{LEASE_EXPIRED} {rest} {_COST_IS_A_BOUND}")
        if delivery.prefix is not None:
            await self._forward(delivery.prefix)
        # Results that came home without a whole snapshot still get their table.
        remains = saved or (SavedSnapshot(delivery.prefix, []) if delivery.prefix else None)
        built = await rebuild_at_close(self._context, job, result, remains, delivery.artifacts)
        artifacts = with_built(delivery.artifacts, built or [])
        config = self._definition.params.engine_config
        result = await judge_failed_rows(self._files, config, result, delivery.prefix, artifacts)
        result = delivery.make_good(built or [], result)
        missing = [*delivery.missing, *(owed_table(self._definition.params.engine) if built is None else [])]
        self._db.jobs.end(job.id, self._ledger.fence, result, artifacts, delivery.prefix, missing)
        if built is None:  # `fetch` needs the inputs for another try.
            return
        # A pod that may still be alive may still be uploading.
        with contextlib.suppress(NetworkError, TimeoutError):
            if not self._ledger.unverified and all(lease.state == "closed" for lease in self._given_work()):
                kept = [*delivery.outputs, *built, *(saved.files if saved else ())]
                async with asyncio.timeout(_LAST_TRY_SECONDS):
                    await self._files.tidy(
                        self._job.key, SavedSnapshot(delivery.prefix, kept) if delivery.prefix else None
                    )

    async def _settle(
        self, cause: Result, saved: SavedSnapshot | None
    ) -> tuple[Result, Delivery, SavedSnapshot | None]:
        """The job's result, what it delivers, and the snapshot that it can be resumed from."""
        listing, heard = await self._last_listing(), self.heard_verdict()
        if listing is not None and listing[1].result.owner == "job":
            result = listing[1].result
        else:
            # An endpoint has no outputs, so nothing is lost with a pod that goes before it is collected.
            is_endpoint = self._definition.params.is_endpoint
            result = heard or cause
            if heard is not None and not is_endpoint:
                result = unlisted(heard)
        if listing is None or listing[1].files is None:
            return result, Delivery.of_snapshot(saved), saved
        prefix, manifest = listing
        if saved is not None and saved.prefix != prefix:
            saved = await self._files.adopt(saved, prefix)
        delivery = await deliver(self._files, prefix, manifest, saved, cause)
        if result.reason is None:
            damaged: set[str] = set()
            await self._files.find_damaged(prefix, delivery.outputs, damaged)
            delivery.drop_damaged(damaged)
        if saved is None or saved.files != manifest.files:
            start = "the last whole snapshot" if saved else "the beginning"
            self._ledger.note(
                f"The pod's last snapshot is not whole here, so `--resume` starts from {start}."
            )
        return delivery.judge(result), delivery, saved

    async def _last_listing(self) -> tuple[str, Manifest] | None:
        """The manifest that the job ends with, and its prefix, even if some of its files are not stored."""
        leases, newest = self._given_work(), None
        for lease in leases:
            manifest = await self._manifest(lease) or _checked(await self._files.listing(self.prefix(lease)))
            if manifest is not None and manifest.result.owner == "job":
                return self.prefix(lease), manifest
            if manifest is not None and lease is leases[0]:
                # It stands only if the pod has not restarted and worked on since.
                stands = EventIngest(self._db, self._ledger, lease).activity.result is not None
                newest = (self.prefix(lease), manifest) if stands else None
        return newest

    async def _finish_logs(self) -> None:
        """Store the events that pods left in the bucket, and say so where a log lacks its end."""
        for lease in self._given_work():
            ingest = EventIngest(self._db, self._ledger, lease)
            is_cut = lease.log_cursor is not None
            if ingest.activity.result is None or is_cut:
                try:
                    async with asyncio.timeout(_UPLOADED_LOG_SECONDS):
                        with contextlib.suppress(NetworkError):
                            await ingest.take_uploaded(self._files, self.prefix(lease))
                    is_cut = ingest.lease.log_cursor is not None
                except TimeoutError:
                    is_cut = True
            if is_cut:
                self._ledger.note(f"The log of {lease.describe()} is cut: its end could not be carried.")

    async def _forward(self, prefix: str) -> None:
        """Move what this machine still holds to the bucket, unless that is out."""
        if self._files.bucket is None or not await self._files.folder.sizes(f"{prefix}blobs/"):
            return
        try:
            async with asyncio.timeout(_BUCKET_SECONDS):
                await self._files.bucket.read(f"{prefix}manifest.json")
            await self._files.forward(prefix)
        except (NetworkError, TimeoutError):
            self._ledger.note(f"The bucket is still out, so the results stay in {self._files.folder.root}.")

    async def _manifest(self, lease: Lease) -> Manifest | None:
        if lease.id not in self._manifests:
            manifest = _checked(await self._files.manifest(self.prefix(lease)))
            if manifest is not None:
                self._manifests[lease.id] = manifest
        return self._manifests.get(lease.id)

    def _given_work(self) -> list[Lease]:
        """The leases whose pods were given work, or may have been, newest first."""
        return [
            each for each in reversed(self._db.leases.of_job(self._job.id)) if self._may_have_worked(each)
        ]

    def _may_have_worked(self, lease: Lease) -> bool:
        return lease.work_sent or lease.id in self._inherited

    def _current(self, lease: Lease) -> Lease:
        return next(each for each in self._db.leases.of_job(self._job.id) if each.id == lease.id)


def _checked(manifest: Manifest | None) -> Manifest | None:
    if manifest is None or (result := checked_result(manifest.result)) is None:
        return None
    return replace(manifest, result=result)
