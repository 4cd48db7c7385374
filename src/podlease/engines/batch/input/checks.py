"""Checks each row, before anything is rented, for what would make it fail or mislead the model."""

import re
import sqlite3
from collections import Counter
from collections.abc import Mapping
from typing import Any

import jsonschema

from podlease.engines.batch.input.image_columns import looks_like_image
from podlease.engines.batch.input.json_rows import DECODER
from podlease.engines.batch.input.reading import Reading
from podlease.engines.batch.input.table import is_blank
from podlease.engines.batch.program.conversations import as_messages, is_conversation, is_sharegpt
from podlease.engines.batch.program.questions import ROUTES, asked_in, own_prompt
from podlease.engines.batch.program.template import MISSING, Template, find, fold
from podlease.engines.batch.spec import CONVERSATION_COLUMNS, BatchSpec
from podlease.engines.runtime.model_client import CHAT
from podlease.errors import InputError

_DOUBLED = re.compile(r"(?<!\{)\{\{([^{}\n]+)\}\}")
_ROWS_LOOKED_AT = 100
_EXAMPLE = '[{"role": "user", "content": "..."}]'


def check_schema(schema: Mapping[str, Any]) -> None:
    """Refuses a `batch.schema` that is not a usable JSON Schema."""
    validator: Any = jsonschema.Draft202012Validator
    if isinstance(schema.get("$schema"), str):
        validator = jsonschema.validators.validator_for(schema, default=validator)
    try:
        validator.check_schema(dict(schema))
    except jsonschema.SchemaError as error:
        place = "".join(f".{key}" for key in error.path)
        cause = error.context[0] if error.context else error
        raise InputError(f"batch.schema{place} is not valid JSON Schema: {cause.message[:300]}") from None
    # Any unknown key is valid JSON Schema, so a sketch of the answer would pass, and constrain nothing.
    if not schema.keys() & {"type", "properties", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}:
        raise InputError(
            "batch.schema has no `type`, so it would allow any answer. Write it as JSON Schema, as in "
            "{type: object, properties: {label: {type: string}}, required: [label]}"
        )
    _check_references(schema, schema)


def _check_references(part: object, root: Mapping[str, Any]) -> None:
    if isinstance(part, dict) and isinstance(reference := part.get("$ref"), str):
        target: Any = root if reference.startswith("#") else None
        for step in reference.split("/")[1:]:
            if isinstance(target, list):
                target = {str(at): item for at, item in enumerate(target)}
            target = (
                target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
            )
        if target is None:
            raise InputError(f"batch.schema has a $ref to {reference!r}, which is not in it. Define it there")
    children = list(part.values()) if isinstance(part, dict) else part
    if isinstance(children, list):
        for child in children:
            _check_references(child, root)


class RowCheck:
    """Checks the rows that are asked through the template, or by their own `prompt` or `messages`."""

    def __init__(self, batch: BatchSpec, reading: Reading) -> None:
        self._batch, self._reading = batch, reading
        self._template = Template(batch.prompt) if batch.prompt else None
        self._keys: list[str] | None = None
        self._rows_seen = 0
        self._image_cells: Counter[str] = Counter()
        self._empty, self._first_empty = 0, ""

    def __call__(self, place: str, row: dict[str, Any]) -> dict[str, Any]:
        if (keys := list(row)) != self._keys:
            if self._keys is None:
                self._check_settings(row)
            self._check_columns(place, row)
            self._keys = keys
        self._parse_messages(place, row)
        if self._template is None:
            self._check_asked(place, self._own_prompt(place, row))
            return row
        values = [find(row, name) for name in self._template.fields]
        for name, value in zip(self._template.fields, values, strict=True):
            if value is MISSING:
                raise self._reading.no_column(place, name, _paths(row))
        if self._rows_seen < _ROWS_LOOKED_AT:
            self._rows_seen += 1
            self._image_cells.update(
                {
                    name
                    for name, value in zip(self._template.fields, values, strict=True)
                    if looks_like_image(value)
                }
            )
        if self._template.only_field:
            self._check_asked(place, values[0])
        elif values and all(map(is_blank, values)):
            self._empty += 1
            self._first_empty = self._first_empty or place
        return row

    def finish(self, rows: int) -> None:
        """Reports the rows whose prompt columns were all empty, once every row has been seen."""
        if self._empty == rows:
            raise self._reading.error(None, "the columns that batch.prompt uses are empty in every row")
        if self._empty:
            self._reading.note(
                f"the columns that the prompt uses are empty in {self._empty:,} of the rows, first at "
                f"{self._first_empty}. Those are asked like any other."
            )

    def remarks(self) -> list[str]:
        """A note for each column of image paths that the prompt sends as text."""
        return [
            f"batch.prompt has {{{name}}}, which holds the names of images, so the model would read the names and "
            f"see no image. To send the images, write `images: [{name}]` under `batch`."
            for name, count in self._image_cells.items()
            if 2 * count >= self._rows_seen and not self._reading.is_image(name)
        ]

    def _check_settings(self, row: dict[str, Any]) -> None:
        for name in _DOUBLED.findall(self._batch.prompt or ""):
            if find(row, name.strip()) is not MISSING:
                raise InputError(
                    f"batch.prompt has {{{{{name}}}}}, and doubled braces are sent as text. "
                    f"For the column's value, write {{{name.strip()}}}"
                )
        for name in Template(self._batch.system or "").fields:
            if find(row, name) is not MISSING:
                raise InputError(
                    f"batch.system has {{{name}}}, but is sent as it is, the same for every row. "
                    "Move what uses the column to batch.prompt"
                )

    def _check_columns(self, place: str, row: dict[str, Any]) -> None:
        if missing := self._reading.missing(row):
            raise self._reading.no_column(place, missing[0], row)
        for name in self._reading.fields or ("prompt", "messages"):
            alike = [key for key in row if fold(key) == fold(name)]
            if len(alike) > 1 and name not in alike:
                problem = (
                    f"{{{name}}} could be {alike[0]!r} or {alike[1]!r}. Spell it as the one that is meant"
                )
                raise self._reading.error(place, problem)

    def _parse_messages(self, place: str, row: dict[str, Any]) -> None:
        """A table can hold a conversation only as JSON text."""
        column = self._template.only_field if self._template else "messages"
        if column is None or fold(column) not in CONVERSATION_COLUMNS:
            return
        for key, value in row.items():
            if not isinstance(value, str) or fold(key) != fold(column) or is_blank(value):
                continue
            if self._template and not value.lstrip().startswith("[{"):
                continue
            try:
                parsed = DECODER.decode(value)
            except (ValueError, RecursionError):
                parsed = None
            if is_conversation(parsed):
                row[key] = parsed
            elif fold(key) == "messages":
                raise self._reading.error(place, f"`{key}` must be JSON, such as {_EXAMPLE}")

    def _own_prompt(self, place: str, row: dict[str, Any]) -> Any:
        prompt, messages = find(row, "prompt"), find(row, "messages")
        has_prompt, has_messages = (
            value is not MISSING and not is_blank(value) for value in (prompt, messages)
        )
        if has_prompt and has_messages:
            problem = (
                'it has both `prompt` and `messages`. Choose in the job file, as in prompt: "{messages}"'
            )
            raise self._reading.error(place, problem)
        if has_prompt and not isinstance(prompt, str | int | float) and not is_conversation(prompt):
            raise self._reading.error(place, f"`prompt` must be text, or a list such as {_EXAMPLE}")
        if has_messages and not is_conversation(messages):
            raise self._reading.error(place, f"`messages` must be a list such as {_EXAMPLE}")
        return own_prompt(row)

    def _check_asked(self, place: str, asked: Any) -> None:
        if asked is MISSING or is_blank(asked):
            raise self._reading.error(place, "its prompt is empty. Fill it in, or delete the row")
        if is_conversation(asked):
            _check_messages(place, asked, self._reading)


class RepeatedIdError(InputError):
    """Two requests have the same `custom_id`."""


def route_of(url: object) -> str:
    """The route that a request's `url` means. Azure's files leave out the version."""
    return "/v1/" + str(url).strip().strip("/").removeprefix("v1/").replace("v2/rerank", "rerank")


class RequestCheck:
    """Checks the lines of OpenAI's Batch format.

    The ids seen so far are kept on disk, so memory stays flat.
    """

    def __init__(self, batch: BatchSpec, reading: Reading, seen: sqlite3.Connection) -> None:
        if batch.prompt or batch.images:
            key = "prompt" if batch.prompt else "images"
            problem = f"it is in OpenAI's Batch format, whose lines are whole requests. Remove batch.{key}"
            raise reading.error(None, problem)
        self._reading, self._seen = reading, seen
        seen.execute("CREATE TABLE seen (id BLOB PRIMARY KEY, place TEXT) WITHOUT ROWID")

    @staticmethod
    def fits(row: Mapping[str, Any]) -> bool:
        """Whether a row looks like a line of OpenAI's Batch format."""
        return isinstance(row.get("body"), dict) and ("custom_id" in row or {"method", "url"} <= row.keys())

    def __call__(self, place: str, row: dict[str, Any]) -> dict[str, Any]:
        error = self._reading.error
        custom_id, url, body = row.get("custom_id"), row.get("url"), row.get("body")
        if not isinstance(custom_id, str | int) or custom_id == "":
            raise error(place, "it has no custom_id. Give each request one of its own")
        key = str(custom_id).encode(errors="replace")
        try:
            self._seen.execute("INSERT INTO seen VALUES (?, ?)", (key, place))
        except sqlite3.IntegrityError:
            (first,) = self._seen.execute("SELECT place FROM seen WHERE id = ?", (key,)).fetchone()
            repeated = error(place, f"the custom_id {custom_id!r} is also at {first}. Each must differ")
            raise RepeatedIdError(*repeated.args) from None
        if str(row.get("method", "POST")).upper() != "POST":
            raise error(place, f"the method must be POST, not {row['method']!r}")
        route = route_of(url)
        if route not in ROUTES:
            raise error(place, f"the url must be one of {', '.join(ROUTES)}, not {url!r}")
        if not isinstance(body, dict) or not asked_in(route, body):
            raise error(place, f"a request to {route} needs a body with `{ROUTES[route][0]}`")
        if not isinstance(body.get("model"), str | None):
            raise error(place, "the body's `model` must be a name")
        if route == CHAT:
            _check_messages(place, body["messages"], self._reading)
        return {"custom_id": custom_id, "url": route, "body": body}


def _check_messages(place: str, messages: object, reading: Reading) -> None:
    if not isinstance(messages, list):
        raise reading.error(place, f"`messages` must be a list such as {_EXAMPLE}")
    for number, turn in enumerate(messages, 1):
        message = as_messages([turn])[0] if is_sharegpt(turn) else turn
        if message is not turn and message["role"] not in ("system", "user", "assistant", "tool"):
            problem = f"turn {number} is from {turn['from']!r}. Name the speaker system, human or gpt"
            raise reading.error(place, problem)
        if not (
            isinstance(message, dict)
            and isinstance(message.get("role"), str)
            and (isinstance(message.get("content"), str | list) or message.get("tool_calls"))
        ):
            raise reading.error(place, f"message {number} needs a `role` and a `content`, as in {_EXAMPLE}")


def _paths(row: Mapping[str, Any]) -> list[str]:
    inner = (f"{key}.{name}" for key, value in row.items() if isinstance(value, dict) for name in value)
    return [*row, *inner]
