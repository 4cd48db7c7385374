"""What the controller and the pod say to each other. Standard library only: both sides import it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import quote

from podlease.shared.protocol import FIRST_VERSION, since

VERSION = "0.2.0"
USER_AGENT = f"podlease/{VERSION}"

AGENT_PORT = 5000
# Every answer of boot and agent has this, with the lease id. An answer without it is the proxy's.
POD_HEADER = "X-Podlease-Pod"
# Only the job's driver sends this. Such a request is a heartbeat; one with an older epoch is refused.
EPOCH_HEADER = "X-Podlease-Epoch"
DIGEST_HEADER = "X-Podlease-Sha256"
# A pod that has this variable speaks only TLS, with the key and certificate that it holds in base64.
TLS_VARIABLE = "PODLEASE_POD_TLS"
# With the agent's code, this gives such a pod the key and certificate that replace those.
TLS_HEADER = "X-Podlease-Tls"
PIECE_BYTES = 8 * 2**20
MAX_FILES = 200_000
# A pod lives this long after its manifest has reached a bucket.
LINGER_SECONDS = 30.0

GPU_NODE = "golem.!exp.gap-35.v1.inf.gpu"
GPU_COUNT = "podlease.inf.gpu-count"

OUTPUT = "output"
CHECKPOINT = "checkpoint"
# These are objects under a lease's prefix in a bucket. The verdict is a manifest that goes ahead of its files.
SLOT_INDEX = "index.json"
VERDICT = "verdict.json"

Owner = Literal["job", "host", "gpu_type"]
EventKind = Literal["log", "phase", "progress", "pulse", "snapshot", "notice", "waiting", "finished"]


@dataclass(frozen=True)
class RemotePart:
    """A stretch of an object that holds a part of a file."""

    url: str
    offset: int
    length: int


@dataclass(frozen=True)
class RemoteFile:
    """A file of a mirrored model or at a job's location, with a URL that takes ranged reads and holds no key."""

    path: str
    size: int
    url: str
    sha256: str | None = None
    git_sha1: str | None = None
    # This is the location that the job names, for messages. A mirror's file has none.
    origin: str | None = field(default=None, metadata=since(2))
    # The object must still have this ETag.
    etag: str | None = field(default=None, metadata=since(2))
    # Whether the URL is the Hub's, which is sent the job's HF_TOKEN.
    on_hub: bool = field(default=False, metadata=since(2))
    # In place of `url`, these hold the file's content in order.
    parts: list[RemotePart] = field(default_factory=list, metadata=since(2))


@dataclass(frozen=True)
class UploadGrant:
    """Presigned requests that store objects under `prefix`, and nowhere else."""

    url: str
    # This is a presigned POST, which only the agent of version 1 uses.
    fields: dict[str, str]
    prefix: str
    max_bytes: int
    # Each name that the pod may PUT has its own part of the signed query, and all share the rest.
    queries: dict[str, str] = field(default_factory=dict, metadata=since(2))
    shared_query: str = field(default="", metadata=since(2))
    # These are how many of the names are slots, and how much a slot holds unless the job needs more.
    slots: int = field(default=0, metadata=since(2))
    slot_bytes: int = field(default=0, metadata=since(2))

    def put_url(self, name: str) -> str:
        return f"{self.url}/{quote(self.prefix + name)}?{self.shared_query}&{self.queries[name]}"


def slot_name(number: int) -> str:
    return f"slots/{number}"


@dataclass(frozen=True)
class ModelOrder:
    """The model that a pod is to serve, and where its weights are."""

    name: str
    revision: str | None = None
    vllm_args: list[str] = field(default_factory=list)
    # These give the mirror's copy at `commit`, or why there is none.
    commit: str | None = None
    mirror: list[RemoteFile] = field(default_factory=list)
    mirror_note: str | None = None
    # Whether the weights come among the job's files, in MODEL_FOLDER. `commit` is then their digest.
    in_files: bool = field(default=False, metadata=since(2))


@dataclass(frozen=True)
class DebugTerms:
    """How long a pod waits for its user after a failure, and what it needs to tell them so."""

    idle_seconds: float
    job_id: int
    price_per_hour: float


@dataclass(frozen=True)
class Order:
    """The work that a pod is given."""

    engine: str
    command: str | list[str] | None
    engine_config: dict[str, Any]
    setup: str | None
    env: dict[str, str]
    secrets: dict[str, str]
    model: ModelOrder | None
    # These are the digests of the archives that the controller uploads next, where there are any.
    inputs: str | None
    restore: str | None
    model_needs_inputs: bool
    run_seconds: float
    # The pod may live this long once `run_seconds` are over.
    grace_seconds: float
    pulse_seconds: float
    bucket: UploadGrant | None = None
    debug: DebugTerms | None = field(default=None, metadata=since(2))
    # These are the files at the job's locations: those to download, and by name the digests of those that
    # the controller uploads next.
    downloads: list[RemoteFile] = field(default_factory=list, metadata=since(2))
    uploads: dict[str, str] = field(default_factory=dict, metadata=since(2))


@dataclass(frozen=True)
class LeaseTerms:
    """How long the pod may live, counted from when it receives them."""

    seconds_left: float
    limit: Literal["timeout", "budget"]
    lease_seconds: float
    hold_seconds: float


@dataclass(frozen=True)
class Health:
    """Who answers on the pod (boot or the agent), and in which version of the protocol."""

    stage: Literal["boot", "installing", "agent"]
    # This is made when the pod first writes to its disk, so a new one means that the disk was lost.
    disk_id: str
    error: str | None = None
    version: int = FIRST_VERSION
    # The error would be the same on any host.
    image_at_fault: bool = False


@dataclass(frozen=True)
class HostReport:
    """What a pod has found out about its host, for the host check."""

    properties: dict[str, Any]
    free_disk_bytes: int
    # These say how the provider's API answered the pod's probe. Both are None if the pod has no probe.
    api_status: int | None = None
    api_error: str | None = None


@dataclass(frozen=True)
class FileEntry:
    """One file of a snapshot."""

    path: str  # It starts with OUTPUT or CHECKPOINT.
    size: int
    sha256: str
    executable: bool = False


def most_needed_first(files: Iterable[FileEntry]) -> list[FileEntry]:
    """The order in which files leave a pod: outputs before checkpoints, and small before large."""
    return sorted(files, key=lambda file: (not file.path.startswith(f"{OUTPUT}/"), file.size))


@dataclass(frozen=True)
class MissingFile:
    """A file that the job wrote and that a snapshot or a manifest lacks."""

    path: str  # It starts with OUTPUT or CHECKPOINT.
    why: str
    # This is False for what has no content to lose, such as a pipe or a broken link.
    fails_job: bool = True


@dataclass(frozen=True)
class Snapshot:
    """A numbered, whole copy of the job's output and checkpoint folders."""

    number: int
    files: list[FileEntry]
    missing: list[MissingFile] = field(default_factory=list)


@dataclass(frozen=True)
class Result:
    """How the work on a pod ended.

    With no `reason` it succeeded, and otherwise `owner` says what is at fault.
    """

    reason: str | None = None
    message: str | None = None
    exit_code: int | None = None
    owner: Owner = "job"


@dataclass(frozen=True)
class Manifest:
    """A pod's final record: its result and its last snapshot's files."""

    result: Result
    # This is None where the pod ended before it had the job's files, so an earlier snapshot still stands.
    files: list[FileEntry] | None
    written_at: float
    format: Literal[1] = 1
    missing: list[MissingFile] = field(default_factory=list)


@dataclass(frozen=True)
class PodEvent:
    """One numbered entry of a pod's journal."""

    number: int
    at: float  # This is on the pod's clock.
    kind: EventKind
    data: dict[str, Any]


@dataclass(frozen=True)
class EventPage:
    """A run of a pod's events, and whether more are waiting."""

    disk_id: str
    now: float  # This is on the pod's clock.
    events: list[PodEvent]
    more: bool  # For a reader that takes the log apart from the other events, this is about those others.
    # This much of the log is still unsent, and this much of the job's files has no copy off the pod.
    log_bytes_left: int = 0
    unsafe_bytes: int = 0


@dataclass(frozen=True)
class CommandOutput:
    """A piece of what a command has printed, from an offset on. `exit_code` comes with the last piece."""

    text: str
    offset: int
    exit_code: int | None
