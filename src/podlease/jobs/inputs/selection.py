"""Which files a job's `files` sends to the pod, and under what names."""

import os
import re
import stat
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from podlease.errors import InputError
from podlease.jobs.file.load import JobFile
from podlease.jobs.inputs.delivered import Delivered
from podlease.jobs.inputs.ignore import Rule, is_ignored, rules_in
from podlease.parsing.fields import nearest
from podlease.parsing.locations import is_location
from podlease.parsing.yaml_reader import Keys
from podlease.shared.input_folder import INPUT_FOLDER
from podlease.shared.messages import MAX_FILES

MAX_FOLDER_DEPTH = 100

_TO_LEAVE_OUT = "To leave it out, list it in a .podleaseignore inside the named folder."


@dataclass
class Selection:
    """The files and folders to send, by their names on the pod. A skipped folder's name ends in a slash."""

    files: dict[str, Path] = field(default_factory=dict)
    folders: set[str] = field(default_factory=set)
    skipped: set[str] = field(default_factory=set)
    # These are the paths that the job names itself.
    named: set[Path] = field(default_factory=set)


def is_dotenv(name: str) -> bool:
    name = name.lower()
    return name == ".env" or (name.startswith(".env.") and name != ".env.example")


def is_pattern(written: str) -> bool:
    return any(sign in written for sign in "*?[")


def locate(folder: Path, written: str) -> Path:
    """The file or folder that a job means by a path, also as typed on Windows or macOS."""
    spellings = [written, written.replace("\\", "/")]
    spellings += [unicodedata.normalize(form, spellings[1]) for form in ("NFC", "NFD")]
    # os.path's versions never raise, whatever the name and whoever `~name` is.
    paths = [folder / os.path.expanduser(spelling) for spelling in spellings]  # noqa: PTH111
    path = next((path for path in paths if os.path.lexists(path)), None)
    if path is None:
        raise InputError(f"{written} does not exist. {_missing_hint(paths[1], folder)}")
    if not os.path.exists(path):  # noqa: PTH110
        raise InputError(f"{written} is a link that leads nowhere, or round in a loop.")
    if is_dotenv(path.name) or is_dotenv(path.resolve().name):
        raise InputError(
            f"{written} is a .env file, which is never uploaded. Name its variables under `secrets`."
        )
    return path


def select_files(
    job_file: JobFile, leave_out: Sequence[Path] = (), delivered: Delivered | None = None
) -> Selection:
    """Finds all that the job's `files` name. One error reports every path that can't be sent.

    The folders of `leave_out` and the `delivered` files are skipped wherever they lie inside a named folder.
    """
    walk = _Walk(job_file.folder, leave_out, delivered)
    found: list[tuple[Keys, str]] = []
    named = {}
    for index, written in enumerate(job_file.spec.files):
        if is_location(written):  # Whoever plans the job finds these.
            continue
        try:
            named[index] = locate(job_file.folder, written)
        except InputError as error:
            found.append((("files", index), f"files: {error}"))
    walk.selection.named = {_tidy(path) for path in named.values()}
    for index, path in named.items():
        try:
            walk.add_named(path)
        except InputError as error:
            found.append((("files", index), f"files: {error}"))
        except OSError as error:
            found.append((("files", index), f"files: {error.filename} can't be read: {error.strerror}."))
    if found:
        raise job_file.places.error(found)
    selection = walk.selection
    for path in named.values():
        name = _name_in(walk.top, path)
        selection.skipped.discard(f"{name}/" if path.is_dir() else name)
    return selection


def unsent_file_notes(job_file: JobFile, selection: Selection) -> Iterator[str]:
    """A warning for each path in `setup` or `run` that is here, and will not be on the pod.

    It is not an error, since the command may well make or download a file of that name.
    """
    located = {each.rstrip("/").rpartition("/")[2] for each in job_file.spec.files if is_location(each)}
    for key, command in (("setup", job_file.spec.setup), ("run", job_file.spec.run)):
        words = command if isinstance(command, list) else re.split(r"""[\s;&|<>()='"]+""", command or "")
        for word in dict.fromkeys(words):
            name, path = os.path.normpath(word), job_file.folder / word
            if (
                name in selection.files
                or name in selection.folders
                or name.partition("/")[0] in located
                or name.startswith("/")
                or not name.strip("./")
            ):
                continue
            # A plain word, such as `test`, is a folder's name too often by chance.
            if os.path.isfile(path) or ("/" in word and os.path.isdir(path)):  # noqa: PTH112, PTH113 (never raise)
                if is_dotenv(path.name):
                    fix = "Name its variables under `secrets`"
                elif name.startswith("../"):
                    fix = f"List it under `files`, and call it {_tidy(path).name}"
                else:
                    fix = "If the job needs it, list it under `files`"
                yield f"{job_file.where(key)}: `{key}` names {word}, which will not be on the pod. {fix}."


def _missing_hint(path: Path, folder: Path) -> str:
    if any(sign in path.name for sign in "*?"):
        return "Patterns are not expanded: name the folder, and prune it with a .podleaseignore inside it."
    try:
        close = nearest(path.name, [entry.name for entry in path.parent.iterdir()][:5000])
    except OSError:
        close = None
    return f"Did you mean {close}?" if close else f"Paths are relative to {folder}."


def _tidy(path: Path) -> Path:
    """Without `..`, but with links left as they are, since a link's own name is the one that is sent."""
    return Path(os.path.normpath(path))


def _name_in(top: Path, path: Path) -> str:
    path = _tidy(path)
    return "/".join(path.relative_to(top).parts) if path.is_relative_to(top) else path.name


class _Walk:
    """Walks the named files and folders, and builds the `Selection`."""

    def __init__(self, folder: Path, leave_out: Sequence[Path], delivered: Delivered | None) -> None:
        self.selection = Selection()
        self._delivered = delivered
        self._leave_out = {os.path.realpath(os.path.expanduser(path)) for path in leave_out}  # noqa: PTH111
        self.top = _tidy(folder)
        self._sources: dict[str, Path] = {}

    def add_named(self, path: Path) -> None:
        name = _name_in(self.top, path)
        if not name and _tidy(path) != self.top:
            raise InputError(f"{path} is the whole disk. Name the folders that the job needs.")
        if name.partition("/")[0] == INPUT_FOLDER:
            raise InputError(f"{INPUT_FOLDER} is podlease's own folder on the pod. Rename yours.")
        if any(map(is_dotenv, name.split("/"))):
            raise InputError(f"{name} is in a folder named like a .env file, which is never uploaded.")
        for parent in PurePosixPath(name).parents[:-1]:
            self._add_folder(str(parent), self.top / parent)
        if path.is_dir():
            applies = self._delivered is not None and self._delivered.applies_to(name)
            self._walk(path, name, [], (path.resolve(),), self._delivered if applies else None)
        elif path.is_file():
            self._add_file(name, path)
        else:
            raise InputError(f"{name} is a pipe, socket or device. Only files and folders can be sent.")

    def _walk(
        self, folder: Path, name: str, rules: list[Rule], trail: tuple[Path, ...], delivered: Delivered | None
    ) -> None:
        """Adds a folder's content. `trail` is the real path of each folder on the way here, from the named one down."""
        if len(trail) > MAX_FOLDER_DEPTH:
            raise InputError(f"{name} is over {MAX_FOLDER_DEPTH} folders deep, the limit. {_TO_LEAVE_OUT}")
        base = f"{name}/" if name else ""
        if name:
            self._add_folder(name, folder)
        rules = rules + rules_in(folder, base)
        paths, outputs = sorted(folder.iterdir()), set[str]()
        for path in paths:
            inner = base + path.name
            is_folder = os.path.isdir(path)  # noqa: PTH112 (Path's raises for a link into a closed folder)
            never = is_dotenv(path.name) or path.name == ".git" or inner == INPUT_FOLDER
            never = never or (is_folder and os.path.realpath(path) in self._leave_out)
            if never or is_ignored(rules, inner, is_folder=is_folder):
                self._skip(inner, is_folder)
                continue
            real = trail[-1] / path.name
            if path.is_symlink():
                if _tidy(path) in self.selection.named and _name_in(self.top, path) == inner:
                    continue  # The job names this link itself, so it is added separately.
                real = self._follow(path, inner, trail)
            if is_dotenv(real.name):
                self._skip(inner, is_folder)
            elif is_folder:
                self._walk(path, inner, rules, (*trail, real), delivered)
                if inner not in self.selection.folders:
                    outputs.add(f"{inner}/")
            elif not stat.S_ISREG(path.stat().st_mode):
                self._skip(inner, is_folder)
            elif delivered is not None and delivered.includes(inner, real):
                outputs.add(inner)
            else:
                self._add_file(inner, path)
        if outputs and len(outputs) == len(paths) and len(trail) > 1:
            self.selection.folders.discard(name)  # It holds nothing else, so it is skipped as a whole.
        else:
            self.selection.skipped |= outputs

    def _follow(self, link: Path, name: str, trail: tuple[Path, ...]) -> Path:
        if not os.path.exists(link):  # noqa: PTH110
            raise InputError(f"{name} is a link that leads nowhere, or round in a loop. {_TO_LEAVE_OUT}")
        real = link.resolve()
        if not real.is_relative_to(trail[0]) and not is_dotenv(real.name):
            raise InputError(
                f"{name} is a link out of the named folder, to {real}. "
                f"To send what it leads to, name it under `files`. {_TO_LEAVE_OUT}"
            )
        if real in trail:
            raise InputError(f"{name} is a link to a folder that holds it, which never ends. {_TO_LEAVE_OUT}")
        return real

    def _skip(self, name: str, is_folder: bool) -> None:
        self.selection.skipped.add(_readable(name) + ("/" if is_folder else ""))

    def _add_folder(self, name: str, path: Path) -> None:
        first = self._sources.setdefault(name, path)
        self._check(name, path, self.selection.files.get(name) if first.samefile(path) else first)
        self.selection.folders.add(name)

    def _add_file(self, name: str, path: Path) -> None:
        other = self.selection.files.get(name) or self._sources.get(name)
        self._check(name, path, None if other and other.samefile(path) else other)
        self.selection.files[name] = path

    def _check(self, name: str, path: Path, other: Path | None) -> None:
        if other:
            raise InputError(f"{other} and {path} would both land on the pod as {name}. Rename one.")
        if name != _readable(name):
            raise InputError(f"the name of {_readable(name)} is not UTF-8. Rename it. {_TO_LEAVE_OUT}")
        if len(self.selection.files) + len(self.selection.folders) >= MAX_FILES:
            raise InputError(
                f"more than {MAX_FILES:,} files and folders, which is the limit. "
                "Pack them into an archive, and unpack that in `setup`."
            )


def _readable(name: str) -> str:
    return name.encode(errors="replace").decode()
