"""SSH hosts in virtual time. The real provider runs, with these connections in the place of `ssh` processes.

Each login and request crosses the simulated network as an HTTP call, so it meets the faults that a provider's
API meets. Any failure drops the connection. A pod whose proxy is `down` has a tunnel that drops, and one whose
proxy is `silent` has a host that can't be reached at all.
"""

import asyncio
import contextlib
import json
from dataclasses import asdict

import httpx

from podlease.errors import NetworkError
from podlease.market import properties as names
from podlease.pod import boot
from podlease.providers import Channel, SshProvider
from podlease.providers.ssh.host import HostCard, HostFacts
from podlease.providers.ssh.openssh import explained
from podlease.shared.pod_folders import FolderPod
from podlease.testing.machines.api import HANG_SECONDS, EmulatedApi, Route
from podlease.testing.machines.catalog import GPU_TYPES
from podlease.testing.machines.emulator import BaseEmulator
from podlease.testing.machines.fleet import Fleet
from podlease.testing.machines.pods import Rental

# Each host, and how many cards it has.
HOSTS = {"box1": 1, "box2": 2}
_URL, _KEY = "http://ssh.invalid", "the-users-ssh-key"
_GPU = next(gpu for gpu in GPU_TYPES if gpu.id == "NVIDIA L40S")
_CARD = {names.MODEL: _GPU.id, names.MEMORY: 45, names.CUDA_VERSION: "13.0", names.CAPABILITY: "8.9"}
_CALLS = {"login": "get", "inspect": "catalog", "listen": "catalog", "pods": "list", "log": "logs"}
# A pod's port is its number plus this, and the port at which a tunnel is tried is this itself.
_FIRST_PORT = 40000


class SimulatedSshProvider(SshProvider):
    def __init__(self, settings, *, world):
        super().__init__(settings, world=world, connector=_Connector(self))


class _Connector:
    def __init__(self, provider):
        self._provider = provider

    async def session(self, host):
        return await _Connection(self._provider.http, host).logged_in()

    async def tunnel(self, host, port):
        return await _Connection(self._provider.http, host, port).logged_in()


class _Connection:
    """A session or a tunnel. It is its own channel's HTTP client."""

    def __init__(self, http, host, port=None):
        self._http, self._host = http, host
        self._lines, self._in_flight = asyncio.Queue(), set()
        self.channel = Channel(self, f"{_URL}/ports/{host.name}/{port}")
        self.is_open = True

    async def logged_in(self):
        await self._call("login", {})
        return self

    def send(self, line):
        """What has been sent arrives, whatever becomes of the task that waits for the answer."""
        self._in_flight.add(task := asyncio.ensure_future(self._carry(json.loads(line))))
        task.add_done_callback(self._in_flight.discard)

    async def receive(self):
        if isinstance(line := await self._lines.get(), NetworkError):
            raise line
        return line

    @contextlib.asynccontextmanager
    async def stream(self, method, url, **options):
        try:
            if not self.is_open:
                raise httpx.ConnectError("the tunnel has dropped")
            async with self._http.stream(method, url, **options) as response:
                yield response
        except httpx.TransportError:
            self.is_open = False
            raise

    async def close(self):
        self.is_open = False

    async def _carry(self, request):
        try:
            answer = await self._call(request["action"], request["arguments"])
            self._lines.put_nowait(json.dumps({"number": request["number"], **answer}).encode())
        except NetworkError as error:
            self.is_open = False
            self._lines.put_nowait(error)

    async def _call(self, action, arguments):
        url = f"{_URL}/hosts/{self._host.name}/{action}/{arguments.get('pod', '')}"
        headers = {"Authorization": f"Bearer {_KEY}"}
        try:
            async with self.stream("POST", url, json=arguments, headers=headers) as response:
                await response.aread()
        except httpx.TransportError as error:
            raise explained(self._host, str(error)) from error
        if response.status_code not in (200, 404):
            refused = response.status_code == 401 and action == "login"
            raise explained(self._host, "Permission denied (publickey)." if refused else "Connection reset")
        return response.json()


class SshEmulator(BaseEmulator):
    """The hosts, as one account whose pods cost nothing."""

    def __init__(self, world, runtime, faults):
        self._hosts = _Hosts(world, runtime, faults)
        super().__init__(self._hosts, url=_URL, api_url=_URL, latency=0)

    @property
    def env(self):
        return {"PODLEASE_SSH_HOSTS": ",".join(HOSTS)}

    async def handle(self, request):
        _, kind, host, port, rest = request.url.raw_path.decode().split("/", 4)
        pods = self._hosts.pods_on(host)
        if any(pod.host.proxy == "silent" for pod in pods):
            await asyncio.sleep(HANG_SECONDS)
            raise httpx.ReadTimeout("Connection timed out", request=request)
        if kind == "hosts":
            return await self._hosts.handle(request)
        if int(port) == _FIRST_PORT:
            return httpx.Response(204)
        pod = next((pod for pod in pods if _FIRST_PORT + pod.number == int(port)), None)
        if pod is None or pod.status != "RUNNING" or pod.host.proxy == "down":
            raise httpx.ReadError("Connection reset", request=request)
        inner = httpx.Request(
            request.method, f"http://pod/{rest}", headers=request.headers, content=request.content
        )
        return await self._fleet.runtime.request(pod, inner)


class _Hosts(EmulatedApi):
    """What `host_program` does on each host."""

    def __init__(self, world, runtime, faults):
        self._starting_on = next(iter(HOSTS))
        fleet = Fleet(
            world,
            _EndingItself(runtime, lambda pod: fleet.delete(pod, "pod")),
            faults,
            [_GPU],
            new_id=lambda: f"{self._starting_on}/pod-{len(fleet.all) + 1}",
            pod_variables=lambda pod: {},
            describe=_described,
        )
        super().__init__(fleet, _KEY)

    def pods_on(self, host):
        return [pod for pod in self.fleet.live.values() if pod.id.startswith(f"{host}/")]

    def route(self, request):
        match request.url.path.split("/")[1:]:
            case ["hosts", host, action, pod]:
                return Route(_CALLS.get(action, action), f"{host}/{pod}")
        return Route(None)

    def error(self, status, message):
        return httpx.Response(status, text=message)

    def carry_out(self, asked, late):
        _, _, host, action, _ = asked.request.url.path.split("/")
        shown = [pod for pod in self.pods_on(host) if pod.visible_at <= self.fleet.world.now()]
        named = next((pod for pod in shown if pod.id == asked.target), None)
        match action:
            case "inspect":
                cards = [HostCard(_CARD, number < self._free(host)) for number in range(HOSTS[host])]
                return _result(asdict(HostFacts("3.12.0", "/usr/bin/vllm", cards)))
            case "create":
                return self._create(host, json.loads(asked.request.content), late)
            case "pods":
                return _result([pod.document() for pod in shown])
            case "delete" if named is None:
                return _result(False, 404)  # The witness reads this status as a pod that was not found.
            case "delete":
                self.fleet.delete(named, "account")
                return _result(True)
            case "log":
                return _result([line.text for line in named.log] if named else [])
        return _result(_FIRST_PORT)

    def _free(self, host):
        taken = sum(pod.count for pod in self.pods_on(host) if pod.billing and not pod.foreign)
        return HOSTS[host] - taken if self.fleet.faults.in_stock(_GPU.id, "SECURE") else 0

    def _create(self, host, body, late):
        if self._free(host) < body["count"]:
            return httpx.Response(200, json={"refused": "its GPUs are taken"})
        self._starting_on = host
        hardware = (_GPU, body["count"], "", host, "13.0", 0.0)
        rental = Rental(body["name"], "", body["env"], body["arguments"], *hardware, body)
        return _result(self.fleet.rent(rental, late=late).document())


class _EndingItself:
    """The scripted pods' runtime, where a boot that exits at its lease's end has removed its pod."""

    def __init__(self, runtime, remove):
        self._runtime, self._remove = runtime, remove

    def __getattr__(self, name):
        return getattr(self._runtime, name)

    async def run(self, pod, env, *, fresh_disk):
        code = await self._runtime.run(pod, env, fresh_disk=fresh_disk)
        machine = self._runtime.machine(pod)
        if machine.now() >= boot.ends_at(machine.disk.standing)[0]:
            self._remove(pod)
        return code


def _described(pod):
    lease, url = pod.env.get("PODLEASE_LEASE_ID", ""), f"http://127.0.0.1:{_FIRST_PORT + pod.number}"
    return asdict(FolderPod(pod.id.partition("/")[2], pod.name, lease, pod.gpu.id, url, pod.billing))


def _result(result, status=200):
    return httpx.Response(status, json={"result": result})
