"""The ignore files inside a folder that a job names, read as git reads them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec
from pathspec.pattern import Pattern

from podlease.parsing.encoding import read_text

# The later one wins, so `!weights/` in .podleaseignore sends what git leaves out.
IGNORE_FILES = (".gitignore", ".podleaseignore")
_MAX_BYTES = 2**20


@dataclass(frozen=True)
class Rule:
    """One pattern of an ignore file."""

    # This is the ignore file's folder, ending in "/" unless it is the top.
    base: str
    ignores: bool
    path: Pattern
    # pathspec lets a folder's pattern match all that is in it, so `!data/` would bring back data/key.pem
    # after `*.pem`. In git it does not, so the pattern's last part must also match the entry's own name.
    name: Pattern
    # For the same reason a path must have this many slashes, where the pattern fixes that.
    depth: int | None


def rules_in(folder: Path, base: str) -> list[Rule]:
    """Reads the rules of a folder's own ignore files. `base` is the folder's name on the pod."""
    return [rule for name in IGNORE_FILES for rule in rules_of(folder / name, base)]


def rules_of(file: Path, base: str) -> list[Rule]:
    """Reads the rules of one ignore file, if it is there."""
    lines = read_text(file, limit=_MAX_BYTES).split("\n") if file.is_file() else ()
    return [rule for line in lines if (rule := _rule(line, base))]


def is_ignored(rules: Sequence[Rule], path: str, *, is_folder: bool) -> bool:
    """Whether the last rule that matches a path leaves it out."""
    slash = "/" if is_folder else ""
    name = path.rpartition("/")[2] + slash
    for rule in reversed(rules):
        inner = path[len(rule.base) :]
        at_depth = rule.depth in (None, inner.count("/"))
        if at_depth and rule.name.match_file(name) and rule.path.match_file(inner + slash):
            return rule.ignores
    return False


def _rule(line: str, base: str) -> Rule | None:
    line = re.sub(r"(?<!\\) +$", "", line)
    if not line.strip("!/") or line.startswith("#"):
        return None
    pattern = line.removeprefix("!")
    if pattern.endswith("/**"):  # This matches all that is inside, but not the folder itself.
        pattern += "/*"
    last = pattern.rstrip("/").rpartition("/")[2] + ("/" if pattern.endswith("/") else "")
    try:
        path, name = GitIgnoreSpec.from_lines([pattern, f"/{last}"]).patterns
    except (ValueError, re.error):  # Git passes over a malformed pattern too.
        return None
    is_fixed = "/" in pattern.rstrip("/") and "**" not in pattern
    return Rule(
        base, not line.startswith("!"), path, name, pattern.strip("/").count("/") if is_fixed else None
    )
