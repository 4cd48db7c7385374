"""Reads an input file of OpenAI's Batch API, and finds every bad line where a job's check stops at the first.

The rules are the `batch` engine's own, and two of OpenAI's: a file has one endpoint and one model.
"""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from podlease.engines.batch.input.checks import RepeatedIdError, RequestCheck, route_of
from podlease.engines.batch.input.convert import encode_row
from podlease.engines.batch.input.json_rows import DECODER
from podlease.engines.batch.input.reading import MAX_ROW_CHARACTERS, Reading
from podlease.engines.batch.program.questions import ROUTES, Questions
from podlease.engines.batch.program.request_fields import EMBEDDINGS, RequestError
from podlease.engines.batch.spec import BatchSpec
from podlease.errors import InputError
from podlease.parsing.units import quoted

__all__ = ["EMBEDDINGS", "ENDPOINTS", "CheckedFile", "LineFault", "check_file", "custom_ids", "route_of"]

ENDPOINTS = tuple(ROUTES)
MAX_FAULTS = 100


@dataclass(frozen=True)
class LineFault:
    """Why a batch failed, as OpenAI reports it. `line` counts from 1, and `param` names the field at fault."""

    code: str
    message: str
    line: int | None = None
    param: str | None = None


@dataclass
class CheckedFile:
    """What a file asks for, or the first faults of its lines."""

    requests: int = 0
    # This is the model as the file names it, with the line that first does so.
    model: str | None = None
    model_line: int | None = None
    faults: list[LineFault] = field(default_factory=list)


class _LineError(InputError):
    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.code, self.param = code, param


class _WithoutPlaces(Reading):
    """Leaves the place out of an error, since a fault has its line in a field of its own."""

    def error(self, place: str | None, problem: str) -> InputError:
        return InputError(problem)


def check_file(path: Path, endpoint: str) -> CheckedFile:
    """Check each line of a file for this endpoint, in flat memory. This blocks."""
    checked, reading = CheckedFile(), _WithoutPlaces(path.name, [])
    questions = Questions({}, frozenset(), tell=lambda _: None)
    with closing(sqlite3.connect("")) as seen:  # An empty name opens a temporary file.
        check = RequestCheck(BatchSpec(input=path.name), reading, seen)
        for number, line in _lines(path):
            checked.requests += 1
            try:
                request = check(f"line {number}", _parse(line))
                encode_row("", request, reading)
                _check_sameness(request, number, route_of(endpoint), checked)
                questions.of_line("openai", request)
            except (InputError, RequestError) as error:
                checked.faults.append(_fault(error, number))
                if len(checked.faults) == MAX_FAULTS:
                    break
    if not checked.requests:
        checked.faults.append(LineFault("empty_file", "The file has no requests. Give one on each line."))
    return checked


def custom_ids(path: Path) -> Iterator[object]:
    """The `custom_id` of each request in a file that passed its check."""
    return (_parse(line)["custom_id"] for _, line in _lines(path))


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each line that is not blank, with its number. A line over the limit is cut just after it."""
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), b""), 1):
            rest = line
            while rest and not rest.endswith(b"\n"):
                rest = file.readline(MAX_ROW_CHARACTERS)
            if line.removeprefix(b"\xef\xbb\xbf").strip():
                yield number, line


def _parse(line: bytes) -> dict[str, Any]:
    if len(line) > MAX_ROW_CHARACTERS:
        raise _LineError("invalid_request", f"the line is over the limit of {MAX_ROW_CHARACTERS:,} bytes")
    try:
        row = DECODER.decode(line.decode("utf-8-sig").rstrip())
    except UnicodeDecodeError:
        problem = "the line is not UTF-8 text. Upload JSON Lines in UTF-8, uncompressed"
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at character {error.colno}"
        problem = f"the line is not JSON ({cause}). Give one whole object on each line"
    except (ValueError, RecursionError):
        problem = "the line gives a key twice, nests too deep, or has a number with too many digits"
    else:
        if isinstance(row, dict):
            return row
        problem = "the line must be one object, with `custom_id`, `method`, `url` and `body`"
    raise _LineError("invalid_json_line", problem)


def _check_sameness(request: dict[str, Any], number: int, route: str, checked: CheckedFile) -> None:
    """Refuse a request whose endpoint is not the batch's, or whose model is not the first request's."""
    if request["url"] != route:
        problem = f"the url is {request['url']}, and the batch's endpoint is {route}. They must be the same"
        raise _LineError("mismatched_url", problem, "url")
    if not (model := request["body"].get("model")):
        problem = "the body has no `model`. Name a tier, such as small, or a model on the Hugging Face Hub"
        raise _LineError("missing_required_parameter", problem, "body.model")
    if checked.model is None:
        checked.model, checked.model_line = model, number
    elif model != checked.model:
        problem = (
            f"the model is {quoted(model)}, and at line {checked.model_line} it is {quoted(checked.model)}. "
            "Give each model a batch of its own"
        )
        raise _LineError("mismatched_model", problem, "body.model")


def _fault(error: Exception, line: int) -> LineFault:
    text = str(error)[:500]
    message = f"{text if text.startswith('vLLM') else text[:1].upper() + text[1:]}."
    if isinstance(error, _LineError):
        return LineFault(error.code, message, line, error.param)
    if isinstance(error, RepeatedIdError):
        return LineFault("duplicate_custom_id", message, line, "custom_id")
    return LineFault("invalid_request", message, line)
