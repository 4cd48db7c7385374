"""Finds out that a pod already has its inputs, when the record of having sent them was lost."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any

from podlease.concurrency import first_of
from podlease.errors import NetworkError, PodRestartedError, SupersededError
from podlease.lifecycle.monitor.event_schemas import MAX_COUNT
from podlease.lifecycle.pod_link.session import PodSession

_POLL_SECONDS = 2


async def load_unless_at_work(session: PodSession, load: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Load the pod again, but only until it is seen at work, so that no bucket stands before its results."""
    if not await _is_at_work(session):
        await first_of(load(), _until_at_work(session))


async def _until_at_work(session: PodSession) -> None:
    await asyncio.sleep(_POLL_SECONDS)
    while not await _is_at_work(session):
        await asyncio.sleep(_POLL_SECONDS)


async def _is_at_work(session: PodSession) -> bool:
    """Whether the pod's engine has started, or its work has ended. A pod that can't say has done neither."""
    after = 0
    with contextlib.suppress(NetworkError, PodRestartedError, SupersededError):
        while True:
            page = await session.agent.events(after, wait=0, log_after=MAX_COUNT)
            if any(
                each.kind == "phase" and each.data.get("name") in ("run", "collect") for each in page.events
            ):
                return page.disk_id == session.lease.disk_id
            last = max((each.number for each in page.events), default=after)
            if not page.more or last <= after:
                break
            after = last
    return False
