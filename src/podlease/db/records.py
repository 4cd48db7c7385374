"""The rows of the database, as the controller reads and writes them."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from podlease.estimate.forecast import Estimate, Forecast
from podlease.jobs.inputs.pinned import PinnedFile
from podlease.jobs.resolved import SimParams
from podlease.jobs.views import ENDED
from podlease.market.demand import Demand
from podlease.shared.messages import Result
from podlease.shared.shares import Share

UNDER_WAY = ("queued", "provisioning", "starting", "running", "collecting")

Runner = Literal["direct", "temporal"]


@dataclass(frozen=True)
class Owner:
    """The user to whom a job belongs."""

    id: int
    name: str


# This is the owner of what is done with the server's own token, or without a server. It has no row in `users`.
NO_USER = Owner(0, "administrator")


class GroupDefinition(BaseModel):
    """What makes a job the parent of a group."""

    model_config = ConfigDict(frozen=True)

    kind: str
    # The most members that are at work at once, and how many the group starts with.
    pods: int
    members: int
    # These two are the sums over the members, whatever the group's budget.
    worst_case_usd: float
    estimate: Estimate | None = None
    # A sharded batch has its count of rows here. Its parent ends with one job's results and checkpoint.
    rows: int | None = None


class JobDefinition(BaseModel):
    """All that was settled when the job was submitted. It never changes."""

    model_config = ConfigDict(frozen=True)

    params: SimParams
    demand: Demand
    disk_gb: int
    # What must be free on a pod's disk before anything is downloaded.
    needs_bytes: int = 0
    inputs_sha256: str | None = None
    inputs_size: int = 0
    model_needs_inputs: bool = False
    # The storage prefix of the snapshot that the job starts from.
    resume: str | None = None
    # The providers that the job may rent from, with commas. Without it, the job has one: its `provider`.
    providers: str | None = None
    # This is None where the job's work is unknown.
    forecast: Forecast | None = None
    # Whether vLLM is started with --enforce-eager, as compilation would not pay back. No answer depends on it.
    skips_compilation: bool = False
    # The commit that the model's revision meant when the job was planned, where that was known.
    model_commit: str | None = None
    # The job that --reuse named, and how many rows have an answer from it.
    reused_from: int | None = None
    reused_rows: int = 0
    # With nothing left to ask, the job ends with the snapshot that it starts from, and rents nothing.
    needs_pod: bool = True
    # These are the files that each pod gets from the job's locations.
    pinned: list[PinnedFile] = []
    # Only a parent has this. Its other fields are those of its first member, and it never rents.
    group: GroupDefinition | None = None
    # The job's sweep and `--set` values.
    parameters: dict[str, Any] = {}
    # A member's inputs are stored under this in place of its own key, once for all members that have them.
    inputs_key: str | None = None
    # A member of a sharded batch starts with this share of the rows.
    share: Share | None = None
    # An endpoint's key. It is made as the job is stored, so no plan has it, and a pod is given only its digest.
    endpoint_key: str | None = None

    @property
    def borrowed_prefixes(self) -> set[str]:
        """The storage prefixes of the other jobs' files that each of this job's pods is given."""
        return {prefix for prefix in (self.resume, *(file.prefix for file in self.pinned)) if prefix}


@dataclass(frozen=True)
class JobRecord:
    """The part of a job's row that says who drives it and how far it is."""

    id: int
    key: str
    provider: str
    runner: Runner
    status: str
    # How the job ends, once that is decided.
    result: Result | None
    snapshot_prefix: str | None
    out_dir: str | None
    epoch: int
    driver: str | None
    driver_seen_at: float | None
    cancel_asked_at: float | None
    cancel_heard: bool
    created_at: float
    parent: int | None
    group_kind: str | None
    removed_at: float | None
    owner_id: int

    @property
    def ended(self) -> bool:
        return self.status in ENDED


@dataclass(frozen=True)
class Submission:
    """How a job came to be submitted: the part of a new job's row that is not its definition."""

    key: str
    provider: str
    account: str
    runner: Runner
    resumed_from: int | None = None
    # For a job whose end is decided from the start, so that whoever finds it without its driver ends it.
    result: Result | None = None
    idempotency_key: str | None = None
    request_digest: str | None = None
    sealed_secrets: str | None = None
    # The USD an hour for which the job queues under a server's limits. None for a job that does not queue.
    reserved_price: float | None = None
    parent: int | None = None
    owner: str = NO_USER.name
    owner_id: int = NO_USER.id


@dataclass(frozen=True)
class NewEvent:
    """An event that has no number yet."""

    kind: str
    data: dict[str, Any]
    at: float
    lease_id: str | None = None
    pod_at: float | None = None
