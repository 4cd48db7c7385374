"""One host as the controller uses it: a session for requests, and a tunnel to each pod, all opened on demand."""

import asyncio
import contextlib
import itertools
import json
from collections import defaultdict
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx
from pydantic import TypeAdapter, ValidationError

from podlease.errors import NetworkError
from podlease.leasing.instance import CreateRefusedError, CreateUnclearError, PodRequest
from podlease.leasing.provider import Channel
from podlease.parsing.ssh import SshHost
from podlease.providers.ssh.connection import Connector, Session, Tunnel, UnusableHostError
from podlease.shared.pod_folders import FolderPod

T = TypeVar("T")

CONNECT_SECONDS = 25.0
CALL_SECONDS = 30.0
# A request that asks the GPU driver takes longer, above all while the driver is asleep.
_PROBE_SECONDS = 100.0


@dataclass(frozen=True)
class HostCard:
    """One GPU of a host. It is free if no pod has claimed it and nothing else uses it."""

    properties: dict[str, str | bool | int]
    free: bool


@dataclass(frozen=True)
class HostFacts:
    """What a host says of itself."""

    python: str
    vllm: str | None
    cards: list[HostCard]
    problem: str | None = None
    kills_at_logout: bool = False


@dataclass(frozen=True)
class _Answer:
    number: int
    result: Any = None
    refused: str | None = None
    failed: str | None = None


class _UnansweredError(NetworkError):
    """A request was sent, and the host may have carried it out."""


_ANSWER, _FACTS, _POD = TypeAdapter(_Answer), TypeAdapter(HostFacts), TypeAdapter(FolderPod)
_PODS, _LINES = TypeAdapter(list[FolderPod]), TypeAdapter(list[str])
_PORT, _DELETED = TypeAdapter(int), TypeAdapter(bool)


class Host:
    """The client of one host's `host_program`. Every method raises `NetworkError` if it gets no answer.

    One session serves all requests, since a login is slow, and firewalls limit how many there may be.
    """

    def __init__(self, address: SshHost, folder: str, connector: Connector) -> None:
        self.name = address.name
        self._address, self._folder, self._connector = address, folder, connector
        self._session: Session | None = None
        self._numbers, self._asking = itertools.count(1), asyncio.Lock()
        self._tunnels: dict[str, Tunnel] = {}
        self._opening: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._forwards, self._trying_tunnel = False, asyncio.Lock()

    async def inspect(self) -> HostFacts:
        """The host's facts. Raises `UnusableHostError` if no job could run there."""
        facts = await self._repeatable(_FACTS, "inspect", _PROBE_SECONDS)
        if facts.problem is not None:
            raise UnusableHostError(f"Host {self.name} {facts.problem}")
        async with self._trying_tunnel:
            if not self._forwards:
                await self._try_tunnel()
        return facts

    async def create(self, request: PodRequest, kind: str, count: int, env: dict[str, str]) -> FolderPod:
        """Start a pod on `count` cards of that kind. It raises as `GPUProvider.create` does."""
        arguments = [*request.entrypoint[1:], *request.cmd]
        pod = {"name": request.name, "lease": request.lease_id, "arguments": arguments, "env": env}
        try:
            return await self._ask(_POD, "create", _PROBE_SECONDS, kind=kind, count=count, **pod)
        except _UnansweredError as error:
            raise CreateUnclearError(str(error)) from error

    async def pods(self) -> list[FolderPod]:
        with_tunnel = set(self._tunnels)
        pods = await self._repeatable(_PODS, "pods", CALL_SECONDS)
        for gone in with_tunnel - {pod.id for pod in pods}:
            await self._close_tunnel(gone)
        return pods

    async def delete(self, pod: str) -> bool:
        deleted = await self._repeatable(_DELETED, "delete", CALL_SECONDS, pod=pod)
        await self._close_tunnel(pod)
        return deleted

    async def log(self, pod: str) -> list[str]:
        return await self._repeatable(_LINES, "log", CALL_SECONDS, pod=pod)

    async def channel(self, pod: str, port: int) -> Channel:
        """The way to a pod's port, through a tunnel that is made again if it has dropped."""
        async with self._opening[pod]:
            if pod not in self._tunnels or not self._tunnels[pod].is_open:
                await self._close_tunnel(pod)
                self._tunnels[pod] = await self._connected(self._connector.tunnel(self._address, port))
            return self._tunnels[pod].channel

    async def close(self) -> None:
        await self._close_session()
        for pod in list(self._tunnels):
            await self._close_tunnel(pod)

    async def _try_tunnel(self) -> None:
        """`ssh` opens its end of a tunnel even if the host forwards nothing, so only a request can tell."""
        port = await self._repeatable(_PORT, "listen", CALL_SECONDS)
        tunnel = await self._connected(self._connector.tunnel(self._address, port))
        try:
            channel = tunnel.channel
            async with asyncio.timeout(CALL_SECONDS), channel.http.stream("GET", f"{channel.url}/"):
                self._forwards = True
        except (httpx.HTTPError, TimeoutError) as error:
            if isinstance(error, TimeoutError) or not tunnel.is_open:
                raise NetworkError(
                    f"Host {self.name} can't be reached (its tunnel did not answer)."
                ) from error
            raise UnusableHostError(
                f"Host {self.name} has port forwarding switched off, and podlease reaches its pods through a tunnel. "
                "Its sshd needs `AllowTcpForwarding local` or `yes`, and your key must not be limited by "
                "`restrict`, `no-port-forwarding` or `permitopen`."
            ) from error
        finally:
            await tunnel.close()

    async def _repeatable(self, kind: TypeAdapter[T], action: str, seconds: float, **arguments: object) -> T:
        """Ask for what does no harm twice. A session that has been idle may have died unnoticed."""
        if self._session is not None:
            with contextlib.suppress(_UnansweredError):
                return await self._ask(kind, action, seconds, **arguments)
        return await self._ask(kind, action, seconds, **arguments)

    async def _ask(self, schema: TypeAdapter[T], action: str, seconds: float, /, **arguments: object) -> T:
        async with self._asking:
            if self._session is None or not self._session.is_open:
                await self._close_session()
                self._session = await self._connected(self._connector.session(self._address))
            session, number = self._session, next(self._numbers)
            request = {"number": number, "folder": self._folder, "action": action, "arguments": arguments}
            session.send(json.dumps(request).encode() + b"\n")
            try:
                async with asyncio.timeout(seconds):
                    # The answer to a request that was cancelled comes first.
                    while (answer := _ANSWER.validate_json(await session.receive())).number != number:
                        pass
                if answer.refused is not None:
                    raise CreateRefusedError(f"{self.name}: {answer.refused[:500]}")
                if answer.failed is None:
                    return schema.validate_python(answer.result)
                problem = f"Host {self.name} failed at `{action}`: {answer.failed[:500]}."
            except TimeoutError:
                problem = f"Host {self.name} did not answer in {seconds:.0f} s."
            except ValidationError:
                problem = f"Host {self.name} gave an answer to `{action}` that podlease can't read."
            except NetworkError as error:
                problem = str(error)
            await self._close_session()
            raise _UnansweredError(problem)

    async def _connected(self, connecting: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                return await connecting
        except TimeoutError:
            raise NetworkError(
                f"Host {self.name} can't be reached (no login in {CONNECT_SECONDS:.0f} s)."
            ) from None

    async def _close_session(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            await session.close()

    async def _close_tunnel(self, pod: str) -> None:
        if (tunnel := self._tunnels.pop(pod, None)) is not None:
            await tunnel.close()
