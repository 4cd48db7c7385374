"""The `simulate` section of a job file."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from podlease.parsing import fields, units
from podlease.parsing.fields import Read, bounded
from podlease.parsing.section import Conflicts, Section, one_of
from podlease.parsing.units import quoted

MAX_DOCUMENT_BYTES = 4 * 2**20
MAX_EVENTS, MAX_QUESTIONS, MAX_REPLICATES = 100, 20, 100
# An event or a question may be this long, since every agent reads it.
_MAX_SHORT_TEXT_BYTES = 4000
_EVENT_FORM = '{round: 3, text: "Fares are frozen."}'


class EventSpec(BaseModel):
    """News that every agent reads, from that round on."""

    model_config = ConfigDict(frozen=True)

    round: int
    text: str


def _events(value: object) -> list[dict[str, Any]]:
    events = []
    for entry in _at_most(MAX_EVENTS, [value] if isinstance(value, Mapping) else fields.items(value)):
        event = entry.model_dump() if isinstance(entry, EventSpec) else entry
        if not isinstance(event, Mapping) or set(event) != {"round", "text"}:
            raise ValueError(
                f"an event has `round` and `text` and no more, as in {_EVENT_FORM}, found {quoted(event)}. "
                "Quote a text that has a comma"
            )
        if not 1 <= (number := units.whole(event["round"])) <= 10_000:
            raise ValueError(f"an event's round must be from 1 to 10,000, found {number}")
        events.append({"round": number, "text": _short_text(event["text"])})
    return events


def _questions(value: object) -> list[str]:
    return list(dict.fromkeys(map(_short_text, _at_most(MAX_QUESTIONS, fields.items(value)))))


def _short_text(value: object) -> str:
    return fields.text(value, _MAX_SHORT_TEXT_BYTES).strip()


def _at_most(limit: int, entries: list[Any]) -> list[Any]:
    if len(entries) > limit:
        raise ValueError(f"has {len(entries):,} entries, and the limit is {limit}")
    return entries


def _document_text(value: object) -> str:
    return fields.text(value, MAX_DOCUMENT_BYTES)


_Text = Annotated[str, Read(_document_text, type=fields.SCALAR, minLength=1, maxLength=MAX_DOCUMENT_BYTES)]

_SHORT_TEXT = {"type": fields.SCALAR, "minLength": 1, "maxLength": _MAX_SHORT_TEXT_BYTES}
_EVENT = {
    "type": "object",
    "properties": {
        "round": {"type": ["integer", "string"], "minimum": 1, "maximum": 10_000},
        "text": _SHORT_TEXT,
    },
    "required": ["round", "text"],
    "additionalProperties": False,
}
_Events = Annotated[
    list[EventSpec], Read(_events, anyOf=[_EVENT, {"type": "array", "items": _EVENT, "maxItems": MAX_EVENTS}])
]
_Questions = Annotated[
    list[str],
    Read(_questions, anyOf=[_SHORT_TEXT, {"type": "array", "items": _SHORT_TEXT, "maxItems": MAX_QUESTIONS}]),
]


class SimulateSpec(Section):
    """A debate on a document, given as a path or as the text itself, among invented people or one's own."""

    model_config = ConfigDict(json_schema_extra=one_of("document", "document_text"))
    prose_keys = ("goal", "document_text")
    key_synonyms: ClassVar[Mapping[str, str]] = {
        "max_rounds": "rounds",
        "target_agents": "agents",
        "seed": "random_seed",
        "people": "personas",
        "news": "events",
        "questions": "interview",
    }

    document: fields.Line | None = None
    document_text: _Text | None = Field(None, repr=False)
    goal: fields.Text
    rounds: fields.Rounds | None = None
    agents: fields.Agents | None = None
    random_seed: Annotated[int, bounded(units.whole, 0, 2**53)] | None = None
    personas: fields.Line | None = None
    events: _Events = Field(default=[])
    interview: _Questions = Field(default=[])
    replicates: Annotated[int, bounded(units.whole, 1, MAX_REPLICATES)] | None = None
    temperature: Annotated[float, bounded(units.number, 0, 2)] | None = None

    def late_event(self, rounds: int) -> str | None:
        """What is wrong if an event comes after the last of so many rounds."""
        if (last := max((event.round for event in self.events), default=0)) <= rounds:
            return None
        return f"nobody would read the event of round {last}, as the run has {rounds}. Raise `rounds`"

    def _conflicts(self) -> Conflicts:
        if self.document is None and self.document_text is None:
            yield (), "needs `document` (a text or Markdown file) or `document_text` (the text itself)"
        elif self.document is not None and self.document_text is not None:
            yield ("document_text",), "give `document` or `document_text`, not both"
        if self.rounds is not None and (problem := self.late_event(self.rounds)):
            yield ("events",), problem
