"""The driver: the one controller that has a job at a time, and the rules by which it runs the job's steps.

The direct runner, each of Temporal's activities and the doctor's trial all drive a job through this module.
"""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable, Coroutine, Mapping
from enum import StrEnum
from typing import Any, Self, TypeVar

import psutil

from podlease.context import Context
from podlease.db.records import JobRecord
from podlease.errors import InputError, JobError, NetworkError, SupersededError
from podlease.lifecycle.steps import JobSteps
from podlease.lifecycle.story import CANCELLED
from podlease.shared.reasons import Reason
from podlease.world import monotonic

T = TypeVar("T")

# A driver says that it is there this often, and counts as gone after four silences.
HEARTBEAT_SECONDS = 15
# How long a step waits for the database or the storage to come back.
PATIENCE_SECONDS = 1800
_SALVAGE_PATIENCE_SECONDS = 60
# After this long without a failure things were going well, so the next outage is a new one.
GOING_WELL_SECONDS = 300


class Step(StrEnum):
    """The steps of a job's story. The values name Temporal's activities, so none may change."""

    PLAN = "plan"
    ACQUIRE = "acquire"
    CHECK_HOST = "check_host"
    START = "start"
    WATCH = "watch"
    COLLECT = "collect"
    SALVAGE = "salvage"
    MAY_SWAP = "may_swap"
    RELEASE = "terminate_pod"
    CLOSE = "close"

    @property
    def is_stoppable(self) -> bool:
        """Whether a request to cancel the job ends this step."""
        return self in (Step.ACQUIRE, Step.CHECK_HOST, Step.START, Step.WATCH)

    @property
    def is_ending(self) -> bool:
        return self in (Step.RELEASE, Step.CLOSE)

    @property
    def patience_seconds(self) -> float:
        return _SALVAGE_PATIENCE_SECONDS if self is Step.SALVAGE else PATIENCE_SECONDS


def this_driver() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


def is_driven(job: JobRecord, now: float) -> bool:
    """Whether the job has a driver that shows signs of life."""
    host, _, pid = (job.driver or "").rpartition(":")
    if host == socket.gethostname() and not psutil.pid_exists(int(pid)):
        return False
    if job.epoch and job.driver is None:  # its driver left on purpose
        return False
    return now - (job.driver_seen_at or job.created_at) < 4 * HEARTBEAT_SECONDS


def cancelled() -> JobError:
    return JobError(Reason.CANCELLED, str(CANCELLED.message))


async def check_account(context: Context, job: JobRecord) -> None:
    """Raise `InputError` if this controller's settings can't see the job's pods.

    With another account's key, a pod that still bills would look gone. A new key to the same account is fine.
    """
    providers, now = context.providers_of(job), context.db.now()
    for lease in context.db.leases.of_job(job.id):
        provider = providers[lease.provider]
        if lease.account != provider.account and lease.state != "closed" and now < lease.deadline:
            if not (await provider.listing_of(lease).fresh()).of_lease(lease.id):
                names = " or ".join(filter(None, (provider.variables.key, provider.variables.api_url)))
                raise InputError(
                    f"Job {job.id}'s pod was rented with another {names or 'account'} than this process has, "
                    "and is not among this account's pods. Use the settings that the job was started with; "
                    "a server and all of its workers need the same."
                )
            context.db.leases.move_to_account(lease.id, provider.account)


class Driver:
    """A controller's hold on a job, from taking it until the job ends or another controller takes it."""

    def __init__(self, context: Context, job_id: int, epoch: int, secrets: Mapping[str, str]) -> None:
        self._db, self._job_id, self._epoch = context.db, job_id, epoch
        self.steps = JobSteps(context, job_id, epoch, secrets)
        self._seen_at = monotonic()
        self._interrupt: asyncio.CancelledError | None = None
        self._cancelling = False

    @classmethod
    async def take(
        cls,
        context: Context,
        job_id: int,
        secrets: Mapping[str, str],
        *,
        name: str | None = None,
        attempt_started_at: float | None = None,
    ) -> Self:
        """Take the job from whoever has it. A controller whose settings don't fit the job leaves it be."""
        await check_account(context, context.db.jobs.get(job_id))
        epoch = context.db.jobs.take(job_id, name or this_driver(), attempt_started_at=attempt_started_at)
        return cls(context, job_id, epoch, secrets)

    @property
    def interrupted(self) -> bool:
        """Whether `supervise` has been cancelled."""
        return self._interrupt is not None

    async def supervise(
        self,
        work: Coroutine[Any, Any, T],
        *,
        poll_seconds: float = 0.25,
        stoppable: bool = True,
        must_leave: Callable[[], bool] = lambda: False,
    ) -> T:
        """Run `work` while keeping the job. The work never outlives this call. It is cancelled:

        - each time that this call is, which then passes the cancel on;
        - if it is `stoppable` and somebody asks to cancel the job, which then raises `cancelled()`;
        - if another controller takes the job, or `must_leave` says so at a poll. That raises
          `SupersededError`, and the pod is left as it is.
        """
        task, ledger = asyncio.ensure_future(work), self.steps.ledger
        while not task.done():
            try:
                await asyncio.wait([task], timeout=poll_seconds)
            except asyncio.CancelledError as error:
                self._interrupt, self._cancelling = error, True
                task.cancel()
            # The task has not run since it was cancelled, so it can still be kept from touching the pod.
            # An interrupt is looked into even if the work has just ended, or it would be recorded as a cancel.
            if (self.interrupted or not task.done()) and must_leave():
                self._walk_away(task)
            with contextlib.suppress(NetworkError, SupersededError):
                self._poll(task, stoppable=stoppable)
        failure = None if task.cancelled() else task.exception()
        if ledger.walking_away:
            raise SupersededError(f"Another controller has taken job {self._job_id}.")
        if failure is not None:
            raise failure
        if self._cancelling:
            raise self._interrupt or cancelled()
        return task.result()

    def leave(self) -> None:
        """Leave the job to its pod on purpose, until another controller takes it."""
        self._db.jobs.leave(self._job_id, self._epoch)

    def _poll(self, task: asyncio.Future[Any], *, stoppable: bool) -> None:
        if self.steps.ledger.walking_away:
            return
        job = self._db.jobs.get(self._job_id)
        asked_to_cancel = stoppable and job.cancel_asked_at is not None
        if job.epoch != self._epoch:
            self._walk_away(task)
        elif not job.cancel_heard and (self._cancelling or asked_to_cancel):
            if not self._cancelling:
                self._cancelling = task.cancel()
            self._db.jobs.mark_cancel_heard(self._job_id, self._epoch)
        elif monotonic() - self._seen_at >= HEARTBEAT_SECONDS:
            self._seen_at = monotonic()
            self._db.jobs.mark_driver_seen(self._job_id, self._epoch)

    def _walk_away(self, task: asyncio.Future[Any]) -> None:
        if not self.steps.ledger.walking_away:
            self.steps.ledger.walking_away = True
            task.cancel()
