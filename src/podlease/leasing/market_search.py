"""Gathers the offers of several providers into one market."""

import asyncio
import contextlib
from collections.abc import Iterable, Sequence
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
    return max(errors, key=lambda error: isinstance(error, NetworkError))


async def search_market(
    providers: Iterable[Provider], demand: Demand, countries: Sequence[str], *, wait_seconds: float = 0
) -> Market:
    """Ask every provider for its offers. One that is down or refuses its key is left out, unless all are.

    One that asks for a pause is obeyed, for `wait_seconds` in all if that is longer than usual.
    """
    providers = list(providers)
    give_up = monotonic() + max(wait_seconds, THROTTLE_PATIENCE_SECONDS)
    answers: dict[str, list[Offer] | PodleaseError] = {
        provider.name: NetworkError("it did not answer in time") for provider in providers
    }

    async def ask(provider: Provider) -> None:
        while True:
            try:
                offers = await provider.offers_for(demand.at(provider.name), countries)
                break
            except (NetworkError, InputError) as error:
                answers[provider.name] = error
                if not isinstance(error, ThrottledError) or monotonic() + error.seconds > give_up:
                    return
                await asyncio.sleep(error.seconds)
        answers[provider.name] = [replace(offer, provider=provider.name) for offer in offers]
        if limit.when() is None and any(offer.in_stock for offer in offers):
            limit.reschedule(asyncio.get_running_loop().time() + LAGGARD_SECONDS)

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None) as limit:
            await all_of(*map(ask, providers))
    left_out = {name: answer for name, answer in answers.items() if not isinstance(answer, list)}
    if len(left_out) == len(providers):
        raise most_hopeful(left_out.values())
    return Market([offer for each in answers.values() if isinstance(each, list) for offer in each], left_out)
