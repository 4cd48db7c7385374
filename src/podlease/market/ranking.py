"""The order in which offers are tried, and why the others are not."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from enum import IntEnum

from podlease.market.demand import Demand, JobTime, labels
from podlease.market.eligibility import check_eligibility
from podlease.market.gpus.names import find_types, short_type
from podlease.market.gpus.table import same_class
from podlease.market.offer import Offer, is_over


@dataclass(frozen=True)
class Refusal:
    """An offer that will not be tried, and why."""

    offer: Offer
    reasons: list[str]


@dataclass(frozen=True)
class Ranking:
    """The offers to try, best first, and those refused."""

    accepted: list[Offer]
    refused: list[Refusal]
    deferred: list[str]  # Only the pod can answer these constraints.
    notes: list[str] = field(default_factory=list)  # These say which providers are missing from it.

    @property
    def first_choice(self) -> Offer:
        """The offer that would be tried first: the best in stock, or else the best of all."""
        return next((offer for offer in self.accepted if offer.in_stock), self.accepted[0])


class _Step(IntEnum):
    """How far an offer is from the types that a demand names."""

    NAMED = 0
    SAME_CLASS = 1
    CHEAPER = 2
    BY_PRICE = 3


def rank(
    offers: Iterable[Offer], demand: Demand, *, avoid: Collection[str] = (), exclude: Collection[str] = ()
) -> Ranking:
    """Order the offers for a demand.

    The user's own machines go first. Types in `avoid` go last and those in `exclude` are refused.
    Stock is a hint, and changes nothing.
    """
    cost = demand.hourly_cost
    offers = sorted(
        offers, key=lambda offer: (cost(offer), not offer.count, offer.gpu_type or "", offer.cloud or "")
    )
    placed: list[tuple[Offer, _Step, int]] = []
    refused: list[Refusal] = []
    deferred: dict[str, None] = {}
    own = [offer for offer in offers if offer.provider in demand.own_providers]
    rented = [offer for offer in offers if offer.provider not in demand.own_providers]
    # The user's own machines are placed apart, or their price of 0 would make every rented type "dearer".
    for part in filter(None, (own, rented)):
        part_placed, part_refused, part_deferred = _place(part, demand.at(part[0].provider), exclude)
        placed += part_placed
        refused += part_refused
        deferred |= dict.fromkeys(part_deferred)

    times = {each.gpu_type: each for each in demand.job_times}
    late = [entry for entry in placed if _is_late(entry[0], times)]
    if len(late) < len(placed):
        refused += [Refusal(offer, ["the job would not end within its timeout"]) for offer, _, _ in late]
        placed = [entry for entry in placed if not _is_late(entry[0], times)]

    def in_later_pool(offer: Offer) -> bool:
        return demand.cloud not in ("ALL", offer.cloud)

    # A type steps down at its best price, so that its dearer pool never comes before its cheaper one.
    best = {
        (in_later_pool(offer), offer.gpu_type): cost(offer)
        for offer, step, _ in reversed(placed)
        if step is _Step.CHEAPER
    }

    def order(entry: tuple[Offer, _Step, int]) -> tuple[bool, bool, bool, int, float]:
        offer, step, preference = entry
        later = in_later_pool(offer)
        within = -best[later, offer.gpu_type] if step is _Step.CHEAPER else preference
        if times:
            within = _whole_job(offer, times)
        return offer.gpu_type in avoid, offer.provider not in demand.own_providers, later, step, within

    # Both sorts are stable, so ties stay in order of price.
    named = _Ladder(demand, offers, []).is_named
    refused.sort(key=lambda refusal: not named(refusal.offer))
    return Ranking([offer for offer, _, _ in sorted(placed, key=order)], refused, list(deferred))


def _place(
    offers: list[Offer], demand: Demand, exclude: Collection[str]
) -> tuple[list[tuple[Offer, _Step, int]], list[Refusal], list[str]]:
    """The offers that fit, each with its place on the ladder; the others; and what is left for the pod to answer."""
    eligibilities = [check_eligibility(offer, demand) for offer in offers]
    eligible = [
        offer
        for offer, eligibility in zip(offers, eligibilities, strict=True)
        if not eligibility.reasons and offer.gpu_type not in exclude and offer.unusable is None
    ]
    ladder = _Ladder(demand, offers, eligible)

    placed: list[tuple[Offer, _Step, int]] = []
    refused = []
    deferred = []
    for offer, eligibility in zip(offers, eligibilities, strict=True):
        reasons = eligibility.reasons + _reasons_beside_hardware(offer, demand)
        if offer.gpu_type in exclude:
            reasons.append("this type has already failed the job")
        place = ladder.place(offer)
        if offer.unusable is not None:
            refused.append(Refusal(offer, [offer.unusable]))
        elif isinstance(place, str):
            refused.append(Refusal(offer, reasons or [place]))
        elif reasons:
            refused.append(Refusal(offer, reasons))
        else:
            placed.append((offer, *place))
            deferred += eligibility.deferred
    return placed, refused, deferred


def _is_late(offer: Offer, times: dict[str, JobTime]) -> bool:
    time = times.get(offer.gpu_type or "")
    return time is not None and not time.in_time


def _whole_job(offer: Offer, times: dict[str, JobTime]) -> float:
    """What `gpu: auto` orders by: the job's cost or, where it ends in time on none, its time."""
    time = times.get(offer.gpu_type or "")
    if time is None:
        return float("inf")
    return time.seconds * offer.price_per_hour + offer.traffic_usd * 3600 if time.in_time else time.seconds


def _reasons_beside_hardware(offer: Offer, demand: Demand) -> list[str]:
    reasons = []
    if demand.max_price is not None and is_over(offer.price_per_hour, demand.max_price):
        reasons.append(f"costs more than max_price (${demand.max_price:.2f} an hour)")
    if demand.cloud_binding and demand.cloud not in ("ALL", offer.cloud):
        reasons.append(f"the job runs on {demand.cloud} only")
    if offer.download_mbps is not None and offer.download_mbps < (demand.network_mbps or 0):
        reasons.append(f"downloads at {offer.download_mbps:g} Mbps; the job asks for {demand.network_mbps:g}")
    return reasons


class _Ladder:
    """The steps that a demand may take away from the types it prefers."""

    def __init__(self, demand: Demand, offers: list[Offer], eligible: list[Offer]) -> None:
        self.demand = demand
        catalog = labels(offers)
        self.wanted = [find_types(name, catalog) for name in demand.types]
        self.title = " or ".join(short_type(name) for name in demand.types)
        # "Cheaper" is measured against the tier's type or, where the catalog lacks it, its class.
        self.benchmarks = [offer for offer in offers if self.is_named(offer)] or [
            offer for offer in offers if self._class_of(offer) is not None
        ]
        self.may_go_dearer = not any(offer in eligible for offer in self.benchmarks)

    def is_named(self, offer: Offer) -> bool:
        return any(offer.gpu_type in types for types in self.wanted)

    def _class_of(self, offer: Offer) -> int | None:
        for preference, types in enumerate(self.wanted):
            if any(same_class(offer.gpu_type or "", gpu_type) for gpu_type in types):
                return preference
        return None

    def place(self, offer: Offer) -> tuple[_Step, int] | str:
        """The offer's step and its place within that, or why it has none."""
        if not self.wanted:
            return _Step.BY_PRICE, 0
        for preference, types in enumerate(self.wanted):
            if offer.gpu_type in types:
                return _Step.NAMED, preference
        if not self.demand.fallback:
            return f"not {self.title}, and fallback is off"
        if (of_class := self._class_of(offer)) is not None:
            return _Step.SAME_CLASS, of_class
        if self.demand.types_from == "job":
            return f"not {self.title}, nor of its class"
        if not self.benchmarks:
            return _Step.BY_PRICE, 0
        memory = min(each.memory_gb or 0 for each in self.benchmarks)
        if self.demand.keep_memory and (offer.memory_gb or 0) < memory:
            return f"smaller than the tier's {self.title}, and the model could not be sized"
        rivals = [each for each in self.benchmarks if each.cloud == offer.cloud] or self.benchmarks
        if offer.price_per_hour <= min(each.price_per_hour for each in rivals):
            return _Step.CHEAPER, 0
        if self.may_go_dearer:
            return _Step.BY_PRICE, 0
        return f"dearer than the tier's {self.title}; name it to rent it"
