"""Whole copies of the output and checkpoint folders, kept by digest until they are safe off the pod."""

import contextlib
import hashlib
import json
import math
import os
import shutil
import threading
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict, replace
from pathlib import Path

from podlease.pod.snapshots.links import link_list
from podlease.pod.snapshots.saves import OpenFiles
from podlease.pod.snapshots.scan import Found, Stamp, open_for_writing, scan, stamp_of
from podlease.pod.work.workspace import write_whole
from podlease.shared.messages import CHECKPOINT, MAX_FILES, FileEntry, MissingFile, Snapshot
from podlease.shared.protocol import decode

# These files only grow by lines. While one is being written, its whole lines are a whole file.
_LINE_FILES = (".jsonl", ".ndjson", ".log", ".csv", ".tsv")
# A database or a binary log is opened in one of these ways.
_KEPT_OPEN = os.O_RDWR | os.O_APPEND
_ATTEMPTS = 3
_READ_BYTES = 2**20
_ZEROS = bytes(_READ_BYTES)
_WORTH_LINKING_BYTES = 16 * 2**20
# A file is read for this long before its speed is trusted to say when it would be done.
_TRIAL_SECONDS = 1.0
_MOST_MISSING = 1000


class TooManyFilesError(Exception):
    """The job wrote more files than a snapshot may hold."""


class _OutOfTimeError(Exception):
    """A file can't be read to its end in the time that there is."""


class Snapshots:
    """The pod's snapshots, with their files stored by digest.

    The methods that read the job's files block, and are meant for a thread.
    """

    def __init__(self, results: Path, folder: Path) -> None:
        self._results = results.resolve()
        self._index = folder / "snapshot.json"
        self._links = folder / "links.json"
        self.blobs = folder / "blobs"
        self.blobs.mkdir(exist_ok=True)
        self.latest = Snapshot(0, [])
        if self._index.exists():
            self.latest = decode(Snapshot, json.loads(self._index.read_text()))
        # These files were in the middle of a write at the last snapshot.
        self.waiting: set[str] = set()
        # The checkpoint file for whose sake the last snapshot has the earlier checkpoint, or none.
        self.checkpoint_lost_to: MissingFile | None = None
        self._open = OpenFiles()
        self._known: dict[str, tuple[Stamp, FileEntry]] = {}
        self._pinned: dict[str, Snapshot] = {}
        self._safe: set[tuple[str, int]] = set()
        self._taking = threading.Lock()
        self._last_is_due = threading.Event()
        # These blobs are the job's own files under a second name, with their stamps when they were hashed.
        self._linked: dict[str, Stamp] = {}

    def pin(self, reader: str) -> Snapshot:
        """The latest snapshot. Its files stay until that reader asks again."""
        while self._pinned.get(reader) is not self.latest:
            self._pinned[reader] = self.latest
        return self._pinned[reader]

    def mark_safe(self, reader: str, number: int) -> None:
        """Note that this reader has stored that snapshot off the pod."""
        if (snapshot := self._pinned.get(reader)) is not None and snapshot.number == number:
            self._safe = {(file.path, file.size) for file in snapshot.files}
            del self._pinned[reader]

    def unsafe_bytes(self, tree: dict[str, Stamp]) -> int:
        """The size of the files that have no copy off the pod."""
        return sum(stamp.size for name, stamp in tree.items() if (name, stamp.size) not in self._safe)

    def read(self, digest: str, offset: int, length: int) -> bytes:
        """A range of a blob. It is an OSError if that is not what was hashed."""
        with (self.blobs / digest).open("rb") as blob:
            data = os.pread(blob.fileno(), length, offset)
        linked = self._linked.get(digest)
        if len(data) < length or (linked is not None and stamp_of(linked.path) != linked):
            raise OSError("a file changed after it was hashed")
        return data

    def scan(self) -> dict[str, Stamp]:
        """The stamps of the job's output and checkpoint files."""
        return self._found().files

    def _found(self) -> Found:
        found = scan(self._results)
        if found.disk_error is not None:
            raise found.disk_error
        return found

    def take(self, headway: Callable[[], None], *, at_progress: bool = False) -> bool:
        """Snapshot a running job. A file in the middle of a write keeps its last whole version."""

        def unless_the_last_is_due() -> None:
            if self._last_is_due.is_set():
                raise _OutOfTimeError
            headway()

        with self._taking, contextlib.suppress(_OutOfTimeError):
            return not self._last_is_due.is_set() and self._take(unless_the_last_is_due, at_progress)
        return False

    def _take(self, headway: Callable[[], None], at_progress: bool) -> bool:
        earlier = {file.path: file.size for file in self.latest.files}
        for attempt in range(1, _ATTEMPTS + 1):
            tree = self._running_tree()
            writing, seen_at = open_for_writing(), time.time_ns()
            files: dict[str, FileEntry | None] = {}
            torn = False
            for name, stamp in tree.items():
                flags, by_lines = writing.get(stamp.path), name.endswith(_LINE_FILES)
                # A database or a binary log stays open all along, and is whole at a progress line.
                if flags is None or (at_progress and flags & _KEPT_OPEN and not by_lines):
                    may_grow = by_lines and stamp.size >= earlier.get(name, 0)
                    files[name] = self._try_copy(name, stamp, headway, may_grow=may_grow)
                    torn = torn or files[name] is None
                elif by_lines or (flags & os.O_APPEND and name.endswith(".txt")):
                    lines = _whole_lines(stamp)
                    # A table that is being written afresh has whole lines too, but not all of them.
                    afresh = not flags & os.O_APPEND and lines.size < earlier.get(name, 0)
                    files[name] = None if afresh else self._try_copy(name, lines, headway, may_grow=True)
                else:
                    files[name] = None
            if not torn or attempt == _ATTEMPTS:
                break
        self.waiting = {name for name, entry in files.items() if entry is None or tree[name].path in writing}
        saving = self._open.being_saved(tree, self.waiting)
        self._open.record(self.waiting, seen_at)
        # A save that writes over the earlier checkpoint would leave a mix of the two.
        if any(
            files[name] is None and not writing.get(tree[name].path, 0) & _KEPT_OPEN
            for name in saving & earlier.keys()
        ):
            still_open = {name: files[name] for name in self.waiting & earlier.keys()}
            files = self._with_earlier_checkpoint(files) | still_open
        return self._commit(files)

    def _with_earlier_checkpoint(self, files: dict[str, FileEntry | None]) -> dict[str, FileEntry | None]:
        outputs = {name: entry for name, entry in files.items() if not name.startswith(CHECKPOINT)}
        return outputs | {file.path: file for file in self.latest.files if file.path.startswith(CHECKPOINT)}

    def take_last(
        self, headway: Callable[[], None], cut_short: Collection[str], seconds: float = math.inf
    ) -> bool:
        """Snapshot a job that has ended, from small files to large, and say whether the time sufficed.

        It has all the output that can be read, and names the rest as missing. `cut_short` has the real paths
        that were being written at the end: such a checkpoint file keeps its earlier version.
        """
        self._last_is_due.set()
        with self._taking:
            ends, in_time = time.monotonic() + seconds, True
            found = scan(self._results)
            found.files |= link_list(found.links, self._links)
            earlier = {file.path for file in self.latest.files if file.path.startswith(CHECKPOINT)}
            room = MAX_FILES if len(found.files) <= MAX_FILES else MAX_FILES - len(earlier)
            files: dict[str, FileEntry | None] = {}
            for name, stamp in sorted(found.files.items(), key=lambda item: item[1].size):
                if len(files) >= room:
                    found.leave(name, f"at most {MAX_FILES:,} files come back, so pack them into an archive")
                    continue
                if name.startswith(CHECKPOINT) and (stamp.path in cut_short or name.endswith(".tmp")):
                    files[name] = None
                    continue
                try:
                    with found.reading(name):
                        files[name] = self._keep(name, stamp, headway, ends)
                except _OutOfTimeError:
                    in_time = False
                    found.leave(name, f"the pod had no time left to read its {stamp.size:,} bytes")
                if name in files and files[name] is None:
                    del files[name]
                    found.leave(name, "it was still changing after the job had been stopped")
            # A checkpoint is of use only as a whole, so the earlier one stands if a file of this one is lost.
            # A save that was cut short is lost too, if it wrote over the earlier checkpoint or was the first.
            for name in self._open.being_saved(found.files, [name for name in files if files[name] is None]):
                if name in earlier or not (earlier or name.endswith(".tmp")):
                    del files[name]
                    found.leave(name, "it was still being written when the job was stopped")
            lost = sorted(name for name in found.files if name.startswith(CHECKPOINT) and name not in files)
            if found.disk_error and CHECKPOINT in found.missing:
                lost.append(CHECKPOINT)
            self.checkpoint_lost_to = None
            if lost:
                self.checkpoint_lost_to = found.missing.get(lost[0], MissingFile(lost[0], "it was removed"))
                files = self._with_earlier_checkpoint(files)
            self._commit(files, _listed(found, files), always=True)
            return in_time

    def restore(self, headway: Callable[[], None]) -> None:
        """Put the latest snapshot's files back in the job's folders."""
        for file in self.latest.files:
            path = self._results / file.path
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.blobs / file.sha256, path)
            path.chmod(0o755 if file.executable else 0o644)
            headway()

    def _running_tree(self) -> dict[str, Stamp]:
        """The files for a snapshot of a running job."""
        found = self._found()
        tree = {name: stamp for name, stamp in found.files.items() if not name.endswith(".tmp")}
        tree |= link_list(found.links, self._links)
        if len(tree) > MAX_FILES:
            raise TooManyFilesError(
                f"The job wrote {len(tree):,} files, and at most {MAX_FILES:,} come back."
            )
        if not self._has_space(tree):
            # An output that is a link to something large, such as the weights, waits for the last snapshot.
            tree = {
                name: stamp
                for name, stamp in tree.items()
                if name.startswith(CHECKPOINT) or self._owns(stamp)
            }
        if not self._has_space(tree):
            raise OSError("a copy of the job's files would crowd the job off its disk. Raise `disk`")
        return tree

    def _owns(self, stamp: Stamp) -> bool:
        return stamp.path.startswith(f"{self._results}/")

    def _has_space(self, tree: dict[str, Stamp]) -> bool:
        """Whether the job could still write its changed files once more, after they have been copied."""
        changed = (stamp for name, stamp in tree.items() if self._known.get(name, (None,))[0] != stamp)
        return 2 * sum(stamp.size for stamp in changed) <= shutil.disk_usage(self.blobs).free

    def _keep(self, name: str, stamp: Stamp, headway: Callable[[], None], ends: float) -> FileEntry | None:
        """Store a file of a job that has ended. A link is quicker than a copy, and needs no space."""
        is_large = stamp.size >= _WORTH_LINKING_BYTES
        if not (is_large and self._owns(stamp)) and self._has_space({name: stamp}):
            with contextlib.suppress(OSError):  # A quota need not show as a lack of space.
                return self._copy(name, stamp, headway, ends=ends)
        return self._copy(name, stamp, headway, ends=ends, link=True)

    def _try_copy(
        self, name: str, stamp: Stamp, headway: Callable[[], None], *, may_grow: bool
    ) -> FileEntry | None:
        """Store a file of a running job. None if the job has changed, removed or locked it."""
        found = Found()
        with found.reading(name):
            return self._copy(name, stamp, headway, may_grow=may_grow)
        if found.disk_error is not None:
            raise found.disk_error
        return None

    def _copy(
        self,
        name: str,
        stamp: Stamp,
        headway: Callable[[], None],
        *,
        may_grow: bool = False,
        link: bool = False,
        ends: float = math.inf,
    ) -> FileEntry | None:
        """Store the file as it was when stamped. None if it has changed since."""
        known = self._known.get(name)
        if known is not None and known[0] == stamp and (self.blobs / known[1].sha256).exists():
            return known[1]
        part, began = self.blobs / "part", time.time_ns()
        part.unlink(missing_ok=True)
        try:
            digest, size, ends_a_line = _hash(stamp, None if link else part, headway, ends)
            after = stamp_of(stamp.path)
            grown = may_grow and after is not None and after.inode == stamp.inode and after.size > stamp.size
            if size != stamp.size or not (after == stamp or (grown and ends_a_line)):
                return None
            if not link:
                part.replace(self.blobs / digest)
                self._linked.pop(digest, None)
            elif not (self.blobs / digest).exists():
                _link(stamp.path, self.blobs / digest)
                self._linked[digest] = stamp._replace(path=str(self.blobs / digest))
        finally:
            part.unlink(missing_ok=True)
        entry = FileEntry(name, size, digest, stamp.executable)
        # A second write within one tick of the file system's clock would leave the stamp as it is.
        if began - stamp.modified > 20_000_000:
            self._known[name] = (stamp, entry)
        return entry

    def _commit(
        self, files: dict[str, FileEntry | None], missing: Iterable[MissingFile] = (), *, always: bool = False
    ) -> bool:
        """Make these files the latest snapshot, if they differ. None stands for a file's earlier version."""
        earlier = {file.path: file for file in self.latest.files}
        entries = [entry for name in sorted(files) if (entry := files[name] or earlier.get(name)) is not None]
        if entries == self.latest.files and not always:
            return False
        previous, self.latest = self.latest, Snapshot(self.latest.number + 1, entries, list(missing))
        try:
            write_whole(self._index, json.dumps(asdict(self.latest)))
            in_use = [self.latest, *self._pinned.values()]
        except OSError:  # After a restart the earlier index would count, so its files must stay.
            in_use = [self.latest, previous, *self._pinned.values()]
        wanted = {file.sha256 for snapshot in in_use for file in snapshot.files}
        for blob in self.blobs.iterdir():
            if blob.name not in wanted:
                with contextlib.suppress(OSError):
                    blob.unlink()
        return True


def _listed(found: Found, files: Collection[str]) -> list[MissingFile]:
    """What a snapshot of these files lacks. If that is too much to list, what fails the job is kept."""
    missing = [each for each in found.missing.values() if each.path not in files]
    missing.sort(key=lambda each: (not each.fails_job, each.path))
    if (unlisted := len(missing) - _MOST_MISSING) > 0:
        last = missing[_MOST_MISSING - 1]
        missing[_MOST_MISSING - 1 :] = [
            replace(last, why=f"{last.why}. {unlisted:,} more files are not listed")
        ]
    return missing


def _hash(
    stamp: Stamp, copy_to: Path | None, headway: Callable[[], None], ends: float
) -> tuple[str, int, bool]:
    """A file's digest and size, and whether it ends a line. A copy has holes for long runs of zeros."""
    digest, size, ends_a_line, began = hashlib.sha256(), 0, True, time.monotonic()
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(Path(stamp.path).open("rb"))
        copy = None if copy_to is None else stack.enter_context(copy_to.open("wb"))
        while piece := source.read(min(_READ_BYTES, stamp.size - size)):
            digest.update(piece)
            size, ends_a_line = size + len(piece), piece.endswith(b"\n")
            if copy is not None and piece == _ZEROS:
                copy.truncate(copy.seek(size))
            elif copy is not None:
                copy.write(piece)
            headway()
            now = time.monotonic()
            would_end = began + (now - began) * stamp.size / size if now - began > _TRIAL_SECONDS else now
            if size < stamp.size and would_end > ends:
                raise _OutOfTimeError
    return digest.hexdigest(), size, ends_a_line


def _link(path: str, blob: Path) -> None:
    blob.unlink(missing_ok=True)
    try:
        blob.hardlink_to(path)
    except OSError:  # The file is on another disk, or this one has no hard links.
        blob.symlink_to(path)


def _whole_lines(stamp: Stamp) -> Stamp:
    """The stamp of a file up to its last line break."""
    end = stamp.size
    with contextlib.suppress(OSError), Path(stamp.path).open("rb") as file:
        while end > 0:
            start = file.seek(max(0, end - 65536))
            if (last := file.read(end - start).rfind(b"\n")) >= 0:
                return stamp._replace(size=start + last + 1)
            end = start
    return stamp._replace(size=0)
