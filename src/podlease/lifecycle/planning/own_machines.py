"""How a job is planned when its providers differ in kind: some rent pods, and some are the user's own machines.

The job is planned for a rented pod, and its demand also says what a machine of the user's must have.
"""

import re
import shutil
from urllib.parse import urlsplit

from podlease.jobs.resolved import SimParams
from podlease.leasing.market_search import left_out_note
from podlease.market.demand import Demand, own_machine_requirements
from podlease.market.ranking import Ranking
from podlease.models.sizing.fit import ModelNeeds
from podlease.providers import GPUProvider

Providers = dict[str, GPUProvider]


def able_providers(named: Providers, params: SimParams, notes: list[str], *, names_image: bool) -> Providers:
    """The named providers, without those that could not run the job as the others would."""
    unable = {name: why for name, each in named.items() if (why := _why_not(each, params, names_image))}
    if len(unable) == len(named):  # Each then does what it does when it is named alone.
        return named
    notes += [left_out_note(name, why) for name, why in unable.items()]
    return {name: provider for name, provider in named.items() if name not in unable}


def _why_not(provider: GPUProvider, params: SimParams, names_image: bool) -> str | None:
    can = provider.capabilities
    if can.runs_image:
        return "the job has `gpu: none`, and every rented pod has a GPU" if params.gpu.none else None
    if names_image:
        return "the job names an `image`, which only a rented pod runs"
    if can.is_this_machine and params.model is not None and shutil.which("vllm") is None:
        return "this machine has no `vllm` to serve the model with"
    return None


def leading(providers: Providers) -> GPUProvider:
    """The provider that the job is planned for: one that runs an image, or else one on other machines."""
    return min(
        providers.values(),
        key=lambda each: (not each.capabilities.runs_image, each.capabilities.is_this_machine),
    )


def with_own_machines(
    demand: Demand, providers: Providers, params: SimParams, needs: ModelNeeds | None
) -> Demand:
    """The demand, with what it asks of the user's own machines where they compete with rented pods."""
    own = [name for name, each in providers.items() if not each.capabilities.runs_image]
    if len(own) in (0, len(providers)):
        return demand
    requirements = own_machine_requirements(params, needs)
    return demand.model_copy(update={"own_providers": tuple(own), "own_requirements": requirements})


def kept_providers(providers: Providers, ranking: Ranking) -> str:
    """The providers that the job keeps, with commas. A job that is shown as free never rents later on."""
    own = [name for name, each in providers.items() if not each.capabilities.runs_image]
    is_free = ranking.accepted and all(offer.provider in own for offer in ranking.accepted)
    return ",".join(own if is_free else providers)


def needs_public_bucket(providers: Providers) -> bool:
    """Whether some pods can reach only a public address. The user's own machines may share a private network."""
    return any(
        each.capabilities.runs_image and each.capabilities.pods_are_remote for each in providers.values()
    )


def bucket_notes(providers: Providers, endpoint: str) -> list[str]:
    """A caution where the user's other machines are given a bucket that may be on this one alone."""
    host = urlsplit(endpoint).hostname or ""
    is_loopback = re.fullmatch(r"localhost|127\.[\d.]+|::1", host)
    if not is_loopback or not any(each.capabilities.pods_are_remote for each in providers.values()):
        return []
    return [
        f"MINIO_ENDPOINT is {endpoint}, which another machine can't reach. A pod there can't save its results "
        "while no controller follows it. Give an address that your machines share."
    ]
