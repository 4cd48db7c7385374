"""Gathers the offers of several providers into one market."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from podlease.errors import NetworkError
from podlease.leasing.instance import ThrottledError
from podlease.leasing.provider import Provider
from podlease.market.demand import Demand
from podlease.market.offer import Offer
from podlease.world import monotonic

# A catalog that asks for pauses is waited for at least this long.
THROTTLE_PATIENCE_SECONDS = 120.0


async def offers_of(
    providers: Iterable[Provider],
    wanted: Demand | int,
    countries: Sequence[str],
    note: Callable[[str], None],
    *,
    wait_seconds: float = 0,
) -> list[Offer]:
    """Every provider's offers, each with its provider's name. One that is down is left out, unless all are.

    `wanted` is a job's demand, or just a number of GPUs.
    If none answers and one asks for a pause, it is obeyed, for `wait_seconds` in all if that is longer than usual.
    """
    providers, demand = list(providers), Demand(count=wanted) if isinstance(wanted, int) else wanted
    give_up = monotonic() + max(wait_seconds, THROTTLE_PATIENCE_SECONDS)
    while True:
        try:
            return await _ask_all(providers, demand, countries, note)
        except ThrottledError as error:
            if monotonic() + error.seconds > give_up:
                raise
            await asyncio.sleep(error.seconds)


async def _ask_all(
    providers: Sequence[Provider], demand: Demand, countries: Sequence[str], note: Callable[[str], None]
) -> list[Offer]:
    async def ask(provider: Provider) -> list[Offer] | NetworkError:
        try:
            offers = await provider.offers_for(demand, countries)
        except NetworkError as error:
            return error
        return [replace(offer, provider=provider.name) for offer in offers]

    if len(providers) == 1:
        answers: Sequence[list[Offer] | BaseException] = [await ask(providers[0])]
    else:
        answers = await asyncio.gather(*map(ask, providers), return_exceptions=True)
    all_failed = all(isinstance(answer, BaseException) for answer in answers)
    for answer in answers:
        if all_failed and isinstance(answer, ThrottledError):
            raise answer
    found = []
    for provider, answer in zip(providers, answers, strict=True):
        if isinstance(answer, list):
            found += answer
        elif all_failed or not isinstance(answer, NetworkError):
            raise answer
        else:
            note(f"The offers of {provider.name} are left out: {answer}")
    return found
