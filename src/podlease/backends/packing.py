"""Packs a job's inputs on the machine that submits it."""

import contextlib
import tempfile
from collections.abc import Sequence
from pathlib import Path

from podlease.errors import InputError
from podlease.jobs.file.load import JobFile
from podlease.jobs.inputs.delivered import Delivered
from podlease.jobs.inputs.pack import Inputs, pack_inputs
from podlease.jobs.inputs.pinned import FetchedInput
from podlease.jobs.inputs.sweep import pack_each


def pack_in_home(
    job_file: JobFile,
    home: Path,
    stack: contextlib.ExitStack,
    outs: Sequence[Path | None],
    sent_before: Sequence[str],
    fetched: FetchedInput | None = None,
) -> tuple[Inputs, Path]:
    """Give the inputs and their archive, which lies in a folder that goes when `stack` closes.

    Neither `home` nor the folders for artifacts, `outs`, are packed as part of a folder that holds them.
    `sent_before` names the inputs of the job that this one goes on from. No delivered file is added to those.
    """
    packed = scratch_in_home(home, stack) / "inputs.tar"
    left_out, delivered = [home, *filter(None, outs)], Delivered(home, sent_before)
    inputs = pack_each(
        job_file, packed, lambda job, _, path: pack_inputs(job, path, left_out, fetched, delivered)
    )
    return inputs, packed


def scratch_in_home(home: Path, stack: contextlib.ExitStack) -> Path:
    """An empty folder that goes when `stack` closes."""
    try:
        home.mkdir(parents=True, exist_ok=True)
        return Path(stack.enter_context(tempfile.TemporaryDirectory(dir=home, prefix="packing-")))
    except OSError as error:
        raise InputError(f"Can't write in {home}: {error.strerror}. Set PODLEASE_HOME.") from None
