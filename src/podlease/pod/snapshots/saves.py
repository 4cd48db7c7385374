"""Tells a checkpoint file that the engine is in the middle of saving from one that it keeps open, like a log."""

from collections.abc import Collection, Mapping

from podlease.pod.snapshots.scan import Stamp
from podlease.shared.messages import CHECKPOINT


class OpenFiles:
    """The checkpoint files that were open for writing at the last snapshot, and since when."""

    def __init__(self) -> None:
        self._since: dict[str, int] = {}

    def record(self, names: Collection[str], seen_at: int) -> None:
        """Note the files that were seen open at this time, which is in nanoseconds as a stamp's is."""
        self._since = {name: self._since.get(name, seen_at) for name in names if name.startswith(CHECKPOINT)}

    def being_saved(self, tree: Mapping[str, Stamp], open_now: Collection[str]) -> set[str]:
        """The open checkpoint files that are part of a save.

        A file is no part of one if the engine has saved another since this one was first seen open.
        """
        checkpoint = {name for name in tree if name.startswith(CHECKPOINT)}
        saved_at = max((tree[name].modified for name in checkpoint.difference(open_now)), default=0)
        return {
            name for name in checkpoint.intersection(open_now) if self._since.get(name, saved_at) >= saved_at
        }
