"""Objects as files in a folder."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from podlease.errors import NetworkError, NotFoundError
from podlease.shared.messages import UploadGrant

# Past this many files, one sync of everything is quicker than one for each.
_SYNC_EACH = 64


@contextlib.contextmanager
def disk_errors() -> Iterator[None]:
    """Report a full or failing disk as an outage, to be waited out: the pod may hold the only copy."""
    try:
        yield
    except OSError as error:
        raise NetworkError(f"This machine's disk failed: {error}") from error


def flush(path: Path) -> None:
    """Write a file out to the disk. Done in a thread, this leaves nothing for the store's sync on the loop."""
    with disk_errors(), path.open("rb") as file:
        os.fsync(file.fileno())


async def read_file(path: Path, offset: int = 0) -> AsyncIterator[bytes]:
    with path.open("rb") as file:
        file.seek(offset)
        while piece := file.read(2**20):
            yield piece


class Folder:
    """An `ObjectStore` in a folder of this machine."""

    def __init__(self, root: Path, *, durable: bool = True) -> None:
        self.root = root
        self._durable = durable

    async def write(self, key: str, data: bytes) -> None:
        with disk_errors():
            folder = (self.root / key).parent
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=folder, suffix=".part", delete=False) as part:
                part.write(data)
        await self.take({key: Path(part.name)})

    async def read(self, key: str) -> bytes | None:
        with disk_errors(), contextlib.suppress(FileNotFoundError):
            return (self.root / key).read_bytes()
        return None

    async def take(self, files: dict[str, Path]) -> None:
        self.move_in(files)

    def move_in(self, files: dict[str, Path]) -> None:
        """The same as `take`, for a caller that waits for the disk in a thread."""
        folders = {(self.root / key).parent for key in files}
        with disk_errors():
            self._sync(list(files.values()))
            for folder in folders:
                folder.mkdir(parents=True, exist_ok=True)
            for key, path in files.items():
                shutil.move(path, self.root / key)
            self._sync(list(folders))

    async def stream(self, key: str, offset: int = 0) -> AsyncIterator[bytes]:
        if not (self.root / key).is_file():
            raise NotFoundError(f"{self.root / key} is missing.")
        with disk_errors():
            async for piece in read_file(self.root / key, offset):
                yield piece

    async def sizes(self, prefix: str) -> dict[str, int]:
        found = {}
        for path in (self.root / prefix).rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                if path.is_file():
                    found[path.relative_to(self.root).as_posix()] = path.stat().st_size
        return found

    async def delete(self, keys: list[str]) -> None:
        with disk_errors():
            for key in keys:
                (self.root / key).unlink(missing_ok=True)

    def grant(self, prefix: str, seconds: float) -> UploadGrant | None:
        return None

    async def aclose(self) -> None:
        """Nothing is held open."""

    def _sync(self, paths: list[Path]) -> None:
        if self._durable and len(paths) > _SYNC_EACH:
            os.sync()
        elif self._durable:
            for path in paths:
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
