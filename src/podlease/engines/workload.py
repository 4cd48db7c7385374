"""What an engine will ask of its model, as far as that can be told before the job starts."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

SAMPLE_TEXTS, SAMPLE_CHARACTERS, SAMPLE_SIZES = 100, 1500, 1000

_Amount = Annotated[float, Field(ge=0, le=1e12)]
_Count = Annotated[int, Field(ge=0, le=10**12)]
_Share = Annotated[float, Field(ge=0, le=1)]


class InputSample(BaseModel):
    """What an engine measured of its input. It is small, so that a server can plan without the input itself."""

    model_config = ConfigDict(frozen=True)

    rows: int = Field(1, ge=1, le=10**12)
    file_rows: int | None = Field(None, ge=1, le=10**12, description="The whole file's rows, in a trial")
    requests: _Amount = Field(1, description="How many are sent, with identical ones counted once")
    prompt_bytes: _Amount = Field(description="The mean for a request")
    messages: _Amount = Field(1, description="The mean for a request")
    cached_share: _Share = Field(0, description="The share of the prompts that an earlier prompt starts with")
    answer_limit: _Amount | None = Field(
        None, description="The mean of the requests' limits, if all have one"
    )
    texts: list[Annotated[str, Field(max_length=SAMPLE_CHARACTERS)]] = Field([], max_length=SAMPLE_TEXTS)
    row_bytes: _Amount = Field(
        0, description="What a row adds to a prompt, where `prompt_bytes` is all shared"
    )
    better_first: str | None = Field(None, max_length=200, description="A column to start the template with")
    better_cached_share: _Share = Field(0, description="What `cached_share` would then be")
    request_sizes: list[Annotated[list[_Count], Field(min_length=3, max_length=3)]] = Field(
        [],
        max_length=SAMPLE_SIZES,
        description="Each is a prompt's bytes, a token limit, and how many have them",
    )


@dataclass(frozen=True)
class Workload:
    """The requests that a job will send. Sizes are the means for one request."""

    # The work as its user counts it: so many of `unit`, such as rows.
    units: int
    unit: str
    requests: float
    prompt_bytes: float
    messages: float
    cached_share: float
    # The answer's length in tokens where nothing better is known, and the most that it can be. It is 0 for
    # an embedding.
    answer_guess: float
    answer_limit: float | None = None
    # The job's own word on an answer's length, and the key with which it can give that.
    expected_tokens: float | None = None
    expected_key: str | None = None
    # The most requests in flight. None keeps the server full.
    at_once: int | None = None


def excerpt(text: str, position: float) -> str:
    """A piece of a text to count tokens on, from that share of the way in, without control characters."""
    start = round(max(0, len(text) - SAMPLE_CHARACTERS) * position)
    piece = text[start : start + SAMPLE_CHARACTERS]
    return "".join(each if each.isprintable() or each in "\n\t" else " " for each in piece)
