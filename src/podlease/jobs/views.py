"""A job as users see it: its state, its pods, what it cost and what came back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, PrivateAttr

from podlease.errors import InputError

if TYPE_CHECKING:
    import pyarrow

Status = Literal[
    "queued", "provisioning", "starting", "running", "collecting", "completed", "failed", "cancelled"
]
ENDED = ("completed", "failed", "cancelled")
# The artifact of a sweep that has a row for each member.
SWEEP_TABLE = "sweep.csv"


class _View(BaseModel):
    model_config = ConfigDict(frozen=True)


class Artifact(_View):
    """A file that a job wrote and that came back from its pod."""

    path: str
    size: int
    sha256: str


class MissingOutput(_View):
    """A file that a job wrote and that did not come back from its pod, with the cause."""

    path: str
    why: str


class Pod(_View):
    """One pod that was rented for a job, with what it cost and how it ended."""

    # This is None while a request for a pod has had no clear answer.
    id: str | None
    gpu_type: str | None
    cloud: str | None
    price_per_hour: float
    billed_seconds: float
    cost_usd: float
    # `unconfirmed` means that its deletion was asked for or its deadline has passed, and the provider has not
    # confirmed that it is gone.
    state: Literal["live", "unconfirmed", "gone"]
    end_reason: str | None
    end_message: str | None
    data_center: str | None
    lease_id: str
    created_at: datetime
    deadline: datetime
    agreement: dict[str, Any]
    measured: dict[str, Any] | None
    # This is None from a server of release 0.1.0, where every pod has its job's provider.
    provider: str | None = None


class Progress(_View):
    """The latest progress that a job's engine reported."""

    round: int | None = None
    done: int | None = None
    total: int | None = None


class Usage(_View):
    """The model calls and tokens that the meter counted, over all of the job's pods."""

    calls: int = 0
    failures: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Projection(_View):
    """What the whole file would take, by the speed that a trial on its first rows measured."""

    rows: int
    run_seconds: float
    usd: float
    # These are at the trial's own pace, which a GPU with more rows to work on usually beats.
    run_seconds_high: float
    usd_high: float


class Endpoint(_View):
    """Where a job serves its model: the base URL and the key for an OpenAI client."""

    url: str
    key: str


class MemberSummary(_View):
    """One line about a member of a group. `number` is its place in the group, from 1."""

    number: int
    id: int
    parameters: dict[str, Any]
    status: Status
    reason: str | None
    progress: Progress
    # This includes any earlier job that it carries on.
    cost_usd: float


@dataclass(frozen=True)
class _Origin:
    """How a job's results are read. It counts in no comparison, and no pickle takes its client's keys along."""

    read: Callable[[], Any] | None = field(default=None, compare=False)

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()

    def __deepcopy__(self, memo: object) -> Self:
        return self


class Job(_View):
    """A job's state, cost, pods and artifacts."""

    id: int
    name: str
    tier: str
    engine: str
    model: str | None
    provider: str
    status: Status
    reason: str | None
    message: str | None
    exit_code: int | None
    cost_usd: float
    cost_per_million_tokens: float | None
    progress: Progress
    usage: Usage
    pods: list[Pod]
    # This is empty in a list of jobs.
    artifacts: list[Artifact]
    # This is where the artifacts were last put on the machine that ran the job.
    out_dir: str | None
    resumed_from: int | None
    last_event: int
    created_at: datetime
    ended_at: datetime | None
    # These outputs did not come home. Like `artifacts`, this is empty in a list of jobs.
    missing: list[MissingOutput] = []
    # These are its sweep and `--set` values.
    parameters: dict[str, Any] = {}
    # A member has its parent's id. A parent has its members' ids, and its pods, cost and usage cover theirs.
    parent: int | None = None
    members: list[int] = []
    # This has a line for each of `members`, and is empty in a list of jobs.
    roster: list[MemberSummary] = []
    # While it runs, these are its time left and its whole cost at its pace so far.
    seconds_left: float | None = None
    projected_usd: float | None = None
    # Only a trial that has completed has this, and not in a list of jobs.
    projection: Projection | None = None
    # An endpoint has this while it serves.
    endpoint: Endpoint | None = None
    # An endpoint, or a pod that waits after a failure, ends at this time unless it is used before.
    ends_at: datetime | None = None
    # This is when `rm` or `prune` deleted the job's files.
    removed_at: datetime | None = None
    # This is the name of the user who submitted the job.
    owner: str = "administrator"

    _origin: _Origin = PrivateAttr(_Origin())

    @property
    def ended(self) -> bool:
        return self.status in ENDED

    def results(self) -> "pyarrow.Table":
        """An ended batch's `results.parquet`, read into memory. It is fetched if it is not on this machine."""
        if self._origin.read is None:
            raise InputError(f"This copy of job {self.id} has no client. Use `Client().status({self.id})`.")
        return self._origin.read()

    def _reading_with(self, read: Callable[[], Any]) -> Self:
        """A copy whose `results` calls `read`."""
        job = self.model_copy()
        job._origin = _Origin(read)
        return job


class Event(_View):
    """Numbered from 1 within its job.

    The controller's kinds are `status`, `pod`, `notice` and `relay`. The pod adds `log`, `phase`, `progress`,
    `pulse`, `snapshot`, `waiting` and `finished`.
    """

    number: int
    at: float  # Unix time
    kind: str
    data: dict[str, Any]
    lease_id: str | None = None
    pod_at: float | None = None  # This is by the pod's own clock.
