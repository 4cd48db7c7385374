"""The steps of a group's story that are the same on every runner. All that they know comes from the database."""

import asyncio
import contextlib
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from podlease.context import Context
from podlease.db.groups import Groups, Member
from podlease.db.records import JobRecord, NewEvent
from podlease.errors import NetworkError, PodleaseError, SupersededError
from podlease.jobs.views import Artifact
from podlease.lifecycle.delivery import outputs_among
from podlease.lifecycle.groups import turns
from podlease.lifecycle.groups.carrying_on import carry_on
from podlease.lifecycle.groups.group import Group
from podlease.lifecycle.groups.kind import Merged
from podlease.lifecycle.groups.kinds import KINDS
from podlease.lifecycle.groups.relay import group_status, relay_events
from podlease.lifecycle.sql_ledger import SqlLedger
from podlease.lifecycle.story import CANCELLED
from podlease.shared.messages import OUTPUT, FileEntry, Result
from podlease.shared.reasons import Reason
from podlease.storage.export import digest_of
from podlease.storage.folder import disk_errors
from podlease.storage.job_files import SavedSnapshot, blob_key

# Money also comes back with no change in any member, when a late pod is confirmed gone.
_POLLS_A_REVIEW = 30
_TIDY_SECONDS = 20


class ParentSteps:
    """Watches a group's members, gives them their turns, and ends their parent.

    A `NetworkError` from a step means that the database or the storage is out, so the step should be run again.
    """

    def __init__(self, context: Context, parent_id: int, ledger: SqlLedger) -> None:
        self._context, self._db, self._ledger = context, context.db, ledger
        self.group = Group(context, parent_id, ledger)
        self._kind = KINDS[self.group.terms.kind]
        self._reviewed_at, self._polls = -1, 0
        self._shown: tuple[object, ...] = ()
        self._is_stopped = False

    async def next_members(
        self, after_turn: int, poll_seconds: float, at_poll: Callable[[], None] = lambda: None
    ) -> list[Member]:
        """Wait for members whose turn comes after that one, in their order. Gives none once all have ended."""
        while True:
            await self._poll()
            at_work = [member for member in self.group.members if member.is_at_work]
            due = [member for member in at_work if (member.turn or 0) > after_turn]
            if due or all(member.ended for member in self.group.members):
                return sorted(due, key=lambda member: member.turn or 0)
            at_poll()
            await asyncio.sleep(poll_seconds)

    def stop(self, cause: Result) -> None:
        """Decide that the group ends for this cause, unless it has another already, and end its members."""
        job = self._job()
        if job.result is None:
            self._db.jobs.decide(job.id, self._ledger.fence, cause)
            if cause.reason != Reason.CANCELLED:
                self._ledger.note(f"Stopping all members. {cause.message}")
        if job.cancel_asked_at is not None and not job.cancel_heard:
            self._db.jobs.mark_cancel_heard(job.id, self._ledger.fence)
        if not self._is_stopped:
            self.group.dismiss_all(job.result or cause)
            self._is_stopped = True

    async def close(self) -> None:
        group, job = self.group, self._db.jobs.get(self.group.id)
        if job.ended and job.epoch == self._ledger.fence:  # the answer to the last try was lost
            return
        group.refresh()
        assert all(member.ended for member in group.members)
        self._db.jobs.set_status(job.id, self._ledger.fence, "collecting")
        while not relay_events(group):
            await asyncio.sleep(0)
        prefix = group.merged_prefix
        try:
            merged, own = await self._merge(prefix)
            result = job.result or merged.result or self._kind.result(group)
        except (NetworkError, SupersededError):
            raise
        except PodleaseError as error:
            merged, own = Merged(), []
            message = f"The members' outputs could not be merged: {error} Each member keeps its own."
            result = Result(Reason.STORAGE_DAMAGED, message)
        own += merged.stored
        artifacts = [
            Artifact(path=file.path.partition("/")[2], size=file.size, sha256=file.sha256)
            for file in outputs_among(own)
        ]
        self._db.jobs.end(
            job.id, self._ledger.fence, result, artifacts + merged.borrowed, prefix, merged.missing
        )
        if merged.is_owed:
            return
        with contextlib.suppress(NetworkError, TimeoutError):
            async with asyncio.timeout(_TIDY_SECONDS):
                await self._context.files.tidy(job.key, SavedSnapshot(prefix, own))

    async def _poll(self) -> None:
        group, job = self.group, self._job()
        group.refresh()
        # This reads members again, so it comes first: an end that it found later would close the group unanswered.
        relay_events(group)
        fault = next((each for each in group.members if each.reason and self._kind.stops_group(each)), None)
        if job.result is not None or job.cancel_asked_at is not None:
            self.stop(job.result or CANCELLED)
        elif fault is not None and fault.result is not None:
            message = f"Member {fault.number} (job {fault.id}): {fault.result.message or fault.reason}"
            self.stop(replace(fault.result, message=message, owner="job"))
        else:
            await self._kind.attend(group)
            self._polls += 1
            if self._reviewed_at != group.changes or self._polls % _POLLS_A_REVIEW == 0:
                changes = group.changes
                await self._give_turns()
                self._reviewed_at = changes
        self._show()

    async def _give_turns(self) -> None:
        group = self.group
        for member, payer in list(turns.doomed(group.members)):
            message = (
                f"It was not started, as member {payer.number} (job {payer.id}) failed in the same start-up."
            )
            group.dismiss(member, Result(payer.reason, message))
        pods = self._kind.most_at_once(group)
        if sum(member.is_at_work for member in group.members) >= pods:
            return
        free_usd = self._db.leases.free_budget(group.id, self._db.now())
        for member in turns.unaffordable(group.members, free_usd):
            group.dismiss(member, Result(Reason.BUDGET, "The group's budget ran out before its turn came."))
        if not any(member.is_waiting for member in group.members):
            await carry_on(group, turns.unpromised(group.members, free_usd), self._kind)
        if chosen := turns.next_turns(group.members, pods, free_usd):
            Groups(self._db).give_turns(group.id, self._ledger.fence, chosen)
            group.refresh([member.id for member in chosen])

    def _show(self) -> None:
        """Give the parent the status and the progress of its members together."""
        status, (done, total) = group_status(self.group), self._kind.progress(self.group)
        if (status, done, total) != self._shown:
            if status is not None:
                self._db.jobs.set_status(self.group.id, self._ledger.fence, status)
            if (done, total) != self._shown[1:]:
                event = NewEvent("progress", {"done": done, "total": total}, self._db.now())
                Groups(self._db).relay(self.group.id, self._ledger.fence, [event], {})
            self._shown = (status, done, total)

    async def _merge(self, prefix: str) -> tuple[Merged, list[FileEntry]]:
        """Have the kind write the parent's own outputs, and store them."""
        files = self._context.files
        with (
            disk_errors(),
            tempfile.TemporaryDirectory(dir=files.spool(prefix), ignore_cleanup_errors=True) as name,
        ):
            merged = await self._kind.merge(self.group, Path(name))
            written = {}
            for path in filter(Path.is_file, sorted(Path(name).rglob("*"))):
                inside = f"{OUTPUT}/{path.relative_to(name).as_posix()}"
                written[FileEntry(inside, path.stat().st_size, await digest_of(path))] = path
            await files.folder.take({blob_key(prefix, file.sha256): path for file, path in written.items()})
        try:
            await files.forward(prefix)
        except NetworkError:
            if self._job().runner != "direct":  # the server may not share this worker's disk
                raise
        return merged, list(written)

    def _job(self) -> JobRecord:
        job = self._db.jobs.get(self.group.id)
        if job.epoch != self._ledger.fence or job.ended:
            raise SupersededError(f"Another controller has taken job {job.id}.")
        return job
