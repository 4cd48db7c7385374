"""Follows a pod until its work has ended: stores its events, saves its snapshots, and runs the watchdogs."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from podlease.concurrency import first_of
from podlease.errors import HostError, JobError, NetworkError
from podlease.jobs.resolved import WatchdogLimits
from podlease.jobs.views import Status
from podlease.lifecycle.monitor import watchdogs
from podlease.lifecycle.monitor.event_ingest import EventIngest
from podlease.lifecycle.monitor.log_backlog import next_page
from podlease.lifecycle.monitor.slow_download import DownloadTerms, slow_download
from podlease.lifecycle.pod_link.session import PodSession
from podlease.lifecycle.results import Results
from podlease.shared.reasons import Reason
from podlease.world import monotonic

_STOP_SECONDS = 60
_SAVE_RETRY_SECONDS = 15
# The link is measured for the pod's sake once it holds this much that has no copy elsewhere.
_WORTH_MEASURING_BYTES = 2**20
_MOST_SAMPLES = 5


@dataclass
class Watch:
    """Follows one pod. Its snapshots are carried beside its events, so that neither waits for the other."""

    session: PodSession
    ingest: EventIngest
    results: Results
    limits: WatchdogLimits
    run_seconds: float  # what the timeout leaves for this pod
    swap_if_slow: bool
    note: Callable[[str], None]
    set_status: Callable[[Status], None]
    has_bucket: bool
    download_terms: DownloadTerms | None = None  # None where another pod would share this one's link

    def __post_init__(self) -> None:
        self._safe = self._unsafe_bytes = self._samples = 0
        self._warned_slow = self._running = self._carrying = False
        self._polled, self._listed_early = asyncio.Event(), asyncio.Event()

    async def until_finished(self, *, stopping: bool = False) -> None:
        await first_of(self._follow(stopping=stopping), self._keep_saving())

    async def _follow(self, *, stopping: bool) -> None:
        session, ingest, activity = self.session, self.ingest, self.ingest.activity
        wait = min(session.heartbeat_seconds, max(0.2, min(self.limits.stuck, self.limits.boot) / 4))
        began = None
        while activity.result is None:
            asked = monotonic()
            page = await next_page(
                session, ingest, wait=wait if began else 0, safe=self._safe, speed=self._speed_home()
            )
            ingest.take(page)
            if began is None:  # until now the pod may have been waiting for its files
                began = activity.last_at = page.now
            elif not page.events:  # a pod that does not hold the poll open must not make this loop spin
                await asyncio.sleep(asked + min(wait, 1) - monotonic())
            if "run" in activity.phases and not self._running and not stopping:
                self._running = True
                self.set_status("running")
            if activity.result is not None:
                break
            session.check_deadline()
            if page.more:
                continue
            if stopping and "collect" not in activity.phases:
                if page.now - began > _STOP_SECONDS:
                    raise HostError(Reason.BAD_HOST, "The pod did not stop its work when asked.")
                continue
            self._judge(page.now)
            self._unsafe_bytes = page.unsafe_bytes
            self._polled.set()
            if activity.listed_early:
                self._listed_early.set()
            if self._carrying and page.log_bytes_left:  # The log gets a fifth of the link's time.
                await asyncio.sleep(min(4 * (monotonic() - asked), wait))

    def _speed_home(self) -> int:
        """The bytes a second at which the pod's files leave it by this link. 0 if unknown, or if they don't."""
        activity = self.ingest.activity
        if self.has_bucket and (activity.snapshot_stored or not activity.snapshot):
            return 0
        return int(self.session.down.bytes_per_second or 0)

    def _judge(self, now: float) -> None:
        activity = self.ingest.activity
        verdict = watchdogs.judge(
            activity, now, self.limits, run_left=self.run_seconds - self.ingest.lease.run_seconds
        )
        if verdict is None and not self._warned_slow:
            verdict = watchdogs.slow_pod(activity, now, self.limits)
            if verdict is None and self.download_terms is not None:
                verdict = slow_download(activity, self.download_terms)
            if verdict is not None and not self.swap_if_slow:
                self.note(f"{verdict.message} Carrying on with it all the same.")
                verdict, self._warned_slow = None, True
        if verdict is not None:
            raise (JobError if verdict.owner == "job" else HostError)(
                str(verdict.reason), str(verdict.message)
            )

    async def _keep_saving(self) -> None:
        activity = self.ingest.activity
        await first_of(self._save_snapshots(), self._until_listed_early())
        if activity.ending is not None and activity.result is None:
            with contextlib.suppress(NetworkError):  # Collecting tries again.
                await self.results.save_early(self.session, activity.ending)
        await asyncio.Event().wait()

    async def _until_listed_early(self) -> None:
        await self._listed_early.wait()

    async def _save_snapshots(self) -> NoReturn:
        activity, told = self.ingest.activity, False
        while True:
            await self._polled.wait()
            self._polled.clear()
            if "collect" in activity.phases or activity.result is not None:
                continue
            if activity.snapshot <= self._safe or activity.snapshot_stored:
                await self._measure_link()
                continue
            self._carrying = True
            try:
                self._safe = await self.results.save(self.session, self._safe)
                self._carrying = False
            except NetworkError as error:  # the job goes on, and the pod still has its files
                if not told:
                    self.note(f"A snapshot could not be stored, and will be tried again: {error}")
                self._carrying, told = False, True
                await asyncio.sleep(_SAVE_RETRY_SECONDS)

    async def _measure_link(self) -> None:
        """Time the link with filler, for a pod whose large files are in no snapshot, as they are still open."""
        down = self.session.down
        if self.has_bucket or self._unsafe_bytes < _WORTH_MEASURING_BYTES:
            return
        while down.bytes_per_second is None and self._samples < _MOST_SAMPLES:
            self._samples += 1
            with contextlib.suppress(NetworkError):
                await down.timed(down.piece_bytes, self.session.agent.filler(down.piece_bytes))
