"""The controller's clock, randomness and network, passed in so that it can run in virtual time.

Waiting goes through `asyncio.sleep` and `asyncio.timeout`, which follow the event loop's clock.
"""

import asyncio
import random
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeVar

import httpx

from podlease.messages import USER_AGENT

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    now: Callable[[], float] = time.time
    rng: random.Random = field(default_factory=random.SystemRandom)
    transport: httpx.AsyncBaseTransport | None = None

    def token(self, size: int = 16) -> str:
        return self.rng.randbytes(size).hex()

    def http(self) -> httpx.AsyncClient:
        """A client for the caller to close. Bound calls with `asyncio.timeout`, for virtual time."""
        return httpx.AsyncClient(
            transport=self.transport,
            headers={"User-Agent": USER_AGENT},
            timeout=httpx.Timeout(120, connect=15),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=64, keepalive_expiry=4),
        )


def monotonic() -> float:
    return asyncio.get_running_loop().time()


async def uninterrupted(work: Coroutine[Any, Any, T]) -> T:
    """Finish `work` however often the caller is cancelled meanwhile, then pass the cancel on.

    One `asyncio.shield` is not enough: the caller would move on while the work is still in flight.
    """
    task = asyncio.ensure_future(work)
    cancel: asyncio.CancelledError | None = None
    while not task.done():
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError as error:
            cancel = error
        except Exception:  # the task's own error, raised below
            break
    if cancel is not None:
        if not task.cancelled():
            cancel.__cause__ = task.exception()
        raise cancel
    return task.result()


async def first_of(*works: Coroutine[Any, Any, T]) -> T:
    """Run all, and give the result or error of the one that ends first. None outlives the call."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await uninterrupted(_ended(tasks))


async def _ended(tasks: list[asyncio.Task[T]]) -> None:
    await asyncio.gather(*tasks, return_exceptions=True)
