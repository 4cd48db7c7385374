"""The files of the Batch API. Their content is in the bucket if there is one, so any server can use them.

files/ID                 an uploaded file
jobs/KEY/batch/NAME      a batch's output or error file, which goes when its job is removed
"""

import asyncio
import posixpath
from collections.abc import AsyncIterator
from pathlib import Path

from podlease.context import Context
from podlease.db.batch_files import FileRecord
from podlease.errors import NotFoundError
from podlease.service.access import Principal, visible_file
from podlease.service.batches.objects import MONTH_SECONDS, FileDeleted, FileObject, ListOf
from podlease.storage.folder import disk_errors

# A file whose storing was cut short is deleted after this long.
_STORING_SECONDS = 24 * 3600


class FileService:
    """What one principal can do with files."""

    def __init__(self, context: Context, principal: Principal) -> None:
        self._context, self._db, self._principal = context, context.db, principal

    async def add(self, path: Path, filename: str, keep_seconds: float | None) -> FileObject:
        """Take a file of requests from this machine's disk. It is checked when a batch names it."""
        file_id, now = new_id(self._context, "file-"), self._db.now()
        file = FileRecord(
            id=file_id,
            owner_id=self._principal.id,
            purpose="batch",
            filename=posixpath.basename(filename.replace("\\", "/"))[:255] or "upload",
            size=path.stat().st_size,
            key=f"files/{file_id}",
            created_at=now,
            expires_at=now + _STORING_SECONDS,
            listed=False,
        )
        # The row comes first, so that no content is ever stored without one.
        await asyncio.to_thread(self._db.batch_files.add, file)
        await store_content(self._context, file.key, path)
        expiry = now + (keep_seconds or MONTH_SECONDS)
        await asyncio.to_thread(self._db.batch_files.mark_listed, file_id, expiry)
        return await asyncio.to_thread(self.get, file_id)

    def get(self, file_id: str) -> FileObject:
        return _shown(visible_file(self._db, self._principal, file_id))

    def page(
        self, purpose: str | None, after: str | None, limit: int, *, oldest_first: bool
    ) -> ListOf[FileObject]:
        owner_id = self._principal.only_owner
        found = self._db.batch_files.page(owner_id, purpose, after, limit + 1, oldest_first=oldest_first)
        return ListOf[FileObject].first(limit, [_shown(file) for file in found])

    async def read(self, file_id: str, offset: int) -> AsyncIterator[bytes]:
        file = await asyncio.to_thread(visible_file, self._db, self._principal, file_id)
        async for piece in self._context.files.stream(file.key, offset):
            yield piece

    def delete(self, file_id: str) -> FileDeleted:
        """Hide the file at once. `purge_files` deletes its content when no batch under way needs it."""
        self._db.batch_files.mark_deleted(visible_file(self._db, self._principal, file_id).id)
        return FileDeleted(id=file_id)


def new_id(context: Context, prefix: str) -> str:
    """An id that begins with the time, so that lists are paged by id alone."""
    return f"{prefix}{int(context.world.now() * 1e6):014x}{context.world.token(6)}"


async def store_content(context: Context, key: str, path: Path) -> None:
    """Move a file of this machine to storage."""
    if context.files.bucket is None:
        await asyncio.to_thread(context.files.folder.move_in, {key: path})
    else:
        await context.files.bucket.take({key: path})


async def local_copy(context: Context, file_id: str, scratch: Path) -> Path:
    """A batch's input as a file on this machine, for reading only. Its owner may have deleted it since."""
    file = await asyncio.to_thread(context.db.batch_files.stored, file_id)
    if file is None:
        raise NotFoundError(f"The file {file_id} was deleted as the batch was made. Upload it again.")
    if (path := context.files.folder.root / file.key).is_file():
        return path
    try:
        with disk_errors(), (path := scratch / "input.jsonl").open("wb") as copy:
            async for piece in context.files.stream(file.key):
                await asyncio.to_thread(copy.write, piece)
    except NotFoundError:
        raise NotFoundError(
            f"The content of {file_id} is not in this server's storage. "
            "Servers that share a database must share a bucket too."
        ) from None
    return path


async def purge_files(context: Context) -> None:
    """Delete the content, and then the rows, of the files that were deleted or have expired."""
    if due := await asyncio.to_thread(context.db.batch_files.due):
        for store in filter(None, (context.files.folder, context.files.bucket)):
            await store.delete([file.key for file in due])
        await asyncio.to_thread(context.db.batch_files.forget, [file.id for file in due])


def _shown(file: FileRecord) -> FileObject:
    return FileObject(
        id=file.id,
        bytes=file.size,
        created_at=int(file.created_at),
        expires_at=None if file.expires_at is None else int(file.expires_at),
        filename=file.filename,
        purpose=file.purpose,
    )
