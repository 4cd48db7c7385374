"""Several controllers on one virtual loop, each of which can be killed or suspended between any two steps.

A process is whatever runs in a context that names it. The loop's queue holds back the callbacks of one
that is stopped, so no `finally` runs and no timer fires, as after SIGKILL or SIGSTOP.
"""

import asyncio
import contextvars
from collections import deque

CURRENT = contextvars.ContextVar("process", default=None)


class Killed(BaseException):
    """Raised by everything that a dead process touches, so that nothing it does has an effect."""


class Process:
    def __init__(self, name, main):
        self.name = name
        self.dead = self.suspended = self.buried = False
        self.steps = 0
        self.ended_at = None  # on the loop's clock
        self.planned = {}  # what happens just before the step of that number
        self.held = []
        self.tasks = []
        self._over = asyncio.Event()
        context = contextvars.copy_context()
        context.run(CURRENT.set, self)
        self.task = asyncio.get_running_loop().create_task(main(self), context=context)
        self.tasks.append(self.task)
        self.task.add_done_callback(lambda _: self._end(), context=contextvars.Context())

    @property
    def running(self):
        return not self.dead and not self.task.done()

    @property
    def error(self):
        return self.task.exception() if self.task.done() and not self.task.cancelled() else None

    async def ended(self):
        await self._over.wait()

    def kill(self):
        if self.running:
            self.dead = True
            self._end()

    def interrupt(self):
        """Ctrl-C."""
        if self.running:
            self.task.cancel()

    def suspend(self, seconds):
        if self.running and not self.suspended:
            self.suspended = True
            asyncio.get_running_loop().call_later(seconds, self._wake, context=contextvars.Context())

    def check_alive(self):
        if self.dead:
            raise Killed

    async def bury(self):
        """Let a dead process's tasks unwind, so that the loop can close."""
        self.kill()
        self.buried = True
        self._wake()
        while pending := [task for task in self.tasks if not task.done()]:
            for task in pending:
                task.cancel()
            await asyncio.wait(pending, timeout=1)
        for task in self.tasks:
            if not task.cancelled():
                task.exception()

    def _end(self):
        if not self._over.is_set():
            self.ended_at = asyncio.get_running_loop().time()
            self._over.set()

    def _wake(self):
        self.suspended = False
        held, self.held = self.held, []
        asyncio.get_running_loop()._ready.extend(held)


class _Queue(deque):
    def __init__(self, loop):
        super().__init__(loop._ready)
        self._nothing = asyncio.Handle(print, (), loop)
        self._nothing.cancel()

    def popleft(self):
        handle = super().popleft()
        process = None if handle._cancelled else handle._context.get(CURRENT)
        if process is None or process.buried:
            return handle
        if not (process.dead or process.suspended):
            process.steps += 1
            for happen in process.planned.pop(process.steps, ()):
                happen()
        if process.dead or process.suspended:
            process.held.append(handle)
            return self._nothing
        return handle


def _task(loop, coroutine, context=None):
    task = asyncio.Task(coroutine, loop=loop, context=context)
    if context is None and (process := CURRENT.get()) is not None:
        process.tasks.append(task)
    return task


def install():
    loop = asyncio.get_running_loop()
    loop._ready = _Queue(loop)
    loop.set_task_factory(_task)
