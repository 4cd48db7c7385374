"""The pod's one order, from its files and weights to its last snapshot. It resumes after a restart."""

import asyncio
import contextlib
import functools
import json
import math
import os
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import asdict, replace

from podlease.pod import boot
from podlease.pod.journal import Journal
from podlease.pod.lease_keeper import LeaseKeeper
from podlease.pod.model.meter import Meter
from podlease.pod.model.restarts import Restarts
from podlease.pod.model.server import EndedError, ModelServer
from podlease.pod.process import Child, stop_all
from podlease.pod.snapshots.links import link_again
from podlease.pod.snapshots.scan import open_for_writing
from podlease.pod.snapshots.snapshots import Snapshots, TooManyFilesError
from podlease.pod.snapshots.timing import SnapshotTimer
from podlease.pod.work.attempts import Attempts
from podlease.pod.work.endpoint import Endpoint
from podlease.pod.work.located import download_files, place_uploads
from podlease.pod.work.preparation import prepare_engine
from podlease.pod.work.progress import ProgressReader
from podlease.pod.work.pulse import Area, Pulse
from podlease.pod.work.waiting import Waiting
from podlease.pod.work.workspace import Workspace, write_whole
from podlease.shared.backoff import pauses
from podlease.shared.messages import Manifest, Order, Result
from podlease.shared.protocol import decode
from podlease.shared.reasons import Reason
from podlease.shared.redaction import Mask

MAX_STARTS = 4
_STOP_GRACE_SECONDS = 10.0
# The files that are hashed within this time go ahead of the rest.
_FIRST_PASS_SECONDS = 3.0
# However short its `hold`, a pod waits this long for the bucket to answer.
_BUCKET_HOLD_SECONDS = 120.0


class Workload:
    """Carries out an order: it serves the model, runs setup and the engine, and collects the results."""

    def __init__(self, order: Order, space: Workspace, journal: Journal, lease: LeaseKeeper) -> None:
        self._space, self._journal, self._lease = space, journal, lease
        self.mask = Mask.by_lines(order.secrets.values())
        self.snapshots = Snapshots(space.results, space.folder)
        self.uploaded = asyncio.Event()
        self._began = lease.now()
        self._ending: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._ending_file = space.folder / "ending.json"
        self._files_ready, self._model_ready = asyncio.Event(), asyncio.Event()
        self._progress = ProgressReader()
        self._setup = Child(self.mask, lambda text: self._heard("setup", text))
        self._engine = Child(self.mask, lambda text: self._heard("engine", text))
        self._meter = None if order.model is None else Meter()
        self._pulse = Pulse(journal, lease, self._meter)
        self.waiting = Waiting(journal, lease, lambda: self._pulse.headway("person"))
        self.attempts = Attempts(order, space, journal, lease, self.waiting)
        self.endpoint: Endpoint | None = None
        if order.engine == "endpoint" and self._meter is not None:
            self.endpoint = Endpoint(order, self._meter, self.waiting, journal)
        self._timer = SnapshotTimer(self.snapshots, journal, self._pulse)
        self._server = self._backup = None
        if order.model is not None:
            env, headway = space.image_env(order), functools.partial(self._pulse.headway, "model")
            self._server = ModelServer(order.model, env, space.files, journal, self.mask, headway)
        if order.bucket is not None:
            from podlease.pod.snapshots.backup import Backup

            self._backup = Backup(
                order.bucket, self.snapshots, journal, lambda: self._pulse.headway("collect")
            )

    @property
    def order(self) -> Order:
        return self.attempts.order

    @property
    def unsafe_bytes(self) -> int:
        """The size of the job's files that have no copy off the pod."""
        return self._timer.unsafe_bytes

    def env(self) -> dict[str, str]:
        """The engine's environment, with the address and key of the model."""
        env = self._space.job_env(self.order)
        if self._meter is not None and self.order.model is not None:
            env.update(OPENAI_BASE_URL=self._meter.url, OPENAI_API_KEY=self._meter.key)
            env["PODLEASE_MODEL"] = self.order.model.name
            if self._server is not None and self._server.commit is not None:
                env["PODLEASE_MODEL_REVISION"] = self._server.commit
            for name in ("NO_PROXY", "no_proxy"):
                env[name] = ",".join(filter(None, (env.get(name), "127.0.0.1")))
        return env

    def missing(self) -> list[str]:
        """The digests of the archives that the controller has yet to upload."""
        if self._done("files"):
            return []
        digests = dict.fromkeys([self.order.inputs, self.order.restore, *self.order.uploads.values()])
        return [each for each in digests if each and not (self._space.uploads / each).exists()]

    def end(self, result: Result) -> None:
        """End the work with this result, unless it has already ended.

        The result is written down at once, so that a restart does not run the job again.
        """
        if not self._ending.done():
            if result.reason != Reason.CANCELLED:  # Whatever cuts a wait short, the job's failure stands.
                result = self.attempts.failure or result
            self.attempts.ended(result)
            result = replace(result, message=result.message and self.mask(result.message))
            self._ending.set_result(result)
            with contextlib.suppress(OSError):
                write_whole(self._ending_file, json.dumps(asdict(result)))

    async def run(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            if self._meter is not None and self._server is not None:
                await stack.enter_async_context(self._meter.serving(self._server.port))
            group = await stack.enter_async_context(asyncio.TaskGroup())
            watched = (self._setup, self._engine, self._server.child if self._server else None)
            pulses = group.create_task(self._pulse.keep_beating(self.order.pulse_seconds, *watched))
            await self._work()
            await self._finish(await self._ending)
            pulses.cancel()

    async def _work(self) -> None:
        """Run the parts of the work side by side, until one of them ends it."""
        starts = self._space.folder / "starts"
        with contextlib.suppress(OSError), starts.open("a") as file:
            file.write(".")
        count = starts.stat().st_size if starts.exists() else 1
        if self._ending_file.exists():
            self._timer.armed = self._done("running")
            self.end(decode(Result, json.loads(self._ending_file.read_text())))
            return
        if count > MAX_STARTS:
            message = f"The pod's container restarted {count - 1} times."
            self.end(Result(Reason.BAD_HOST, message, owner="host"))
            return
        if count > 1:
            self._journal.add("phase", name="restart", state="start")
        parts: list[Callable[[], Awaitable[None]]] = [
            self._serve,
            self._run_engine,
            self._keep_time,
            lambda: self._timer.keep_taking(self.order.pulse_seconds),
            lambda: self._timer.keep_announcing(self._backup.stores if self._backup else None),
        ]
        if self._backup is not None:
            parts.append(self._backup.keep_storing)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._guarded(part)) for part in parts]
            await self._ending
            for task in tasks:
                task.cancel()

    async def _guarded(self, part: Callable[[], Awaitable[None]]) -> None:
        """Run one part of the work, and turn its failure into the result."""
        try:
            await part()
        except EndedError as ended:
            self.end(ended.result)
        except Exception as error:
            self._journal.log("agent", self.mask(traceback.format_exc()))
            self.end(Result(Reason.BAD_HOST, f"The pod's agent failed: {error!r}", owner="host"))

    async def _serve(self) -> None:
        """Fetch and serve the model, and end the work if its server can't be kept running."""
        if self._server is None:
            self._model_ready.set()
            return
        if self.order.model is not None and self.order.model.in_files:
            await self._files_ready.wait()
        with self._phase("weights"):
            await self._server.fetch()
        if self.order.model_needs_inputs:
            await self._files_ready.wait()
        with self._phase("model"):
            await self._server.start()
        self._model_ready.set()
        if self.order.command is None and self._meter is not None:
            self._meter.restarts = Restarts(self._server, self._journal)
            self.end(await self._meter.restarts.keep_up())
        else:  # A user's program might take a failed call for an answer, so it starts again from its snapshot.
            self.end(await self._server.death())

    async def _run_engine(self) -> None:
        await self._prepare()
        self._timer.armed = self.attempts.failure is not None
        self.end(await self.attempts.make(self._attempt))

    async def _attempt(self, with_setup: bool) -> Result:
        """Run `setup` and then the engine, once. What an earlier attempt left running is stopped first."""
        await self._engine.kill()
        self._engine.forget_output()
        if with_setup and (failure := await self._run_setup()):
            return failure
        await prepare_engine(self.order, self._space, self._setup)
        await self._model_ready.wait()
        order, state, env = self.order, self._lease.state, self.env()
        command = order.command
        if command is None:
            config = self._space.folder / "engine.json"
            config.write_text(json.dumps(order.engine_config))
            command = [sys.executable, "-P", "-m", f"podlease.engines.{order.engine}.program", str(config)]
            env["PYTHONPATH"] = os.environ["PYTHONPATH"]
        state.run_ends = state.run_ends or self._lease.now() + order.run_seconds
        state.grace_seconds = order.grace_seconds
        self._lease.renew()
        self._mark("running")
        self._timer.armed = True
        self._journal.add("phase", name="run", state="start")
        if self.endpoint is not None:
            return await self.endpoint.serve()
        try:
            await self._engine.start(command, env, self._space.files)
        except OSError as error:
            return Result(Reason.ENGINE_FAILED, f"The engine could not be started: {error}", 127)
        code = await self._engine.wait()
        # A dying server's caller notices first, and may exit with any code.
        in_doubt = code != 0 or (self._meter is not None and self._meter.last_call_failed)
        if in_doubt and self._server is not None:
            await self._server.check_health()
        if code == 0:
            return Result(exit_code=0)
        return Result(
            Reason.ENGINE_FAILED, f"The engine exited with code {code}.{self._engine.last_lines()}", code
        )

    async def _prepare(self) -> None:
        """Unpack the inputs, and restore the last snapshot."""
        order, space, headway = self.order, self._space, self._pulse.from_thread("setup")
        if not self._done("files"):
            if order.command is not None or order.setup is not None:
                await asyncio.to_thread(space.make_venv)
            await download_files(order, space, self._journal, lambda: self._pulse.headway("setup"))
            while self.missing():
                self.uploaded.clear()
                await self.uploaded.wait()
            if order.inputs is not None:
                await asyncio.to_thread(space.unpack, order.inputs, space.files, headway)
                await asyncio.to_thread(self.attempts.note_sent_files, headway)
            await asyncio.to_thread(place_uploads, order, space)
            self._mark("files")
            for digest in {order.inputs, *order.uploads.values()} - {None, order.restore}:
                (space.uploads / str(digest)).unlink()
        self._files_ready.set()
        # Whatever a cut-off run left behind may be half-written.
        (space.folder / "running.done").unlink(missing_ok=True)
        await asyncio.to_thread(space.clear_results)
        if self.snapshots.latest.number:
            await asyncio.to_thread(self.snapshots.restore, headway)
        elif order.restore is not None:
            await asyncio.to_thread(space.unpack, order.restore, space.results, headway)
        await asyncio.to_thread(link_again, space.results)

    async def _run_setup(self) -> Result | None:
        """Run `setup`, and give its failure. It runs again after a restart, as the engine may need what it starts."""
        await self._setup.kill()
        self._setup.forget_output()
        if self.order.setup is None:
            return None
        scratch = self._space.folder / "tmp"
        scratch.mkdir(exist_ok=True)
        self._journal.add("phase", name="setup", state="start")
        await self._setup.start(self.order.setup, {**self.env(), "TMPDIR": str(scratch)}, self._space.files)
        if code := await self._setup.wait():
            self._timer.armed = True
            return Result(
                Reason.SETUP_FAILED, f"`setup` exited with code {code}.{self._setup.last_lines()}", code
            )
        self._journal.add("phase", name="setup", state="end")
        return None

    async def _keep_time(self) -> None:
        """End the work at its timeout, or early enough before the deadline to save its files."""
        state = self._lease.state
        while True:
            # The files leave by the quicker of the link to the controller and the one to the bucket.
            speeds = (self._lease.bytes_per_second, self._backup.bytes_per_second if self._backup else None)
            speed = max(filter(None, speeds), default=None)
            margin = boot.stop_margin(state.deadline - self._began, self.unsafe_bytes, speed)
            stop_at, limit = state.deadline - margin, state.limit
            if state.run_ends is not None and state.run_ends < stop_at:
                stop_at, limit = state.run_ends, "timeout"
            if self.endpoint is not None:
                self.endpoint.warn_of(limit, stop_at - self._lease.now())
            if self._lease.now() >= stop_at:
                raise EndedError(Result(limit, f"The job was stopped, as its {limit} was running out."))
            await asyncio.sleep(min(0.5, stop_at - self._lease.now()))

    async def _finish(self, result: Result) -> None:
        """Take the last snapshot, announce the result, and only then turn to the bucket, if there is one."""
        state = self._lease.state
        self.waiting.forget()
        self._lease.renew()
        self._journal.add("phase", name="collect", state="start", result=asdict(result))
        # After a restart the last snapshot stands, since the controller may be collecting it already.
        if not self._done(f"last-{self.snapshots.latest.number}"):
            await self._last_snapshot(result)
            with contextlib.suppress(OSError):
                self._mark(f"last-{self.snapshots.latest.number}")
        self._pulse.beat()
        state.done_at = state.done_at or self._lease.now()
        self._lease.save()
        self._journal.add("finished", result=asdict(result), stored=False)
        async with asyncio.TaskGroup() as group:
            if self._server is not None:
                group.create_task(self._server.child.kill())
            await self._store_last(self._manifest(result))

    async def _store_last(self, manifest: Manifest) -> None:
        """Keep trying to store all that is left in the bucket, and announce when it is there."""
        if self._backup is None:
            return
        state, waits = self._lease.state, pauses(2, 15)
        state.hold_seconds = max(state.hold_seconds, _BUCKET_HOLD_SECONDS)
        self._lease.save()
        while not await self._backup.store_last(manifest, self._lease.now):
            if self._backup.refused:
                return
            await asyncio.sleep(next(waits))
        state.saved_at = state.saved_at or self._lease.now()
        self._lease.save()
        self._journal.add("snapshot", number=self.snapshots.latest.number, stored=True)

    def _manifest(self, result: Result) -> Manifest:
        latest = self.snapshots.latest
        return Manifest(
            result, latest.files if latest.number else None, self._lease.now(), missing=latest.missing
        )

    async def _last_snapshot(self, result: Result) -> None:
        """Stop all that the job started, and snapshot what it leaves."""
        state, headway = self._lease.state, self._pulse.from_thread("collect")
        if result.owner != "job":  # The next pod starts from this one, so no file may be cut off.
            if self._timer.armed and self._engine.running:
                # If this fails, the snapshot before it stands.
                with contextlib.suppress(OSError, TooManyFilesError):
                    await asyncio.to_thread(self.snapshots.take, headway)
            await stop_all(self._setup, self._engine, once_frozen=lambda: None)
            return
        at_sigterm = await asyncio.to_thread(open_for_writing) if self._engine.running else {}
        await self._engine.ask_to_stop(min(_STOP_GRACE_SECONDS, (state.deadline - self._lease.now()) / 3))
        # A file that is still open is cut short, such as a checkpoint for which the grace was too brief.
        cut_short = set(await stop_all(self._setup, self._engine, once_frozen=open_for_writing))
        if (await self._engine.kill() or 0) > 128:  # A signal ended it before it could finish writing.
            cut_short.update(at_sigterm)

        async def take_within(seconds: float) -> bool:
            seconds = min(seconds, (state.deadline - self._lease.now()) / 2)  # The rest is for the way home.
            return await asyncio.to_thread(self.snapshots.take_last, headway, cut_short, seconds)

        if self._timer.armed and not await take_within(_FIRST_PASS_SECONDS):
            self._journal.add("snapshot", number=self.snapshots.latest.number, stored=False)
            async with asyncio.TaskGroup() as group:
                early = self._backup and group.create_task(self._backup.store_early(self._manifest(result)))
                await take_within(math.inf)
                if early:
                    early.cancel()
        if (lost := self.snapshots.checkpoint_lost_to) is not None:
            self._journal.notice(
                f"The job's last checkpoint is not kept, as it lacks {lost.path}: {lost.why}. "
                "The checkpoint before it stands, if there was one."
            )

    def _heard(self, source: Area, text: str) -> None:
        self._pulse.headway(source)
        if text:
            self._journal.log(source, text)
            self.attempts.heard(text)
        if source == "engine":
            for report in self._progress.read(text):
                self._journal.add("progress", **report)
                self._timer.progressed.set()

    @contextlib.contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        self._journal.add("phase", name=name, state="start")
        yield
        self._journal.add("phase", name=name, state="end")

    def _done(self, step: str) -> bool:
        return (self._space.folder / f"{step}.done").exists()

    def _mark(self, step: str) -> None:
        (self._space.folder / f"{step}.done").touch()
