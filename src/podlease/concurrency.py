"""Ways to run tasks so that each has an owner, and ends with it."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, NoReturn, TypeVar

from podlease.errors import PodleaseError

T = TypeVar("T")

log = logging.getLogger(__name__)


async def shielded(task: asyncio.Future[T]) -> T:
    """The task's result. If the caller is cancelled first, the task goes on.

    `asyncio.shield` does the same, but from Python 3.14 it logs the task's error even when its owner handles it.
    """
    if not task.done():
        await asyncio.wait([task])
    return task.result()


async def uninterrupted(work: Coroutine[Any, Any, T]) -> T:
    """Finish `work` however often the caller is cancelled meanwhile, then pass the cancel on.

    `shielded` is not enough: the caller would move on while the work is still in flight.
    """
    task = asyncio.ensure_future(work)
    cancel: asyncio.CancelledError | None = None
    while not task.done():
        try:
            await shielded(task)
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


async def all_of(*works: Coroutine[Any, Any, T]) -> list[T]:
    """Run all to their ends, and give their results. The first one's error is raised only then, unwrapped."""
    tasks = [asyncio.ensure_future(work) for work in works]
    await _ended(tasks)
    return [task.result() for task in tasks]


async def _ended(tasks: list[asyncio.Task[T]]) -> None:
    await asyncio.gather(*tasks, return_exceptions=True)


async def every(seconds: float, chore: Callable[[], Awaitable[object]]) -> NoReturn:
    """Run a chore again and again. A failure is logged when it begins, and does not stop the loop."""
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
async def in_background(work: Coroutine[Any, Any, object]) -> AsyncIterator[None]:
    """Run `work` until the block ends. Unlike a task group, this leaves the block's own errors unwrapped."""
    task = asyncio.ensure_future(work)
    try:
        yield
    finally:
        task.cancel()
        await uninterrupted(_joined(task))


async def _joined(task: asyncio.Task[object]) -> None:
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()
