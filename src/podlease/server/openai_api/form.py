"""Receives the multipart form of `POST /v1/files`, with its file going straight to the disk.

Starlette's own reader would spool the file to /tmp, which is often in memory.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from podlease.errors import InputError
from podlease.storage.folder import disk_errors

_WRITE_BYTES = 2**20
_MAX_FIELDS, _MAX_FIELD_BYTES = 16, 4096
_EXPECTED = "Send multipart/form-data with one `file`, and `purpose` set to batch."


@dataclass(frozen=True)
class Form:
    """A form's text fields, and the name that the sender gave its file."""

    fields: dict[str, str]
    filename: str


class _Parts:
    """Takes a form's parts as the parser finds them, and writes the part named `file` to `file`."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._header, self._name = file, bytearray(), ""
        self.fields: dict[str, bytearray] = {}
        self.filename: str | None = None
        self.is_whole = False

    def begin_part(self) -> None:
        self._name = ""

    def add_to_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def end_header(self) -> None:
        """Read a header, of which the parser gave the name and the value with nothing between them."""
        text, self._header = self._header.decode("latin-1"), bytearray()
        if not text.lower().startswith("content-disposition"):
            return
        options = parse_options_header(text)[1]
        self._name = options.get(b"name", b"").decode(errors="replace")
        if self._name == "file" and self.filename is not None:
            raise InputError(f"The form has a file too many. {_EXPECTED}")
        if self._name == "file":
            self.filename = options.get(b"filename", b"").decode(errors="replace")

    def add_to_part(self, data: bytes, start: int, end: int) -> None:
        if self._name == "file":
            self._file.write(data[start:end])
            return
        value = self.fields.setdefault(self._name, bytearray())
        value += data[start:end]
        if len(self.fields) > _MAX_FIELDS or len(value) > _MAX_FIELD_BYTES:
            raise InputError(
                f"The form has too many fields beside `file`, or one that is too long. {_EXPECTED}"
            )

    def end(self) -> None:
        self.is_whole = True


async def receive_form(request: Request, path: Path) -> Form:
    """Read the request's form, and write its file to `path`. Raises `InputError` unless the form is whole."""
    kind, options = parse_options_header(request.headers.get("Content-Type"))
    if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
        raise InputError(f"The body is not a form. {_EXPECTED}")
    with disk_errors(), path.open("wb") as file:
        parts, waiting = _Parts(file), bytearray()
        try:
            parser = MultipartParser(
                options[b"boundary"],
                {
                    "on_part_begin": parts.begin_part,
                    "on_header_field": parts.add_to_header,
                    "on_header_value": parts.add_to_header,
                    "on_header_end": parts.end_header,
                    "on_part_data": parts.add_to_part,
                    "on_end": parts.end,
                },
            )
            async for piece in request.stream():
                waiting += piece
                if len(waiting) >= _WRITE_BYTES:
                    await run_in_threadpool(parser.write, bytes(waiting))
                    waiting.clear()
            await run_in_threadpool(parser.write, bytes(waiting))
        except FormParserError as error:
            raise InputError(f"The form can't be read ({str(error)[:200]}). {_EXPECTED}") from None
    if not parts.is_whole:
        raise InputError("The form is cut off, so its file was not kept. Send it again.")
    if parts.filename is None:
        raise InputError(f"The form has no `file`. {_EXPECTED}")
    return Form(
        {name: value.decode(errors="replace") for name, value in parts.fields.items()}, parts.filename
    )
