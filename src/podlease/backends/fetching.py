"""Brings an ended job's artifacts, or its checkpoint, into a folder of this machine or of a bucket."""

import functools
import logging
from pathlib import Path

from podlease.backends.base import Backend
from podlease.backends.destination import BucketFolder, destination
from podlease.errors import InputError, NotFoundError, PodleaseError
from podlease.jobs.inputs.delivered import remember_delivery
from podlease.jobs.views import Artifact, Job
from podlease.shared.formatting import some_of
from podlease.storage.export import Exported, export

log = logging.getLogger(__name__)


async def fetch(backend: Backend, job: Job, out: Path | None, *, replace: bool) -> tuple[Job, Path]:
    """Put an ended job's artifacts in a folder, and give the job with that folder.

    All that can be written is written before any error is raised.
    """
    _require_ended(job)
    folder, not_rebuilt = backend.out_dir(job, out), None
    if job.status != "completed" or job.missing:
        try:
            job = await backend.rebuild_results(job.id)
        except PodleaseError as error:
            not_rebuilt = error
    exported = await _write(backend, job, job.artifacts, folder, replace=replace, checkpoint=False)
    _report(exported, folder, f"podlease fetch {job.id}", not_rebuilt)
    return job.model_copy(update={"out_dir": str(folder)}), folder


async def fetch_checkpoint(
    backend: Backend, job: Job, out: Path | None, *, replace: bool
) -> tuple[Job, Path]:
    """As `fetch`, for the checkpoint folder. Its files stand as the `artifacts` of the job that is given."""
    _require_ended(job)
    files = await backend.checkpoint(job.id)
    if not files:
        raise InputError(f"Job {job.id} has no checkpoint: nothing came home from $PODLEASE_CHECKPOINT_DIR.")
    folder = destination(out or backend.default_dir(job.id).with_suffix(".checkpoint"))
    exported = await _write(backend, job, files, folder, replace=replace, checkpoint=True)
    _report(exported, folder, f"podlease fetch {job.id} --checkpoint")
    return job.model_copy(update={"out_dir": str(folder), "artifacts": files}), folder


async def _write(
    backend: Backend, job: Job, files: list[Artifact], folder: Path, *, replace: bool, checkpoint: bool
) -> Exported:
    if not isinstance(folder, BucketFolder):
        read = functools.partial(backend.read, job.id, checkpoint=checkpoint)
        digests = {file.path: file.sha256 for file in files}
        remember_delivery(backend.home, folder, digests)  # This comes first, as a fetch may be interrupted.
        exported = await export(files, read, folder, replace=replace)
        remember_delivery(backend.home, folder, {new: digests[old] for old, new in exported.renamed.items()})
        return exported
    try:
        return await backend.publish(job.id, folder.location, replace=replace, checkpoint=checkpoint)
    except PodleaseError as error:
        again = f"podlease fetch {job.id}{' --checkpoint' if checkpoint else ''} --out {folder}"
        raise type(error)(f"{error} The job's files are safe, and `{again}` tries again.") from error


def _require_ended(job: Job) -> None:
    if job.removed_at is not None:
        raise NotFoundError(f"Job {job.id} was removed, so its artifacts and its checkpoint are gone.")
    if not job.ended:
        raise InputError(f"Job {job.id} is {job.status}. `podlease attach {job.id}` waits for its artifacts.")


def _report(exported: Exported, folder: Path, command: str, earlier: PodleaseError | None = None) -> None:
    """Warn of each file that got another name, and raise one error for all that was not written."""
    for path, name in exported.renamed.items():
        log.warning("%r can't have that name in %s, so it was written as %r.", path, folder, name)
    problems = [*([earlier] if earlier else []), *list(exported.failed.values())[:5]]
    lines = [str(problem) for problem in problems]
    if exported.failed:
        lines.append(
            f"Not written: {some_of(list(exported.failed))}. That cost no other file, "
            f"and `{command} --out DIR` tries again."
        )
    if exported.in_the_way:
        lines.append(
            f"{folder} already has other files named {some_of(exported.in_the_way)}, which were left as they "
            f"are. The job's are safe: `{command} --out DIR` puts them elsewhere, and --yes replaces."
        )
    if lines:
        # The first problem's type chooses the exit code.
        raise (type(problems[0]) if problems else InputError)("\n".join(lines))
