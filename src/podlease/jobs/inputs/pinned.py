"""The files that a job takes from locations, each held to the content that it had when the job was planned."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from podlease.engines.inputs import InputSource, Member
from podlease.errors import InputError
from podlease.jobs.file.load import JobFile
from podlease.jobs.file.sweep import member_files
from podlease.jobs.spec import JobSpec
from podlease.parsing.locations import Location, is_location
from podlease.parsing.yaml_reader import Keys


class PinnedFile(BaseModel):
    """One file at a location, with what tells its content from any other."""

    model_config = ConfigDict(frozen=True)

    # This is its path in the job's folder on the pod.
    name: str
    size: int
    # On the Hub, this has a commit as its revision.
    location: Location
    # This is a SHA-256 or git's SHA-1. A bucket gives an ETag instead.
    digest: str | None = None
    etag: str | None = None
    # A job's artifact is stored under this prefix.
    prefix: str | None = None

    @property
    def version(self) -> str:
        return f"{self.size}:{self.digest or self.etag or self.location.revision}"


def input_entries(spec: JobSpec) -> list[tuple[Keys, str]]:
    """What the engine's `input` names, each with the keys that lead to it."""
    key = spec.engine_kind.input_key
    written, keys = getattr(spec.engine_section, key, None), (spec.engine, key)
    if isinstance(written, str):
        return [(keys, written)]
    return [((*keys, index), each) for index, each in enumerate(written or ())]


def has_remote_input(spec: JobSpec) -> bool:
    return any(is_location(written) for _, written in input_entries(spec))


def jobs_in(job_file: JobFile) -> list[JobFile]:
    """The job itself, or else the members of its sweep."""
    return member_files(job_file) if job_file.spec.sweep else [job_file]


def reads_locations(job_file: JobFile) -> bool:
    """Whether anything must be fetched before the job, or a member of its sweep, can be packed."""
    return any(has_remote_input(each.spec) for each in jobs_in(job_file))


@dataclass(frozen=True)
class FetchedInput:
    """What an engine's `input` names at locations, copied to this machine."""

    # These are the copies, by their locations.
    files: dict[str, Path] = field(default_factory=dict)
    # Each folder or pattern has the locations of its files.
    listings: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class WithFetched:
    """An `InputSource` in which a location leads to its copy, and a path where it does in `source`."""

    source: InputSource
    fetched: FetchedInput

    @property
    def prepared(self) -> Mapping[str, Member]:
        return self.source.prepared

    @contextlib.contextmanager
    def file(self, keys: Keys, written: str, *, cite_line: bool = False, instead: str = "") -> Iterator[Path]:
        if (copy := self.fetched.files.get(written)) is None:
            with self.source.file(keys, written, cite_line=cite_line, instead=instead) as path:
                yield path
            return
        try:
            yield copy
        except InputError as error:
            raise InputError(str(error).replace(str(copy), written)) from None

    def expand(self, keys: Keys, written: str) -> list[str] | None:
        return (
            self.fetched.listings.get(written) if is_location(written) else self.source.expand(keys, written)
        )
