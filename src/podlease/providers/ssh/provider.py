"""A pod as a process tree on one of the user's own machines. It is no sandbox."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Self, TypeVar

from podlease.errors import InputError, NetworkError
from podlease.leasing.instance import CreateRefusedError, GPUInstance, PodRequest
from podlease.leasing.lease import Lease
from podlease.leasing.listing import PartialListingError, SharedListing
from podlease.leasing.provider import Capabilities, Channel
from podlease.market.demand import Demand
from podlease.market.offer import Offer
from podlease.parsing.ssh import parse_command, parse_host, parse_hosts
from podlease.providers.base import GPUProvider, ProviderSettings
from podlease.providers.ssh.connection import Connector, UnusableHostError
from podlease.providers.ssh.host import Host, HostFacts
from podlease.providers.ssh.offers import PROVIDER, host_offers, unusable_offer
from podlease.providers.ssh.openssh import OpenSsh
from podlease.settings import Settings, load_settings
from podlease.shared.pod_folders import FolderPod
from podlease.world import World

T = TypeVar("T")

LISTING_SECONDS = 1.0


class SshProvider(GPUProvider):
    """Runs each pod on a host of PODLEASE_SSH_HOSTS, at no cost.

    An offer's id is `HOST/KIND OF CARD`, and a pod's is `HOST/FOLDER`.
    """

    name = PROVIDER
    title = "your SSH hosts"
    variables = ProviderSettings(api_url="PODLEASE_SSH_DIR")

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        world: World | None = None,
        connector: Connector | None = None,
    ) -> None:
        self._settings = settings = settings or load_settings()
        self._named = parse_hosts(settings.ssh_hosts or "")
        super().__init__(world=world, pod_prefix=settings.pod_prefix)
        # Each lease names its host, so only the folder decides whether a pod can be seen.
        self.account = hashlib.sha256(settings.ssh_dir.encode()).hexdigest()[:16]
        self._connector = connector or OpenSsh(parse_command(settings.ssh_command))
        self._hosts: dict[str, Host] = {}
        self._listings: dict[str, SharedListing] = {}
        self._configured = [self._host(each.name).name for each in self._named]

    @classmethod
    def from_settings(cls, settings: Settings, world: World | None) -> Self:
        return cls(settings, world=world)

    @classmethod
    def is_configured(cls, settings: Settings) -> bool:
        return bool(parse_hosts(settings.ssh_hosts or ""))

    def check_settings(self) -> None:
        if not self._named:
            raise InputError(
                "The ssh provider needs PODLEASE_SSH_HOSTS: the machines to run on, such as box1,me@box2:2222."
            )

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            runs_image=False,
            is_sandbox=False,
            pods_are_remote=not all(host.is_loopback for host in self._named),
            # A create whose connection has dropped may still be carried out after the next listing.
            listing_is_eventual=True,
            listing_seconds=LISTING_SECONDS,
        )

    async def inspect_hosts(self, seconds: float | None = None) -> dict[str, HostFacts | NetworkError]:
        """The facts of each host, or why it can't be used. `seconds` shortens the usual wait for them."""
        self.check_settings()

        async def inspect(host: Host) -> HostFacts:
            try:
                async with asyncio.timeout(seconds):
                    return await host.inspect()
            except TimeoutError:
                raise NetworkError(f"Host {host.name} did not describe itself in {seconds:.0f} s.") from None

        return await self._on_each_host(inspect)

    async def offers(self, *, count: int = 1, countries: Sequence[str] = ()) -> list[Offer]:
        return await self.offers_for(Demand(count=count), countries)

    async def offers_for(self, demand: Demand, countries: Sequence[str]) -> list[Offer]:
        offers, down = [], []
        for host, found in (await self.inspect_hosts()).items():
            if isinstance(found, HostFacts):
                offers += host_offers(host, found, demand)
                continue
            offers.append(unusable_offer(host, str(found)))
            if not isinstance(found, UnusableHostError):
                down.append(str(found))
        if len(down) == len(self._configured):
            raise NetworkError(" ".join(down))
        return offers

    async def create(self, offer: Offer, request: PodRequest) -> GPUInstance:
        name, _, kind = offer.id.partition("/")
        if name not in self._configured:
            raise CreateRefusedError(f"{name} is not in PODLEASE_SSH_HOSTS")
        host, hub = self._hosts[name], self._settings.hf_endpoint
        # A host keeps its own address of the Hub, unless the controller was given one.
        env = {} if hub == Settings.model_fields["hf_endpoint"].default else {"HF_ENDPOINT": hub}
        try:
            pod = await host.create(request, kind, offer.count, env | request.env)
        except NetworkError as error:
            if len(self._configured) == 1:
                raise
            raise CreateRefusedError(str(error)) from error  # The other hosts are still worth a try.
        return self._instance(host, pod)

    async def list_instances(self) -> list[GPUInstance]:
        found = await self._on_each_host(self._pods_of)
        pods = [pod for each in found.values() if isinstance(each, list) for pod in each]
        if unknown := {host: each for host, each in found.items() if isinstance(each, NetworkError)}:
            cure = "If a host is gone for good, take it out of PODLEASE_SSH_HOSTS."
            raise PartialListingError(" ".join([*map(str, unknown.values()), cure]), pods, frozenset(unknown))
        return pods

    def listing_of(self, lease: Lease) -> SharedListing:
        """The listing of the lease's host alone, so that a host that is down holds up no other's jobs.

        A host that has left the settings is still asked until the deadline, by which its pod has ended itself.
        """
        name = lease.machine_id or (lease.pod_id or "").partition("/")[0]
        if name not in self._configured and self.world.now() >= lease.deadline:
            return SharedListing(_no_pods, 0)
        host = self._host(name)
        if name not in self._listings:
            self._listings[name] = SharedListing(lambda: self._pods_of(host), LISTING_SECONDS)
        return self._listings[name]

    async def delete(self, instance_id: str) -> bool:
        host, _, pod = instance_id.partition("/")
        return host in self._hosts and await self._hosts[host].delete(pod)

    async def channel(self, lease: Lease) -> Channel:
        if not (lease.pod_id and lease.url):
            raise NetworkError("the pod has no address yet")
        host, _, pod = lease.pod_id.partition("/")
        if not (port := lease.url.rpartition(":")[2]).isdecimal():
            raise NetworkError(f"Host {host} gave no port for the pod")
        return await self._host(host).channel(pod, int(port))

    async def system_log(self, instance_id: str) -> list[str]:
        host, _, pod = instance_id.partition("/")
        return await self._hosts[host].log(pod) if host in self._hosts else []

    async def aclose(self) -> None:
        for host in self._hosts.values():
            await host.close()
        await super().aclose()

    def _host(self, name: str) -> Host:
        if name not in self._hosts:
            self._hosts[name] = Host(parse_host(name), self._settings.ssh_dir, self._connector)
        return self._hosts[name]

    async def _on_each_host(self, ask: Callable[[Host], Awaitable[T]]) -> dict[str, T | NetworkError]:
        async def outcome(name: str) -> T | NetworkError:
            try:
                return await ask(self._hosts[name])
            except NetworkError as error:
                return error

        outcomes = await asyncio.gather(*map(outcome, self._configured))
        return dict(zip(self._configured, outcomes, strict=True))

    async def _pods_of(self, host: Host) -> list[GPUInstance]:
        return [self._instance(host, pod) for pod in await host.pods()]

    def _instance(self, host: Host, pod: FolderPod) -> GPUInstance:
        return GPUInstance(
            f"{host.name}/{pod.id}",
            self.name,
            pod.gpu or "",
            status="running" if pod.running else "stopped",
            name=pod.name,
            lease_id=pod.lease,
            # No HTTP client takes this, so none can mistake the host's loopback address for its own.
            url=pod.url.replace("http://", "ssh://", 1),
            ip_address="127.0.0.1",
            data_center=host.name,
        )


async def _no_pods() -> list[GPUInstance]:
    return []
