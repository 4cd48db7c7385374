"""One listing of the account's pods, shared, so that API calls do not grow with the pods waited on."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from podlease.errors import NetworkError
from podlease.leasing.instance import GPUInstance
from podlease.world import monotonic

_BURST = 4


class PartialListingError(NetworkError):
    """Some of a provider's machines did not answer. `pods` are all the pods of the others."""

    def __init__(self, message: str, pods: list[GPUInstance], unknown_machines: frozenset[str]) -> None:
        super().__init__(message)
        self.pods, self.unknown_machines = pods, unknown_machines


@dataclass(frozen=True)
class Listing:
    """Every pod of an account, as the provider listed them at one time."""

    number: int
    began: float
    pods: list[GPUInstance]

    def of_lease(self, lease_id: str) -> list[GPUInstance]:
        return [pod for pod in self.pods if pod.lease_id == lease_id and pod.status != "terminated"]


class SharedListing:
    """Makes one listing every `gap` seconds at most, after a short burst that keeps a lone job quick."""

    def __init__(self, list_instances: Callable[[], Awaitable[list[GPUInstance]]], gap: float) -> None:
        self._list = list_instances
        self._gap = gap
        self._lock = asyncio.Lock()
        self._last: Listing | None = None
        self._failure: tuple[int, NetworkError] | None = None
        self._begun = 0
        self._rested_at = float("-inf")

    async def recent(self) -> Listing:
        if self._last is not None and monotonic() - self._last.began < self._gap:
            return self._last
        return await self.fresh()

    async def fresh(self) -> Listing:
        """A complete listing that began after this call, or `NetworkError`."""
        wanted = self._begun + 1
        async with self._lock:
            if self._last is not None and self._last.number >= wanted:
                return self._last
            if self._failure is not None and self._failure[0] >= wanted:
                raise NetworkError(str(self._failure[1]))
            await asyncio.sleep(max(0, self._rested_at - (_BURST - 1) * self._gap - monotonic()))
            began = monotonic()
            self._rested_at = max(self._rested_at, began) + self._gap
            self._begun += 1
            try:
                self._last = Listing(self._begun, began, await self._list())
            except NetworkError as error:
                self._failure = (self._begun, error)
                raise
            return self._last
