"""Spaces the calls to one of Vast's endpoints, each of which has a least gap of its own."""

import asyncio

from podlease.world import monotonic

# A caller that has been told that the way is free takes its turn within this time, if it takes it at all.
_HANDOVER_SECONDS = 0.01


class Pace:
    """Lets one call through every `gap` seconds, in the order of arrival, after a first `burst`."""

    def __init__(self, gap: float, burst: int = 1) -> None:
        self._gap, self._head_start = gap, (burst - 1) * gap
        self._rested_at = float("-inf")
        self._queue, self._waiting = asyncio.Lock(), asyncio.Lock()

    async def until_free(self) -> None:
        """Wait until a call could be sent, without using its turn. Callers are let through one by one."""
        async with self._waiting:
            await asyncio.sleep(_HANDOVER_SECONDS)
            await self._rest()

    async def take_turn(self) -> None:
        async with self._queue:
            await self._rest()
            self._rested_at = max(self._rested_at, monotonic()) + self._gap

    def hold(self, seconds: float) -> None:
        """Let no call through for that long."""
        self._rested_at = max(self._rested_at, monotonic() + seconds + self._head_start)

    async def _rest(self) -> None:
        while (wait := self._rested_at - self._head_start - monotonic()) > 1e-3:
            await asyncio.sleep(wait)
