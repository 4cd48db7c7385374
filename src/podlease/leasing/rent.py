"""Rents a pod: walks the ranked offers of a set of providers until one has a pod whose agent answers."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Coroutine, Mapping
from typing import Any

from podlease.concurrency import shielded, uninterrupted
from podlease.errors import (
    InputError,
    JobError,
    NetworkError,
    PodleaseError,
    ReleaseUnconfirmedError,
    SupersededError,
)
from podlease.leasing import boot_payload
from podlease.leasing.deadlines import SEARCH_SECONDS, hold_to_budget
from podlease.leasing.failed_hosts import failed_last, good_data_centers
from podlease.leasing.instance import CreateRefusedError, CreateUnclearError, GPUProviderConfig, PodRequest
from podlease.leasing.lease import Lease
from podlease.leasing.ledger import Ledger
from podlease.leasing.market_search import left_out_note, most_hopeful, search_market
from podlease.leasing.provider import Provider
from podlease.leasing.readiness import StartingPod, is_in_countries
from podlease.leasing.release import NO_ANSWER, pods_of, release_all
from podlease.market.agreement import agree
from podlease.market.demand import bare_demand
from podlease.market.offer import Offer, is_over
from podlease.market.ranking import rank
from podlease.shared.backoff import pauses
from podlease.shared.reasons import Reason
from podlease.world import monotonic

STOCK_POLL_SECONDS = 30.0
# A budget that pays for less than this is not shared with a pod that may or may not exist.
_TIGHT_BUDGET_SECONDS = 600.0
# A shorter life could be over before a list of pods had shown the pod.
_LEAST_POD_SECONDS = 5
_LEAST_CREATE_SECONDS = 5.0
_QUIET_WAIT_SECONDS = 3.0
_MAX_UNCLEAR = 3
_MAX_LONG_SHOTS = 3
# With the pauses between them, these tries take about a minute.
_TRIES_IN_AN_OUTAGE = 6
# These end the search at one provider, and say nothing about the others.
_OF_ONE_PROVIDER = (Reason.PROVIDER_REFUSED, Reason.PROVIDER_UNREACHABLE)


class Renter:
    """One search for a pod. However it fails or is cancelled, what it rented is released first."""

    def __init__(self, providers: Mapping[str, Provider], config: GPUProviderConfig, ledger: Ledger) -> None:
        self._providers = providers
        self._config = config
        self._ledger = ledger
        self._world = next(iter(providers.values())).world
        self._demand = config.demand or bare_demand(
            config.gpu_type,
            max_price=config.max_cost_per_hour_usd,
            cloud=config.cloud_type,
            image=config.docker_image,
            count=config.gpu_count,
            rented=any(provider.capabilities.runs_image for provider in providers.values()),
        )
        self._open: list[Lease] = []
        self._unclear = Counter[str]()
        # The providers that the latest walk had to do without, and why. A `JobError` holds for the later walks too.
        self._left_out: dict[str, PodleaseError] = {}
        self._explained_wait = False
        self._refusal = "no offer meets the demand"
        # An offer that billed more than it asked, or landed in another country, would do so again.
        self._rejected_offers: set[tuple[str, str]] = set()

    async def rent(self) -> Lease:
        """Gives the lease of a pod that is ready. An earlier driver's open lease is taken up if it can be."""
        try:
            lease = await self._take_up_earlier_lease() or await self._rent_new()
            await StartingPod(
                self._providers[lease.provider], lease, self._config, self._ledger
            ).until_ready()
            return lease
        except (SupersededError, NetworkError):  # the next driver, or the next try, finds the leases
            raise
        except BaseException as error:
            cancelled = isinstance(error, asyncio.CancelledError)
            reason = Reason.CANCELLED if cancelled else getattr(error, "reason", Reason.ERROR)
            try:
                await uninterrupted(release_all(self._providers, self._open, self._ledger, reason))
            except PodleaseError as failure:  # must not hide the error that caused it
                error.add_note(str(failure))
            raise

    async def _take_up_earlier_lease(self) -> Lease | None:
        if (lease := self._ledger.current()) is None:
            return None
        self._open.append(lease)
        found = lease.pod_id is not None or await self._search(lease)
        return lease if found and await self._acceptable(lease) else None

    async def _rent_new(self) -> Lease:
        give_up = monotonic() + self._config.wait_for_stock_seconds
        outages, outage_pauses = 0, pauses(1, STOCK_POLL_SECONDS)
        while True:
            try:
                if (lease := await self._try_each_offer()) is not None:
                    return lease
            except NetworkError as error:
                if self._ledger_failed():
                    raise
                outages += 1
                if outages > _TRIES_IN_AN_OUTAGE and monotonic() >= give_up:
                    raise JobError(Reason.PROVIDER_UNREACHABLE, f"No pod could be rented: {error}") from error
                await asyncio.sleep(next(outage_pauses))
                continue
            if outages < _TRIES_IN_AN_OUTAGE and any(
                isinstance(each, NetworkError) for each in self._left_out.values()
            ):
                outages += 1  # The provider that is down may have the stock that the others lack.
                await asyncio.sleep(next(outage_pauses))
                continue
            if monotonic() >= give_up:
                missing = "".join(f" {left_out_note(*each)}" for each in self._left_out.items())
                raise JobError(
                    Reason.NO_CAPACITY,
                    f"No pod could be rented. The last answer: {self._refusal}. Set `wait_for_stock`, raise "
                    "`max_price` or allow more GPU types; `podlease plan` lists the offers." + missing,
                )
            self._ledger.note(f"No stock ({self._refusal}). Waiting {give_up - monotonic():.0f} s more.")
            await asyncio.sleep(min(STOCK_POLL_SECONDS, give_up - monotonic()))

    def _ledger_failed(self) -> bool:
        """A lease that an outage has left open shows that the ledger was out. The next try settles it."""
        return self._ledger.current() is not None

    async def _try_each_offer(self) -> Lease | None:
        """Raises a provider's error if nothing was rented, and only providers that failed could have served."""
        config, earlier = self._config, self._left_out
        sized = self._demand.model_copy(update={"disk_gb": config.disk_gb})
        market = await search_market(self._providers.values(), sized, config.countries)
        self._left_out = {name: error for name, error in earlier.items() if isinstance(error, JobError)}

        def leave_out(provider: str, error: PodleaseError) -> None:
            self._left_out[provider] = error
            if provider not in earlier and len(self._providers) > 1:
                self._ledger.note(left_out_note(provider, error))

        for provider, cause in market.left_out.items():
            leave_out(provider, cause)
        offers = self._ranked(market.offers)
        for offer in offers:
            if offer.provider in self._left_out:
                continue
            try:
                if (lease := await self._try(offer)) is not None:
                    return lease
            except (NetworkError, InputError, JobError) as error:
                if self._ledger_failed() or (
                    isinstance(error, JobError) and error.reason not in _OF_ONE_PROVIDER
                ):
                    raise
                leave_out(offer.provider, error)
        if self._left_out and all(offer.provider in self._left_out for offer in offers):
            raise most_hopeful(self._left_out.values())
        return None

    def _ranked(self, offers: list[Offer]) -> list[Offer]:
        config = self._config
        ranking = rank(offers, self._demand, avoid=config.avoid_gpu_types, exclude=config.exclude_gpu_types)
        accepted = [
            each for each in ranking.accepted if (each.provider, each.id) not in self._rejected_offers
        ]
        accepted = failed_last(accepted, config)
        if any(offer.traffic_usd for offer in accepted) and (left := self._ledger.budget_left()) is not None:
            # An offer whose traffic alone uses the budget up would end the search, so it is tried last.
            accepted.sort(key=lambda offer: offer.traffic_usd + offer.price_per_hour / 60 >= left)
        # Stock is a hint, so each provider's best offers that are said to be sold out are still worth a request.
        long_shots: list[Offer] = []
        for offer in (each for each in accepted if not each.in_stock):
            if sum(each.provider == offer.provider for each in long_shots) < _MAX_LONG_SHOTS:
                long_shots.append(offer)
        return [offer for offer in accepted if offer.in_stock] + long_shots

    async def _try(self, offer: Offer) -> Lease | None:
        while True:
            await self._settle_if_tight(offer)
            await self._wait_for_create_slot(offer)
            lease = self._new_lease(offer)
            self._ledger.open(lease)  # This may bring its deadline forward, so the request comes after.
            self._open.append(lease)
            request = self._request(offer, lease)
            try:
                await _with_grace(self._create(offer, request, lease))
                break
            except CreateRefusedError as refusal:
                self._refusal = f"{offer.gpu_type} ({offer.cloud or offer.provider}): {refusal}"
                self._ledger.note(f"Not available: {self._refusal}")
                return None
            except CreateUnclearError as error:
                self._ledger.note(f"The request for a pod got no clear answer ({error}). Looking for it.")
                if await self._search(lease):
                    break
                self._unclear[offer.provider] += 1
                if self._unclear[offer.provider] >= _MAX_UNCLEAR:
                    raise JobError(Reason.PROVIDER_UNREACHABLE, f"No pod could be rented: {error}") from error
        if await self._acceptable(lease):
            if is_over(lease.price_per_hour, offer.price_per_hour) and lease.deadline_limit == "budget":
                self._ledger.note(
                    f"Pod {lease.pod_id} bills ${lease.price_per_hour:.2f} an hour, not the listed "
                    f"${offer.price_per_hour:.2f}. It is stopped early if the job would cost more than was shown."
                )
            return lease
        self._rejected_offers.add((offer.provider, offer.id))
        return None

    async def _wait_for_create_slot(self, offer: Offer) -> None:
        timer = asyncio.get_running_loop().call_later(_QUIET_WAIT_SECONDS, self._explain_wait)
        try:
            await self._providers[offer.provider].room_to_create()
        finally:
            timer.cancel()

    def _explain_wait(self) -> None:
        if not self._explained_wait:
            self._explained_wait = True
            self._ledger.note(
                "Waiting for a turn to ask for a pod, to stay within the account's limit on API calls. "
                "The pod is not billed until then."
            )

    async def _settle_if_tight(self, offer: Offer) -> None:
        """An unanswered create holds some of the budget back, until it is known what came of it."""
        left = self._ledger.budget_left() if self._open else None
        if left is not None and left < offer.price_per_hour * _TIGHT_BUDGET_SECONDS / 3600:
            with contextlib.suppress(ReleaseUnconfirmedError):
                await release_all(self._providers, self._open, self._ledger, Reason.UNANSWERED)
                self._open.clear()

    async def _create(self, offer: Offer, request: PodRequest, lease: Lease) -> None:
        try:
            async with asyncio.timeout(max(lease.deadline - self._world.now(), _LEAST_CREATE_SECONDS)):
                lease.bind(await self._providers[offer.provider].create(offer, request))
        except TimeoutError:
            self._mark_unclear(lease)
            raise CreateUnclearError(f"none came before the {lease.deadline_limit} ran out") from None
        except (CreateUnclearError, asyncio.CancelledError):
            self._mark_unclear(lease)
            raise
        except PodleaseError:
            self._open.remove(lease)
            self._ledger.discard(lease)
            raise
        # After a slow answer, or a sleep of this machine, the pod may be far newer than its lease.
        if self._world.now() > lease.asked_at + SEARCH_SECONDS:
            lease.unclear_at = self._world.now()
        self._ledger.update(lease)

    def _mark_unclear(self, lease: Lease) -> None:
        """Records the doubt at once, since a driver that is being superseded gets no further."""
        lease.unclear_at = self._world.now()
        with contextlib.suppress(NetworkError):
            self._ledger.update(lease)

    async def _search(self, lease: Lease) -> bool:
        """Look for the pod of a create that was not answered. One that comes later gets no work."""
        self._ledger.update(lease)
        provider = self._providers[lease.provider]
        until = monotonic() + (SEARCH_SECONDS if provider.capabilities.listing_is_eventual else 0)
        while True:
            last = monotonic() >= until
            with contextlib.suppress(*NO_ANSWER):
                pods_of(await provider.listing_of(lease).fresh(), lease, self._ledger)
            if lease.pod_id is not None:
                return True
            if last:
                self._ledger.releasing(lease, Reason.UNANSWERED)
                return False
            await asyncio.sleep(max(0, min(2, until - monotonic())))

    async def _acceptable(self, lease: Lease) -> bool:
        """Hold the pod to what was asked, now that its real price and place are known."""
        ceiling, countries = self._config.max_cost_per_hour_usd, self._config.countries
        if is_over(lease.price_per_hour, ceiling):
            reason, what = (
                Reason.OVER_PRICE,
                f"bills ${lease.price_per_hour:.2f} an hour, over ${ceiling:.2f}",
            )
        elif (
            countries
            and lease.data_center
            and not await is_in_countries(self._providers[lease.provider], lease, countries)
        ):
            reason, what = Reason.WRONG_COUNTRY, f"was placed in {lease.data_center}, outside `countries`"
        else:
            hold_to_budget(lease, self._ledger.budget_left())
            self._ledger.update(lease)
            return True
        self._refusal = f"{lease.gpu_type} ({lease.cloud}) {what}"
        self._ledger.note(f"Releasing pod {lease.pod_id}: {self._refusal}.")
        self._open.remove(lease)
        try:
            await uninterrupted(release_all(self._providers, [lease], self._ledger, reason))
        except ReleaseUnconfirmedError as error:
            raise JobError(Reason.BAD_HOST, f"{self._refusal}. {error}") from error
        return False

    def _new_lease(self, offer: Offer) -> Lease:
        token, now = self._world.token, self._world.now()
        terms = {"machine_id": offer.machine_id, "pull_usd": offer.pull_usd, "spot": offer.spot}
        lease = Lease(
            id=token(),
            token=token(32),
            provider=offer.provider,
            account=self._providers[offer.provider].account,
            gpu_type=offer.gpu_type,
            cloud=offer.cloud,
            price_per_hour=offer.price_per_hour,
            agreement=agree(offer, self._demand.at(offer.provider))
            | {name: value for name, value in terms.items() if value},
            asked_at=now,
            deadline=now + self._config.timeout_seconds,
            traffic_usd=offer.traffic_usd,
        )
        hold_to_budget(lease, self._ledger.budget_left())
        if lease.deadline_limit == "budget" and lease.deadline < now + _LEAST_POD_SECONDS:
            raise JobError(Reason.BUDGET, "What is left of the budget can't pay for another pod.")
        return lease

    def _request(self, offer: Offer, lease: Lease) -> PodRequest:
        config = self._config
        places = good_data_centers(offer, config)
        steer = bool(config.countries) or places != offer.data_centers
        return PodRequest(
            name=f"{self._providers[offer.provider].pod_prefix}-j{config.job_id if config.job_id is not None else 0}",
            lease_id=lease.id,
            image=config.docker_image,
            entrypoint=boot_payload.ENTRYPOINT,
            cmd=boot_payload.CMD,
            env={**(config.env_vars or {}), **boot_payload.boot_env(lease, config.lease_seconds)},
            disk_gb=config.disk_gb,
            registry=config.registry,
            min_cuda=self._demand.at(offer.provider).min_cuda,
            data_centers=(places or offer.data_centers) if steer else (),
            token=lease.token,
        )


async def _with_grace(create: Coroutine[Any, Any, None]) -> None:
    """On a cancel, let a create in flight answer if it is quick: that saves a long search for its pod."""
    task = asyncio.ensure_future(create)
    try:
        await shielded(task)
    except asyncio.CancelledError:
        await uninterrupted(_settle(task))
        raise


async def _settle(task: asyncio.Future[None]) -> None:
    await asyncio.wait([task], timeout=5)
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
