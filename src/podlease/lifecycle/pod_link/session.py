"""The driver's session with one pod. It waits out the network, and finds out when the pod is gone."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

from podlease.concurrency import first_of
from podlease.errors import HostError, JobError, NetworkError, PodRestartedError, SupersededError
from podlease.jobs.resolved import SimParams
from podlease.jobs.tiers import MAX_CONSECUTIVE_POLL_FAILURES
from podlease.leasing.agent_client import CALL_SECONDS, AgentClient
from podlease.leasing.deadlines import may_have_ended_itself, patience
from podlease.leasing.lease import Lease
from podlease.leasing.release import NO_ANSWER, absence_proves, pods_of
from podlease.lifecycle.monitor import watchdogs
from podlease.lifecycle.pod_link.pace import Pace
from podlease.lifecycle.sql_ledger import SqlLedger
from podlease.providers import GPUProvider
from podlease.shared.backoff import pauses
from podlease.shared.reasons import Reason
from podlease.world import monotonic

T = TypeVar("T")

_LISTING_SECONDS = 30

LEASE_EXPIRED = "The pod ended itself before its results were collected."


class PodSession:
    """Calls a pod's agent for the driver, and keeps trying for as long as the pod may only be cut off."""

    def __init__(self, provider: GPUProvider, ledger: SqlLedger, lease: Lease, params: SimParams) -> None:
        self._provider, self._ledger, self._params = provider, ledger, params
        self.lease = lease
        self.agent = AgentClient(provider.channel, self.lease, ledger.epoch)
        self.heartbeat_seconds = min(10, params.watchdogs.lease / 4, max(params.hold / 4, 0.25))
        # A shorter limit on silence, for a pod that is being given up anyway.
        self.patience: float | None = None
        # A pod that has the only copy of finished work is waited for through its whole `hold`.
        self.has_only_copy: Callable[[], Awaitable[bool]] | None = None
        self.up, self.down = Pace(), Pace()
        self._heard_at: float | None = None

    @property
    def seconds_left(self) -> float:
        """The time until the pod's deadline."""
        return self.lease.deadline - self._provider.world.now()

    async def call(self, request: Callable[[], Awaitable[T]]) -> T:
        """Make a request until it is answered. Raises once the pod is gone, unreachable or out of time."""
        limits, now = self._params.watchdogs, self._provider.world.now
        gap = limits.unreachable / MAX_CONSECUTIVE_POLL_FAILURES
        silence, waits, backoff = 0.0, 0, pauses(0.1, gap)
        give_up_at = self._unchecked_lease_end()
        while True:
            began = monotonic()
            try:
                # No call may run past the deadline, which is where the budget ends.
                async with asyncio.timeout(max(min(self.lease.deadline, give_up_at) - now(), 1)):
                    answer = await request()
                self._heard_at = now()
                return answer
            except (NetworkError, TimeoutError) as error:
                problem = str(error) or "the pod did not answer"
            except SupersededError:  # to walk away on the pod's word alone would leave it billing
                self._ledger.check_driver()
                problem = "the pod says that it has another driver"
            await self.ask_provider()
            self.check_deadline()
            if now() >= give_up_at or (self.patience is not None and silence >= self.patience):
                raise HostError(Reason.POD_UNREACHABLE, f"The pod could not be reached: {problem}.")
            verdict = watchdogs.unreachable(silence, limits)
            if verdict is not None and not await self._is_holding_results(silence):
                raise HostError(Reason.POD_UNREACHABLE, f"{verdict.message} Last, {problem}.")
            if silence // limits.unreachable > waits:
                waits += 1
                self._ledger.note(f"The pod has not answered for {silence:.0f} s, but still exists. Waiting.")
            pause = next(backoff)
            await asyncio.sleep(max(0, min(pause, self.seconds_left, give_up_at - now())))
            # Time that this process spent suspended proves nothing about the pod.
            silence += min(monotonic() - began, pause + 2 * CALL_SECONDS)

    async def attend(self, work: Coroutine[Any, Any, T]) -> T:
        """Keep the lease alive during work that may not talk to the pod for a while."""
        return await first_of(work, self._heartbeats())

    async def prepare(self, work: Coroutine[Any, Any, T]) -> T:
        """`attend`, for work that is of no use after the deadline. A bucket that hangs can't hold the pod past it."""
        return await first_of(work, self._heartbeats(), self._until_deadline())

    def check_driver(self) -> None:
        self._ledger.check_driver()

    def check_deadline(self) -> None:
        if self._provider.world.now() >= self.lease.deadline:
            limit = self.lease.deadline_limit
            raise JobError(limit, f"The job's {limit} ran out before its pod had finished.")

    async def ask_provider(self) -> None:
        """Raise if the provider says that the pod is gone. No answer proves nothing."""
        now, was_listed = self._provider.world.now(), self.lease.listed
        try:
            async with asyncio.timeout(patience(self.lease, now, _LISTING_SECONDS)):
                pods = pods_of(await self._provider.listing_of(self.lease).fresh(), self.lease, self._ledger)
        except (*NO_ANSWER, TimeoutError):
            return
        if pods and pods[0].status not in ("stopped", "error"):
            return
        if not pods and not was_listed and not absence_proves(self._provider, self.lease, now):
            return
        if pods and self.lease.is_outbid(pods[0]) and now < self.lease.deadline:
            raise HostError(Reason.OUTBID, f"Pod {self.lease.pod_id} was outbid.")
        as_heard = replace(self.lease, heard_at=self._heard_at or self.lease.heard_at)
        if may_have_ended_itself(self._params, as_heard, now, in_touch=self._heard_at is not None):
            if self._heard_at is not None and now - self._heard_at < 30:
                self.check_deadline()
            raise JobError(Reason.LEASE_EXPIRED, LEASE_EXPIRED)
        raise HostError(Reason.POD_LOST, f"Pod {self.lease.pod_id} is {pods[0].status if pods else 'gone'}.")

    def _unchecked_lease_end(self) -> float:
        """When to give up on a silent pod that has not passed its check, and so may be unable to delete itself."""
        if self.lease.checked:
            return math.inf
        heard_at = self._heard_at or self.lease.ready_at or self.lease.asked_at
        return max(heard_at + self._params.watchdogs.lease, self._provider.world.now() + CALL_SECONDS)

    async def _is_holding_results(self, silence: float) -> bool:
        return silence < self._params.hold and self.has_only_copy is not None and await self.has_only_copy()

    async def _until_deadline(self) -> NoReturn:
        while True:
            await asyncio.sleep(max(self.seconds_left, 1))
            self.check_deadline()

    async def _heartbeats(self) -> NoReturn:
        while True:
            await asyncio.sleep(self.heartbeat_seconds)
            with contextlib.suppress(NetworkError, HostError, PodRestartedError, SupersededError):
                await self.agent.health()
