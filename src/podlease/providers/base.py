"""The base class of providers. An adapter supplies `offers`, `create`, `list_instances` and `delete`."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import httpx

from podlease.concurrency import uninterrupted
from podlease.errors import CommandError, NetworkError, NotFoundError
from podlease.leasing.agent_client import AgentClient
from podlease.leasing.instance import GPUInstance, GPUProviderConfig, PodRequest, StartReport
from podlease.leasing.lease import Lease
from podlease.leasing.ledger import Ledger, MemoryLedger
from podlease.leasing.listing import SharedListing
from podlease.leasing.provider import Capabilities, Channel
from podlease.leasing.release import release_all
from podlease.leasing.rent import Renter
from podlease.market.demand import Demand
from podlease.market.offer import Offer
from podlease.settings import Settings, environment
from podlease.shared.reasons import Reason
from podlease.shared.self_deletion import SelfDeletion
from podlease.world import World

THIS_MACHINE = Capabilities(
    runs_image=False,
    is_sandbox=False,
    is_this_machine=True,
    pods_are_remote=False,
    listing_is_eventual=False,
    listing_seconds=0.05,
)


@dataclass(frozen=True)
class ProviderSettings:
    """The environment variables that a provider reads. Messages and `doctor` name them."""

    # The account's key. It is masked in logs, and no job may send it to a pod.
    key: str | None = None
    # The address of the provider's API.
    api_url: str | None = None
    # The address through which pods are reached, where that can be set.
    channel_url: str | None = None

    def read_key(self, settings: Settings) -> str | None:
        """The key's value, from the field of `settings` that has its name, or else from the environment."""
        if self.key is None:
            return None
        if self.key.lower() in Settings.model_fields:
            return str(getattr(settings, self.key.lower()) or "") or None
        return environment().get(self.key, "").strip() or None


class GPUProvider(ABC):
    """An adapter to whoever rents out pods. One instance serves one event loop.

    Use it as `async with provider:`, or call `aclose` when done.
    """

    name: ClassVar[str]
    # The name as people write it.
    title: ClassVar[str] = "the provider"
    variables: ClassVar[ProviderSettings] = ProviderSettings()
    # A subclass that declares no `capabilities` may set these two instead: whether its pods cost money and
    # run an image, and whether its listings are eventually consistent.
    rents: ClassVar[bool] = True
    lags: ClassVar[bool] = True
    # Such a subclass may not know of `SelfDeletion` either. Its pods then get this one, which the registry sets.
    inherited_self_deletion: ClassVar[SelfDeletion]
    # The address of the API, for messages.
    api_url = ""
    # Tells one account from another, without giving its key away. One account's listing says nothing
    # about another's pods.
    account = ""

    def __init__(self, *, world: World | None = None, pod_prefix: str = "fishcloud-sim") -> None:
        self.world = world or World()
        self.pod_prefix = pod_prefix
        self.listing = SharedListing(self.list_instances, self.capabilities.listing_seconds)
        self._own = MemoryLedger()
        self._more_http: dict[int, httpx.AsyncClient] = {}

    @classmethod
    def from_settings(cls, settings: Settings, world: World | None) -> Self:
        """How the registry makes the provider. Raises `InputError` if a setting that it needs is missing."""
        return cls(world=world, pod_prefix=settings.pod_prefix)

    @classmethod
    def is_configured(cls, settings: Settings) -> bool:
        """Whether the user has set the provider up."""
        return cls.variables.key is None or cls.variables.read_key(settings) is not None

    def check_settings(self) -> None:  # noqa: B027
        """Raise `InputError` if a setting is missing that new jobs need, and that ending the old ones does not."""

    @property
    def capabilities(self) -> Capabilities:
        return replace(Capabilities() if self.rents else THIS_MACHINE, listing_is_eventual=self.lags)

    @abstractmethod
    async def offers(self, *, count: int = 1, countries: Sequence[str] = ()) -> list[Offer]:
        """What can be rented with `count` GPUs, in any of `countries` if there are any.

        Each offer has an id of its own, and names its GPU as `market.gpus.table` does.
        """

    async def offers_for(self, demand: Demand, countries: Sequence[str]) -> list[Offer]:
        """The offers to rank for a demand. A provider with too many to list, or that bills for use, overrides it."""
        return await self.offers(count=demand.count, countries=countries)

    @abstractmethod
    async def create(self, offer: Offer, request: PodRequest) -> GPUInstance:
        """Ask for one pod, once, and within a time limit.

        Raises `CreateRefusedError` (try another offer), `CreateUnclearError` (the pod may exist),
        `NetworkError` (surely not made: try again) or `JobError` (surely not made, and no offer will do).
        The pod's environment must tell boot how the pod deletes itself. Its `url` may stay empty until a
        listing has it.
        """

    @abstractmethod
    async def list_instances(self) -> list[GPUInstance]:
        """Every pod of the account. A listing is complete, or raises `NetworkError`."""

    @abstractmethod
    async def delete(self, instance_id: str) -> bool:
        """Ask once for a pod's deletion. False if the provider knows no such pod; else `NetworkError`."""

    def listing_of(self, lease: Lease) -> SharedListing:
        """The listing that has the lease's pod if it exists. It may be narrower than the whole account's."""
        return self.listing

    async def channel(self, lease: Lease) -> Channel:
        """The way to the lease's agent, or `NetworkError` if there is none yet. It is asked for at each call.

        The token and the job's secrets travel over it, so it must be encrypted wherever it leaves the machine.
        """
        if not lease.url:
            raise NetworkError("the pod has no address yet")
        return Channel(self.http, lease.url, self._numbered_http)

    def open_address(self, lease: Lease) -> str | None:
        """The pod's address if any HTTP client can use it, or None if only this provider's `channel` can."""
        return lease.url if type(self).channel is GPUProvider.channel else None

    async def room_to_create(self) -> None:  # noqa: B027
        """Wait until the next `create` can be sent at once. A cancel here leaves nothing behind."""

    async def system_log(self, instance_id: str) -> list[str]:
        """The last lines of the host's log: the only witness when a container never starts."""
        return []

    async def start_report(self, instance_id: str) -> StartReport:
        """What the host's log says of the pod's start. By default its lines are shown, and not interpreted."""
        return StartReport(await self.system_log(instance_id))

    async def charges(self, since: float) -> dict[str, float]:
        """The USD charged for each pod since then, by its id. Only a provider that `reports_charges` is asked."""
        return {}

    async def in_countries(self, data_center: str | None, countries: Sequence[str]) -> bool:
        """Whether a data center is known to lie in one of the countries."""
        return True

    @functools.cached_property
    def http(self) -> httpx.AsyncClient:
        return self.world.http()

    async def provision(self, config: GPUProviderConfig, ledger: Ledger | None = None) -> GPUInstance:
        """Walk the ranked offers until one is rented, and wait until its agent answers.

        However this fails or is cancelled, what it rented is deleted first.
        """
        if self.rents and type(self).capabilities is GPUProvider.capabilities:
            config = replace(config, env_vars=self.inherited_self_deletion.env() | (config.env_vars or {}))
        return self.ready_instance(await Renter({self.name: self}, config, ledger or self._own).rent())

    async def get_status(self, instance_id: str) -> GPUInstance:
        """A pod as it is now. One that this object provisioned counts as running once its agent answers."""
        lease = self._lease_of(instance_id)
        pods = (await (self.listing if lease is None else self.listing_of(lease)).fresh()).pods
        pod = next((pod for pod in pods if pod.instance_id == instance_id), None)
        if lease is None or (pod is not None and pod.status not in ("running", "provisioning")):
            return pod or GPUInstance(instance_id, self.name, "", status="terminated")
        lease.listed = lease.listed or pod is not None
        if pod is not None or not lease.listed:
            with contextlib.suppress(NetworkError):
                await AgentClient(self.channel, lease).health()
                return self.ready_instance(lease, pod)
        return replace(self.ready_instance(lease, pod), status="provisioning" if pod else "terminated")

    async def terminate(self, instance_id: str) -> None:
        """Delete a pod and confirm that it is gone, or raise `ReleaseUnconfirmedError`. Safe to repeat."""
        lease = self._lease_of(instance_id)
        # Creates that were answered unclearly on the way may have left pods too.
        strays = [each for each in self._own.leases.values() if each.end_reason == Reason.UNANSWERED]
        if lease is None:
            lease = Lease(
                self.world.token(), "", self.name, self.account, None, None, 0, {}, 0, 0, pod_id=instance_id
            )
        leases = [lease, *(stray for stray in strays if stray is not lease)]
        await uninterrupted(self.release(leases, self._own, Reason.TERMINATED))

    async def execute_command(self, instance_id: str, command: str | list[str]) -> str:
        """Run a shell line or an argument list on a pod that this object provisioned, and give its output.

        Raises `CommandError` if it exits with a code other than 0.
        """
        lease = self._lease_of(instance_id)
        if lease is None:
            raise NotFoundError(
                f"Pod {instance_id} was not provisioned by this object, or has been released."
            )
        pieces = [
            piece async for piece in AgentClient(self.channel, lease, 0).run(self.world.token(), command)
        ]
        output = "".join(piece.text for piece in pieces)
        if pieces[-1].exit_code:
            raise CommandError(pieces[-1].exit_code, output)
        return output

    async def release(self, leases: Sequence[Lease], ledger: Ledger, reason: str) -> None:
        """Release leases side by side. One that can't be confirmed does not hold the others up."""
        await release_all({self.name: self}, leases, ledger, reason)

    def ready_instance(self, lease: Lease, pod: GPUInstance | None = None) -> GPUInstance:
        """The lease's pod, described as running."""
        pod = pod or GPUInstance(
            lease.pod_id or "",
            self.name,
            lease.gpu_type or "",
            lease_id=lease.id,
            url=lease.url or "",
            cloud=lease.cloud,
            price_per_hour=lease.price_per_hour,
            data_center=lease.data_center,
        )
        return replace(pod, status="running", ip_address=pod.ip_address or httpx.URL(pod.url).host)

    async def aclose(self) -> None:
        if "http" in vars(self):
            await vars(self).pop("http").aclose()
        while self._more_http:
            await self._more_http.popitem()[1].aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    def _numbered_http(self, number: int) -> httpx.AsyncClient:
        if number not in self._more_http:
            self._more_http[number] = self.world.http()
        return self._more_http[number]

    def _lease_of(self, instance_id: str) -> Lease | None:
        return next((lease for lease in self._own.leases.values() if lease.pod_id == instance_id), None)
