"""An emulated pod, and the interface of whatever runs its container."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import httpx

from podlease.testing.machines.catalog import GpuType
from podlease.testing.machines.faults import Host


@dataclass(frozen=True)
class LogLine:
    """One line of a pod's log. Its `source` is `system` or `container`."""

    number: int
    at: float
    source: str
    text: str


@dataclass(frozen=True)
class Rental:
    """What a provider's API has agreed to rent out, in words that belong to no provider."""

    name: str
    image: str
    env: dict[str, str]
    command: list[str]
    gpu: GpuType
    count: int
    cloud: str
    data_center: str
    cuda: str | None
    list_price: float  # USD an hour for the whole pod
    request: dict[str, Any]  # the body of the create, as it was sent


@dataclass(eq=False)
class Pod:
    """An emulated pod: what was rented, its state, and what it has been billed for."""

    id: str
    number: int
    key: str = field(repr=False)
    name: str
    image: str = field(repr=False)
    env: dict[str, str] = field(repr=False)
    command: list[str] = field(repr=False)
    request: dict[str, Any] = field(repr=False)  # the body of its create
    gpu: GpuType = field(repr=False)
    count: int
    cloud: str
    data_center: str
    cuda: str | None
    cost: float
    host: Host = field(repr=False)
    created_at: float
    visible_at: float
    describe: Callable[["Pod"], dict[str, Any]] = field(repr=False)
    foreign: bool = False  # another owner's: it is listed and billed, and runs nothing
    status: str = "PROVISIONING"
    starts: int = 0
    first_started_at: float | None = None
    started_at: float | None = None
    port_up_at: float | None = None
    deleted_at: float | None = None
    deleted_by: str | None = None  # account, pod or outside
    # The stretches for which it was billed. The last has no end while billing goes on.
    billed: list[tuple[float, float | None]] = field(default_factory=list, repr=False)
    log: deque[LogLine] = field(default_factory=lambda: deque(maxlen=5000), repr=False)
    log_readers: set[asyncio.Event] = field(default_factory=set, repr=False)

    @property
    def billing(self) -> bool:
        return self.status not in ("EXITED", "TERMINATED")

    def billed_seconds(self, now: float, since: float = 0.0) -> float:
        return sum(
            max(0.0, min(now if end is None else end, now) - max(start, since)) for start, end in self.billed
        )

    def document(self) -> dict[str, Any]:
        """The pod as its provider's API describes it."""
        return self.describe(self)

    def write_log(self, now: float, source: str, text: str) -> None:
        self.log.append(LogLine(self.log[-1].number + 1 if self.log else 1, now, source, text))
        for reader in self.log_readers:
            reader.set()


class ContainerRuntime(Protocol):
    """Whatever runs the pods' containers: real processes, or a script in virtual time."""

    async def run(self, pod: Pod, env: dict[str, str], *, fresh_disk: bool) -> int:
        """Run the container and give its exit code. A restart, stop or delete cancels this."""

    async def listening(self, pod: Pod) -> bool:
        """Whether the running container has opened its port."""

    async def request(self, pod: Pod, request: httpx.Request) -> httpx.Response:
        """Answer a request to the container's port, or raise `httpx.TransportError`."""

    async def discard(self, pod: Pod) -> None:
        """The pod is deleted and its container has ended: forget its disk."""


class IdleRuntime:
    """A runtime whose containers run for ever and open no port. A scripted one can start from this."""

    async def run(self, pod: Pod, env: dict[str, str], *, fresh_disk: bool) -> int:
        never: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        return await never

    async def listening(self, pod: Pod) -> bool:
        return False

    async def request(self, pod: Pod, request: httpx.Request) -> httpx.Response:
        raise httpx.ConnectError("connection refused")

    async def discard(self, pod: Pod) -> None:
        return None
