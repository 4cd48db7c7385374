"""The emulated accounts of a simulated run, seen as one. A provider joins with one line in `EMULATORS`."""

import contextlib
from pathlib import Path

import httpx
import pytest
from support.emulator import FEW_TYPES
from support.simulation.processes import CURRENT
from support.simulation.ssh_hosts import SimulatedSshProvider, SshEmulator

from podlease.providers import GPUProvider, VastProvider
from podlease.providers.registry import PROVIDERS, provider_names
from podlease.providers.runpod import api, rate_limit
from podlease.settings import Settings, variable
from podlease.testing import Emulator, VastEmulator
from podlease.testing.vast import Machine

# One L40S is cheaper than the RunPod emulator's and the rest are dearer. So a job that may use both providers
# starts here, and moves to RunPod when that machine fails. Traffic is cheap, as the budgets are small.
VAST_MACHINES = [
    Machine(number, gpu_name, price, datacenter=is_secure, traffic_cost=2e-5)
    for number, (gpu_name, price, is_secure) in enumerate(
        [
            ("L40S", 0.73, True),
            ("L40S", 0.88, True),
            ("L40S", 0.89, True),
            ("L40S", 0.87, False),
            ("L40S", 0.88, False),
            ("A40", 0.42, True),
        ],
        1,
    )
]

EMULATORS = {
    "runpod": lambda world, runtime, faults: Emulator(world, runtime, faults=faults, gpu_types=FEW_TYPES),
    "vast": lambda world, runtime, faults: VastEmulator(
        world, runtime, faults=faults, machines=VAST_MACHINES
    ),
    "ssh": SshEmulator,
}


def _limiter_of_this_process(account):
    """Simulated processes share a loop, but each real one has a rate limiter of its own."""
    return rate_limit.limiter_for((account, CURRENT.get()))


class Accounts:
    """One emulator for each provider in a list with commas. They share their faults and their runtime."""

    def __init__(self, providers, world, runtime, faults):
        self.of = {name: EMULATORS[name](world, runtime, faults) for name in provider_names(providers)}
        self._by_host = {httpx.URL(each.api_url).host: each for each in self.of.values()}
        self._env = {name: value for each in self.of.values() for name, value in each.env.items()}
        known = {
            name: self._env[variable(name)] for name in Settings.model_fields if variable(name) in self._env
        }
        self.settings = Settings(home=Path("unused"), provider=providers, **known)
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self):
        patch = self._stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(VastProvider, "channel", GPUProvider.channel)  # A scripted pod speaks no TLS.
        patch.setitem(PROVIDERS, SimulatedSshProvider.name, SimulatedSshProvider)
        patch.setattr(api, "limiter_for", _limiter_of_this_process)
        for name, value in self._env.items():
            patch.setenv(name, value)
        for emulator in self.of.values():
            await self._stack.enter_async_context(emulator)
        return self

    async def __aexit__(self, *error):
        await self._stack.aclose()

    @property
    def pods(self):
        return [pod for pod in self.history if pod.deleted_at is None]

    @property
    def history(self):
        pods = [pod for each in self.of.values() for pod in each.history]
        return sorted(pods, key=lambda pod: pod.created_at)

    @property
    def calls(self):
        return [call for each in self.of.values() for call in each.calls]

    @property
    def api_keys(self):
        return [each.api_key for each in self.of.values()]

    def bill(self):
        return {pod_id: usd for each in self.of.values() for pod_id, usd in each.bill().items()}

    def add_foreign_pods(self, name, env=None):
        return [each.add_foreign_pod(name, env) for each in self.of.values()]

    def restart(self, pod_id, **options):
        self._owner(pod_id).restart(pod_id, **options)

    def stop(self, pod_id):
        self._owner(pod_id).stop(pod_id)

    def delete(self, pod_id):
        self._owner(pod_id).delete(pod_id)

    def route(self, request):
        return self._by_host[request.url.host].route(request)

    async def handle(self, request):
        return await self._by_host[request.url.host].handle(request)

    def _owner(self, pod_id):
        return next(each for each in self.of.values() if any(pod.id == pod_id for pod in each.pods))
