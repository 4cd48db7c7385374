"""Checks each row of the input, and writes what the engine reads."""

import hashlib
import itertools
import json
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from typing import Any

from podlease.engines.batch.input import reading as limits
from podlease.engines.batch.input.checks import RequestCheck, RowCheck, check_schema
from podlease.engines.batch.input.files import InputFile, read_files
from podlease.engines.batch.input.image_columns import ImageColumns
from podlease.engines.batch.input.reading import ExactFile, Reading, Rows
from podlease.engines.batch.input.survey import Survey
from podlease.engines.batch.program.images import IMAGES_FILE
from podlease.engines.batch.program.questions import INPUT_FORMAT, settings_digest
from podlease.engines.batch.program.source import DESCRIPTION_FILE, ROWS_FILE, Kind
from podlease.engines.batch.program.template import Template
from podlease.engines.batch.spec import EXACT_FILE, BatchSpec
from podlease.engines.inputs import InputSource
from podlease.errors import InputError

_SURROGATE = re.compile("[\ud800-\udfff]")
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False)


def convert_batch_input(
    batch: BatchSpec,
    source: Path | Sequence[InputFile],
    folder: Path,
    survey: Survey | None = None,
    disk: InputSource | None = None,
) -> int:
    """Checks all of `source`, writes the program's files in `folder`, and returns the row count.

    On a fault it raises InputError, naming the row, and leaves no file. Each row is added to `survey`.
    Images that rows name by their paths are read from `disk`.
    """
    if batch.json_schema is not None:
        check_schema(batch.json_schema)
    files = [InputFile(source.name, lambda: nullcontext(source))] if isinstance(source, Path) else source
    name = Path(files[0].name.replace("\\", "/")).name if len(files) == 1 else "batch.input"
    fields = [*Template(batch.prompt).fields, *batch.images] if batch.prompt else []
    reading = Reading(name, fields, batch.images, embeds=batch.task == "embed")
    survey = survey or Survey(batch)
    if batch.prompt and not reading.fields:
        raise InputError(
            "batch.prompt names no column, so every row would be asked the same. Put a column's name in "
            'single braces, as in "Classify: {text}", or move the text to batch.system'
        )
    folder.mkdir(parents=True, exist_ok=True)
    lines, description, exact = folder / ROWS_FILE, folder / DESCRIPTION_FILE, folder / EXACT_FILE
    try:
        with ExitStack() as stack:
            reading.exact = ExactFile(stack.enter_context(exact.open("wb")), batch.limit or limits.MAX_ROWS)
            rows = stack.enter_context(closing(read_files(files, reading, folder)))
            first = next(rows, None)
            if first is None:
                raise reading.error(None, "it has no rows")
            kind: Kind = "records" if reading.format == "JSON" else "table"
            seen = stack.enter_context(closing(sqlite3.connect("")))  # An empty name opens a temporary file.
            check: RowCheck | RequestCheck
            if kind == "records" and RequestCheck.fits(first[1]):
                kind, check = "openai", RequestCheck(batch, reading, seen)
            else:
                check = RowCheck(batch, reading)
            asked: Iterator[tuple[str, dict[str, Any]]]
            asked = itertools.islice(itertools.chain([first], rows), batch.limit)
            if batch.images:
                stored = stack.enter_context((folder / IMAGES_FILE).open("wb"))
                images = ImageColumns(reading, disk, stored, seen)
                asked = ((place, images(place, row)) for place, row in asked)
            count, digest = _write(_checked(asked, check, survey, reading), lines, reading)
            if batch.images:
                images.finish(count)
            survey.remarks = list(reading.remarks)
            beyond_limit = sum(1 for _ in rows)
        if isinstance(check, RowCheck):
            check.finish(count)
            survey.remarks += check.remarks()
    except BaseException:
        for path in (lines, description, exact, folder / IMAGES_FILE):
            path.unlink(missing_ok=True)
        raise
    if reading.format != "Parquet":
        exact.unlink()
    described = {
        "format": INPUT_FORMAT,
        "kind": kind,
        "columns": reading.columns,
        "rows": count,
        "sha256": digest,
        # This makes a changed prompt a changed input, so a resume is refused before anything is rented.
        "settings": settings_digest(batch.model_dump(mode="json", by_alias=True)),
        "notes": reading.notes,
    }
    if batch.task == "embed" and kind != "openai":
        described["embeds"] = True
    if batch.images:
        described["has_images"] = True
    if beyond_limit:
        described["file_rows"] = count + beyond_limit
    description.write_text(json.dumps(described, indent=2) + "\n", encoding="utf-8")
    return count


def _checked(
    rows: Iterator[tuple[str, dict[str, Any]]],
    check: RowCheck | RequestCheck,
    survey: Survey,
    reading: Reading,
) -> Rows:
    for place, row in rows:
        checked = check(place, row)
        # The row is surveyed once it is written, and so known to be within the limits of size and depth.
        yield place, checked
        survey.add(place, checked, reading, is_request=isinstance(check, RequestCheck))


def _write(rows: Iterator[tuple[str, dict[str, Any]]], path: Path, reading: Reading) -> tuple[int, str]:
    digest = hashlib.sha256()
    count = size = mended = 0
    with path.open("wb") as file:
        for count, (place, row) in enumerate(rows, 1):
            text = encode_row(place, row, reading)
            try:
                line = text.encode()
            except UnicodeEncodeError:
                # A program that cut a text short has left half an emoji. A tokenizer would refuse it.
                line = _SURROGATE.sub("\ufffd", text).encode()
                mended += 1
            size += len(line)
            if count > limits.MAX_ROWS or size > limits.MAX_BYTES:
                raise reading.too_big()
            digest.update(line)
            file.write(line)
    if mended:
        reading.note(f"replaced half a character with U+FFFD in {mended:,} of the rows.")
    return count, digest.hexdigest()


def encode_row(place: str, row: dict[str, Any], reading: Reading) -> str:
    """The row as a line of the engine's input. Raises `InputError` if it is over a limit."""
    try:
        text = _ENCODER.encode(row) + "\n"
        deep = text.count("{") + text.count("[") > limits.MAX_DEPTH and _too_deep(row)
    except RecursionError:
        deep = True
    except ValueError:
        raise reading.error(place, "a number is too large. Put it in quotes") from None
    if deep:
        raise reading.error(place, f"it nests deeper than the limit of {limits.MAX_DEPTH} levels")
    if len(text) > limits.MAX_ROW_CHARACTERS:
        raise reading.too_long(place)
    return text


def _too_deep(row: dict[str, Any]) -> bool:
    level: list[Any] = [row]
    for _ in range(limits.MAX_DEPTH):
        inner = (item for part in level for item in (part.values() if isinstance(part, dict) else part))
        level = [item for item in inner if isinstance(item, dict | list)]
    return bool(level)
