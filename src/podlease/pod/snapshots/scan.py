"""Finds the files in the job's output and checkpoint folders, through links too."""

import contextlib
import errno
import os
import stat
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from podlease.pod import boot
from podlease.shared.messages import CHECKPOINT, MAX_FILES, OUTPUT, MissingFile

# The job can cause these errors. Any other is the machine's, and must not pass for a deleted file.
_OUT_OF_REACH = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES, errno.EPERM, errno.ENAMETOOLONG)
_KERNEL_FOLDERS = ("/proc", "/sys", "/dev")
_MEMORY_FOLDER = "/dev/shm"


class Stamp(NamedTuple):
    """A file's identity, size and time, by which a change is noticed without reading it."""

    path: str
    inode: int
    size: int
    modified: int
    executable: bool


@dataclass
class Found:
    """What a scan found, by paths that start with the output or the checkpoint folder."""

    files: dict[str, Stamp] = field(default_factory=dict)
    missing: dict[str, MissingFile] = field(default_factory=dict)
    # The links within the checkpoint folder, and where they lead, both by their paths from that folder.
    links: dict[str, str] = field(default_factory=dict)
    # This is the first error that was the machine's own.
    disk_error: OSError | None = None

    def leave(self, name: str, why: str, *, has_content: bool = True) -> None:
        """Record what can't be copied. Only the loss of an output's content fails the job."""
        self.missing[name] = MissingFile(name, why, has_content and name.startswith(OUTPUT))

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Record an error in reading this path, in place of raising it."""
        try:
            yield
        except OSError as error:
            if error.errno not in _OUT_OF_REACH:
                self.disk_error = self.disk_error or error
            if error.errno != errno.ENOENT:
                self.leave(name, f"it could not be read on the pod ({error.strerror or error})")


def stamp_of(path: str) -> Stamp | None:
    """The stamp of a regular file, or None for anything else."""
    found = os.stat(path)  # noqa: PTH116
    if not stat.S_ISREG(found.st_mode):
        return None
    return Stamp(path, found.st_ino, found.st_size, found.st_mtime_ns, bool(found.st_mode & 0o100))


def scan(results: Path) -> Found:
    """The job's files. A link counts as a copy of the file or folder that it points to."""
    found, root = Found(), str(results.resolve())
    pending = deque(_Link(name, f"{root}/{name}", (root,)) for name in (CHECKPOINT, OUTPUT))
    checkpoint = os.path.realpath(f"{root}/{CHECKPOINT}")
    # All links share one allowance, since a few of them can name more paths than a disk holds.
    allowance = MAX_FILES
    while pending:
        link, inside = pending.popleft(), Found()
        links = []
        is_own = link.name in (CHECKPOINT, OUTPUT) and not os.path.islink(link.path)  # noqa: PTH114
        if (why := None if is_own else link.obstacle()) is not None:
            found.leave(link.name, why, has_content=False)
            continue
        for count, each in enumerate(_walk(link, inside), 1):
            if each is not None:
                links.append(each)
            if not is_own:
                allowance -= 1
                if allowance < 0 or len(found.files) + count > MAX_FILES:
                    why = f"it is a link that would take the job past {MAX_FILES:,} files"
                    found.leave(link.name, why, has_content=False)
                    break
        else:
            found.files.update(inside.files)
            found.missing.update(inside.missing)
            found.disk_error = found.disk_error or inside.disk_error
            found.links.update(link.within(checkpoint))
            pending += links
    return found


class _Link(NamedTuple):
    name: str
    path: str
    # These are the real folders that hold this link, and the links through which it was reached.
    holders: tuple[str, ...]

    def obstacle(self) -> str | None:
        """Why the link can't be followed, if it can't."""
        if not os.path.exists(self.path):  # noqa: PTH110
            return "it is a broken link"
        target = Path(os.path.realpath(self.path))
        if any(Path(holder).is_relative_to(target) for holder in self.holders):
            return "it is a link to a folder that holds it"
        if any(map(target.is_relative_to, _KERNEL_FOLDERS)) and not target.is_relative_to(_MEMORY_FOLDER):
            return "it is a link to a device or to the kernel's files"
        return None

    def within(self, checkpoint: str) -> dict[str, str]:
        """The link's path and its target's, if both lie in this folder and no other link led here."""
        name, target = self.name.removeprefix(f"{CHECKPOINT}/"), os.path.realpath(self.path)
        if self.path == f"{checkpoint}/{name}" and name != self.name and target.startswith(f"{checkpoint}/"):
            return {name: target.removeprefix(f"{checkpoint}/")}
        return {}


def _walk(start: _Link, found: Found) -> Iterator[_Link | None]:
    """Add what lies at or under a link's target to `found`. Yields once for each path: a link, or None."""
    pending = [(start.name, os.path.realpath(start.path))]
    while pending:
        name, path = pending.pop()
        link = None
        with found.reading(name):
            mode = os.lstat(path).st_mode
            if stat.S_ISLNK(mode):
                link = _Link(name, path, (*start.holders, path.rpartition("/")[0]))
            elif stat.S_ISDIR(mode):
                with os.scandir(path) as entries:
                    paths = {entry.name: entry.path for entry in entries}
                pending += [(f"{name}/{text}", paths[own]) for text, own in _as_text(paths).items()]
            elif "/" in name and (stamp := stamp_of(path)) is not None:
                found.files[name] = stamp
            else:
                found.leave(name, "it is a pipe, a socket or a device", has_content=False)
        yield link


def open_for_writing() -> dict[str, int]:
    """The real paths that the pod's processes have open for writing, with their flags. Linux only."""
    found = {}
    for pid in boot.descendants(os.getppid()):
        with contextlib.suppress(OSError):
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if (target := str(link.readlink())).startswith("/"):
                        flags = int(Path(f"/proc/{pid}/fdinfo/{link.name}").read_text().split()[3], 8)
                        if flags & os.O_ACCMODE:
                            found[target] = flags
    return found


def _as_text(names: Collection[str]) -> dict[str, str]:
    """A folder's names by their spelling in UTF-8. An escaped one gets a `~` in front until it is unique."""
    spelt: dict[str, str] = {}
    for name in sorted(names):
        text = os.fsencode(name).decode(errors="backslashreplace")
        while text != name and (text in names or text in spelt):
            text = f"~{text}"
        spelt[text] = name
    return spelt
