"""One emulated Vast.ai account, reached through an httpx transport or, with `serve_vast`, over loopback."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import httpx

from podlease.errors import InputError
from podlease.testing.machines.api import HANG_SECONDS
from podlease.testing.machines.emulator import BaseEmulator
from podlease.testing.machines.faults import Faults
from podlease.testing.machines.fleet import Fleet
from podlease.testing.machines.pods import ContainerRuntime, IdleRuntime, Pod
from podlease.testing.machines.processes import ProcessRuntime
from podlease.testing.machines.server import serve_emulator
from podlease.testing.vast.api import Api
from podlease.testing.vast.contracts import Contract
from podlease.testing.vast.machines import MACHINES, Machine
from podlease.testing.vast.traps import Traps
from podlease.world import World

API_KEY = "vast-emulator-account-key"
_HOST = "vast.invalid"  # a name that can never resolve
_FIRST_ID = 7_000_001
_FIRST_PORT = 20_001


class VastEmulator(BaseEmulator):
    """An emulated Vast.ai account. Use it with `async with`, and hand `.world` and `.env` to the code under test.

    As on Vast, no proxy stands before a pod. With real processes, a pod's address is its own socket.
    """

    def __init__(
        self,
        world: World | None = None,
        backend: ContainerRuntime | None = None,
        *,
        faults: Faults | None = None,
        traps: Traps | None = None,
        machines: Sequence[Machine] = MACHINES,
        latency: float = 0.0,
        url: str = f"http://{_HOST}",
    ) -> None:
        fleet = Fleet(
            world or World(),
            backend or IdleRuntime(),
            faults or Faults(),
            [machine.gpu for machine in machines],
            new_id=lambda: str(_FIRST_ID + len(self._fleet.all)),
            pod_variables=self._pod_variables,
            describe=lambda pod: self.contract(pod).row(pod, self.world.now(), self._address(pod)),
        )
        self.traps = traps or Traps()
        self._vast = Api(fleet, API_KEY, url, machines, self.traps)
        # A test may change this list.
        self.machines = self._vast.machines
        self._url = httpx.URL(url)
        super().__init__(self._vast, url=url, api_url=url, latency=latency)

    @property
    def env(self) -> dict[str, str]:
        """The variables that point podlease at this emulator."""
        return {"VAST_API_KEY": self.api_key, "VAST_URL": self.api_url}

    @property
    def rows_today(self) -> int:
        """How much of today's search quota is used."""
        return self._vast.limits.rows_today

    def contract(self, pod: Pod) -> Contract:
        """The pod's machine, disk and kind of rental."""
        return self._vast.contracts.get(pod.id) or Contract(self.machines[0])

    def bill(self) -> dict[str, float]:
        """USD so far for each pod of `history`, with its disk and its traffic."""
        return {pod.id: self.contract(pod).bill(pod, self.world.now()) for pod in self.history}

    def outbid(self, pod_id: str, seconds: float | None = None) -> None:
        """Stop a bid's instance, as a higher bid does. It starts again by itself if that ends after `seconds`."""
        pod = self._live(pod_id)
        machine_id = self.contract(pod).machine.id
        if not self.contract(pod).is_bid:
            raise InputError(f"instance {pod_id} was rented on demand, so it can't be outbid")

        def win_again() -> None:
            self._vast.held_by_others.discard(machine_id)
            if pod.deleted_at is None and not pod.billing and self._loop is not None:
                self._fleet.start(pod, keep_disk=True)

        self._vast.held_by_others.add(machine_id)
        self.stop(pod_id)
        if seconds is not None:
            self._on_loop(lambda: asyncio.get_running_loop().call_later(seconds, win_again))

    def go_offline(self, pod_id: str) -> None:
        """Cut the pod's host off from Vast and from the internet."""
        pod = self._live(pod_id)
        self.contract(pod).offline, pod.host.proxy, pod.host.reaches_api = True, "silent", False

    async def handle(self, request: httpx.Request) -> httpx.Response:
        if request.url.port != self._url.port:
            return await self._to_pod(request)
        if not request.url.path.startswith("/logs/"):
            return await self._api.handle(request)
        # On Vast another host keeps the logs, so a key that is sent here has leaked.
        pod = self._fleet.all.get(request.url.path.removeprefix("/logs/"))
        if pod is None or "Authorization" in request.headers:
            return httpx.Response(403, text="AccessDenied")
        return httpx.Response(200, text="\n".join(line.text for line in pod.log if line.source == "system"))

    async def _to_pod(self, request: httpx.Request) -> httpx.Response:
        pod = self._fleet.live.get(str((request.url.port or 0) - _FIRST_PORT + _FIRST_ID))
        if pod is not None and pod.host.proxy == "silent":
            await asyncio.sleep(HANG_SECONDS)
            raise httpx.ReadTimeout("no answer came", request=request)
        if pod is None or pod.status != "RUNNING" or pod.host.proxy == "down":
            raise httpx.ConnectError("connection refused", request=request)
        return await self._fleet.runtime.request(pod, request)

    def _address(self, pod: Pod) -> tuple[str, int]:
        runtime = self._fleet.runtime
        if isinstance(runtime, ProcessRuntime) and not pod.foreign:
            return "127.0.0.1", runtime.port(pod)
        return self._url.host, int(pod.id) - _FIRST_ID + _FIRST_PORT

    def _pod_variables(self, pod: Pod) -> dict[str, str]:
        host, port = self._address(pod)
        return {
            "CONTAINER_ID": pod.id,
            "CONTAINER_API_KEY": pod.key,
            "VAST_CONTAINERLABEL": f"C.{pod.id}",
            "PUBLIC_IPADDR": host,
            "GPU_COUNT": str(pod.count),
            "VAST_TCP_PORT_5000": str(port),
        }


def serve_vast(
    *,
    faults: Faults | None = None,
    traps: Traps | None = None,
    machines: Sequence[Machine] = MACHINES,
    **options: Any,
) -> AbstractContextManager[VastEmulator]:
    """A Vast.ai emulator whose pods are local processes. It takes `port`, `folder` and the like as `serve` does."""

    def make(runtime: ContainerRuntime, url: str) -> VastEmulator:
        return VastEmulator(backend=runtime, faults=faults, traps=traps, machines=machines, url=url)

    return serve_emulator(make, **options)
