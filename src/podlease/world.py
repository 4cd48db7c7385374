"""The controller's clock, randomness and network, passed in so that it can run in virtual time.

Waiting goes through `asyncio.sleep` and `asyncio.timeout`, which follow the event loop's clock.
"""

import asyncio
import random
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import httpx

from podlease.shared.messages import USER_AGENT

HTTP_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=64, keepalive_expiry=4)


@dataclass(frozen=True)
class World:
    """The source of the time, of random numbers and of HTTP clients."""

    now: Callable[[], float] = time.time
    rng: random.Random = field(default_factory=random.SystemRandom)
    transport: httpx.AsyncBaseTransport | None = None

    def token(self, size: int = 16) -> str:
        return self.rng.randbytes(size).hex()

    def http(self, verify: ssl.SSLContext | bool = True) -> httpx.AsyncClient:
        """A client for the caller to close. Bound calls with `asyncio.timeout`, for virtual time."""
        return httpx.AsyncClient(
            transport=self.transport,
            verify=verify,
            headers={"User-Agent": USER_AGENT},
            timeout=httpx.Timeout(120, connect=15),
            limits=HTTP_LIMITS,
        )


def monotonic() -> float:
    return asyncio.get_running_loop().time()
