"""The objects of OpenAI's Batch API, as the `openai` package's types have them. Times are Unix seconds."""

from typing import Annotated, Generic, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, Field

from podlease.engines.openai_input import ENDPOINTS, LineFault, route_of
from podlease.errors import InputError
from podlease.parsing import units

MONTH_SECONDS = 30 * 24 * 3600

BatchStatus = Literal[
    "validating", "failed", "in_progress", "finalizing", "completed", "expired", "cancelling", "cancelled"
]


class ParameterError(InputError):
    """A parameter of a request is refused. `keys` has its name."""

    def __init__(self, parameter: str, message: str) -> None:
        super().__init__(message)
        self.keys = (parameter,)


class FileObject(BaseModel):
    """An uploaded file of requests, or a batch's output or error file."""

    id: str
    object: Literal["file"] = "file"
    bytes: int
    created_at: int
    expires_at: int | None
    filename: str
    purpose: Literal["batch", "batch_output"]
    status: Literal["processed"] = "processed"


class FileDeleted(BaseModel):
    """The answer to a file's deletion."""

    id: str
    object: Literal["file"] = "file"
    deleted: bool = True


class ExpiresAfter(BaseModel):
    """How long a file is kept."""

    anchor: Literal["created_at"]
    seconds: int = Field(ge=3600, le=MONTH_SECONDS, description="From an hour to 30 days")


def _endpoint(written: str) -> str:
    if route_of(written) not in ENDPOINTS:
        raise ValueError(f"expected one of {', '.join(ENDPOINTS)}, found {units.quoted(written)}")
    return route_of(written)


def _window(written: str) -> str:
    if not 60 <= units.seconds(written) <= MONTH_SECONDS:
        raise ValueError(f"expected a duration from 1m to 30d, such as 24h, found {units.quoted(written)}")
    return written


_Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], Field(max_length=16)
]


class BatchRequest(BaseModel):
    """A request for a new batch."""

    input_file_id: str = Field(max_length=200, description="A file whose purpose is `batch`")
    endpoint: Annotated[str, AfterValidator(_endpoint)] = Field(
        description="The `url` of every line", examples=[ENDPOINTS[0]]
    )
    completion_window: Annotated[str, AfterValidator(_window)] = Field(
        max_length=64, description="The batch expires this long after it is made", examples=["24h"]
    )
    metadata: _Metadata | None = Field(None, description="Labels, and fields of the job such as `budget`")
    output_expires_after: ExpiresAfter | None = Field(
        None, description="Without it, the output and error files last until the job is removed"
    )


class BatchErrors(BaseModel):
    """Why a batch failed, or ended early."""

    object: Literal["list"] = "list"
    data: list[LineFault]


class RequestCounts(BaseModel):
    """A batch's requests. Until the batch ends, `completed` counts those that failed too."""

    total: int = 0
    completed: int = 0
    failed: int = 0


class BatchUsage(BaseModel):
    """The tokens of the answers in a batch's output file."""

    input_tokens: int
    input_tokens_details: dict[Literal["cached_tokens"], int]
    output_tokens: int
    output_tokens_details: dict[Literal["reasoning_tokens"], int]
    total_tokens: int


class Outcome(BaseModel):
    """The part of a batch that is settled when it ends."""

    status: BatchStatus
    errors: BatchErrors | None = None
    request_counts: RequestCounts = RequestCounts()
    usage: BatchUsage | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None


class Batch(Outcome):
    """A file of requests, on its way through a job."""

    id: str
    object: Literal["batch"] = "batch"
    input_file_id: str
    endpoint: str
    completion_window: str
    metadata: dict[str, str] | None
    model: str | None = Field(description="The model that answers, once the file is checked")
    job_id: int | None = Field(description="podlease's own field: the job that runs the batch")
    created_at: int
    expires_at: int
    in_progress_at: int | None
    finalizing_at: int | None
    cancelling_at: int | None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelled_at: int | None = None


class Model(BaseModel):
    """A name that a request may give as its `model`."""

    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str


Listed = TypeVar("Listed", FileObject, Batch, Model)


class ListOf(BaseModel, Generic[Listed]):
    """One page of a list. The next begins `after` its `last_id`."""

    object: Literal["list"] = "list"
    data: list[Listed]
    first_id: str | None
    last_id: str | None
    has_more: bool

    @classmethod
    def first(cls, limit: int, found: list[Listed]) -> Self:
        """The page of the first `limit` objects among those found."""
        data = found[:limit]
        first_id, last_id = (data[0].id, data[-1].id) if data else (None, None)
        return cls(data=data, first_id=first_id, last_id=last_id, has_more=len(found) > limit)
