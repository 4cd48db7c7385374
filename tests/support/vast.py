"""Ways to start the Vast.ai emulator and its provider in a test."""

from contextlib import asynccontextmanager
from pathlib import Path

import httpx

from podlease.leasing.instance import LEASE_VARIABLE, PodRequest
from podlease.market.demand import bare_demand
from podlease.providers import VastProvider
from podlease.settings import Settings
from podlease.testing import VastEmulator
from podlease.testing.virtual_time import virtual_world


def provider_for(emulated, key=None, world=None, kind=VastProvider):
    settings = Settings(home=Path("unused"), vast_api_key=key or emulated.api_key, vast_url=emulated.api_url)
    return kind(settings=settings, world=world)


@asynccontextmanager
async def virtual_vast(key=None, **options):
    """An emulator whose pods do nothing, and a provider that rents from it."""
    async with (
        VastEmulator(virtual_world(0), latency=0.05, **options) as emulated,
        provider_for(emulated, key, emulated.world) as provider,
    ):
        yield emulated, provider


@asynccontextmanager
async def answering(answer):
    """A provider whose every call is answered by `answer(request)`."""
    async with virtual_vast() as (_, provider):
        provider.http = httpx.AsyncClient(transport=httpx.MockTransport(answer))
        yield provider


def demand(gpu_type="L40S", **changes):
    """The demand of a job that names its GPU."""
    bare = bare_demand(
        gpu_type, max_price=5, cloud="ALL", image="vllm/vllm-openai:v0.11.0-cu128", rented=True
    )
    return bare.model_copy(update={"types_from": "job", **changes})


def pod_request(number=1, **env):
    lease_id = f"{number:032x}"
    env = {LEASE_VARIABLE: lease_id, **env}
    return PodRequest(
        "p-j1", lease_id, "image", ["python3", "-c"], ["pass"], env, 50, None, None, (), "token"
    )


async def rent(provider, number=1, **changes):
    offers = await provider.offers_for(demand(**changes), ())
    return await provider.create(min(offers, key=lambda offer: offer.price_per_hour), pod_request(number))


def calls_of(emulated, kind):
    return [call for call in emulated.calls if call.call == kind]
