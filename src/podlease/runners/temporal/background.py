"""What a server and each worker do in the background, since it must go on while Temporal is down."""

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable

from podlease.concurrency import every, in_background
from podlease.context import Context
from podlease.db import counters
from podlease.runners.temporal import webhook
from podlease.runners.temporal.client import Temporal
from podlease.runners.temporal.orphans import OrphanedJobs


@contextlib.asynccontextmanager
async def background_tasks(
    context: Context, temporal: Temporal, *, has_local_pods: bool
) -> AsyncIterator[None]:
    cancel = functools.partial(OrphanedJobs(context, temporal).cancel_unheard, has_local_pods=has_local_pods)

    async def count() -> None:
        counters.count_settled(context.db.connections)

    async with contextlib.AsyncExitStack() as stack:
        chores: list[Callable[[], Awaitable[None]]] = [temporal.start_stored, cancel, count]
        if (url := context.settings.webhook_url) is not None:
            context.db.installation.enable_webhook()
            http = await stack.enter_async_context(context.world.http())
            chores.append(functools.partial(webhook.deliver_due, context, http, url))
        for chore in chores:
            await stack.enter_async_context(in_background(every(1, chore)))
        yield
