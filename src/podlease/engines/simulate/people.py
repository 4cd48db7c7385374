"""Reads `simulate.personas`, a table of the user's own people, with the readers of a batch's input."""

import io
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from podlease.engines.batch.input.files import InputFile, read_files
from podlease.engines.batch.input.reading import ExactFile, Reading
from podlease.engines.batch.program.template import fold
from podlease.engines.simulate.program.prompting import MAX_PROMPT_BYTES
from podlease.engines.simulate.program.records import STANCES, Persona
from podlease.engines.simulate.program.text import one_line, size
from podlease.errors import InputError
from podlease.parsing.fields import nearest
from podlease.parsing.units import quoted
from podlease.shared.formatting import some_of

MAX_PEOPLE = 1000
_COLUMNS = ("name", "age", "role", "concern", "stance", "follows")
_OTHER_WORDS = {"for": "support", "agree": "support", "against": "oppose", "disagree": "oppose"}
_OTHER_WORDS |= {"strongly agree": "strongly support", "strongly disagree": "strongly oppose"}
_STANCE_OF = {name: name for name in STANCES} | {str(score): name for name, score in STANCES.items()}
_STANCE_OF |= _OTHER_WORDS | {"neutral": "undecided"}
_MAX_PERSON_BYTES, _MAX_NAME_BYTES = 16_000, 200
# A prompt holds this much of a person's description.
_SHOWN_BYTES = MAX_PROMPT_BYTES // 4


class _PeopleReading(Reading):
    """Takes as the header any row that has one of the known columns."""

    def missing(self, columns: Iterable[str]) -> list[str]:
        return [] if {fold(column) for column in columns} & set(_COLUMNS) else ["name"]

    def no_column(self, place: str | None, name: str, columns: Iterable[str]) -> InputError:
        found = some_of([repr(column[:60]) for column in columns if column], 20) or "none"
        problem = (
            f"it has none of the columns {', '.join(_COLUMNS)}. Its columns: {found}. Add `name`, at least"
        )
        return self.error(place, problem)


def read_people(
    files: Sequence[InputFile], wanted: int | None, scratch: Path
) -> tuple[list[Persona], list[str]]:
    """The people of a table, or its first `wanted`, and notes for the user. A run's personas.json is such a table."""
    reading = _PeopleReading(
        Path(files[0].name).name if len(files) == 1 else "simulate.personas", [*_COLUMNS]
    )
    reading.exact = ExactFile(io.BytesIO(), 0)  # No row comes back as Parquet.
    with closing(read_files(files, reading, scratch)) as found:
        rows = list(islice(found, MAX_PEOPLE + 1))
    if not rows:
        raise reading.error(None, "it has no people. Give a row for each")
    if len(rows) > MAX_PEOPLE:
        raise reading.error(None, f"it has more than {MAX_PEOPLE:,} people, which is the limit")
    if wanted is not None and wanted > len(rows):
        raise reading.error(None, f"it has {len(rows):,} people, but `agents` is {wanted:,}. Remove `agents`")
    cells = [{fold(name): value for name, value in row.items()} for _, row in rows]
    labels = [_text(each.get("id")) for each in cells]
    keeps_ids = len(set(labels)) == len(rows) and all(
        re.fullmatch("[1-9][0-9]{0,8}", each) for each in labels
    )
    people = []
    for number, ((place, row), label) in enumerate(zip(rows, labels, strict=True), 1):
        if reading.missing(row):
            raise reading.no_column(place, "name", row)
        try:
            people.append(_person(int(label) if keeps_ids else number, row, keeps_ids))
        except ValueError as error:
            raise reading.error(place, str(error)) from None
    directory, chosen = _Directory(people, labels), people[:wanted]
    present = {person.id for person in chosen}
    for at, person in enumerate(chosen):
        try:
            followed = directory.find_all(cells[at].get("follows"))
        except ValueError as error:
            raise reading.error(rows[at][0], str(error)) from None
        chosen[at] = replace(
            person, follows=[each for each in followed if each in present and each != person.id]
        )
    return chosen, [*reading.notes, *reading.remarks, *_notes(reading.name, chosen, len(people))]


def _person(number: int, row: Mapping[str, Any], keeps_id: bool) -> Persona:
    own, traits = {}, dict[str, Any]()
    for column, value in row.items():
        if fold(column) in (*_COLUMNS, "angle") or (fold(column) == "id" and keeps_id):
            own[fold(column)] = _text(value)
        elif fold(column) == "traits" and isinstance(value, dict):
            traits |= value
        else:
            traits[column] = value
    age = own.get("age", "")
    person = Persona(
        number,
        own.get("name") or f"Person {number}",
        int(age) if re.fullmatch("[0-9]{1,3}", age) else age or None,
        own.get("role", ""),
        own.get("concern", ""),
        own.get("angle", ""),
        _stance(own.get("stance", "")),
        traits={one_line(name): text for name, value in traits.items() if (text := _text(value))},
    )
    if size(person.name) > _MAX_NAME_BYTES:
        raise ValueError(
            f"the name is longer than {_MAX_NAME_BYTES} bytes. Put a description under `concern`"
        )
    if size(person.description) > _MAX_PERSON_BYTES:
        raise ValueError(
            f"this person takes more than {_MAX_PERSON_BYTES:,} bytes, the limit. Drop some columns"
        )
    return person


def _text(value: object) -> str:
    """A cell as one line of text. A table that has gaps in a column of whole numbers writes 34 as 34.0."""
    if value is None or value in ("NA", "NaN"):  # R writes an empty cell in these ways.
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return re.sub(r"^([-+]?[0-9]+)\.0$", r"\1", one_line(text))


def _stance(written: str) -> str | None:
    word = re.sub(r"(?<=[a-z])-", " ", fold(written)).replace("−", "-").removeprefix("+")
    if word and word not in _STANCE_OF:
        raise ValueError(
            f"{quoted(written)} is no stance. Write {', '.join(STANCES)}, a number from -2 to 2, or nothing. "
            "A view in the person's own words goes under `concern`"
        )
    return _STANCE_OF.get(word)


class _Directory:
    """Finds the people that a `follows` cell means: by name, or by `id`, or without that column by row."""

    def __init__(self, people: Sequence[Persona], labels: Sequence[str]) -> None:
        self._names = [person.name for person in people]
        self._found: defaultdict[str, set[int]] = defaultdict(set)
        for person, label in zip(people, labels, strict=True):
            self._found[fold(person.name)].add(person.id)
            self._found[fold(label or str(person.id))].add(person.id)

    def find_all(self, cell: object) -> list[int]:
        if isinstance(cell, list):
            entries = [_text(each) for each in cell]
        elif fold(text := _text(cell)) in self._found:  # A name may have a comma in it.
            entries = [text]
        else:
            entries = re.split("[;|]" if re.search("[;|]", text) else ",", text)
        return list(dict.fromkeys(self._find(entry.strip()) for entry in entries if entry.strip()))

    def _find(self, entry: str) -> int:
        found = self._found.get(fold(entry), set())
        if len(found) > 1:
            raise ValueError(
                f"`follows` has {quoted(entry)}, which fits {len(found)} people. Use an `id` column"
            )
        if not found:
            close = nearest(entry, self._names)
            advice = f"Did you mean {quoted(close)}?" if close else "Give names or ids, with `;` between them"
            raise ValueError(f"`follows` has {quoted(entry)}, who is not in the table. {advice}")
        return next(iter(found))


def _may_be_no_person(person: Persona) -> bool:
    has_no_age = isinstance(person.age, str) and not any(each.isalnum() for each in person.age)
    is_blank = not (person.role or person.concern) and has_no_age
    return is_blank or fold(person.name) in ("total", "totals", "sum", "average", "mean")


def _notes(name: str, chosen: Sequence[Persona], total: int) -> Iterable[str]:
    if len(chosen) < total:
        yield f"{name}: `agents` takes the first {len(chosen):,} of its {total:,} people."
    if odd := [person.name for person in chosen if _may_be_no_person(person)]:
        yield f"{name}: every row takes part, even {some_of(odd)}. Delete a row of totals or units."
    if traits := list(dict.fromkeys(trait for person in chosen for trait in person.traits)):
        yield f"{name}: the model is told these columns as traits: {some_of(traits, 20)}."
    if count := sum(size(person.description) > _SHOWN_BYTES for person in chosen):
        yield f"{name}: prompts hold only the first {_SHOWN_BYTES:,} bytes of a person, which cuts {count:,} short."
