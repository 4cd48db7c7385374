"""Scripted pods. They speak the agent's protocol, and end themselves by boot's own rule."""

import asyncio
import contextlib
import functools
import hashlib
import io
import json
import tarfile
from dataclasses import asdict, dataclass, field, replace
from types import SimpleNamespace

import httpx

from podlease.pod import boot
from podlease.pod.journal import EventIndex
from podlease.pod.work.waiting import Waiting
from podlease.shared import messages
from podlease.shared.messages import LeaseTerms, Order, Result
from podlease.shared.protocol import PROTOCOL_VERSION, decode
from podlease.testing.machines.faults import Host
from podlease.testing.machines.pods import IdleRuntime

MAX_STARTS = 4  # as on a real pod
AGENT_START_SECONDS = 0.4
LOG_TEXT = "a line of a chatty library\n" * 300


@dataclass
class Engine:
    """What the job's program does, on any pod."""

    rounds: int = 3
    round_seconds: float = 3.0
    exit_code: int = 0
    start_up: dict = field(default_factory=dict)  # seconds of `weights`, `model` and `setup`
    reports: bool = True  # prints `round=N`
    sizes: dict = field(default_factory=dict)  # of further files, by their paths, which round 1 writes
    log_events: int = 0  # it prints this many times LOG_TEXT in each round
    hash_seconds: float = 0.2  # how long the pod takes over its last snapshot
    uses: tuple = ()  # a pod that waits is used after each of these pauses

    def files_after(self, rounds):
        return {**files_after(rounds), **{path: filled(path, size) for path, size in self.sizes.items()}}


@dataclass
class Quirks:
    """What is wrong with one pod, beyond what the emulator knows of its host."""

    host: Host = field(default_factory=lambda: Host(boot_delay=0.3, proxy_lag=0))
    skew: float = 0.0  # of its wall clock
    free_disk: int = 10**12
    fills_disk: bool = False  # so that it drops its log, and takes no snapshot but the last
    stalls: str | int | None = None  # in a phase, or before a round: no sign of life from then on
    spins: int | None = None  # before this round it keeps busy for ever, and gets nowhere
    slowness: float = 1.0
    download_mbps: int | None = None  # the speed at which it says that 60 GB of weights come down
    calls: tuple[int, int] = (0, 0)  # model calls, and failures among them, at each pulse
    ends_with: tuple[int, Result] | None = None  # before this round, as when the model server dies
    fails_setup: bool = False
    crashes_after: float | None = None  # the container exits this long after each start
    tamper: object = None  # (route, status, body) -> (status, body)

    @property
    def are_harmless(self):
        host = replace(self.host, boot_delay=0, keeps_disk=True, unseen_for=0, cost_factor=1)
        within_reason = self.host.boot_delay <= 1 and self.host.cost_factor < 2
        return within_reason and replace(self, host=host, skew=0) == Quirks(Host(proxy_lag=0))


def files_after(rounds):
    posts = "".join(f'{{"round": {number}}}\n' for number in range(1, rounds + 1))
    return {"output/posts.jsonl": posts.encode(), "checkpoint/round": str(rounds).encode()}


@functools.cache
def filled(path, size):
    return (path.encode() * (size // len(path) + 1))[:size]


@functools.lru_cache(64)
def sha256(content):
    return hashlib.sha256(content).hexdigest()


def entries(files):
    return [{"path": path, "size": len(data), "sha256": sha256(data)} for path, data in sorted(files.items())]


@dataclass
class Disk:
    id: str
    standing: boot.LeaseState
    has_agent: bool = False
    order: Order | None = None
    uploads: dict = field(default_factory=dict)
    events: list = field(default_factory=list)
    index: EventIndex = field(default_factory=EventIndex)
    number: int = 0  # of the latest snapshot
    files: dict = field(default_factory=dict)
    missing: list = field(default_factory=list)
    written: dict = field(default_factory=dict)  # what the engine's folders hold
    safe: set = field(default_factory=set)  # the digests that have a copy off the pod
    blobs: dict = field(default_factory=dict)
    has_results: bool = False
    ending: Result | None = None
    starts: int = 0


class Refusal(Exception):
    pass


class Machine:
    """One pod. What it notes for the invariants is in true time, and takes nothing from its standing."""

    def __init__(self, rig, pod, quirks):
        self.rig, self.pod, self.quirks = rig, pod, quirks
        self.job_id = int(pod.name.split()[0].rpartition("-j")[2])
        self.params = rig.db.jobs.definition(self.job_id).params
        self.lease_id = pod.env["PODLEASE_LEASE_ID"]
        self.disk, self.disks = None, 0
        self.up = self.working = self.ordered = self.has_terms = self.has_served = False
        self.wanted_at = self.done_at = self.saved_at = None
        self.answered_at = self.speed = None
        self.idle_at = None  # while it waits for a person, the end of its idle time
        self.rounds_run, self._pinned, self._storing = [], (0, {}), asyncio.Lock()
        self._tasks, self._active = [], set()
        self._resuming = False  # boot answers in the agent's place
        self._error = None
        self._news, self._changed = asyncio.Event(), asyncio.Event()

    def now(self):
        return self.rig.now() + self.quirks.skew

    async def run(self, env, fresh_disk):
        self._env, self._deletion, self._exited = env, boot.self_deletion(env), asyncio.Event()
        if fresh_disk or self.disk is None:
            self.disks += 1
            standing = boot.LeaseState(
                float(env["PODLEASE_DEADLINE"]), float(env["PODLEASE_POD_LEASE_SECONDS"]), self.now()
            )
            self.disk, self.idle_at = Disk(f"disk-{self.disks}", standing), None
            self.wanted_at, self.done_at, self.saved_at, self.has_terms = self.rig.now(), None, None, False
        self.up = True
        self._spawn(self._guard())
        self._resuming = self.disk.has_agent
        if self._resuming:
            self._spawn(self._resume())
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self.quirks.crashes_after):
                    await self._exited.wait()
            return 1
        finally:
            self.up = self.working = False
            self._wake_readers()
            tasks, self._tasks = self._tasks, []
            for task in tasks:
                task.cancel()

    def crash_agent(self):
        """Boot lives on, ends the agent's processes and starts it again."""
        if self.up and self.disk.has_agent:
            self.working, self._resuming = False, True
            for task in self._tasks[1:]:
                task.cancel()
            self._spawn(self._resume())

    async def _resume(self):
        await asyncio.sleep(AGENT_START_SECONDS)
        self._resuming = False
        if self.disk.order is not None:
            self._begin()

    def _spawn(self, work):
        self._tasks.append(task := asyncio.ensure_future(work))
        task.add_done_callback(lambda _: task.cancelled() or task.result())  # an error reaches the loop
        return task

    async def _guard(self):
        while (left := boot.ends_at(self.disk.standing)[0] - self.now()) > 0:
            await self._nap(left)
        if not self.disk.has_agent:
            self._error = "it is deleting itself"
        if self._deletion is None:
            return self._exited.set()
        steps, status = boot.deletion_steps(self._deletion), None
        while True:
            step, asked_at = steps.send(status), self.rig.now()
            if not isinstance(step, dict):
                await asyncio.sleep(step)
                continue
            status = 0
            try:
                status = await self._call_api(step)
            finally:  # The container may restart while the API hangs.
                if step in self._deletion["delete"] and self.pod.host.reaches_api:
                    self.rig.witness.not_deleted(self.pod.id, asked_at, status)

    async def _nap(self, seconds):
        """Until then, or until the standing changes in a way that can bring an end nearer."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(max(seconds, 0.001)):
                await self._changed.wait()

    def _standing_changed(self):
        self._changed.set()
        self._changed = asyncio.Event()

    async def _call_api(self, request):
        method, url, headers, body = boot.http_request(self._env, request)
        with contextlib.suppress(httpx.TransportError, TimeoutError):
            async with asyncio.timeout(10):
                answer = await self.rig.emulator.handle(
                    httpx.Request(method, url, headers=headers, content=body)
                )
                return boot.effective_status(self._deletion, answer.status_code, await answer.aread())
        return 0

    def _renew(self):
        self.rig.witness.renews(self)
        self.disk.standing.alive_at, self.wanted_at = self.now(), self.rig.now()

    def _add(self, kind, /, **data):
        events = self.disk.events
        events.append({"number": len(events) + 1, "at": self.now(), "kind": kind, "data": data})
        self.disk.index.add(len(events), 100 + len(data.get("text", "")), is_log=kind == "log")
        self._wake_readers()

    def _wake_readers(self):
        self._news.set()
        self._news = asyncio.Event()

    async def answer(self, request):
        route = f"{request.method} /{request.url.path.split('/')[1]}"
        try:
            status, body = 200, await self._route(route, request)
        except Refusal as refusal:
            status, body = refusal.args[0], "refused"
        if self.quirks.tamper is not None:
            status, body = self.quirks.tamper(route, status, body)
        self.answered_at = self.rig.now()
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        return httpx.Response(status, content=content, headers={messages.POD_HEADER: self.lease_id})

    async def _route(self, route, request):
        disk, standing, query = self.disk, self.disk.standing, request.url.params
        token = request.headers["Authorization"].removeprefix("Bearer ")
        if sha256(token.encode()) != self._env["PODLEASE_POD_TOKEN_SHA256"]:
            raise Refusal(401)
        if (epoch := request.headers.get(messages.EPOCH_HEADER)) is not None:
            if disk.has_agent and not self._resuming:
                if int(epoch) < standing.epoch:
                    raise Refusal(409)
                standing.epoch = int(epoch)
            self._renew()
        match route:
            case "GET /health":
                stage = "installing" if self._resuming else "agent" if disk.has_agent else "boot"
                return {"stage": stage, "disk_id": disk.id, "version": PROTOCOL_VERSION, "error": self._error}
            case "PUT /agent":
                disk.has_agent = True
            case _ if self._resuming or not disk.has_agent:
                raise Refusal(410)
            case "PUT /terms":
                terms, self.has_terms = decode(LeaseTerms, json.loads(request.content)), True
                standing.deadline, standing.limit = self.now() + terms.seconds_left, terms.limit
                standing.lease_seconds, standing.hold_seconds = terms.lease_seconds, terms.hold_seconds
                self._standing_changed()
            case "GET /host":
                api = {}
                if self._deletion is not None:
                    status = await self._call_api(self._deletion["probe"])
                    api = {"api_status": status} if status else {"api_error": "no answer"}
                properties = {messages.GPU_COUNT: self.pod.count}
                return {"properties": properties, "free_disk_bytes": self.quirks.free_disk, **api}
            case "PUT /order":
                if disk.order is None:
                    disk.order, self.ordered = decode(Order, json.loads(request.content)), True
                    self._begin()
                return self._missing()
            case "GET /uploads":
                return len(disk.uploads.get(f"{request.url.path[-64:]}.part", b""))
            case _ if disk.order is None:
                raise Refusal(410)
            case "PUT /uploads":
                self._upload(request.url.path[-64:], int(query["offset"]), request.content, query["last"])
            case "GET /events":
                return await self._events(query)
            case "GET /snapshot":
                self._mark_safe(query)
                self._pinned = disk.number, disk.files
                return {"number": disk.number, "files": entries(disk.files), "missing": disk.missing}
            case "GET /filler":
                return bytes(int(query["bytes"]))
            case "POST /blobs":
                ranges = json.loads(request.content)
                if any(digest not in disk.blobs for digest, _, _ in ranges):
                    raise Refusal(410)
                return b"".join(disk.blobs[digest][at : at + size] for digest, at, size in ranges)
            case "PUT /stop":
                self._end(decode(Result, json.loads(request.content)))
        return None

    def _upload(self, digest, offset, piece, last):
        uploads = self.disk.uploads
        earlier = uploads.get(f"{digest}.part", b"")
        if offset > len(earlier):
            raise Refusal(410)
        uploads[f"{digest}.part"] = whole = earlier[:offset] + piece + earlier[offset + len(piece) :]
        if last == "1":
            uploads[sha256(whole)] = whole
            self._standing_changed()

    def _mark_safe(self, query):
        if int(query["safe"]) == self._pinned[0]:
            self.disk.safe.update(map(sha256, self._pinned[1].values()))

    @property
    def _unsafe_bytes(self):
        return sum(len(each) for each in self.disk.written.values() if sha256(each) not in self.disk.safe)

    async def _events(self, query):
        disk, after, wait = self.disk, int(query["after"]), float(query["wait"])
        self._mark_safe(query)
        if int(query["speed"]) not in (0, self.speed):
            self.speed = int(query["speed"])
            self._standing_changed()
        if after >= len(disk.events) and wait:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    await self._news.wait()
        if not self.up:
            raise httpx.ReadError("the container has gone")
        chosen = disk.index.select(
            after, int(query["log_after"]), int(query["bytes"]), tail=query["tail"] == "1"
        )
        return {
            "disk_id": disk.id,
            "now": self.now(),
            "events": [disk.events[number - 1] for number in chosen.numbers],
            "more": chosen.more,
            "log_bytes_left": chosen.log_bytes_left,
            "unsafe_bytes": self._unsafe_bytes,
        }

    def _missing(self):
        order = self.disk.order
        return [each for each in (order.inputs, order.restore) if each and each not in self.disk.uploads]

    def _begin(self):
        disk = self.disk
        disk.starts += 1
        self._parts = []
        if disk.ending is None and disk.starts > MAX_STARTS:
            disk.ending = Result("bad_host", "The pod's container keeps restarting.", owner="host")
            disk.written = disk.files
        if disk.ending is not None:
            self._spawn(self._finish())
            return
        if disk.starts > 1:
            self._add("phase", name="restart", state="start")
        self._parts = [self._spawn(part()) for part in (self._work, self._keep_time, self._pulse)]

    def _end(self, result):
        if self.disk.ending is None:
            self.disk.ending, self.working = result, False
            for part in self._parts:
                part.cancel()
            self._spawn(self._finish())

    async def _busy(self, area, seconds):
        while seconds > 0:
            await asyncio.sleep(step := min(seconds, self.disk.order.pulse_seconds))
            seconds -= step
            self._active.add(area)
            self._renew()

    async def _download(self, seconds):
        for at in range(1, int(seconds) + 1):
            await self._busy("model", 1)
            received = at * self.quirks.download_mbps * 125_000
            self._add("pulse", active=[], weights_received=received, weights_total=60 * 10**9)

    async def _pulse(self):
        while True:
            await asyncio.sleep(self.disk.order.pulse_seconds)
            calls, failures = self.quirks.calls if self.working else (0, 0)
            if self._active or calls:
                self._add("pulse", active=sorted(self._active), calls=calls, failures=failures)
                self._active.clear()

    async def _work(self):
        disk, quirks, engine = self.disk, self.quirks, self.rig.engine
        while self._missing():
            await self._changed.wait()
        for phase, seconds in engine.start_up.items():
            self._add("phase", name=phase, state="start")
            if quirks.stalls == phase:
                await asyncio.Event().wait()
            if phase == "weights" and quirks.download_mbps:
                await self._download(seconds)
            else:
                await self._busy("setup" if phase == "setup" else "model", seconds)
            if phase == "setup" and quirks.fails_setup:
                return await self._fail("setup", Result("setup_failed", "`setup` failed.", 1))
            self._add("phase", name=phase, state="end")
        if not disk.number and disk.order.restore is not None:
            with tarfile.open(fileobj=io.BytesIO(disk.uploads[disk.order.restore])) as archive:
                disk.files = {member.name: archive.extractfile(member).read() for member in archive}
        disk.written = disk.files
        done = int(disk.files.get("checkpoint/round", 0))
        disk.standing.run_ends = disk.standing.run_ends or self.now() + disk.order.run_seconds
        disk.standing.grace_seconds, disk.has_results = disk.order.grace_seconds, True
        self._renew()
        self._standing_changed()
        self._add("phase", name="run", state="start")
        self.rig.witness.engine_starts(self, done)
        self.working = True
        return await (self._serve() if self.params.is_endpoint else self.run_engine(done))

    async def run_engine(self, done):
        disk, quirks, engine = self.disk, self.quirks, self.rig.engine
        for number in range(done + 1, engine.rounds + 1):
            if quirks.ends_with is not None and quirks.ends_with[0] == number:
                return self._end(quirks.ends_with[1])
            if quirks.stalls == number:
                await asyncio.Event().wait()
            seconds = float("inf") if quirks.spins == number else engine.round_seconds * quirks.slowness
            await self._busy("engine", seconds)
            self.rounds_run.append(number)
            disk.written = engine.files_after(number)
            if engine.sizes:
                self._standing_changed()
            for _ in range(0 if quirks.fills_disk else engine.log_events):
                self._add("log", source="engine", text=LOG_TEXT)
            if engine.reports:
                self._add("progress", round=number)
            if not quirks.fills_disk:
                self._take(disk.written)
                self._parts.append(self._spawn(self._announce()))
        if engine.log_events:
            self._add("log", source="engine", text="The last line.\n")
        if engine.exit_code:
            return await self._fail("run", Result("engine_failed", "The engine failed.", engine.exit_code))
        return self._end(Result(exit_code=0))

    async def _fail(self, phase, result):
        if (debug := self.disk.order.debug) is None:
            return self._end(result)
        self.disk.standing.run_ends = None
        self._add("phase", name=phase, state="end")
        return await self._wait(debug.idle_seconds, result)

    async def _serve(self):
        self.has_served = True
        await self._wait(self.disk.order.engine_config["idle"], Result(exit_code=0))

    async def _wait(self, idle, result):
        """End with `result` once idle, by the agent's own `Waiting`. A crash leaves the lease state as it is."""
        disk, starts = self.disk, self.disk.starts
        lease = SimpleNamespace(
            state=disk.standing, now=self.now, renew=self._renew, save=self._standing_changed
        )
        waiting = Waiting(SimpleNamespace(add=self._add), lease, self._renew)
        forget = waiting.forget
        waiting.forget = lambda: (self.working or disk.ending) and disk.starts == starts and forget()

        async def call():
            for pause in self.rig.engine.uses:
                await asyncio.sleep(pause)
                waiting.touch()
                self.idle_at = self.rig.now() + idle
                self._add("pulse", active=["person"], calls=1)

        self.idle_at = self.idle_at or self.rig.now() + idle
        asyncio.get_running_loop().call_soon(self._standing_changed)
        if self.quirks.stalls == "waiting":  # The wait never ends, yet the agent answers heartbeats.
            disk.standing.idle_ends = disk.standing.idle_ends or self.now() + idle
            self._add("waiting", seconds_left=idle)
            await asyncio.Event().wait()
        self._parts.append(self._spawn(call()))
        await waiting.until_idle(idle)
        self._end(result)

    async def _keep_time(self):
        standing, began = self.disk.standing, self.now()
        while True:
            margin = boot.stop_margin(standing.deadline - began, self._unsafe_bytes, self.speed)
            stop_at, limit = standing.deadline - margin, standing.limit
            if standing.run_ends is not None and standing.run_ends < stop_at:
                stop_at, limit = standing.run_ends, "timeout"
            if self.now() >= stop_at:
                return self._end(Result(limit, f"The job was stopped, as its {limit} was running out."))
            await self._nap(stop_at - self.now())

    def _take(self, files, missing=()):
        self.disk.number, self.disk.files, self.disk.missing = self.disk.number + 1, files, list(missing)
        self.disk.blobs.update({sha256(content): content for content in files.values()})

    async def _announce(self):
        async with self._storing:
            number = self.disk.number
            self._add("snapshot", number=number, stored=await self._store())

    async def _store(self, manifest=None):
        """Upload as a real pod does: the verdict, the files from small to large, the log, the manifest."""
        disk, bucket, number, files = self.disk, self.rig.bucket, self.disk.number, self.disk.files
        if disk.order.bucket is None or bucket.down:
            return False
        prefix = disk.order.bucket.prefix
        put = functools.partial(bucket.put, prefix=prefix)
        if manifest is not None and manifest["result"]["owner"] == "job":
            put(messages.VERDICT, json.dumps(manifest).encode())
        for _, content in sorted(files.items(), key=lambda item: (item[0] < "output", len(item[1]))):
            if f"{prefix}blobs/{sha256(content)}" not in bucket.objects:
                if self.rig.link is not None:
                    await self._busy("collect", len(content) / self.rig.link.speed)
                if bucket.down:
                    return False
                put(f"blobs/{sha256(content)}", content)
        if number:
            put("snapshot.json", json.dumps({"number": number, "files": entries(files)}).encode())
            disk.safe.update(map(sha256, files.values()))
        if manifest is not None:
            # Of a flood only the end is uploaded, which keeps a seed cheap.
            kept = [each for each in disk.events[:-10] if each["kind"] != "log"] + disk.events[-10:]
            put(f"logs/{1:012}.jsonl", "\n".join(map(json.dumps, kept)).encode())
            put("manifest.json", json.dumps(manifest).encode())
        self._renew()
        return True

    async def _finish(self):
        disk, standing, result = self.disk, self.disk.standing, asdict(self.disk.ending)
        self._renew()
        self.idle_at = standing.idle_ends = None
        self._add("phase", name="collect", state="start", result=result)
        is_last = disk.has_results and not standing.done_at
        is_last = is_last and (disk.ending.owner == "job" or not self.quirks.fills_disk)
        if is_last and disk.ending.owner == "job" and self.rig.engine.hash_seconds > 3:
            large = [path for path in self.rig.engine.sizes if path in disk.written]
            small = {path: content for path, content in disk.written.items() if path not in large}
            self._take(
                small, [{"path": path, "why": "the pod had no time left to read it"} for path in large]
            )
            self._add("snapshot", number=disk.number, stored=False)
        await asyncio.sleep(self.rig.engine.hash_seconds)
        if is_last:
            self._take(disk.written)
        standing.done_at, self.done_at = standing.done_at or self.now(), self.done_at or self.rig.now()
        self._add("finished", result=result, stored=False)
        self._standing_changed()
        if disk.order.bucket is not None:
            files = entries(disk.files) if disk.number else None
            while not await self._store({"result": result, "files": files, "written_at": self.now()}):
                await asyncio.sleep(8)
            standing.saved_at = standing.saved_at or self.now()
            self.saved_at = self.saved_at or self.rig.now()
            self._standing_changed()


class ScriptedPods(IdleRuntime):
    def __init__(self, rig, quirks):
        self._rig, self._quirks = rig, quirks
        self._machines, self.machine_type = {}, Machine

    def machine(self, pod):
        """The n-th pod that is made has the n-th quirks."""
        if pod.id not in self._machines:
            number = self._rig.emulator.history.index(pod)
            quirks = self._quirks[number] if number < len(self._quirks) else Quirks()
            self._machines[pod.id] = self.machine_type(self._rig, pod, quirks)
        return self._machines[pod.id]

    async def run(self, pod, env, *, fresh_disk):
        return await self.machine(pod).run(env, fresh_disk)

    async def listening(self, pod):
        return self.machine(pod).up

    async def request(self, pod, request):
        if not (machine := self.machine(pod)).up:
            raise httpx.ConnectError("connection refused")
        return await machine.answer(request)
