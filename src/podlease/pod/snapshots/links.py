"""The links within a checkpoint, such as `latest`. A snapshot holds copies, and a list from which to link again."""

import contextlib
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from podlease.pod.snapshots.scan import Stamp, stamp_of
from podlease.pod.work.workspace import write_whole
from podlease.shared.messages import CHECKPOINT
from podlease.shared.paths import is_inside

_LIST = f"{CHECKPOINT}/.podlease-links.json"


def link_list(links: Mapping[str, str], path: Path) -> dict[str, Stamp]:
    """Write the list of links at `path`, and give it as a file of the checkpoint. Without links there is none."""
    text = json.dumps(links, sort_keys=True)
    with contextlib.suppress(OSError):  # On a full disk the copies must do.
        if links and not (path.exists() and path.read_text() == text):
            write_whole(path, text)
        if links and (stamp := stamp_of(str(path))) is not None:
            return {_LIST: stamp}
    return {}


def link_again(results: Path) -> None:
    """Turn the copies in a restored checkpoint back into links. A copy stays if its original is absent."""
    checkpoint, listed = results / CHECKPOINT, results / _LIST
    if not listed.is_file():
        return
    for name, target in json.loads(listed.read_text()).items():
        link, original = checkpoint / name, checkpoint / target
        if is_inside(name) and is_inside(target) and original.exists():
            if link.is_dir():
                shutil.rmtree(link)
            link.unlink(missing_ok=True)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.relpath(original, link.parent))
    listed.unlink()
