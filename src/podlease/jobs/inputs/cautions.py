"""Notes about files that are going to a pod, and that the user may not mean to send."""

import contextlib
import functools
import os
import re
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

from podlease.errors import InputError
from podlease.jobs.inputs.ignore import Rule, is_ignored, rules_in, rules_of
from podlease.jobs.inputs.selection import Selection
from podlease.shared.formatting import some_of

_KEY_NAME = re.compile(r"id_(rsa|dsa|ecdsa|ed25519)(_sk)?|.*\.(p12|pfx|key)", re.IGNORECASE)
# These are apart because a pattern with a fixed start is searched for many times faster.
_KEY_TEXTS = (re.compile(rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY"), re.compile(rb"PuTTY-User-Key-File-"))
_MAX_KEY_BYTES = 2**15
_GIT_SECONDS = 5
_TO_LEAVE_OUT = "To leave one out, list it in a .podleaseignore inside the named folder."


def cautions(selection: Selection, top: Path) -> Iterator[str]:
    """The notes for a selection. `top` is the job file's folder."""
    if keys := sorted(name for name, path in selection.files.items() if _looks_like_key(path)):
        yield (
            f"These look like private keys, and will be uploaded to the pod: {some_of(keys)}. "
            f"{_TO_LEAVE_OUT} A key that the job needs is safer under `secrets`."
        )
    if ignored := sorted(_ignored_from_above(selection, top)):
        yield (
            "Git ignores these by a rule from outside the named folder, but they will be uploaded: "
            f"{some_of(ignored)}. {_TO_LEAVE_OUT}"
        )


def _looks_like_key(path: Path) -> bool:
    """Only the start of a large file is read, and its name does not count: `.key` is also a slide deck."""
    with path.open("rb", buffering=0) as file:
        start = file.read(_MAX_KEY_BYTES + 1)
    if len(start) <= _MAX_KEY_BYTES and _KEY_NAME.fullmatch(path.name):
        return True
    return any(text.search(start) for text in _KEY_TEXTS)


def _ignored_from_above(selection: Selection, top: Path) -> set[str]:
    """The files that the repository's ignore files leave out. Those inside a named folder were obeyed."""
    found, git_rules = set[str](), functools.cache(_git_rules)
    for folder in filter(Path.is_dir, selection.named):
        inside = {
            name: path
            for name, path in selection.files.items()
            if path not in selection.named and path.is_relative_to(folder)
        }
        # Through a link, a folder may lie in one repository by its name and in another on the disk.
        for place in {folder, folder.resolve()}:
            above = [place, *place.parents]
            repository = next((each for each in above if os.path.lexists(each / ".git")), None)
            root = repository or (top if top in above else place)
            # An ignore file that can't be read costs only a note.
            with contextlib.suppress(InputError, OSError):
                first = git_rules(repository) if repository else []
                if first or root != place:
                    found.update(_ignored_under(root, first, _moved(inside, folder, place)))
    return found


def _moved(files: Mapping[str, Path], old: Path, new: Path) -> Mapping[str, Path]:
    return files if old == new else {name: new / path.relative_to(old) for name, path in files.items()}


def _git_rules(repository: Path) -> list[Rule]:
    """The rules of the user's global ignore file, and then those of the repository's `info/exclude`."""
    config = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))  # noqa: PTH111 (it never raises)
    files = [
        _ask_git(repository, "config", "--path", "core.excludesFile") or config / "git/ignore",
        _ask_git(repository, "rev-parse", "--git-path", "info/exclude") or ".git/info/exclude",
    ]
    rules = []
    for file in files:
        with contextlib.suppress(InputError, OSError):
            rules += rules_of(repository / file, "")
    return rules


def _ask_git(repository: Path, *words: str) -> str:
    """Git's answer, which is empty if it has none or is not installed. Its settings may include other files."""
    try:
        ran = subprocess.run(
            ["git", *words],
            cwd=repository,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return os.fsdecode(ran.stdout).removesuffix("\n")


def _ignored_under(root: Path, first: list[Rule], files: Mapping[str, Path]) -> Iterator[str]:
    @functools.cache
    def rules(folder: Path) -> list[Rule]:
        if folder == root:
            return first + rules_in(root, "")
        return rules(folder.parent) + rules_in(folder, f"{folder.relative_to(root)}/")

    @functools.cache
    def ignored(path: Path, is_folder: bool) -> bool:
        if path == root:
            return False
        name = str(path.relative_to(root))
        return ignored(path.parent, True) or is_ignored(rules(path.parent), name, is_folder=is_folder)

    return (name for name, path in files.items() if ignored(path, False))
