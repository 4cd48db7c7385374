"""Pods rented from Vast.ai's marketplace."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any, Self

from podlease.errors import InputError, JobError, NetworkError
from podlease.jobs.env_names import holds_key
from podlease.leasing.instance import (
    CreateRefusedError,
    CreateUnclearError,
    GPUInstance,
    PodRequest,
    StartReport,
)
from podlease.leasing.lease import Lease
from podlease.leasing.provider import Capabilities, Channel
from podlease.market.demand import Demand
from podlease.market.offer import Offer
from podlease.providers.base import GPUProvider
from podlease.providers.docker_log import blames_image, pull_marks
from podlease.providers.vast.api import VastApi
from podlease.providers.vast.catalog import Catalog
from podlease.providers.vast.instances import country_of, label_for, read_instance, text
from podlease.providers.vast.key import REAL_API, VastSettings
from podlease.providers.vast.offers import LEAST_DISK_GB, ask_and_bid
from podlease.providers.vast.tls import PinnedChannels, identity
from podlease.settings import Settings, load_settings
from podlease.shared.messages import AGENT_PORT, TLS_VARIABLE
from podlease.shared.self_deletion import ApiRequest, SelfDeletion
from podlease.world import World

LISTING_SECONDS = 2.0
MAX_ENV_BYTES = 32_000
# A key that has listed the instances is trusted to rent for this long.
_KEY_TRUSTED_SECONDS = 60.0

_INSTANCE = "{api}/api/v0/instances/{id}/"
_RESERVED = ("CONTAINER_API_KEY", "CONTAINER_ID")
# Vast does not count a container's starts. One that its image can't run is reported as this many, a loop.
_ENDLESS_STARTS = 100


class VastProvider(GPUProvider):
    """Rents pods from Vast.ai. What it is not given comes from the environment and `.env`."""

    name = "vast"
    title = "Vast.ai"
    variables = VastSettings("VAST_API_KEY", "VAST_URL")

    def __init__(
        self, api_key: str | None = None, settings: Settings | None = None, *, world: World | None = None
    ) -> None:
        settings = settings or load_settings()
        key = (self.variables.read_key(settings) or "" if api_key is None else api_key).strip()
        if not key:
            raise InputError(
                "Renting from Vast.ai needs an API key. Make one in Vast's console, under Keys, "
                "and set VAST_API_KEY in the environment or in .env."
            )
        if not re.fullmatch(r"[!-~]+", key):
            raise InputError("The Vast.ai API key has a space or a character that no key has. Copy it again.")
        self._key, self.api_url = key, settings.vast_url
        super().__init__(world=world, pod_prefix=settings.pod_prefix)
        self.account = hashlib.sha256(f"{self.api_url} {key}".encode()).hexdigest()[:16]
        self._api = VastApi(lambda: self.http, self.api_url, key)
        self._catalog = Catalog(self._api, self.name)
        self._channels = PinnedChannels(self.world)
        self._self_deletion = SelfDeletion(
            *_RESERVED,
            probe=ApiRequest("GET", f"{_INSTANCE}?owner=me"),
            delete=(ApiRequest("DELETE", _INSTANCE),),
            stop=ApiRequest("PUT", _INSTANCE, '{"state": "stopped"}'),
            success_field="success",
            api_url=self.api_url,
        )
        # What each instance's host last said of it.
        self._status_messages: dict[str, str] = {}
        self._listed_at = float("-inf")

    @classmethod
    def from_settings(cls, settings: Settings, world: World | None) -> Self:
        return cls(settings=settings, world=world)

    @classmethod
    def is_configured(cls, settings: Settings) -> bool:
        """A key that Vast's client has saved does not say that podlease is to use the account."""
        return bool(settings.vast_api_key)

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            pods_are_remote=self.api_url.startswith(REAL_API),
            listing_seconds=LISTING_SECONDS,
            bills_stopped_pods=True,
            reports_charges=True,
        )

    async def offers(self, *, count: int = 1, countries: Sequence[str] = ()) -> list[Offer]:
        return await self.offers_for(Demand(count=count), countries)

    async def offers_for(self, demand: Demand, countries: Sequence[str]) -> list[Offer]:
        if demand.count < 1:
            raise InputError(f"A pod has at least one GPU, not {demand.count}.")
        return await self._catalog.offers(demand, countries)

    async def room_to_create(self) -> None:
        # A key that two-factor login has locked out can still search, but could not destroy what it rented.
        if self.world.now() - self._listed_at > _KEY_TRUSTED_SECONDS:
            await self.listing.fresh()
        await self._api.paces["create"].until_free()

    async def create(self, offer: Offer, request: PodRequest) -> GPUInstance:
        if not offer.in_stock:
            raise CreateRefusedError("Vast.ai has no free machine that meets the job's demand")
        if request.registry:
            raise CreateRefusedError("Vast.ai stores no registry login for `registry` to name")
        ask, bid = ask_and_bid(offer)
        body = self._create_body(request) | ({} if bid is None else {"price": bid})
        if not self._catalog.take(ask):
            raise CreateRefusedError("another job has just asked for that machine")
        try:
            instance_id = await self._api.create(ask, body)
        except (NetworkError, JobError, CreateUnclearError):
            self._catalog.put_back(ask)
            raise
        self._catalog.rented()
        return GPUInstance(
            instance_id,
            self.name,
            offer.gpu_type or "",
            name=request.name,
            lease_id=request.lease_id,
            data_center=next(iter(offer.data_centers), None),
        )

    async def list_instances(self) -> list[GPUInstance]:
        rows = await self._api.instances()
        pods = [read_instance(row, self.name) for row in rows]
        self._status_messages = {str(row["id"]): text(row, "status_msg") for row in rows}
        self._listed_at = self.world.now()
        return pods

    async def delete(self, instance_id: str) -> bool:
        await self._channels.forget(instance_id)
        return await self._api.destroy(instance_id)

    async def channel(self, lease: Lease) -> Channel:
        if not lease.url:
            raise NetworkError("the pod has no address yet")
        return self._channels.to(lease, lease.url)

    async def system_log(self, instance_id: str) -> list[str]:
        return await self._api.host_log(instance_id)

    async def start_report(self, instance_id: str) -> StartReport:
        try:
            lines = await self.system_log(instance_id)
        except NetworkError:
            lines = []
        if (said := self._status_messages.get(instance_id)) and said not in lines:
            lines.append(said)
        return StartReport(lines, pull_marks(lines), _ENDLESS_STARTS if any(map(blames_image, lines)) else 0)

    async def charges(self, since: float) -> dict[str, float]:
        return await self._api.charges(since, self.world.now())

    async def in_countries(self, data_center: str | None, countries: Sequence[str]) -> bool:
        return country_of(data_center) in {code.upper() for code in countries}

    async def aclose(self) -> None:
        await self._channels.aclose()
        await super().aclose()

    def _create_body(self, request: PodRequest) -> dict[str, Any]:
        env = {
            **request.env,
            **self._self_deletion.env(),
            TLS_VARIABLE: identity(request.token, "boot").packed,
            f"-p {AGENT_PORT}:{AGENT_PORT}": "1",
        }
        self._check_env(env)
        program, *arguments = [*request.entrypoint, *request.cmd]
        return {
            "client_id": "me",
            "image": request.image,
            "label": label_for(request.name, request.lease_id),
            "disk": max(request.disk_gb, LEAST_DISK_GB),
            # With any other run type, Vast puts in an entrypoint of its own.
            "runtype": "args",
            "onstart": program,
            "args": arguments,
            "user": "root",
            "env": env,
            # Without this, Vast makes a stopped instance when the GPUs are taken.
            "cancel_unavail": True,
        }

    def _check_env(self, env: dict[str, str]) -> None:
        for name, value in env.items():
            if not isinstance(value, str) or re.search("[\x00\n\ud800-\udfff]", value):
                raise InputError(f"The value of {name} in `env_vars` must be one line of text on Vast.ai.")
            if name in _RESERVED:
                raise InputError(f"Remove {name} from `env_vars`: the pod needs Vast's own to delete itself.")
            if holds_key(value, self._key):
                raise InputError(
                    f"Remove {name} from `env_vars`: the account's Vast.ai key must stay off pods."
                )
        if (size := len(json.dumps(env))) > MAX_ENV_BYTES:
            raise InputError(
                f"The pod's environment has {size:,} bytes, and Vast.ai takes {MAX_ENV_BYTES:,}. "
                "Move long values out of `env_vars`."
            )
