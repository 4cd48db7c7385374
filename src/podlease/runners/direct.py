"""The direct runner: it runs a job's story in this process."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import NoReturn, TypeVar

from podlease.concurrency import first_of, in_background
from podlease.context import Context
from podlease.db.connections import DatabaseError
from podlease.db.standby import StandbyDatabase
from podlease.errors import JobError, NetworkError, SupersededError
from podlease.lifecycle.driver import GOING_WELL_SECONDS, HEARTBEAT_SECONDS, Driver, Step
from podlease.lifecycle.monitor import watchdogs
from podlease.lifecycle.pod_link.driver_check import may_release
from podlease.lifecycle.steps import JobSteps
from podlease.lifecycle.story import run_job
from podlease.shared.backoff import pauses
from podlease.shared.messages import Result
from podlease.shared.reasons import Reason
from podlease.world import monotonic

T = TypeVar("T")

# A person is waiting for this process, so unlike a worker it does not try for ever to end the job.
_ENDING_PATIENCE_SECONDS = 120
_SLOW_CLOSE_SECONDS = 10
_TAKE_PATIENCE_SECONDS = 60
_QUIET_SECONDS = 0.75
# A database that has failed for this long is not waited for: its standby takes its place.
STAND_IN_SECONDS = 3
_HAND_BACK_SECONDS = 45

log = logging.getLogger(__name__)


class DetachedError(SupersededError):
    """The pod holds all that it needs, and this controller leaves it to work alone."""


class PatientSteps:
    """A job's steps, each run again for as long as the storage is out, and run on the standby if the database is."""

    def __init__(self, context: Context, db: StandbyDatabase, steps: JobSteps, hold: float) -> None:
        self._context, self._db, self._steps = context, db, steps
        self._hold = hold

    async def decided_result(self) -> Result | None:
        return await self._or_fail_job(Step.PLAN, self._steps.decided_result)

    async def acquire(self) -> None:
        async def acquire_on_record() -> None:
            self._db.hand_back()  # A lease that is only in memory would not find its pod after a crash.
            await self._steps.acquire()

        await self._or_fail_job(Step.ACQUIRE, acquire_on_record)

    async def check_host(self) -> None:
        await self._or_fail_job(Step.CHECK_HOST, self._steps.check_host)

    async def start(self) -> None:
        await self._or_fail_job(Step.START, self._steps.start)

    async def watch(self) -> None:
        await self._or_fail_job(Step.WATCH, self._steps.watch)

    async def collect(self) -> Result:
        # The pod may have the only copy, so a full disk is waited for as long as a person who is away would be.
        return await self._or_fail_job(Step.COLLECT, self._steps.collect, at_least=self._hold)

    async def salvage(self, result: Result) -> Result:
        try:
            return await self._retry(lambda: self._steps.salvage(result), Step.SALVAGE.patience_seconds)
        except NetworkError:
            return result

    async def may_swap(self, fault: Result) -> bool:
        return await self._or_fail_job(Step.MAY_SWAP, lambda: self._steps.may_swap(fault))

    async def release(self, result: Result, *, final: bool) -> bool:
        if final:
            return await self._retry(lambda: self._release(result, final=True), _ENDING_PATIENCE_SECONDS)
        # The release in a swap is no part of the job's ending: to give up early there would lose the job.
        return await self._or_fail_job(Step.RELEASE, lambda: self._release(result, final=False))

    async def close(self, result: Result) -> None:
        async def close_if_driver() -> None:
            ledger = self._steps.ledger
            ledger.unverified = self._db.standing_in and self._db.recorded_job() is None
            if self._db.standing_in:
                ledger.check_driver()
            await self._steps.close(result)

        began = monotonic()
        try:
            await self._retry(close_if_driver, _ENDING_PATIENCE_SECONDS)
        except NetworkError:
            await self._retry_releases()
            raise
        if monotonic() - began > _SLOW_CLOSE_SECONDS:
            await self._retry_releases()

    async def _retry_releases(self) -> None:
        """No reaper runs after this process, and a provider that failed the release may be back by now."""
        with contextlib.suppress(NetworkError):
            await self._steps.retry_releases()

    async def _release(self, result: Result, *, final: bool) -> bool:
        if self._db.standing_in:
            with contextlib.suppress(DatabaseError):
                self._db.hand_back()
        if self._db.standing_in and not await may_release(self._context, self._db, self._steps.ledger):
            return False
        return await self._steps.release(result, final=final)

    async def _or_fail_job(self, step: Step, run: Callable[[], Awaitable[T]], *, at_least: float = 0) -> T:
        try:
            return await self._retry(
                run, max(step.patience_seconds, at_least), stand_in=step is not Step.ACQUIRE
            )
        except NetworkError as error:
            raise JobError(Reason.STORAGE_UNREACHABLE, str(error)) from error

    async def _retry(self, run: Callable[[], Awaitable[T]], patience: float, *, stand_in: bool = True) -> T:
        waited, told, backoff = 0.0, False, pauses(0.25, 10)
        while True:
            began = monotonic()
            try:
                with contextlib.suppress(DatabaseError):
                    self._db.remember()
                return await run()
            except NetworkError as error:
                if monotonic() - began > GOING_WELL_SECONDS:
                    waited, told, backoff = 0.0, False, pauses(0.25, 10)
                if waited >= patience:
                    raise
                if waited >= _QUIET_SECONDS and not told:
                    told = True
                    self._steps.ledger.note(f"Waiting to try again: {error}")
                lasts = isinstance(error, DatabaseError) and waited >= STAND_IN_SECONDS
                if stand_in and lasts and not self._db.standing_in:
                    ledger = self._steps.ledger
                    self._db.stand_in(ledger.opened, list(ledger.given_work.values()))
                    log.warning(
                        "Carrying on without the database. The results are still saved and the pod released, "
                        "but no other pod is rented until it is back."
                    )
                    continue
            await asyncio.sleep(pause := next(backoff))
            waited += pause


class DetachingSteps(PatientSteps):
    """The steps of a job that is left alone once its pod has the work."""

    async def watch(self) -> None:
        await first_of(self._leave(), super().watch())

    async def _leave(self) -> None:
        await self._steps.until_self_sufficient()
        raise DetachedError


def standby_for(context: Context, job_id: int) -> StandbyDatabase:
    return StandbyDatabase(context.db, job_id, watchdogs.KINDS)


async def drive(
    context: Context,
    job_id: int,
    secrets: Mapping[str, str],
    *,
    detach: bool = False,
    name: str | None = None,
    poll_seconds: float = 0.25,
    db: StandbyDatabase | None = None,
    must_leave: Callable[[], bool] = lambda: False,
) -> None:
    """Take the job and run it to its end. Raises `SupersededError` if another controller takes it over.

    Cancelling this cancels the job: what exists is collected, and the pod is released. A second cancel
    skips the collecting. A caller that gives `db` can read the job there even if the database has failed.
    """
    db = db or standby_for(context, job_id)
    context = replace(context, db=db)
    driver = await _take(context, db, job_id, secrets, name)
    hold = db.jobs.definition(job_id).params.hold
    steps = (DetachingSteps if detach else PatientSteps)(context, db, driver.steps, hold)
    try:
        async with in_background(_keep_in_step(db)):
            await driver.supervise(run_job(steps), poll_seconds=poll_seconds, must_leave=must_leave)
    except DetachedError:
        driver.leave()
    except SupersededError:
        db.drop_copy()
        raise
    except JobError as error:
        if error.reason != Reason.CANCELLED:  # the story has ended a job that somebody else cancelled
            raise
    finally:
        await _hand_back_at_last(db, job_id)


async def _keep_in_step(db: StandbyDatabase) -> NoReturn:
    """Keep the standby up to date or, while it stands in, look whether the database is back."""
    while True:
        await asyncio.sleep(HEARTBEAT_SECONDS)
        with contextlib.suppress(DatabaseError, SupersededError):
            db.hand_back()
            db.remember()


async def _hand_back_at_last(db: StandbyDatabase, job_id: int) -> None:
    give_up = monotonic() + _HAND_BACK_SECONDS
    while db.standing_in:
        try:
            db.hand_back()
        except SupersededError:
            db.drop_copy()
        except DatabaseError as error:
            if monotonic() >= give_up:
                log.warning(
                    "Job %s's end is not recorded. Once the database works, `podlease reap` records it. %s",
                    job_id,
                    error,
                )
                return
            await asyncio.sleep(1)


async def _take(
    context: Context, db: StandbyDatabase, job_id: int, secrets: Mapping[str, str], name: str | None
) -> Driver:
    """A try that fails may have unseated the last driver all the same, so this does not give up soon."""
    give_up = monotonic() + _TAKE_PATIENCE_SECONDS
    while True:
        try:
            driver = await Driver.take(context, job_id, secrets, name=name)
            db.remember()
            return driver
        except NetworkError:
            if monotonic() >= give_up:
                raise
        await asyncio.sleep(1)
