"""Archives that wait for a job. They are kept in the bucket if there is one, so any server can use them.

An upload's id is its expiry and its SHA-256, so nothing about it needs a row. A user's upload is stored
under that id and the user's own, so nobody else finds it.
"""

import asyncio
import contextlib
import hashlib
import logging
import re
import shutil
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from fastapi.concurrency import run_in_threadpool

from podlease.errors import NotFoundError, PodleaseError
from podlease.jobs.inputs.tar import read_archive
from podlease.server.http.problems import BodyError
from podlease.server.state import ServerState
from podlease.service.access import ADMINISTRATOR, Principal
from podlease.service.schemas import Upload
from podlease.storage.folder import disk_errors, flush

UPLOAD_SECONDS = 24 * 3600
UPLOAD_ID = "[0-9]{1,12}-[0-9a-f]{64}"

_PREFIX = "uploads/"
_SCRATCH = "receiving"
_TIDY_SECONDS = 3600
_WRITE_BYTES = 2**20

log = logging.getLogger(__name__)


class UploadStore:
    """Receives uploads, hands them to the requests that name them, and deletes them when they expire."""

    def __init__(self, state: ServerState) -> None:
        files = state.context.files
        self._folder, self._store = files.folder, files.bucket or files.folder
        self._now, self._limit = state.context.world.now, state.max_upload_bytes

    @contextlib.asynccontextmanager
    async def scratch(self) -> AsyncIterator[Path]:
        """A folder for one request. It is not in /tmp, which is often in memory."""
        with disk_errors():
            (parent := self._folder.root / _SCRATCH).mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(dir=parent))
        try:
            yield folder
        finally:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    async def add(self, principal: Principal, body: AsyncIterator[bytes]) -> Upload:
        async with self.scratch() as scratch:
            path = scratch / "upload.tar"
            digest = await _save(body, path)
            size = await run_in_threadpool(self._check, path)
            expiry = int(self._now()) + UPLOAD_SECONDS
            upload = Upload(id=f"{expiry}-{digest}", size=size, sha256=digest, expires_at=expiry)
            await self._store.take({_key(principal, upload.id): path})
        return upload

    async def fetch(self, principal: Principal, upload_id: str, scratch: Path) -> Path:
        """The upload as a file on this machine, for reading only."""
        key, path = _key(principal, upload_id), scratch / "upload.tar"
        if _expiry(key) > self._now():
            if (self._folder.root / key).is_file():
                return self._folder.root / key
            with contextlib.suppress(NotFoundError):
                await _save(self._store.stream(key), path)
                return path
        hours = UPLOAD_SECONDS // 3600
        raise BodyError([(("upload",), f"upload: there is none by this id. Each lasts {hours} hours.")])

    async def tidy(self) -> None:
        """Delete expired uploads, once no request can still be reading them, and what a crash left."""
        before = self._now() - _TIDY_SECONDS
        await self._store.delete([key for key in await self._store.sizes(_PREFIX) if _expiry(key) < before])
        for folder in (self._folder.root / _SCRATCH).glob("*"):
            with contextlib.suppress(OSError):
                if folder.stat().st_mtime < self._now() - UPLOAD_SECONDS:
                    await asyncio.to_thread(shutil.rmtree, folder)

    async def keep_tidy(self) -> None:
        while True:
            try:
                await self.tidy()
            except (PodleaseError, OSError) as error:
                log.warning("Expired uploads were not deleted: %s", error)
            await asyncio.sleep(_TIDY_SECONDS)

    def _check(self, path: Path) -> int:
        with read_archive(path, limit=self._limit):
            flush(path)
        return path.stat().st_size


def _key(principal: Principal, upload_id: str) -> str:
    return f"{_PREFIX}{upload_id}" + ("" if principal == ADMINISTRATOR else f"-{principal.id}")


def _expiry(key: str) -> float:
    """When an upload expires. Anything else under the prefix is somebody else's, and never does."""
    found = re.fullmatch(f"{_PREFIX}({UPLOAD_ID})(-[0-9]+)?", key)
    return int(found[1].partition("-")[0]) if found else float("inf")


async def _save(pieces: AsyncIterator[bytes], path: Path) -> str:
    """Write the pieces to a file, and give its SHA-256."""
    digest, waiting = hashlib.sha256(), bytearray()
    with disk_errors(), path.open("wb") as file:

        def write() -> None:
            file.write(waiting)
            digest.update(waiting)
            waiting.clear()

        async for piece in pieces:
            waiting.extend(piece)
            if len(waiting) >= _WRITE_BYTES:
                await run_in_threadpool(write)
        write()
    return digest.hexdigest()
