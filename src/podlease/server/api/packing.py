"""Packs a request's upload, and reports its faults as the API does."""

from collections.abc import Sequence
from pathlib import Path

from podlease.errors import InputError
from podlease.jobs.file.load import JobFile
from podlease.jobs.inputs.pack import Inputs
from podlease.jobs.inputs.pinned import FetchedInput
from podlease.jobs.inputs.sweep import pack_each
from podlease.jobs.inputs.upload import UploadPathError, pack_upload
from podlease.jobs.spec import JobSpec
from podlease.server.http.problems import BodyError
from podlease.storage.folder import disk_errors, flush


def pack_request(
    spec: JobSpec, uploads: Sequence[Path | None], destination: Path, fetched: FetchedInput | None = None
) -> Inputs:
    """Packs the job's inputs durably, and blocks meanwhile. `destination` lies in the request's own folder.

    There is one upload, or else one for each member of a sweep.
    """
    sources = uploads if len(uploads) > 1 else ()

    def pack(job: JobFile, index: int, path: Path) -> Inputs:
        with disk_errors():
            inputs = pack_upload(job.spec, sources[index] if sources else uploads[0], path, fetched=fetched)
        if inputs.sha256 is not None:
            flush(path)
        return inputs

    try:
        return pack_each(JobFile(spec, destination.parent), destination, pack, sources)
    except InputError as error:
        if not isinstance(error, UploadPathError) and error.keys != ("sweep",):
            raise
        raise BodyError([(error.keys, error.detail or str(error))]) from None
