"""The files that podlease has written into the user's folders, which a resumed job does not take for input.

The record is kept on the machine that fetches and packs, so it is the same with and without a server.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path


def remember_delivery(home: Path, folder: Path, digests: Mapping[str, str]) -> None:
    """Note the SHA-256 of each file that goes into a folder. A failure here must not cost the delivery."""
    with contextlib.suppress(OSError):
        real = Path(os.path.realpath(folder))
        if digests and not real.is_relative_to(os.path.realpath(home)):  # The home folder is never packed.
            # Each delivery has a file of its own, so that fetches which overlap lose nothing of each other's.
            body, records = json.dumps(digests, sort_keys=True).encode(), _records_of(home, real)
            records.mkdir(parents=True, exist_ok=True)
            (records / f"{_short(body)}.json").write_bytes(body)


class Delivered:
    """The delivered files that an earlier job did not have as input. `sent` names the files that it had."""

    def __init__(self, home: Path, sent: Collection[str]) -> None:
        self._home, self._sent = home, set(sent)
        self._read: set[Path] = set()
        self._known: dict[Path, set[str]] = {}

    def applies_to(self, named_folder: str) -> bool:
        """Whether the earlier job had this folder. One that the job names for the first time is sent whole."""
        base = f"{named_folder}/" if named_folder else ""
        return any(name.startswith(base) for name in self._sent)

    def includes(self, name: str, real: Path) -> bool:
        """Whether a file, by its name on the pod and its real path, is one of them and is still unedited."""
        if name in self._sent:
            return False
        for folder in real.parents:
            if folder in self._read:  # Then so are those above it.
                break
            self._read_records(folder)
        if real not in self._known:
            return False
        with real.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() in self._known[real]

    def _read_records(self, folder: Path) -> None:
        self._read.add(folder)
        for record in _records_of(self._home, folder).glob("*.json"):
            with contextlib.suppress(OSError, ValueError):  # Without its record, a file counts as the user's.
                for name, digest in json.loads(record.read_bytes()).items():
                    self._known.setdefault(folder / name, set()).add(digest)


def _records_of(home: Path, folder: Path) -> Path:
    return home / "delivered" / _short(bytes(folder))


def _short(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
