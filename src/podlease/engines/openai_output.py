"""Turns the `batch` engine's `results.jsonl` into the output file and the error file of OpenAI's Batch API.

A pod wrote the results, so they may hold anything. A line that can't be read answers no request.
"""

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from podlease.engines.openai_input import custom_ids

RESULTS_FILE = "results.jsonl"
_MAX_LINE_BYTES = 256 * 2**20
_LINE_ID = re.compile(r"batch_req_([0-9]{1,12})")
# Chat, completions and embeddings name their counts in one way, and /v1/responses in another.
_TOKENS = {
    "input": (("prompt_tokens",), ("input_tokens",)),
    "output": (("completion_tokens",), ("output_tokens",)),
    "cached": (("prompt_tokens_details", "cached_tokens"), ("input_tokens_details", "cached_tokens")),
    "reasoning": (
        ("completion_tokens_details", "reasoning_tokens"),
        ("output_tokens_details", "reasoning_tokens"),
    ),
}


@dataclass
class Tally:
    """What the results hold."""

    # This has a byte for each request, which is 1 if the request has a line.
    has_line: bytearray
    succeeded: int = 0
    # These are the `input`, `output`, `cached` and `reasoning` tokens of the requests that succeeded.
    tokens: Counter[str] = field(default_factory=Counter)

    @property
    def unanswered(self) -> int:
        return self.has_line.count(0)


def split_results(results: Path, requests: int, output: Path, errors: Path) -> Tally:
    """Write each line of the results to `output` if its status is 200, and otherwise to `errors`. This blocks."""
    tally = Tally(bytearray(requests))
    with results.open("rb") as source, output.open("wb") as succeeded, errors.open("wb") as failed:
        for line in iter(lambda: source.readline(_MAX_LINE_BYTES), b""):
            try:
                result = json.loads(line.decode())
            except (ValueError, RecursionError):
                continue
            found = _LINE_ID.fullmatch(str(_find(result, "id")))
            if found is None or int(found[1]) >= requests or tally.has_line[int(found[1])]:
                continue
            tally.has_line[int(found[1])] = 1
            if _find(result, "response", "status_code") != 200:
                failed.write(line.rstrip() + b"\n")
                continue
            # The engine counts an answer without text as failed. OpenAI's clients expect it among the others.
            succeeded.write(_line(result | {"error": None}) if result.get("error") else line.rstrip() + b"\n")
            tally.succeeded += 1
            _count_tokens(_find(result, "response", "body", "usage"), tally.tokens)
    return tally


def add_unanswered(errors: Path, input_file: Path, tally: Tally, code: str, message: str) -> None:
    """Add a line with this error for each request of the input that has no line. This blocks."""
    error = {"code": code, "message": message}
    with errors.open("ab") as failed:
        for index, custom_id in enumerate(custom_ids(input_file)):
            if not tally.has_line[index]:
                line = {"id": f"batch_req_{index}", "custom_id": custom_id, "response": None, "error": error}
                failed.write(_line(line))


def _line(result: dict[str, Any]) -> bytes:
    return json.dumps(result).encode() + b"\n"


def _count_tokens(usage: object, tokens: Counter[str]) -> None:
    for kind, (usual, other) in _TOKENS.items():
        count = _find(usage, *usual) or _find(usage, *other)
        if isinstance(count, int) and 0 <= count < 2**32:
            tokens[kind] += count


def _find(value: object, *keys: str) -> object:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
