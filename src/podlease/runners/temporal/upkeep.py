"""What a server and each worker do in the background, since it must go on while Temporal is down."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, NoReturn

from podlease.errors import PodleaseError
from podlease.lifecycle.context import Context
from podlease.runners.temporal import webhook
from podlease.runners.temporal.connection import Temporal
from podlease.runners.temporal.rescue import Rescue
from podlease.store.shared import Shared
from podlease.world import uninterrupted

log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def upkeep(context: Context, temporal: Temporal, *, has_local_pods: bool) -> AsyncIterator[None]:
    cancel = functools.partial(Rescue(context, temporal).cancel_unheard, has_local_pods=has_local_pods)
    async with contextlib.AsyncExitStack() as stack:
        chores: list[Callable[[], Awaitable[None]]] = [temporal.start_stored, cancel]
        if (url := context.settings.webhook_url) is not None:
            Shared(context.store).record(has_webhook=True)
            http = await stack.enter_async_context(context.world.http())
            chores.append(functools.partial(webhook.deliver_due, context, http, url))
        for chore in chores:
            await stack.enter_async_context(beside(every(1, chore)))
        yield


async def every(seconds: float, chore: Callable[[], Awaitable[object]]) -> NoReturn:
    """A failure is logged when it begins, and ends nothing."""
    failing = False
    while True:
        try:
            await chore()
            failing = False
        except Exception as error:
            if not failing:
                log.warning("Waiting to try again: %s", error, exc_info=not isinstance(error, PodleaseError))
            failing = True
        await asyncio.sleep(seconds)


@contextlib.asynccontextmanager
async def beside(work: Coroutine[Any, Any, object]) -> AsyncIterator[None]:
    """Run `work` until the block ends. Unlike a task group, this leaves the block's own errors unwrapped."""
    task = asyncio.ensure_future(work)
    try:
        yield
    finally:
        task.cancel()
        await uninterrupted(_ended(task))


async def _ended(task: asyncio.Task[object]) -> None:
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()
