"""Finds the files of an input, picks each one's reader by what it holds, and reads them as one table."""

import gzip
import posixpath
import re
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath

from podlease.engines.batch.input import reading as limits
from podlease.engines.batch.input.delimited import read_delimited
from podlease.engines.batch.input.json_rows import read_json_array, read_json_lines
from podlease.engines.batch.input.odd_rows import noting_odd_rows
from podlease.engines.batch.input.reading import Reading, Rows
from podlease.engines.inputs import InputSource
from podlease.errors import InputError
from podlease.parsing.encoding import encoding_doubt, open_text
from podlease.shared.formatting import some_of

KEYS = ("batch", "input")
_ENDINGS = (".csv", ".tsv", ".xlsx", ".parquet", ".json", ".jsonl", ".ndjson")
_GZIP = b"\x1f\x8b"
_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "it is an old .xls workbook, or has a password. Save it as plain .xlsx or CSV",
    _GZIP: "it is compressed with gzip twice. Unpack it first",
    b"\x28\xb5\x2f\xfd": "it is compressed with zstd. Unpack it first",
    b"%PDF-": "it is a PDF. Give CSV, TSV, xlsx, Parquet, JSON or JSON Lines",
    b"version https://git-lfs": "it is a Git LFS pointer, not the data. Run: git lfs pull",
}
_JSON_START = re.compile(r'\{\s*"|\[\s*[{"]')
_MOST_NOTES = 20


@dataclass(frozen=True)
class InputFile:
    """One file of an input, by its path in the job. It is on this disk only while it is open."""

    name: str
    open: Callable[[], AbstractContextManager[Path]]

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.name.replace("\\", "/"))


def find_files(
    written: str | Sequence[str], source: InputSource, keys: tuple[str, str] = KEYS
) -> list[InputFile]:
    """The files that the job means under `keys`, in the order in which they are read. Each is read once."""
    names: list[str] = []
    for entry in [written] if isinstance(written, str) else written:
        listed = source.expand(keys, entry)
        if listed is None:
            names.append(entry)
            continue
        found = [name for name in listed if _is_data(name, entry)]
        if not found:
            raise InputError(
                f"{'.'.join(keys)}: {entry} has no file of rows. Give files that end in {', '.join(_ENDINGS)}, "
                "with or without .gz."
            )
        names += sorted(found, key=_natural_order)
    return [InputFile(name, partial(source.file, keys, name)) for name in dict.fromkeys(names)]


def _is_data(name: str, entry: str) -> bool:
    """Leaves out what exports put beside their data, such as `_SUCCESS`, a README or Excel's lock file."""
    unnamed = set(PurePosixPath(name).parts) - set(PurePosixPath(entry).parts)
    if any(part.startswith((".", "_", "~$")) for part in unnamed):
        return False
    ending = PurePosixPath(entry).suffix
    return name.lower().removesuffix(".gz").endswith(_ENDINGS) or (ending != "" and name.endswith(ending))


def _natural_order(name: str) -> tuple[list[str], str]:
    """Puts part-2 before part-10."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)], name


def read_files(files: Sequence[InputFile], whole: Reading, scratch: Path) -> Rows:
    """The rows of all the files. `whole` gets their format, their columns and their notes."""
    if len(files) == 1:
        whole.folder = files[0].folder
        yield from _read_file(files[0], whole, scratch)
        return
    names = [file.name for file in files]
    whole.remarks.append(f"{whole.name} is {len(files):,} files, read in this order: {some_of(names)}.")
    for file in files:
        part = replace(whole, name=file.name, columns=[], notes=[], format=None, may_be_empty=True)
        whole.folder, known = file.folder, 0
        with closing(_read_file(file, part, scratch)) as rows:
            for place, row in rows:
                whole.format = whole.format or part.format
                if part.format != whole.format:
                    problem = f"it is {part.format}, and the files before it are {whole.format}"
                    raise part.error(None, f"{problem}. Give files of one format")
                if len(part.columns) > known:
                    known = len(part.columns)
                    whole.columns = list(dict.fromkeys([*whole.columns, *part.columns]))
                yield f"{file.name}, {place}", row
        whole.notes += part.notes[: max(0, _MOST_NOTES - len(whole.notes))]


def _read_file(file: InputFile, reading: Reading, scratch: Path) -> Rows:
    with ExitStack() as stack:
        reading.path = stack.enter_context(file.open())
        if _start(reading).startswith(_GZIP):
            reading.path = stack.enter_context(_unpacked(reading, scratch))
        if start := _start(reading):
            rows = stack.enter_context(closing(_open(reading, start, stack)))
            yield from noting_odd_rows(rows, reading)
        elif not reading.may_be_empty:
            raise reading.error(None, "it is empty")


def _start(reading: Reading) -> bytes:
    path = reading.path
    if not path.is_file():
        raise InputError(f"batch.input {'is a folder' if path.is_dir() else 'does not exist'}: {path}")
    if path.stat().st_size > limits.MAX_BYTES:
        raise reading.too_big()
    try:
        with path.open("rb") as file:
            return file.read(32)
    except OSError as error:
        raise reading.error(None, f"it cannot be read ({error.strerror})") from None


@contextmanager
def _unpacked(reading: Reading, scratch: Path) -> Iterator[Path]:
    """A gzipped file's content as a file, since the readers go back and forth in it."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        path = Path(folder, re.sub(r"(?i)(?<=.)\.gz$", "", reading.path.name))
        try:
            with gzip.open(reading.path) as packed, path.open("wb") as copy:
                while piece := packed.read(2**20):
                    copy.write(piece)
                    if copy.tell() > limits.MAX_BYTES:
                        raise reading.too_big()
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise reading.error(None, f"it is not a whole gzip file ({error}). Copy it again") from None
        try:
            yield path
        except InputError as error:
            raise InputError(str(error).replace(str(path), reading.name)) from None


def _open(reading: Reading, start: bytes, stack: ExitStack) -> Rows:
    for mark, problem in _UNREADABLE.items():
        if start.startswith(mark):
            raise reading.error(None, problem)
    suffix = reading.path.suffix.lower()
    reading.format = "CSV or Excel"
    # These two libraries take a while to import, and most jobs need neither.
    if start.startswith(b"PK\x03\x04"):
        from podlease.engines.batch.input.workbook import read_workbook

        return read_workbook(reading)
    if start.startswith(b"PAR1\x15") or suffix == ".parquet":
        from podlease.engines.batch.input.parquet import read_parquet

        reading.format = "Parquet"
        return read_parquet(reading)
    text_file = stack.enter_context(open_text(reading.path))
    if doubt := encoding_doubt(text_file):
        reading.note(doubt)
    text = text_file.read(4096).lstrip()
    text_file.seek(0)
    if text.startswith("```"):
        raise reading.error(None, "it starts with a Markdown code fence (```). Delete that line and its pair")
    if suffix in (".json", ".jsonl", ".ndjson") or (
        suffix not in (".csv", ".tsv") and _JSON_START.match(text)
    ):
        reading.format = "JSON"
        return (read_json_array if text.startswith("[") else read_json_lines)(reading, text_file)
    return read_delimited(reading, text_file)
