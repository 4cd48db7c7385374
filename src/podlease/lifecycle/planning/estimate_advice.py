"""What an estimate has to tell a user before renting: limits that the job will hit, and ways to pay less."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from podlease.db.records import JobDefinition
from podlease.engines.workload import InputSample
from podlease.estimate.forecast import Forecast
from podlease.estimate.hardware import hardware_of
from podlease.jobs.tiers import TIER_TIMEOUTS
from podlease.lifecycle.planning.estimate import ranked_by_cost
from podlease.market.offer import Offer
from podlease.market.ranking import rank
from podlease.shared.formatting import dollars, duration

# A change is worth a line if it leaves at most this share of the cost, and saves at least this many dollars.
_WORTH_SHARE, _WORTH_USD = 0.8, 0.05


def limit_warnings(definition: JobDefinition, offer: Offer, *, on_server: bool) -> Iterator[str]:
    """How far the job gets within its `timeout` and `budget`, if not to its end, and the lines that let it."""
    forecast, params = definition.forecast, definition.params
    if forecast is None:
        return
    estimate = forecast.estimate(offer, params.timeout, params.budget)
    if estimate.fits:
        return
    limits, lines, seconds = [], [], params.timeout
    if estimate.run_seconds > params.timeout:
        minutes = math.ceil(forecast.run_range(offer.gpu_type)[2] / 60)
        limits.append(f"its timeout of {duration(params.timeout)}")
        lines.append(f"timeout: {minutes}m" if minutes < 120 else f"timeout: {math.ceil(minutes / 60)}h")
        if on_server and minutes * 60 > TIER_TIMEOUTS[params.tier]:
            enough = [tier for tier, most in TIER_TIMEOUTS.items() if most >= minutes * 60]
            longest = max(TIER_TIMEOUTS, key=TIER_TIMEOUTS.__getitem__)
            tier = enough[0] if enough else longest
            lines.append(f"tier: {tier}  # a server allows it {duration(TIER_TIMEOUTS[tier])} at most")
    if params.budget is not None and estimate.usd > params.budget:
        limits.append(f"its budget of {dollars(params.budget)}")
        lines.append(f"budget: {math.ceil(estimate.usd_high * 100) / 100:.2f}")
        paid_for = (params.budget - offer.traffic_usd) / offer.price_per_hour * 3600
        seconds = min(seconds, paid_for - estimate.startup_seconds)
    share = min(1.0, max(0.0, seconds) / max(estimate.run_seconds, 0.01))
    yield (
        f"The job is not expected to end within {' and '.join(limits)}. It would stop after about "
        f"{_roughly(forecast.units * share):,} of its {forecast.units:,} {forecast.unit}s ({share:.0%}), "
        "and could be resumed from there. To let it finish, set:" + "".join(f"\n  {line}" for line in lines)
    )


def suggestions(
    definition: JobDefinition, sample: InputSample | None, chosen: Offer, offers: Sequence[Offer]
) -> Iterator[str]:
    """The changes that would make the job much cheaper. Each changes what is run, so only its user may make it."""
    forecast, params = definition.forecast, definition.params
    if forecast is None or sample is None:
        return
    cost = forecast.estimate(chosen, params.timeout, params.budget).usd

    def saving(changed: Forecast, offer: Offer = chosen) -> str | None:
        estimate = changed.estimate(offer, params.timeout, params.budget)
        if estimate.usd > cost * _WORTH_SHARE or cost - estimate.usd < _WORTH_USD:
            return None
        time = duration(estimate.startup_seconds + estimate.run_seconds)
        return f"about {dollars(estimate.usd)} in {time}, in place of {dollars(cost)}"

    if not params.gpu.auto:
        ranking = rank(offers, ranked_by_cost(definition.demand, forecast, offers, params.timeout))
        if ranking.accepted and (saved := saving(forecast, ranking.first_choice)):
            yield f"`gpu: auto` would take {ranking.first_choice.gpu_type}: {saved}."
    if forecast.network.format == "plain" and hardware_of(chosen.gpu_type).native_fp8:
        quantised = forecast.model_copy(update={"network": forecast.network.as_fp8()})
        if saved := saving(quantised):
            yield f"An FP8 build of {params.model} would cost {saved}. Its answers can differ a little."
    if sample.better_first is not None:
        load = replace(forecast.load, cached_share=sample.better_cached_share)
        if saved := saving(forecast.model_copy(update={"load": load})):
            yield (
                f"Many rows have the same {{{sample.better_first}}}. At the front of the prompt it would be read "
                f"once for them all: {saved}. The answers can differ."
            )


def _roughly(count: float) -> int:
    """A count with two figures that matter."""
    return int(float(f"{count:.2g}"))
