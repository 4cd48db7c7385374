"""The real database, folder and emulator as one controller reaches them, with the faults in between."""

import asyncio
import contextlib
import copy
import functools
import sqlite3

import httpx
from support.simulation.processes import CURRENT

from podlease.db.connections import Connections, DatabaseError
from podlease.db.database import Database
from podlease.errors import NetworkError, NotFoundError
from podlease.shared import messages
from podlease.shared.messages import UploadGrant
from podlease.storage.folder import Folder

LATENCY = 0.05
_BUCKET_TIMEOUT_SECONDS = 180
# A body up to this size crosses a slow link within the latency.
_SMALL_BYTES = 2000
_MOMENTS = {"list": "pods", "get": "pods", "logs": "pods"}


@functools.cache
def _migrated():
    """One engine for all runs, since compiling statements and migrating cost more than a run does."""
    database, template = Connections("sqlite://"), sqlite3.connect(":memory:")
    database.migrate()
    with database.read() as connection:
        (sqlite := connection.connection.driver_connection).backup(template)
    return database, sqlite, template


def empty_database():
    database, sqlite, template = _migrated()
    template.backup(sqlite)
    return database


class FaultyConnections(Connections):
    def __init__(self, rig, process):
        self._rig, self._process, self._real = rig, process, rig.db.connections
        vars(self).update({**vars(self._real), **vars(self)})

    def read(self):
        self.check()
        return self._real.read()

    @contextlib.contextmanager
    def write(self):
        self._rig.reached("write", self._process)
        self.check()
        fault = self._rig.failing_writes.pop(0) if self._rig.failing_writes else None
        if fault == "refused":
            self._fail("The database refused a write.")
        with self._real.write() as connection:
            yield connection
        if fault == "unconfirmed":
            self._fail("The connection broke as the write was committed.")

    def check(self):
        self._process.check_alive()
        if self._rig.now() < self._rig.database_out_until:
            self._fail("The database is out.")

    def _fail(self, message):
        self._rig.witness.hindered()
        raise DatabaseError(message)


class RememberingDatabase(Database):
    """Answers a repeated read from memory for as long as SQLite has changed no row. That is only faster."""

    def __init__(self, connections, now):
        super().__init__(connections, now)
        self._read, self._changes = {}, None
        get, of_job = self.jobs.get, self.leases.of_job
        self.jobs.get = lambda job_id: self._remembered(get, job_id)
        self.leases.of_job = lambda job_id: [copy.copy(each) for each in self._remembered(of_job, job_id)]
        self.jobs.definition = functools.cache(self.jobs.definition)  # it never changes

    def _remembered(self, read, job_id):
        if self._changes != (changes := _migrated()[1].total_changes):
            self._read, self._changes = {}, changes
        if (key := (read.__name__, job_id)) not in self._read:
            self._read[key] = read(job_id)
        return self._read[key]


class WitnessedDatabase(Database):
    """The database as one controller reaches it. The witness is told when that controller takes a job."""

    def __init__(self, rig, process):
        super().__init__(FaultyConnections(rig, process), rig.now)
        self._rig, self._process = rig, process
        self.jobs.get = functools.partial(self._checked, rig.db.jobs.get)
        self.jobs.definition = functools.partial(self._checked, rig.db.jobs.definition)
        self.leases.of_job = functools.partial(self._checked, rig.db.leases.of_job)
        self.jobs.take = functools.partial(self._witnessed, self.jobs.take)

    def _checked(self, read, job_id):
        self.connections.check()
        return read(job_id)

    def _witnessed(self, take, job_id, *args, **options):
        before = self._rig.db.jobs.get(job_id).epoch
        try:
            return take(job_id, *args, **options)
        finally:
            if self._rig.db.jobs.get(job_id).epoch != before:
                self._rig.witness.takes(self._process, job_id)


class WitnessedFolder(Folder):
    def __init__(self, rig, process):
        super().__init__(rig.home, durable=False)
        self._rig, self._process = rig, process

    async def write(self, key, data):
        self._rig.reached("store", self._process)
        self._check_space()
        await super().write(key, data)
        self._rig.witness.stored(key, data)

    async def take(self, files):
        self._check_space()
        await super().take(files)

    def _check_space(self):
        self._process.check_alive()
        if self._rig.now() < self._rig.disk_full_until:
            raise NetworkError("This machine's disk failed: No space left on device")

    async def delete(self, keys):
        self._process.check_alive()
        await super().delete(keys)


class MemoryBucket:
    def __init__(self, rig):
        self._rig, self.objects, self.out_until, self.hung_until = rig, {}, 0.0, 0.0

    @property
    def down(self):
        return self._rig.now() < max(self.out_until, self.hung_until)

    def put(self, name, data, prefix=""):
        self.objects[prefix + name] = data
        self._rig.witness.stored(prefix + name, data)

    async def _reach(self):
        await asyncio.sleep(0.01)
        if (process := CURRENT.get()) is not None:
            if (hangs_for := self.hung_until - self._rig.now()) > 0:
                await asyncio.sleep(min(hangs_for + 0.01, _BUCKET_TIMEOUT_SECONDS))
            process.check_alive()
            if self.down:
                raise NetworkError("The bucket is out.")

    async def write(self, key, data):
        await self._reach()
        self.put(key, data)

    async def read(self, key):
        await self._reach()
        return self.objects.get(key)

    async def take(self, files):
        for key, path in files.items():
            await self._reach()
            # Another controller on this machine may have moved it meanwhile.
            try:
                self.put(key, path.read_bytes())
            except OSError as error:
                raise NetworkError(str(error)) from error
            path.unlink()

    async def stream(self, key, offset=0):
        if (data := await self.read(key)) is None:
            raise NotFoundError(f"{key} is missing.")
        yield data[offset:]

    async def sizes(self, prefix):
        await self._reach()
        return {key: len(data) for key, data in self.objects.items() if key.startswith(prefix)}

    async def delete(self, keys):
        await self._reach()
        for key in keys:
            self.objects.pop(key, None)

    def grant(self, prefix, seconds):
        return UploadGrant("memory:", {}, prefix, 2**30)


class Link:
    """The controller's slow link to its pods. Transfers that go the same way take turns of half a second."""

    def __init__(self, speed):
        self.speed = speed  # in bytes a second
        self._free_at = {"up": 0.0, "down": 0.0}

    async def chunks(self, way, body):
        loop, size = asyncio.get_running_loop(), self.speed // 2
        for start in range(0, len(body), size):
            chunk = body[start : start + size]
            self._free_at[way] = max(self._free_at[way], loop.time()) + len(chunk) / self.speed
            await asyncio.sleep(self._free_at[way] - loop.time())
            yield chunk


_url = functools.lru_cache(256)(httpx.URL)


class Network:
    """From one controller to the emulator. A request that has arrived is served though its sender dies.

    It stands in for the httpx client too, whose cookies and redirects would take a third of a run's time.
    """

    def __init__(self, rig, process):
        self._rig, self._process = rig, process

    @contextlib.asynccontextmanager
    async def stream(self, method, url, *, timeout=None, **more):
        request = httpx.Request(method, _url(url), **more)
        response = await self._send(request)
        response.request = request
        try:
            yield response
        finally:
            await response.aclose()

    async def _send(self, request):
        rig, process = self._rig, self._process
        process.check_alive()
        call, target = rig.emulator.route(request)
        # A pod has a port of its own, or else its emulator serves its routes below three parts of a path.
        depth = 1 if request.url.port else 4
        moment = request.url.path.split("/")[depth] if call is None else _MOMENTS.get(call, call)
        rig.reached(moment, process)
        sent_at, failed, status = rig.now(), False, None
        doomed = target if moment == "delete" else None
        if moment in ("pods", "delete"):
            rig.witness.unanswered[request] = sent_at
        try:
            response = await self._carry(request, doomed)
            status = response.status_code
            failed = not response.is_success and status != 404
            return response
        except httpx.TransportError:
            failed = True
            raise
        finally:
            rig.witness.unanswered.pop(request, None)
            if moment in ("pods", "delete") and (failed or rig.now() > sent_at + 1) and not process.dead:
                rig.witness.hindered(sent_at)
            if (
                doomed is not None
                and status not in (200, 204)
                and not process.dead
                and sent_at >= rig.offline_until
            ):
                rig.witness.not_deleted(doomed, sent_at, status)

    async def _carry(self, request, doomed):
        rig, process = self._rig, self._process
        await asyncio.sleep(LATENCY)
        process.check_alive()
        if rig.now() < rig.offline_until:
            raise httpx.ConnectError("the controller has no network", request=request)
        is_slow = rig.link is not None and messages.EPOCH_HEADER in request.headers
        # A scripted job is scaled down to suit its link, and the agent's code is not.
        if is_slow and len(request.content) > _SMALL_BYTES and not request.url.path.endswith("/agent"):
            async for _ in rig.link.chunks("up", request.content):
                pass
        if doomed is not None:
            rig.witness.deletes(process, doomed)
        outside = CURRENT.set(None)
        try:
            response = await rig.emulator.handle(request)
        except httpx.TransportError as error:
            response = error
        finally:
            CURRENT.reset(outside)
        await asyncio.sleep(LATENCY)
        if isinstance(response, Exception):
            raise response
        if is_slow and len(body := await response.aread()) > _SMALL_BYTES:
            slowly = rig.link.chunks("down", body)
            return httpx.Response(response.status_code, headers=response.headers, content=slowly)
        return response
