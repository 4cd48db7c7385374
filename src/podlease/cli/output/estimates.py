"""A plan's estimate in words."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from podlease.shared.formatting import dollars, duration

if TYPE_CHECKING:
    from podlease.estimate.forecast import Estimate
    from podlease.lifecycle.planning.plan import Plan
    from podlease.market.offer import Offer

_OTHERS = 3


def answer_lines(plan: "Plan") -> Iterator[str]:
    """The work, its time and cost on the first choice and the best few others, and the limits that it will hit."""
    if not plan.definition.needs_pod:
        return
    forecast, estimate = plan.definition.forecast, plan.estimate
    if forecast is None and estimate is not None:
        yield from _group_lines(plan, estimate)
    if forecast is None or estimate is None:
        return
    first = plan.ranking.first_choice
    whole = "" if forecast.file_units is None else f" of the file's {forecast.file_units:,}"
    requests = round(forecast.load.requests)
    distinct = f", of which about {requests:,} differ" if requests < 0.95 * forecast.units else ""
    cached = f" ({forecast.load.cached_share:.0%} shared)" if forecast.load.cached_share >= 0.1 else ""
    yield (
        f"{forecast.units:,} {forecast.unit}{'' if forecast.units == 1 else 's'}{whole}{distinct}: about "
        f"{_amount(estimate.prompt_tokens)} tokens in{cached} and {_amount(estimate.completion_tokens)} out."
    )
    low, _, high = forecast.run_range(first.gpu_type)
    price = f"{dollars(estimate.usd)} ({dollars(estimate.usd_low)} to {dollars(estimate.usd_high)})"
    yield (
        f"On {_name(first)}: about {duration(estimate.run_seconds)} ({duration(low)} to {duration(high)}) "
        f"after {duration(estimate.startup_seconds)} of start-up"
        + (f", for {price}." if estimate.usd else ".")
    )
    for offer in _best_others(plan):
        other = plan.estimate_for(offer)
        assert other is not None
        late = "" if other.fits else " (over a limit)"
        yield f"  or {_name(offer)}: {duration(other.run_seconds)}, {dollars(other.usd)}{late}"
    speed = "was measured by earlier jobs" if estimate.basis == "measured" else "is modelled"
    yield f"{forecast.grounds} The speed {speed}."
    yield from plan.warnings


def _group_lines(plan: "Plan", total: "Estimate") -> Iterator[str]:
    """The sum over a group's members."""
    price = f", for {dollars(total.usd)} ({dollars(total.usd_low)} to {dollars(total.usd_high)})"
    yield (
        f"All members together: about {_amount(total.prompt_tokens)} tokens in and "
        f"{_amount(total.completion_tokens)} out."
    )
    yield (
        f"On {total.pods:,} {'pod' if total.pods == 1 else 'pods'} at once: about {duration(total.run_seconds)} "
        f"after {duration(total.startup_seconds)} of start-up{price if total.usd_high else ''}."
    )
    yield from plan.warnings


def _best_others(plan: "Plan") -> list["Offer"]:
    """The cheapest offers of other GPU types, those that fit first."""

    def merit(offer: "Offer") -> tuple[bool, float]:
        estimate = plan.estimate_for(offer)
        assert estimate is not None
        return not estimate.fits, estimate.usd

    by_type: dict[str | None, Offer] = {}
    for offer in sorted(plan.ranking.accepted, key=merit):
        by_type.setdefault(offer.gpu_type, offer)
    del by_type[plan.ranking.first_choice.gpu_type]
    return list(by_type.values())[:_OTHERS]


def _name(offer: "Offer") -> str:
    return f"{offer.count} × {offer.gpu_type}" if offer.gpu_type else "this machine"


def _amount(count: int) -> str:
    return f"{count / 1e6:,.1f} million" if count >= 1e6 else f"{int(float(f'{count:.2g}')):,}"
