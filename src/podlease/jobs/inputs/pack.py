"""Packs all that a job sends to its pod into one archive: its `files`, and its engine's input."""

import contextlib
import glob
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from podlease.engines.inputs import InputSource, Member, RequestSizes
from podlease.engines.table import table_inputs
from podlease.engines.workload import InputSample
from podlease.errors import InputError
from podlease.jobs.file.errors import dotted
from podlease.jobs.file.load import JobFile
from podlease.jobs.inputs.cautions import cautions
from podlease.jobs.inputs.delivered import Delivered
from podlease.jobs.inputs.model_folder import ModelFolder, describe_packed, local_members
from podlease.jobs.inputs.pinned import FetchedInput, PinnedFile, WithFetched, has_remote_input
from podlease.jobs.inputs.selection import Selection, is_pattern, locate, select_files, unsent_file_notes
from podlease.jobs.inputs.tar import archive_digest, write_archive
from podlease.jobs.spec import JobSpec
from podlease.parsing.locations import is_local_model
from podlease.parsing.yaml_reader import Keys

MAX_INPUT_BYTES = 50 * 2**30


@dataclass(frozen=True)
class Inputs:
    """What was packed. With nothing to send, `sha256` is None and no archive is written."""

    sha256: str | None
    size: int
    # These are the files, as they are named on the pod.
    paths: list[str]
    # These were left out of a named folder. A folder's name ends in a slash.
    skipped: list[str]
    rows: int | None
    # These tell of guesses and likely slips, and are shown before renting.
    notes: list[str] = field(default_factory=list, compare=False)
    # This has a digest of each file's content, by path. A server that was only told the size has none.
    digests: dict[str, str] | None = field(default=None, compare=False)
    # This is the job file's own path among them, if it is sent. An edit to it does not count as a change.
    job_file: str | None = field(default=None, compare=False)
    request_sizes: RequestSizes | None = field(default=None, compare=False)
    # The estimate is made from this. It is None for an engine whose work is unknown.
    sample: InputSample | None = field(default=None, compare=False)
    # These come from locations, and are not in the archive.
    pinned: list[PinnedFile] = field(default_factory=list, compare=False)
    # This is None unless the job's model is a folder, here or at a location.
    model: ModelFolder | None = field(default=None, compare=False)
    # Where a sweep's members send different files, these are each one's inputs and archive.
    members: list[tuple["Inputs", Path]] = field(default_factory=list, compare=False)

    def of_member(self, number: int, packed: Path | None) -> tuple["Inputs", Path | None]:
        """The inputs of a sweep's member, and their archive. `packed` is the archive of these."""
        return self.members[number - 1] if self.members else (self, packed)

    # This is the archive's digest without the engine's `table_inputs`, if it has any. 0.1.0 packed none.
    sha256_without_table: str | None = field(default=None, compare=False)


def pack_inputs(
    job_file: JobFile,
    destination: Path,
    leave_out: Sequence[Path] = (),
    fetched: FetchedInput | None = None,
    delivered: Delivered | None = None,
) -> Inputs:
    """Checks and packs a job's inputs from this machine's disk. The same content gives the same digest.

    An engine's input at a location is left to the server, unless it has been `fetched`.
    """
    model = job_file.spec.model if is_local_model(job_file.spec.model) else None
    if model is not None:  # It is not sent a second time as part of a named folder.
        leave_out = [*leave_out, job_file.folder / os.path.expanduser(model)]  # noqa: PTH111 (it never raises)
    selection = select_files(job_file, leave_out, delivered)
    members: dict[str, Member | None] = dict.fromkeys(selection.folders)
    try:
        members |= {name: Member.of_file(path) for name, path in selection.files.items()}
        members |= {} if model is None else local_members(job_file, model)
        inputs = pack_members(job_file.spec, members, _Disk(job_file), destination, MAX_INPUT_BYTES, fetched)
        risks = list(cautions(selection, job_file.folder))
    except OSError as error:
        place = error.filename or destination.parent
        raise InputError(f"The job's files can't be packed: {place}: {error.strerror}.") from None
    notes = [*job_file.notes, *unsent_file_notes(job_file, selection), *risks, *inputs.notes]
    return replace(
        inputs, skipped=sorted(selection.skipped), notes=notes, job_file=_sent_as(job_file, selection)
    )


def _sent_as(job_file: JobFile, selection: Selection) -> str | None:
    """The job file's name on the pod, if it is among the files."""
    source = Path(job_file.places.name)
    alike = {name: path for name, path in selection.files.items() if path.name == source.name}
    return next((name for name, path in alike.items() if path.resolve() == source.resolve()), None)


def pack_members(
    spec: JobSpec,
    members: Mapping[str, Member | None],
    source: InputSource,
    destination: Path,
    limit: int,
    fetched: FetchedInput | None = None,
) -> Inputs:
    """Has the job's engine prepare its input from `source`, and packs that with the job's files."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    # The scratch folder lies beside the destination, since /tmp is often in memory and an input can be large.
    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
        if fetched is None and has_remote_input(spec):
            prepared = spec.engine_kind.prepare_local_inputs(spec.engine_section, source)
        else:
            source = source if fetched is None else WithFetched(source, fetched)
            prepared = spec.engine_kind.prepare_inputs(spec.engine_section, source, Path(scratch))
            prepared = replace(prepared, notes=[*(fetched.notes if fetched else ()), *prepared.notes])
        members = {**members, **prepared.files}
        if not members:
            return Inputs(None, 0, [], [], prepared.rows, prepared.notes)
        digests: dict[str, str] = {}
        digest = write_archive(members, destination, limit=limit, digests=digests)
        sample = (
            spec.engine_kind.sample_inputs(spec.engine_section, prepared.files)
            if prepared.files or not has_remote_input(spec)
            else None
        )
        others = {name: each for name, each in members.items() if name not in table_inputs(spec.engine_kind)}
        without_table = archive_digest(others) if len(others) < len(members) else None
        if sample is not None and prepared.request_sizes is not None:
            sample = sample.model_copy(update={"request_sizes": prepared.request_sizes.largest()})
    paths = sorted(name for name, member in members.items() if member)
    model = describe_packed(str(spec.model), members, digests) if is_local_model(spec.model) else None
    inputs = Inputs(digest, destination.stat().st_size, paths, [], prepared.rows, prepared.notes, digests)
    return replace(
        inputs,
        model=model,
        sample=sample,
        request_sizes=prepared.request_sizes,
        sha256_without_table=without_table,
    )


@dataclass(frozen=True)
class _Disk:
    """The `InputSource` of a job on this machine, whose paths are relative to its job file."""

    job_file: JobFile
    prepared: Mapping[str, Member] = field(default_factory=dict)

    @contextlib.contextmanager
    def file(self, keys: Keys, written: str, *, cite_line: bool = False, instead: str = "") -> Iterator[Path]:
        with self._citing(keys):
            path = locate(self.job_file.folder, written)
            if not path.is_file():
                found = "a folder" if path.is_dir() else "a pipe or a device"
                raise InputError(f"{written} is {found}, not a file.")
        with self._citing(keys) if cite_line else contextlib.nullcontext():
            yield path

    def expand(self, keys: Keys, written: str) -> list[str] | None:
        folder, pattern = self.job_file.folder, written.replace("\\", "/")
        with self._citing(keys):
            try:
                path = locate(folder, written)
            except InputError:
                if not is_pattern(pattern):
                    raise
                pattern = os.path.expanduser(pattern)  # noqa: PTH111 (it never raises)
            else:
                if not path.is_dir():
                    return None
                name = path.relative_to(folder) if path.is_relative_to(folder) else path
                pattern = f"{glob.escape(str(name))}/**"
            matches = glob.iglob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207 (it may be absolute)
            found = [os.path.normpath(name) for name in matches if not (folder / name).is_dir()]
            if not found:
                raise InputError(f"{written} holds or matches no file. Paths are relative to {folder}.")
        return found

    @contextlib.contextmanager
    def _citing(self, keys: Keys) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.job_file.where(*keys)}: {dotted(keys)}: {error}") from None
