"""The documents that a server and its clients exchange, beside jobs, events and routing rows."""

from collections.abc import Sequence
from typing import Any, Self

from pydantic import BaseModel, Field

from podlease.db.records import JobDefinition
from podlease.errors import (
    ForbiddenError,
    InputError,
    MissingRoutingError,
    NetworkError,
    NotFoundError,
    PodleaseError,
)
from podlease.estimate.forecast import Estimate
from podlease.jobs.views import Job
from podlease.market.offer import Offer
from podlease.market.ranking import Ranking, Refusal

PROBLEM_JSON = "application/problem+json"
NO_ROUTING = "urn:podlease:problem:no-routing"


class Fault(BaseModel):
    """One thing that is wrong with a request, and where it is."""

    detail: str
    pointer: str | None = Field(None, description="Where in the body, such as `#/gpu/type`")
    parameter: str | None = Field(None, description="Which parameter of the path, query or headers")


class Problem(BaseModel):
    """An error, as RFC 9457 lays it out."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    errors: list[Fault] = []

    def error(self) -> PodleaseError:
        """What the same request would have raised without a server in between."""
        if self.type == NO_ROUTING:
            return MissingRoutingError(self.detail)
        if self.status == 403:
            return ForbiddenError(self.detail)
        if self.status == 404:
            return NotFoundError(self.detail)
        if self.status < 500:
            return InputError(self.detail)
        return NetworkError(self.detail) if self.status == 503 else PodleaseError(self.detail)


def pointer_to(keys: Sequence[str | int]) -> str:
    """The JSON pointer, such as `#/gpu/type`, for the keys that lead to a field."""
    return "".join(["#", *(f"/{str(key).replace('~', '~0').replace('/', '~1')}" for key in keys)])


def keys_in_pointer(pointer: str) -> list[str | int]:
    """The reverse of `pointer_to`."""
    parts = [part.replace("~1", "/").replace("~0", "~") for part in pointer.split("/")[1:]]
    return [int(part) if part.isdecimal() else part for part in parts]


class ServerFacts(BaseModel):
    """A server's version, providers and size limits."""

    version: str
    provider: str
    max_body_bytes: int
    max_upload_bytes: int
    estimates: bool = Field(False, description="Whether `POST /api/plans` takes `inputs_sample`")


class Upload(BaseModel):
    """An archive that a server keeps for jobs to use."""

    id: str = Field(description="Goes in a job's `upload`")
    size: int
    sha256: str
    expires_at: int = Field(description="Unix time")


class JobPage(BaseModel):
    """One page of the list of jobs."""

    jobs: list[Job] = Field(description="Newest first, without their artifacts")
    next_before: int | None = Field(description="`before` for the next page; null on the last")


class ReapedPod(BaseModel):
    """A pod whose lease is over, and whether its deletion was confirmed."""

    pod_id: str | None
    job_id: int
    gpu_type: str | None
    price_per_hour: float
    why: str
    confirmed: bool


class Stranger(BaseModel):
    """A pod that is named like podlease's, and whose lease is not known."""

    provider: str
    pod_id: str
    name: str
    gpu_type: str | None
    price_per_hour: float


class ReapReport(BaseModel):
    """What a sweep of the providers found and did."""

    reaped: list[ReapedPod] = []
    closed_jobs: list[int] = Field(
        default=[], description="The jobs that nobody drove, whose end was recorded"
    )
    strangers: list[Stranger] = []
    on_a_lease: int = Field(default=0, description="How many pods were left, as their lease is not over")


class Removal(BaseModel):
    """What removing one job freed."""

    id: int
    freed_bytes: int
    left_bytes: int = Field(description="What was left because other jobs need it")
    needed_by: list[int] = Field(description="The ids of those of them that the caller may see")
    note: str | None


class Cleanup(BaseModel):
    """The jobs that were removed, or with `dry_run` would be."""

    jobs: list[Removal]
    freed_bytes: int
    dry_run: bool


class Destination(BaseModel):
    """A folder in a bucket."""

    to: str = Field(examples=["s3://bucket/folder"])


class PublishRequest(Destination):
    """Where a job's files are to be written."""

    replace: bool = Field(False, description="Whether to replace other objects of the same names")
    checkpoint: bool = Field(False, description="The checkpoint's files, in place of the artifacts")


class Published(BaseModel):
    """The files that were not written."""

    in_the_way: list[str] = Field(description="Other objects have these names")
    failed: dict[str, str] = Field(description="Each with its cause")


class Deletion(BaseModel):
    """Whether the provider has confirmed that a pod is gone."""

    confirmed: bool
    problem: str | None = None


class Offers(BaseModel):
    """The offers that fit a demand, and those that do not with their reasons."""

    offers: list[Offer] = Field(description="In the order in which they would be tried")
    refused: list[Refusal]
    deferred: list[str] = Field(description="Constraints that only the pod can answer")
    notes: list[str] = Field([], description="Which providers are left out, and why")

    @classmethod
    def of(cls, ranking: Ranking) -> Self:
        return cls(
            offers=ranking.accepted, refused=ranking.refused, deferred=ranking.deferred, notes=ranking.notes
        )

    def ranking(self) -> Ranking:
        return Ranking(self.offers, self.refused, self.deferred, self.notes)

    def flattened(self) -> dict[str, Any]:
        """The same document as the command line prints it, with each refusal's reasons inside its offer."""
        left_out = {"constraints", "measured", "id"}
        exclude = {"offers": {"__all__": left_out}, "refused": {"__all__": {"offer": left_out}}}
        document = self.model_dump(mode="json", exclude=exclude)  # type: ignore[arg-type]
        refused = [{**each["offer"], "reasons": each["reasons"]} for each in document["refused"]]
        return {**document, "refused": refused}


class PlanView(BaseModel):
    """What a job would run as, the offers for it, and the most that it can cost."""

    provider: str
    brief: JobDefinition
    ranking: Offers
    notes: list[str]
    worst_case_usd: float
    estimate: Estimate | None = Field(
        None, description="For the first choice. Null where the work is unknown"
    )
    estimates: list[Estimate | None] = Field([], description="One for each offer, in their order")
    warnings: list[str] = Field([], description="The limits that the job is expected to hit")
    suggestions: list[str] = Field([], description="Changes that would make it much cheaper")
