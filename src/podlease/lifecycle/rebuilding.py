"""Builds a job's results from its checkpoint, when its pod left none, or only old or partial ones.

An engine's table, such as a batch's Parquet file, is built from its results here too, however the job ended.
It is tried as the job closes, after the release. The job's inputs are kept until it has worked, so a job that
has ended and still has them is owed another try.
"""

import asyncio
import contextlib
import json
import os
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from podlease.context import Context
from podlease.db.records import JobRecord
from podlease.db.reports.jobs import job_view
from podlease.engines import rebuild
from podlease.engines.registry import ENGINES
from podlease.engines.table import TableWriter
from podlease.errors import InputError, PodleaseError
from podlease.jobs.views import Artifact, Job, MissingOutput
from podlease.shared.messages import CHECKPOINT, OUTPUT, FileEntry, Result
from podlease.storage.export import DamagedError, digest_of, export
from podlease.storage.folder import disk_errors
from podlease.storage.job_files import JobFiles, SavedSnapshot, blob_key, job_prefix

# A job's end waits this long for its results. `fetch` has no limit.
_CLOSING_SECONDS = 600
_PASSED_ON = ("PATH", "PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH", "LANG", "LC_ALL")
# A program started with this outlives a closed terminal. It stays in the process group, so Ctrl-C still ends it.
_NO_HANGUP = ("/bin/sh", "-c", 'trap "" HUP; exec "$@"', "sh")


async def rebuild_at_close(
    context: Context,
    job: JobRecord,
    result: Result,
    saved: SavedSnapshot | None,
    artifacts: Sequence[Artifact],
) -> list[FileEntry] | None:
    """The outputs that had to be built for a job that is ending, or None if that is left to `fetch`.

    They are stored under the prefix of `saved`, like the `artifacts` that came from the pod.
    """
    completed = result.reason is None
    try:
        async with asyncio.timeout(_CLOSING_SECONDS):
            return await _build(context, job, saved, artifacts, completed=completed)
    except (PodleaseError, TimeoutError) as error:
        why = str(error) or "It took too long."
        what = (
            "The table of results was not built"
            if completed
            else "The results were not built from the checkpoint"
        )
        text = f"{what}. {why} `podlease fetch {job.id}` tries again."
        context.db.events.add(job.id, "notice", text=text)
        return None


def owed_table(engine: str) -> list[MissingOutput]:
    """The engine's table, as an output that is missing because it could not be built yet."""
    if not isinstance(kind := ENGINES[engine], TableWriter):
        return []
    return [MissingOutput(path=kind.table_name, why="it was not built yet, and `podlease fetch` tries again")]


def owes_table(job: Job) -> bool:
    """Whether the job ended without its table, which `fetch` can still build."""
    return any(each in job.missing for each in owed_table(job.engine))


async def rebuild_if_owed(context: Context, job: JobRecord) -> None:
    """Build the results of an ended job for which that failed before."""
    files, kind = context.files, ENGINES[context.db.jobs.definition(job.id).params.engine]
    completed = job.status == "completed"
    if not (job.ended and kind.checkpoints) or job.snapshot_prefix is None:
        return
    definition = context.db.jobs.definition(job.id)
    group, key = definition.group, definition.inputs_key or job.key
    if (group is not None and group.rows is None) or not await _has_inputs(files, key):
        return
    view = job_view(context.db, job.id)
    if job.parent is not None and not owes_table(view):  # Members share their inputs, so those say nothing.
        return
    saved = await files.saved_snapshot(job.snapshot_prefix) or SavedSnapshot(job.snapshot_prefix, [])
    if completed and not view.missing:
        return
    try:
        built = await _build(context, job, saved, view.artifacts, completed=completed)
    except PodleaseError as error:
        if not await _has_inputs(files, key):  # Another fetch has just done it.
            return
        if completed:
            raise InputError(
                f"Job {job.id}'s table of results was not built. {error} Its other results are whole, and "
                f"`podlease fetch {job.id}` tries again."
            ) from None
        raise InputError(
            f"Job {job.id}'s results were not built from its checkpoint, so they may lack some of its work. "
            f"{error} The checkpoint is kept, and `podlease fetch {job.id}` tries again."
        ) from None
    names = {file.path.removeprefix(f"{OUTPUT}/") for file in built}
    missing = [each for each in view.missing if each.path not in names]
    context.db.jobs.set_outputs(job.id, with_built(view.artifacts, built), missing)
    if job.parent is None:
        await drop_inputs(files, key)


async def drop_inputs(files: JobFiles, key: str) -> None:
    for store in filter(None, (files.folder, files.bucket)):
        await store.delete([_inputs_key(key)])


def with_built(artifacts: Sequence[Artifact], built: Sequence[FileEntry]) -> list[Artifact]:
    """The artifacts, with those that were built in place of the pod's."""
    by_path = {artifact.path: artifact for artifact in artifacts}
    for file in built:
        path = file.path.removeprefix(f"{OUTPUT}/")
        by_path[path] = Artifact(path=path, size=file.size, sha256=file.sha256)
    return list(by_path.values())


async def _build(
    context: Context,
    job: JobRecord,
    saved: SavedSnapshot | None,
    artifacts: Sequence[Artifact],
    *,
    completed: bool,
) -> list[FileEntry]:
    """Have the engine write its results, and store those that the snapshot lacks beside its files."""
    definition = context.db.jobs.definition(job.id)
    files, params = context.files, definition.params
    kind = ENGINES[params.engine]
    # The results of a member with a share of the rows are its parent's.
    if saved is None or not kind.checkpoints or definition.share is not None:
        return []
    checkpoint = [file for file in saved.files if file.path.startswith(f"{CHECKPOINT}/")]
    if completed:
        checkpoint = []
    results = f"{OUTPUT}/{kind.results_name}" if isinstance(kind, TableWriter) else None
    tabled = [path for each in artifacts if (path := f"{OUTPUT}/{each.path}") == results]
    if not checkpoint and not tabled:
        return []
    # The outputs that came home may be newer than the snapshot's.
    outputs = [artifact.path for artifact in artifacts]
    delivered = [FileEntry(f"{OUTPUT}/{each.path}", each.size, each.sha256) for each in artifacts]
    saved = SavedSnapshot(saved.prefix, checkpoint + delivered)
    spool = files.spool(job_prefix(job.key))
    with disk_errors(), tempfile.TemporaryDirectory(dir=spool, ignore_cleanup_errors=True) as name:
        folder = Path(name).absolute()
        (folder / rebuild.REQUEST).write_text(
            json.dumps({"config": params.engine_config, "outputs": outputs})
        )
        inputs_key = _inputs_key(definition.inputs_key or job.key)
        await _lay_out(files, inputs_key, saved, folder, [rebuild.SUMMARY, *tabled])
        await run_engine_code(rebuild.__name__, params.engine, folder)
        top = folder / rebuild.BUILT
        entries = {
            FileEntry(f"{OUTPUT}/{path.relative_to(top)}", path.stat().st_size, await digest_of(path)): path
            for path in filter(Path.is_file, sorted(top.rglob("*")))
        }
        built = list(entries)
        for same in entries.keys() & saved.files:
            del entries[same]
        store = files.bucket or files.folder
        await store.take({blob_key(saved.prefix, file.sha256): path for file, path in entries.items()})
        if (keys := folder / rebuild.REQUEST_KEYS).exists():
            await store.take({job_prefix(job.key) + keys.name: keys})
    # A table is always built here, which is no news.
    if not completed and definition.group is None and any(results in (None, file.path) for file in entries):
        text = "The pod's results were absent or behind its checkpoint, so they were built from that."
        context.db.events.add(job.id, "notice", text=text)
    return built


async def _lay_out(
    files: JobFiles, inputs_key: str, saved: SavedSnapshot, folder: Path, outputs: Sequence[str]
) -> None:
    """Put the checkpoint, these outputs of the pod and the job's inputs in the folder."""

    async def read(artifact: Artifact, offset: int) -> AsyncIterator[bytes]:
        async for piece in files.stream(blob_key(saved.prefix, artifact.sha256), offset):
            yield piece
            await asyncio.sleep(0)  # Reading this machine's disk never lets a heartbeat through.

    wanted = [
        Artifact(path=file.path, size=file.size, sha256=file.sha256)
        for file in saved.files
        if file.path.startswith(f"{CHECKPOINT}/") or file.path in outputs
    ]
    (folder / rebuild.BUILT).mkdir()
    if any(each.path not in outputs for each in wanted):
        (folder / CHECKPOINT).mkdir()
    for error in (await export(wanted, read, folder, replace=True)).failed.values():
        if not isinstance(error, DamagedError):  # No later try mends that, so the engine does without.
            raise error
    if (here := files.folder.root.absolute() / inputs_key).exists():
        (folder / rebuild.INPUTS).symlink_to(here)
        return
    with (folder / rebuild.INPUTS).open("wb") as archive:
        async for piece in files.stream(inputs_key):
            archive.write(piece)


async def run_engine_code(module: str, engine: str, folder: Path) -> None:
    """Run a module that works on a folder for an engine, in a process that has none of the controller's keys."""
    with (folder / "log").open("w+b") as log:
        process = await asyncio.create_subprocess_exec(
            *(*_NO_HANGUP, sys.executable, "-P", "-m", module, engine, str(folder)),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.DEVNULL,
            stderr=log,
            env={name: os.environ[name] for name in _PASSED_ON if name in os.environ},
        )
        try:
            code = await process.wait()
        except asyncio.CancelledError:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
            raise
        if code:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 600))
            said = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise PodleaseError(f"The engine's code ended with {said or f'exit code {code}'!r}.")


def _inputs_key(key: str) -> str:
    return f"{job_prefix(key)}inputs.tar"


async def _has_inputs(files: JobFiles, key: str) -> bool:
    for store in filter(None, (files.folder, files.bucket)):
        if _inputs_key(key) in await store.sizes(job_prefix(key)):
            return True
    return False
