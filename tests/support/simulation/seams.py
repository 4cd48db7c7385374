"""The real database, folder and emulator as one controller reaches them, with the faults in between."""

import asyncio
import contextlib
import functools
import sqlite3

import httpx
from support.simulation.processes import CURRENT

from podlease.errors import NetworkError, NotFoundError
from podlease.messages import UploadGrant
from podlease.storage.folder import Folder
from podlease.store.database import Database, DatabaseError
from podlease.store.store import Store

LATENCY = 0.05


@functools.cache
def _migrated():
    """One engine for all runs, since compiling statements and migrating cost more than a run does."""
    database, template = Database("sqlite://"), sqlite3.connect(":memory:")
    database.migrate()
    with database.read() as connection:
        connection.connection.driver_connection.backup(template)
    return database, template


def empty_database():
    database, template = _migrated()
    with database.read() as connection:
        template.backup(connection.connection.driver_connection)
    return database


class FaultyDatabase(Database):
    def __init__(self, rig, process):
        self._rig, self._process, self._real = rig, process, rig.store.database
        vars(self).update({**vars(self._real), **vars(self)})

    def read(self):
        self._check()
        return self._real.read()

    @contextlib.contextmanager
    def write(self):
        self._rig.reached("write", self._process)
        self._check()
        fault = self._rig.failing_writes.pop(0) if self._rig.failing_writes else None
        if fault == "refused":
            raise DatabaseError("The database refused a write.")
        with self._real.write() as connection:
            yield connection
        if fault == "unconfirmed":
            raise DatabaseError("The connection broke as the write was committed.")

    def _check(self):
        self._process.check_alive()
        if self._rig.now() < self._rig.database_out_until:
            raise DatabaseError("The database is out.")


class WitnessedStore(Store):
    def __init__(self, rig, process):
        super().__init__(FaultyDatabase(rig, process), rig.now)
        self._rig, self._process = rig, process

    def take(self, job_id, *args, **options):
        before = self._rig.store.job(job_id).epoch
        try:
            return super().take(job_id, *args, **options)
        finally:
            if self._rig.store.job(job_id).epoch != before:
                self._rig.witness.takes(self._process, job_id)


class WitnessedFolder(Folder):
    def __init__(self, rig, process):
        super().__init__(rig.home, durable=False)
        self._rig, self._process = rig, process

    async def write(self, key, data):
        self._rig.reached("store", self._process)
        self._process.check_alive()
        await super().write(key, data)
        self._rig.witness.stored(key, data)

    async def delete(self, keys):
        self._process.check_alive()
        await super().delete(keys)


class MemoryBucket:
    def __init__(self, rig):
        self._rig, self.objects, self.out_until = rig, {}, 0.0

    @property
    def down(self):
        return self._rig.now() < self.out_until

    def put(self, name, data, prefix=""):
        self.objects[prefix + name] = data
        self._rig.witness.stored(prefix + name, data)

    async def _reach(self):
        await asyncio.sleep(0.01)
        if (process := CURRENT.get()) is not None:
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
        _, top, name, *rest = request.url.path.split("/")
        moment = (
            rest[1] if top == "proxy" else {"POST": "create", "DELETE": "delete"}.get(request.method, name)
        )
        rig.reached(moment, process)
        await asyncio.sleep(LATENCY)
        process.check_alive()
        if rig.now() < rig.offline_until:
            raise httpx.ConnectError("the controller has no network", request=request)
        if moment == "delete":
            rig.witness.deletes(process, rest[0])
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
        return response
