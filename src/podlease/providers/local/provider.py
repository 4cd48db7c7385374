"""A pod as a process tree in a scratch folder on this machine. It is no sandbox."""

import asyncio
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from podlease.errors import JobError, NetworkError
from podlease.leasing.instance import GPUInstance, PodRequest
from podlease.leasing.provider import Capabilities
from podlease.market.offer import Offer, measured_offer
from podlease.providers.base import THIS_MACHINE, GPUProvider
from podlease.settings import Settings, load_settings
from podlease.shared.pod_folders import FolderPod, PodFolders
from podlease.shared.probe import probe
from podlease.shared.reasons import Reason
from podlease.world import World


def model_maker(cache: Path) -> dict[str, str]:
    """Tells an agent that has no vLLM which command makes a model ready for llama-server."""
    command = [sys.executable, "-P", "-m", "podlease.providers.local.model", "{model}", str(cache)]
    return {"PODLEASE_POD_MODEL_MAKER": json.dumps(command)}


class LocalProvider(GPUProvider):
    """Runs each pod on this machine, at no cost."""

    name = "local"
    title = "this machine"
    rents = False
    lags = False

    def __init__(self, settings: Settings | None = None, *, world: World | None = None) -> None:
        self._settings = settings or load_settings()
        super().__init__(world=world, pod_prefix=self._settings.pod_prefix)
        self._folders = PodFolders(self._settings.home / "pods", "local-")
        self._offer: Offer | None = None

    @classmethod
    def from_settings(cls, settings: Settings, world: World | None) -> Self:
        return cls(settings, world=world)

    @property
    def capabilities(self) -> Capabilities:
        return THIS_MACHINE

    async def offers(self, *, count: int = 1, countries: Sequence[str] = ()) -> list[Offer]:
        self._offer = self._offer or measured_offer(self.name, probe())
        return [self._offer]

    async def create(self, offer: Offer, request: PodRequest) -> GPUInstance:
        env = {"HF_ENDPOINT": self._settings.hf_endpoint, **request.env, **model_maker(self._settings.cache)}
        arguments = [*request.entrypoint[1:], *request.cmd]
        try:
            pod = self._folders.start(request.name, request.lease_id, offer.gpu_type, arguments, env)
        except OSError as error:
            problem = f"Could not start a local pod in {self._folders.root}: {error}"
            raise JobError(Reason.BAD_HOST, problem) from error
        return self._instance(pod)

    async def list_instances(self) -> list[GPUInstance]:
        try:
            return [self._instance(pod) for pod in self._folders.pods()]
        except OSError as error:
            raise NetworkError(f"The local pods can't be listed: {error}") from error

    async def delete(self, instance_id: str) -> bool:
        existed = self._folders.has(instance_id)
        while existed and self._folders.kill(instance_id):
            await asyncio.sleep(0.01)
        self._folders.remove(instance_id)
        return existed

    async def system_log(self, instance_id: str) -> list[str]:
        return self._folders.log(instance_id)

    async def aclose(self) -> None:
        self._folders.abandon()
        await super().aclose()

    def _instance(self, pod: FolderPod) -> GPUInstance:
        return GPUInstance(
            pod.id,
            self.name,
            pod.gpu or "",
            ip_address="127.0.0.1",
            status="running" if pod.running else "stopped",
            name=pod.name,
            lease_id=pod.lease,
            url=pod.url,
        )
