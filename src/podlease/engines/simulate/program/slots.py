"""Lets as many calls be in flight as keep the model server full, in the way that a batch does."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from podlease.engines.batch.program.model_server import MOST_IN_FLIGHT, Window, describe_server, session_for
from podlease.engines.runtime.contract import Environment
from podlease.shared.open_files import allow_open_files


@asynccontextmanager
async def open_slots(environment: Environment) -> AsyncIterator[asyncio.Semaphore]:
    """Gives a semaphore with a slot for each call. It gains slots whenever the server could take more."""
    allow_open_files(MOST_IN_FLIGHT + 256)  # Each call in flight is a socket.
    async with session_for(environment) as http, asyncio.TaskGroup() as group:
        window = Window(await describe_server(environment, http), None)
        count, slots = window.size, asyncio.Semaphore(window.size)

        def grow() -> None:
            nonlocal count
            while count < window.size:
                count += 1
                slots.release()

        following = group.create_task(window.follow(grow))
        yield slots
        following.cancel()
