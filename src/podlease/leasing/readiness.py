"""Waits for a new pod: hands boot the agent's code, and gives the agent the terms of its lease."""

import asyncio
import contextlib
from dataclasses import dataclass, field
from typing import NoReturn

from podlease.concurrency import first_of
from podlease.errors import HostError, JobError, NetworkError, PodRestartedError, SupersededError
from podlease.leasing import boot_payload
from podlease.leasing.agent_client import AgentClient
from podlease.leasing.deadlines import hold_to_budget, pull_ceiling
from podlease.leasing.instance import GPUProviderConfig, StartReport
from podlease.leasing.lease import Lease
from podlease.leasing.ledger import Ledger
from podlease.leasing.provider import Provider
from podlease.leasing.release import NO_ANSWER, absence_proves, pods_of
from podlease.market.offer import is_over
from podlease.shared.formatting import duration
from podlease.shared.messages import Health, LeaseTerms
from podlease.shared.reasons import Reason
from podlease.world import monotonic

_PLACE_TRIES = 8
_NAP_SECONDS = 5.0
# Each reading of the host's log is a call to the provider's API, whose rate is limited.
_LOG_POLL_SECONDS = 60.0
_PULL_SAMPLE_SECONDS = 15.0
# A container that has been started this often, and has never answered, is in a loop.
_STARTS_IN_A_LOOP = 3


async def is_in_countries(provider: Provider, lease: Lease, countries: tuple[str, ...]) -> bool:
    """Whether the lease's pod is known to be in one of the countries."""
    try:
        return await provider.in_countries(lease.data_center, countries)
    except NO_ANSWER:  # a place that can't be checked is not one to upload to
        return False


async def is_still_pulling(provider: Provider, pod_id: str, *, watched: bool) -> bool:
    """Whether the pod's image pull is advancing. A driver that has `watched` it is the judge of a pause."""
    first = await _start_report(provider, pod_id)
    if not first.pull_marks:
        return False
    if watched:
        return True
    await asyncio.sleep(_PULL_SAMPLE_SECONDS)
    return bool((await _start_report(provider, pod_id)).pull_marks - first.pull_marks)


async def _start_report(provider: Provider, pod_id: str) -> StartReport:
    with contextlib.suppress(*NO_ANSWER):
        return await provider.start_report(pod_id)
    return StartReport()


@dataclass
class StartingPod:
    """A pod that has been rented, and whose agent has not answered yet."""

    provider: Provider
    lease: Lease
    config: GPUProviderConfig
    ledger: Ledger
    # The seconds that the pod has left to show headway.
    _window: float = field(init=False, default=0.0)
    _has_answered: bool = field(init=False, default=False)
    _pull_marks: set[str] = field(init=False, default_factory=set)

    async def until_ready(self) -> None:
        """Raises `HostError` if the pod does not start, and `JobError` if its image or deadline is the cause."""
        self._window = self.config.boot_seconds
        await first_of(
            self._until_agent_answers(), self._until_pod_fails(), self._until_deadline(), self._follow_log()
        )
        if self.config.countries and self.lease.ready_at is None:
            await self._check_place()
        self.lease.ready_at = self.lease.ready_at or self.provider.world.now()
        self.ledger.update(self.lease)

    async def _check_place(self) -> None:
        """A create's answer need not say where the pod is, so this is asked again before any upload."""
        lease, capabilities = self.lease, self.provider.capabilities
        for _ in range(0 if lease.data_center or capabilities.is_this_machine else _PLACE_TRIES):
            with contextlib.suppress(*NO_ANSWER):
                if pods := (await self.provider.listing_of(lease).fresh()).of_lease(lease.id):
                    lease.bind(pods[0])
            if lease.data_center:
                break
            await asyncio.sleep(capabilities.listing_seconds)
        if not await is_in_countries(self.provider, lease, self.config.countries):
            place = lease.data_center or "an unknown data center"
            raise HostError(
                Reason.BAD_HOST, f"Pod {lease.pod_id} is in {place}, not known to be in `countries`."
            )

    async def _until_agent_answers(self) -> None:
        lease = self.lease
        agent, config = AgentClient(self.provider.channel, lease, self.ledger.epoch), self.config
        pause, booted, waited = 0.02, False, 0.0
        while True:
            began = monotonic()
            try:
                health = await agent.health()
                self._has_answered = True
                if health.error is not None:
                    self._raise_failed_start(health)
                if health.stage == "agent":
                    left, limit = lease.deadline - self.provider.world.now(), lease.deadline_limit
                    await agent.set_terms(LeaseTerms(left, limit, config.lease_seconds, config.hold_seconds))
                    return
                if health.stage == "boot":
                    await agent.install(boot_payload.agent_bundle())
                    if not booted:
                        self._window, pause, booted, waited = config.boot_seconds, 0.005, True, 0.0
            except (NetworkError, PodRestartedError):
                pass
            except SupersededError:
                self.ledger.check_driver()
            if self._window <= 0:
                await self._give_up(self._why_too_late())
            await asyncio.sleep(pause)
            # Time that this process spent suspended proves nothing about the pod.
            spent = min(monotonic() - began, 30)
            self._window, waited = self._window - spent, waited + spent
            pause = min(pause * 1.2, max(0.1, waited / 50), 1)  # 2% of the wait

    def _raise_failed_start(self, health: Health) -> NoReturn:
        what = f"Pod {self.lease.pod_id} could not start: {health.error}"
        if not health.image_at_fault or self.config.image_has_started:
            raise HostError(Reason.BAD_HOST, what)
        raise JobError(
            Reason.IMAGE_FAILED,
            f"{what}. Another host would do the same, so none was rented. "
            f"Set `image` to another than {self.config.docker_image}.",
        )

    def _why_too_late(self) -> str:
        boot = self.config.boot_seconds
        if self._has_answered:
            return f"it did not finish installing its agent in {boot:.0f} s"
        if not self._pull_marks:
            return f"its agent never answered in {boot:.0f} s"
        if self._pull_seconds_left() <= 1:
            return f"its image took over {pull_ceiling(boot):.0f} s to pull. Raise `watchdogs.boot` to allow more"
        return f"its agent had not answered {boot:.0f} s after the image pull last advanced"

    def _pull_seconds_left(self) -> float:
        return self.lease.asked_at + pull_ceiling(self.config.boot_seconds) - self.provider.world.now()

    async def _follow_log(self) -> NoReturn:
        """Give a pull that advances more time, and end the wait for a container that restarts in a loop."""
        boot, told = self.config.boot_seconds, False
        while True:
            await asyncio.sleep(min(_LOG_POLL_SECONDS, max(1, boot / 3)))
            if self._has_answered:
                continue
            report = await _start_report(self.provider, self.lease.pod_id or "")
            self._check_restarts(report)
            if report.pull_marks - self._pull_marks:
                self._pull_marks |= report.pull_marks
                self._window = max(self._window, min(boot, self._pull_seconds_left()))
                if not told and not report.starts:
                    told = True
                    most = duration(pull_ceiling(boot))
                    self.ledger.note(
                        f"The host is pulling the image. While that advances, it has up to {most}."
                    )

    def _check_restarts(self, report: StartReport) -> None:
        if self._has_answered or report.starts < _STARTS_IN_A_LOOP:
            return
        what = (
            f"The container of pod {self.lease.pod_id} was started {report.starts} times, and never answered."
        )
        if self.config.image_has_started:
            raise HostError(Reason.BAD_HOST, what + _quoted_log(report))
        raise JobError(
            Reason.IMAGE_FAILED,
            f"{what} Another host would do the same, so none was rented. Check that the image "
            f"{self.config.docker_image} is built for linux/amd64, and has Python 3.11 or later as `python3` "
            f"on its PATH.{_quoted_log(report)}",
        )

    async def _until_deadline(self) -> NoReturn:
        """Sleeps in short naps, as the loop's clock may stand still while this machine is suspended."""
        lease = self.lease
        while (left := lease.deadline - self.provider.world.now()) > 0:
            await asyncio.sleep(min(max(left, 0.001), _NAP_SECONDS))
        raise JobError(lease.deadline_limit, f"The {lease.deadline_limit} ran out as the pod started.")

    async def _until_pod_fails(self) -> NoReturn:
        lease = self.lease
        while True:
            price = lease.price_per_hour
            await asyncio.sleep(max(self.provider.capabilities.listing_seconds, 0.5))
            now, pods = self.provider.world.now(), None
            with contextlib.suppress(*NO_ANSWER):
                pods = pods_of(await self.provider.listing_of(lease).fresh(), lease, self.ledger)
            if pods == [] and absence_proves(self.provider, lease, now):
                raise HostError(Reason.POD_LOST, f"Pod {lease.pod_id} disappeared as it started.")
            if pods and lease.is_outbid(pods[0]):
                raise HostError(Reason.OUTBID, f"Pod {lease.pod_id} was outbid as it started.")
            if pods and pods[0].status in ("error", "stopped", "unresponsive"):
                await self._give_up(f"its state is `{pods[0].status}`")
            if is_over(lease.price_per_hour, price):
                self._hold_to_new_price()

    def _hold_to_new_price(self) -> None:
        """Some providers tell a pod's price only in a listing, and it can be above the offer's."""
        lease, ceiling = self.lease, self.config.max_cost_per_hour_usd
        if is_over(lease.price_per_hour, ceiling):
            price = f"${lease.price_per_hour:.2f} an hour, over ${ceiling:.2f}"
            raise HostError(Reason.BAD_HOST, f"Pod {lease.pod_id} bills {price}.")
        hold_to_budget(lease, self.ledger.budget_left())
        self.ledger.update(lease)

    async def _give_up(self, problem: str) -> NoReturn:
        report = await _start_report(self.provider, self.lease.pod_id or "")
        self._check_restarts(report)
        raise HostError(
            Reason.BAD_HOST, f"Pod {self.lease.pod_id} did not start: {problem}.{_quoted_log(report)}"
        )


def _quoted_log(report: StartReport) -> str:
    log = "".join(f"\n  {line[:500]}" for line in report.lines[-8:])
    return log and f" Its system log:{log}"
