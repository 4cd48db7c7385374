"""What renting and releasing need of a provider. `podlease.providers.GPUProvider` implements it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import httpx

from podlease.leasing.instance import GPUInstance, PodRequest, StartReport
from podlease.leasing.lease import Lease
from podlease.leasing.listing import SharedListing
from podlease.market.demand import Demand
from podlease.market.offer import Offer
from podlease.world import World


@dataclass(frozen=True)
class Capabilities:
    """How a provider differs from the others. The defaults describe a cloud that rents containers."""

    # Its pods run the job's image on a disk of their own. Otherwise they use what their host has installed.
    runs_image: bool = True
    # Its pods are processes on the controller's own machine, so no other machine can end them.
    is_this_machine: bool = False
    # Its pods can't reach the controller's loopback addresses. An emulator's pods can.
    pods_are_remote: bool = True
    # A pod that exists can be missing from listings, and answer 404, for a moment.
    listing_is_eventual: bool = True
    # The time that should pass between two listings.
    listing_seconds: float = 5.0
    # A stopped pod's disk bills on, and the pod can't delete itself.
    bills_stopped_pods: bool = False
    # Its `charges` tells what each pod has really cost.
    reports_charges: bool = False
    # A job can reach nothing of its host or of other jobs. Otherwise a server keeps the provider from its users.
    is_sandbox: bool = True


@dataclass(frozen=True)
class Channel:
    """The way to a pod's agent: a client, and the base URL to use with it. The provider owns the client."""

    http: httpx.AsyncClient
    url: str
    # This gives further clients by number, for a caller that holds hundreds of requests open at once.
    more_http: Callable[[int], httpx.AsyncClient] | None = None
    # Where the pod itself speaks TLS, this is the key and certificate that it is given with the agent's code.
    tls_identity: str | None = field(default=None, repr=False)


class Provider(Protocol):
    """See `GPUProvider` for what each member must do."""

    account: str
    pod_prefix: str
    world: World
    listing: SharedListing

    @property
    def name(self) -> str: ...

    @property
    def capabilities(self) -> Capabilities: ...

    async def offers_for(self, demand: Demand, countries: Sequence[str]) -> list[Offer]: ...

    def listing_of(self, lease: Lease) -> SharedListing: ...

    async def room_to_create(self) -> None: ...

    async def create(self, offer: Offer, request: PodRequest) -> GPUInstance: ...

    async def delete(self, instance_id: str) -> bool: ...

    async def channel(self, lease: Lease) -> Channel: ...

    async def start_report(self, instance_id: str) -> StartReport: ...

    async def in_countries(self, data_center: str | None, countries: Sequence[str]) -> bool: ...
