"""An account's pods: making them, keeping their containers running, and billing for them."""

import asyncio
import math
from collections.abc import Callable, Iterable
from typing import Any

from podlease.concurrency import uninterrupted
from podlease.testing.machines.catalog import GpuType
from podlease.testing.machines.faults import Faults, Host
from podlease.testing.machines.pods import ContainerRuntime, Pod, Rental
from podlease.world import World

_IMAGE_GB = 21
_PULL_LINE_SECONDS = 5


class Fleet:
    """One account's pods.

    The provider supplies a pod's id, the variables that it sets on the pod, and its API's description of it.
    """

    def __init__(
        self,
        world: World,
        runtime: ContainerRuntime,
        faults: Faults,
        gpu_types: Iterable[GpuType],
        *,
        new_id: Callable[[], str],
        pod_variables: Callable[[Pod], dict[str, str]],
        describe: Callable[[Pod], dict[str, Any]],
    ) -> None:
        self.world = world
        self.runtime = runtime
        self.faults = faults
        self.gpu_types = {gpu.id: gpu for gpu in gpu_types}
        self.all: dict[str, Pod] = {}
        self.live: dict[str, Pod] = {}
        self.by_key: dict[str, Pod] = {}
        self._new_id, self._pod_variables, self._describe = new_id, pod_variables, describe
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._crashes: list[BaseException] = []

    def rent(self, rental: Rental, *, late: float = 0.0) -> Pod:
        """Make a pod on the next host and start it. The API does not show it for `late` seconds."""
        pod = self.add(rental, self.faults.take_host())
        pod.visible_at += late
        self._switch(pod, delay=pod.host.boot_delay, fresh_disk=True)
        return pod

    def add(self, rental: Rental, host: Host) -> Pod:
        """Record a pod and begin to bill for it, without starting its container."""
        now = self.world.now()
        pod = Pod(
            id=self._new_id(),
            number=len(self.all) + 1,
            key=f"pod-key-{self.world.token()}",
            name=rental.name,
            image=rental.image,
            env=dict(rental.env),
            command=rental.command,
            request=rental.request,
            gpu=rental.gpu,
            count=rental.count,
            cloud=rental.cloud,
            data_center=host.data_center or rental.data_center,
            cuda=rental.cuda,
            cost=round(rental.list_price * host.cost_factor, 4),
            host=host,
            created_at=now,
            visible_at=now + host.unseen_for,
            describe=self._describe,
            billed=[(now, None)],
        )
        self.all[pod.id] = self.live[pod.id] = self.by_key[pod.key] = pod
        return pod

    def visible(self) -> list[Pod]:
        """The pods that the API shows, oldest first."""
        now = self.world.now()
        return [pod for pod in self.live.values() if pod.visible_at <= now]

    def start(self, pod: Pod, *, keep_disk: bool = False) -> None:
        pod.billed.append((self.world.now(), None))
        self.restart(pod, keep_disk=keep_disk)

    def restart(self, pod: Pod, *, keep_disk: bool) -> None:
        pod.status = "STARTING"
        self._switch(pod, delay=pod.host.restart_delay, fresh_disk=not keep_disk or not pod.starts)

    def stop(self, pod: Pod) -> None:
        self._end(pod, "EXITED")

    def delete(self, pod: Pod, by: str) -> None:
        pod.deleted_at, pod.deleted_by = self.world.now(), by
        del self.live[pod.id]
        self._end(pod, "TERMINATED")

    async def settled(self, pod: Pod) -> None:
        """Wait until nothing of a stopped or deleted pod runs."""
        if task := self._tasks.get(pod.id):
            await asyncio.wait([task])

    async def close(self) -> None:
        """End every container. The pods' records stay as they were, so that a leak can still be seen."""
        tasks = list(self._tasks.values())
        for pod_id, task in self._tasks.items():
            if pod_id in self.live:
                task.cancel()
        if tasks:
            await asyncio.wait(tasks)
        if self._crashes:
            raise self._crashes[0]

    def _end(self, pod: Pod, status: str) -> None:
        if pod.billing:
            pod.billed[-1] = (pod.billed[-1][0], self.world.now())
        pod.status = status
        pod.write_log(self.world.now(), "system", "stop container")
        self._switch(pod, delay=0, fresh_disk=False)

    def _switch(self, pod: Pod, *, delay: float, fresh_disk: bool) -> None:
        """End whatever runs for the pod, and then do what its status calls for."""
        if pod.foreign:
            return
        if before := self._tasks.get(pod.id):
            # Not at once: a task cancelled before its first step would not wait for its own predecessor.
            asyncio.get_running_loop().call_soon(before.cancel)
        task = self._tasks[pod.id] = asyncio.create_task(self._tend(pod, before, delay, fresh_disk))

        def done(_: object) -> None:
            if self._tasks.get(pod.id) is task:
                del self._tasks[pod.id]
            if not task.cancelled() and (crash := task.exception()):
                self._crashes.append(crash)

        task.add_done_callback(done)

    async def _pull(self, pod: Pod) -> None:
        seconds = pod.host.pull_seconds
        steps = math.ceil(seconds / min(_PULL_LINE_SECONDS, seconds / 20)) if seconds > 0 else 0
        for step in range(1, steps + 1):
            await asyncio.sleep(seconds / steps)
            line = f"0123456789ab Downloading {_IMAGE_GB * step / steps:.3f}GB/{_IMAGE_GB}GB"
            pod.write_log(self.world.now(), "system", line)

    async def _tend(
        self, pod: Pod, before: asyncio.Task[None] | None, delay: float, fresh_disk: bool
    ) -> None:
        if before:
            await uninterrupted(asyncio.wait([before]))
        if self._tasks.get(pod.id) is not asyncio.current_task() or pod.status == "EXITED":
            return
        if pod.status == "TERMINATED":
            await self.runtime.discard(pod)
            return
        if not pod.starts:
            pod.write_log(self.world.now(), "system", f"pulling image {pod.image}")
            await self._pull(pod)
        await asyncio.sleep(delay)
        while self._tasks.get(pod.id) is asyncio.current_task():
            pod.status = "STARTING"
            if pod.host.never_starts:
                pod.write_log(self.world.now(), "system", pod.host.never_starts)
                return
            pod.status, pod.started_at, pod.port_up_at = "RUNNING", self.world.now(), None
            pod.starts, pod.first_started_at = pod.starts + 1, pod.first_started_at or pod.started_at
            pod.write_log(self.world.now(), "system", "start container")
            env = {**pod.env, **self._pod_variables(pod)}
            code = await self.runtime.run(pod, env, fresh_disk=fresh_disk)
            pod.write_log(self.world.now(), "system", f"container exited with code {code}")
            fresh_disk = not pod.host.keeps_disk
            await asyncio.sleep(pod.host.restart_delay)
