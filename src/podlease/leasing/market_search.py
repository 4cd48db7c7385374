"""Gathers the offers of several providers into one market."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from podlease.concurrency import all_of
from podlease.errors import InputError, NetworkError, PodleaseError
from podlease.leasing.instance import ThrottledError
from podlease.leasing.provider import Provider
from podlease.market.demand import Demand
from podlease.market.offer import Offer
from podlease.world import monotonic

# A catalog that asks for pauses is waited for at least this long.
THROTTLE_PATIENCE_SECONDS = 120.0
# Once one provider has shown something in stock, the others have this much longer to answer.
LAGGARD_SECONDS = 30.0


@dataclass(frozen=True)
class Market:
    """The offers of the providers that answered, and why each of the others is left out."""

    offers: list[Offer]
    left_out: dict[str, PodleaseError]

    @property
    def notes(self) -> list[str]:
        return [left_out_note(name, error) for name, error in self.left_out.items()]


def left_out_note(provider: str, why: object) -> str:
    return f"The offers of {provider} are left out: {str(why).rstrip('.')}."


def most_hopeful(errors: Iterable[PodleaseError]) -> PodleaseError:
    """The error to raise when every provider has failed: one that waiting may mend, if there is one."""
    return max(errors, key=lambda error: (isinstance(error, ThrottledError), isinstance(error, NetworkError)))


async def search_market(
    providers: Iterable[Provider], demand: Demand, countries: Sequence[str], *, wait_seconds: float = 0
) -> Market:
    """Ask every provider for its offers. One that is down or refuses its key is left out, unless all are.

    If none answers and one asks for a pause, it is obeyed, for `wait_seconds` in all if that is longer than usual.
    """
    providers = list(providers)
    give_up = monotonic() + max(wait_seconds, THROTTLE_PATIENCE_SECONDS)
    while len((market := await _ask_all(providers, demand, countries)).left_out) == len(providers):
        error = most_hopeful(market.left_out.values())
        if not isinstance(error, ThrottledError) or monotonic() + error.seconds > give_up:
            raise error
        await asyncio.sleep(error.seconds)
    return market


async def _ask_all(providers: Sequence[Provider], demand: Demand, countries: Sequence[str]) -> Market:
    answers: dict[str, list[Offer] | PodleaseError] = {
        provider.name: NetworkError("it did not answer in time") for provider in providers
    }

    async def ask(provider: Provider) -> None:
        try:
            offers = await provider.offers_for(demand.at(provider.name), countries)
        except (NetworkError, InputError) as error:
            answers[provider.name] = error
            return
        answers[provider.name] = [replace(offer, provider=provider.name) for offer in offers]
        if limit.when() is None and any(offer.in_stock for offer in offers):
            limit.reschedule(asyncio.get_running_loop().time() + LAGGARD_SECONDS)

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None) as limit:
            await all_of(*map(ask, providers))
    return Market(
        [offer for answer in answers.values() if isinstance(answer, list) for offer in answer],
        {name: answer for name, answer in answers.items() if not isinstance(answer, list)},
    )


async def offers_of(
    providers: Iterable[Provider], demand: Demand, countries: Sequence[str], note: Callable[[str], None]
) -> list[Offer]:
    """The market's offers for a demand. `note` is told of each provider that is left out."""
    market = await search_market(providers, demand, countries)
    for each in market.notes:
        note(each)
    return market.offers
