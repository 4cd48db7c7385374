"""The pod's one order, from its files and weights to its last snapshot. It resumes after a restart."""

import asyncio
import contextlib
import json
import os
import sys
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import asdict, replace

from podlease.messages import Manifest, Order, Result
from podlease.pod import boot
from podlease.pod.activity import CpuWatch, gpu_busy
from podlease.pod.journal import Journal
from podlease.pod.meter import Meter
from podlease.pod.model_server import EndedError, ModelServer
from podlease.pod.process import Child, Mask
from podlease.pod.progress import ProgressReader
from podlease.pod.snapshots import Snapshots, Stamp, TooManyFilesError, open_for_writing
from podlease.pod.tenure import Tenure
from podlease.pod.workspace import Workspace, write_whole

MAX_STARTS = 4
_STOP_GRACE_SECONDS = 10.0
_UNSETTLED_SECONDS = 60.0


class Work:
    def __init__(self, order: Order, space: Workspace, journal: Journal, tenure: Tenure) -> None:
        self.order, self._space, self._journal, self._tenure = order, space, journal, tenure
        self.mask = Mask(order.secrets.values())
        self.snapshots = Snapshots(space.results, space.folder)
        self.uploaded = asyncio.Event()
        self._began = tenure.now()
        self._ending: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._ending_file = space.folder / "ending.json"
        self._active: set[str] = set()
        self._tree: dict[str, Stamp] = {}
        self._has_results = False
        self._files_ready, self._model_ready = asyncio.Event(), asyncio.Event()
        self._progressed, self._snapshot_taken = asyncio.Event(), asyncio.Event()
        self._progress = ProgressReader()
        self._setup = Child(self.mask, lambda text: self._heard("setup", text))
        self._engine = Child(self.mask, lambda text: self._heard("engine", text))
        self._meter = self._server = self._backup = None
        if order.model is not None:
            self._meter = Meter()
            self._server = ModelServer(
                order.model, space.image_env(order), space.files, journal, self.mask, self._headway("model")
            )
        if order.bucket is not None:
            from podlease.pod.backup import Backup

            self._backup = Backup(order.bucket, self.snapshots, journal, self._headway("collect"))

    def env(self) -> dict[str, str]:
        env = self._space.job_env(self.order)
        if self._meter is not None and self.order.model is not None:
            env.update(OPENAI_BASE_URL=self._meter.url, OPENAI_API_KEY=self._meter.key)
            env["PODLEASE_MODEL"] = self.order.model.name
            for name in ("NO_PROXY", "no_proxy"):
                env[name] = ",".join(filter(None, (env.get(name), "127.0.0.1")))
        return env

    def missing(self) -> list[str]:
        if self._done("files"):
            return []
        digests = (self.order.inputs, self.order.restore)
        return [each for each in digests if each and not (self._space.uploads / each).exists()]

    def end(self, result: Result) -> None:
        """The first ending counts. It is written down at once, so that a restart does not run it again."""
        if not self._ending.done():
            result = replace(result, message=result.message and self.mask(result.message))
            self._ending.set_result(result)
            with contextlib.suppress(OSError):
                write_whole(self._ending_file, json.dumps(asdict(result)))

    async def run(self) -> None:
        starts = self._space.folder / "starts"
        with contextlib.suppress(OSError), starts.open("a") as file:
            file.write(".")
        count = starts.stat().st_size if starts.exists() else 1
        if self._ending_file.exists():
            self._has_results = self._done("running")
            self.end(Result(**json.loads(self._ending_file.read_text())))
        elif count > MAX_STARTS:
            self.end(Result("bad_host", f"The pod's container restarted {count - 1} times.", owner="host"))
        else:
            if count > 1:
                self._journal.add("phase", name="restart", state="start")
            parts = (self._serve, self._run_engine, self._keep_time, self._watch, self._announce)
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._guarded(part)) for part in parts]
                await self._ending
                for task in tasks:
                    task.cancel()
        async with asyncio.TaskGroup() as group:
            pulses = group.create_task(self._keep_pulsing())
            await self._finish(await self._ending)
            pulses.cancel()

    async def _guarded(self, part: Callable[[], Awaitable[None]]) -> None:
        try:
            await part()
        except EndedError as ended:
            self.end(ended.result)
        except Exception as error:
            self._journal.log("agent", self.mask(traceback.format_exc()))
            self.end(Result("bad_host", f"The pod's agent failed: {error!r}", owner="host"))

    async def _serve(self) -> None:
        if self._server is None or self._meter is None:
            self._model_ready.set()
            return
        with self._phase("weights"):
            await self._server.fetch()
        if self.order.model_needs_inputs:
            await self._files_ready.wait()
        with self._phase("model"):
            await self._meter.start(self._server.port)
            await self._server.start()
        self._model_ready.set()
        self.end(await self._server.death())

    async def _run_engine(self) -> None:
        await self._prepare()
        await self._model_ready.wait()
        order, standing, env = self.order, self._tenure.standing, self.env()
        command = order.command
        if command is None:
            config = self._space.folder / "engine.json"
            config.write_text(json.dumps(order.engine_config))
            command = [sys.executable, "-P", "-m", f"podlease.engines.{order.engine}", str(config)]
            env["PYTHONPATH"] = os.environ["PYTHONPATH"]
        standing.run_ends = standing.run_ends or self._tenure.now() + order.run_seconds
        standing.grace_seconds = order.grace_seconds
        self._tenure.renew()
        self._mark("running")
        self._has_results = True
        self._journal.add("phase", name="run", state="start")
        try:
            await self._engine.start(command, env, self._space.files)
        except OSError as error:
            raise EndedError(
                Result("engine_failed", f"The engine could not be started: {error}", 127)
            ) from None
        code = await self._engine.wait()
        if code == 0:
            self.end(Result(exit_code=0))
        elif self._server is not None:  # a dying server's caller often notices first
            await asyncio.sleep(0.2)
        self.end(
            Result("engine_failed", f"The engine exited with code {code}.{self._engine.last_lines()}", code)
        )

    async def _prepare(self) -> None:
        order, space = self.order, self._space
        if not self._done("files"):
            if order.command is not None or order.setup is not None:
                await asyncio.to_thread(space.make_venv)
            while self.missing():
                self.uploaded.clear()
                await self.uploaded.wait()
            if order.inputs is not None:
                await asyncio.to_thread(space.unpack, order.inputs, space.files)
            self._mark("files")
            if order.inputs is not None:
                (space.uploads / order.inputs).unlink()
        self._files_ready.set()
        # Whatever a cut-off run left behind may be half-written.
        await asyncio.to_thread(space.clear_results)
        if self.snapshots.latest.number:
            await asyncio.to_thread(self.snapshots.restore)
        elif order.restore is not None:
            await asyncio.to_thread(space.unpack, order.restore, space.results)
        if (
            order.setup is not None
        ):  # again after a restart: it may have started something that the engine needs
            scratch = space.folder / "tmp"
            scratch.mkdir(exist_ok=True)
            with self._phase("setup"):
                await self._setup.start(order.setup, {**self.env(), "TMPDIR": str(scratch)}, space.files)
                if code := await self._setup.wait():
                    self._has_results = True
                    message = f"`setup` exited with code {code}.{self._setup.last_lines()}"
                    raise EndedError(Result("setup_failed", message, code))

    async def _keep_time(self) -> None:
        standing = self._tenure.standing
        while True:
            margin = boot.stop_margin(
                standing.deadline - self._began, self.snapshots.unsafe_bytes(self._tree)
            )
            stop_at, limit = standing.deadline - margin, standing.limit
            if standing.run_ends is not None and standing.run_ends < stop_at:
                stop_at, limit = standing.run_ends, "timeout"
            if self._tenure.now() >= stop_at:
                raise EndedError(Result(limit, f"The job was stopped, as its {limit} was running out."))
            await asyncio.sleep(min(0.5, stop_at - self._tenure.now()))

    async def _watch(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._take_snapshots())
            cpu, chunks = CpuWatch(), 0
            while True:
                await asyncio.sleep(self.order.pulse_seconds)
                for area, child in (("setup", self._setup), ("engine", self._engine)):
                    if (
                        child.running
                        and child.process
                        and await asyncio.to_thread(cpu.busy, child.process.pid)
                    ):
                        self._headway(area)()
                if self._engine.running and "engine" not in self._active:
                    meter, server = self._meter, self._server and self._server.child.process
                    busy = meter is not None and (meter.counts["calls"] > 0 or meter.chunks != chunks)
                    if not busy and meter and meter.in_flight and server:
                        busy = await asyncio.to_thread(cpu.busy, server.pid)
                    if busy or await asyncio.to_thread(gpu_busy):
                        self._headway("engine")()
                chunks = self._meter.chunks if self._meter else 0
                self._pulse()

    async def _keep_pulsing(self) -> None:
        while True:
            await asyncio.sleep(self.order.pulse_seconds)
            self._pulse()

    def _pulse(self) -> None:
        counts = self._meter.drain() if self._meter else {}
        if self._active or any(counts.values()):
            self._journal.add("pulse", active=sorted(self._active), **counts)
            self._active.clear()

    async def _take_snapshots(self) -> None:
        taken: dict[str, Stamp] = {}
        taken_at, complained = time.monotonic(), False
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._progressed.wait(), min(2, self.order.pulse_seconds))
            began, at_progress = time.monotonic(), self._progressed.is_set()
            self._progressed.clear()
            before, self._tree = self._tree, await asyncio.to_thread(self.snapshots.scan)
            if self._tree != before:
                self._headway("engine" if self._has_results else "setup")()
            due = self._tree != taken and (self._tree == before or began - taken_at > _UNSETTLED_SECONDS)
            if self._has_results and (at_progress or due):
                try:
                    if await asyncio.to_thread(self.snapshots.take, self._copying(), at_progress=at_progress):
                        self._snapshot_taken.set()
                except (OSError, TooManyFilesError) as error:
                    if not complained:
                        self._journal.notice(f"No snapshot could be taken: {error}")
                    complained = True
                # A file that was open may close without changing, and must then be looked at again.
                held = {file.path: file.size for file in self.snapshots.latest.files}
                taken = {n: s for n, s in self._tree.items() if held.get(n) == s.size or n.endswith(".tmp")}
                taken_at = time.monotonic()
            await asyncio.sleep(3 * (time.monotonic() - began))  # the machine is the engine's, mostly

    async def _announce(self) -> None:
        while True:
            await self._snapshot_taken.wait()
            self._snapshot_taken.clear()
            number = self.snapshots.latest.number
            stored = self._backup is not None and await self._backup.store()
            self._journal.add("snapshot", number=number, stored=stored)

    async def _finish(self, result: Result) -> None:
        standing = self._tenure.standing
        self._tenure.renew()
        self._journal.add("phase", name="collect", state="start")
        await self._setup.stop(0)
        try:
            await self._last_snapshot(result)
        except TooManyFilesError as error:
            result = Result("engine_failed", f"{error} Pack them into an archive.", result.exit_code)
        except OSError as error:
            result = Result(
                "bad_host", f"The job's files could not be read on the pod: {error}", owner="host"
            )
        if self.snapshots.skipped:
            names = ", ".join(sorted(self.snapshots.skipped)[:5])
            self._journal.notice(f"Left on the pod, as links out of the job's folder or not files: {names}")
        self._pulse()
        latest = self.snapshots.latest
        manifest = Manifest(result, latest.files if latest.number else None, self._tenure.now())
        stored = self._backup is not None and await self._backup.store(manifest)
        standing.done_at = standing.done_at or self._tenure.now()
        if stored:
            standing.saved_at = standing.saved_at or self._tenure.now()
        self._tenure.save()
        self._journal.add("finished", result=asdict(result), stored=stored)
        if self._server is not None:
            await self._server.child.stop(0)
        pause = 1
        while self._backup is not None and not stored and not self._backup.refused:
            await asyncio.sleep(pause := min(pause * 2, 15))
            if stored := await self._backup.store(manifest):
                standing.saved_at = self._tenure.now()
                self._tenure.save()

    async def _last_snapshot(self, result: Result) -> None:
        if result.owner != "job":  # the next pod starts from this one, so no file may be cut off
            if self._has_results and self._engine.running:
                await asyncio.to_thread(self.snapshots.take, self._copying())
            await self._engine.stop(0)
            return
        writing = (
            await asyncio.to_thread(open_for_writing, self._space.results) if self._engine.running else {}
        )
        grace = min(_STOP_GRACE_SECONDS, (self._tenure.standing.deadline - self._tenure.now()) / 3)
        code = await self._engine.stop(grace)
        if self._has_results:
            cut_short = set(writing) if code is not None and code > 128 else set()
            await asyncio.to_thread(self.snapshots.take_last, self._copying(), cut_short)

    def _heard(self, source: str, text: str) -> None:
        self._headway(source)()
        if text:
            self._journal.log(source, text)
        for report in self._progress.read(text) if source == "engine" else ():
            self._journal.add("progress", **report)
            self._progressed.set()

    def _headway(self, area: str) -> Callable[[], None]:
        def made() -> None:
            self._active.add(area)
            self._tenure.renew()

        return made

    def _copying(self) -> Callable[[], None]:
        """Headway, reported from a thread."""
        loop, last = asyncio.get_running_loop(), time.monotonic()

        def made() -> None:
            nonlocal last
            if time.monotonic() - last > 0.5:
                last = time.monotonic()
                loop.call_soon_threadsafe(self._headway("collect"))

        return made

    @contextlib.contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        self._journal.add("phase", name=name, state="start")
        yield
        self._journal.add("phase", name=name, state="end")

    def _done(self, step: str) -> bool:
        return (self._space.folder / f"{step}.done").exists()

    def _mark(self, step: str) -> None:
        (self._space.folder / f"{step}.done").touch()
