"""A job's log as a person reads it: in pages, searched for a text, and searched for its error."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice

from podlease.jobs.log_text import strip_escapes
from podlease.jobs.views import Event, Job
from podlease.service.reports import Reports
from podlease.shared.reasons import Reason

_PAGE_ROWS, _PAGE_CHARS = 300, 32_000
_MATCHES_A_PAGE = 100
_LEAD_LINES = 12
_ERROR_LINES = 40
MOST_COUNTED_LINES = 10_000
# A log can have gigabytes, so these bound the characters that one request reads.
_PAGE_READS, _SEARCH_READS = 2_500_000, 64_000_000
# To read an event takes as long as to read this many characters.
_EVENT_OVERHEAD = 500

# Nested progress bars move the cursor up and down again, which leaves it on the line that it was on.
_UP_AND_DOWN = re.compile(r"(?:\x1b\[A){1,9}\n{1,9}")
# For a job that failed with one of these reasons, this source of its log may tell why.
_ERROR_SOURCES: dict[str | None, str] = {Reason.ENGINE_FAILED: "engine", Reason.SETUP_FAILED: "setup"}
_TRACEBACK = re.compile(r"Traceback \(most recent call last\):")
_ERROR = re.compile(
    r"(?:Error|Exception|\b(?:error|fatal|panic)):|\b(?:ERROR|FATAL|CRITICAL|Killed)\b"
    r"|Segmentation fault|command not found|panicked at|[Oo]ut of memory"
)


@dataclass(frozen=True)
class Row:
    """Lines of one event. `first_line` is the place of the first of them in the event, from 1."""

    event: Event
    lines: list[str]
    first_line: int = 1

    @property
    def source(self) -> str:
        return str(self.event.data.get("source", "podlease"))


@dataclass(frozen=True)
class LogPage:
    """Rows of a log, oldest first, and the way to the pages on either side of them."""

    rows: list[Row]
    # The page before this one ends before that event, and the page after it starts at that one.
    earlier: int | None
    later: int | None = None
    # This counts the lines after the page, up to `MOST_COUNTED_LINES`. Only `page_from` sets it.
    later_lines: int = 0
    # A search that stopped at its limit, with room left on its page, has looked back to this time.
    searched_to: float | None = None


def as_on_a_terminal(text: str) -> str:
    """The text without colour codes, and with only the last state of a line that redraws itself."""
    lines = strip_escapes(text).removesuffix("\n").split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


class JobLog:
    """Reads the log of one job."""

    def __init__(self, reports: Reports, job_id: int) -> None:
        self._reports, self._job_id = reports, job_id

    def page_before(self, number: int | None) -> LogPage:
        """The page that ends before that event, or else the log's tail."""
        events, following = _fill_page(self._before(number))
        return LogPage(_shown(events), events[-1].number if following else None, number)

    def page_from(self, number: int, *, with_lead: bool = False) -> LogPage:
        """The page that starts at that event or, `with_lead`, a few lines before it."""
        lead: list[Event] = []
        before = self._before(number)
        for event in islice(before, _PAGE_ROWS if with_lead else 0):
            lead.append(event)
            if sum(map(_line_count, lead)) >= _LEAD_LINES:
                break
        # The first event may fill a page alone. A reader who has that one must still get the next.
        after = self._from(number)
        first = list(islice(after, 1))
        events, following = _fill_page(after)
        events = [*reversed(events), *first, *lead]
        return LogPage(
            _shown(events),
            earlier=(lead[-1].number if lead else number) if next(before, None) else None,
            later=following.number if following else None,
            later_lines=_count_lines(chain([following], after)) if following else 0,
        )

    def search(self, text: str, before: int | None) -> LogPage:
        """The last lines before that event that hold the text, in any letter case."""
        pattern, found, events = re.compile(re.escape(text), re.IGNORECASE), list[Row](), self._before(before)
        for row in _rows(_within(_SEARCH_READS, events)):
            found += reversed(list(_matches(row, pattern)))
            if len(found) >= _MATCHES_A_PAGE:
                break
        if next(events, None) is None:
            return LogPage(found[::-1], None)
        searched_to = row.event.at if len(found) < _MATCHES_A_PAGE else None
        return LogPage(found[::-1], row.event.number, searched_to=searched_to)

    def last_error(self, source: str) -> Row | None:
        """The source's last Python traceback or, if it has none, its last line that reads as an error."""
        fallback = None
        for row in _rows(_within(_SEARCH_READS, self._before(None))):
            if row.source != source:
                continue
            if headers := list(_matches(row, _TRACEBACK)):
                return self._traceback(headers[-1])
            if fallback is None and (errors := list(_matches(row, _ERROR))):
                fallback = errors[-1]
        return fallback

    def _traceback(self, header: Row) -> Row:
        """The traceback that begins with that line, up to the line that names the exception."""
        events, _ = _fill_page(self._from(header.event.number + 1))
        rows = [row for row in _shown([*reversed(events), header.event]) if row.source == header.source]
        lines = [line for row in rows for line in row.lines][header.first_line :]
        # A launcher may start each line with a mark, such as `[rank0]: `.
        indent = header.lines[0].index("Traceback")
        end = next((place for place, line in enumerate(lines, 1) if line[indent : indent + 1] != " "), None)
        body = lines[:end]
        if len(body) > _ERROR_LINES:
            body = ["  ...", *body[-_ERROR_LINES:]]
        return replace(header, lines=[*header.lines, *body])

    def _before(self, number: int | None) -> Iterator[Event]:
        return self._reports.log_events(self._job_id, number, backwards=True)

    def _from(self, number: int) -> Iterator[Event]:
        return self._reports.log_events(self._job_id, number - 1, backwards=False)


def unshown_error(reports: Reports, job: Job) -> Row | None:
    """The error in a failed job's log, unless the job's own message shows all of it."""
    if job.reason not in _ERROR_SOURCES or job.members:
        return None
    error = JobLog(reports, job.id).last_error(_ERROR_SOURCES[job.reason])
    return None if error is None or all(line in (job.message or "") for line in error.lines) else error


def _fill_page(events: Iterator[Event]) -> tuple[list[Event], Event | None]:
    """Take the events of one page, and give them with the next one. What is drawn over takes no room."""
    taken, rows, chars = [], 0, 0
    for event in _within(_PAGE_READS, events):
        taken.append(event)
        if lasting := _without_redrawn_line(_text(event)):
            rows, chars = rows + 1, chars + len(as_on_a_terminal(lasting))
        if rows >= _PAGE_ROWS or chars >= _PAGE_CHARS:
            break
    return taken, next(events, None)


def _within(chars: int, events: Iterator[Event]) -> Iterator[Event]:
    """The events, until that many characters have been read."""
    for event in events:
        yield event
        if (chars := chars - len(event.data["text"]) - _EVENT_OVERHEAD) <= 0:
            return


def _rows(newest_first: Iterable[Event]) -> Iterator[Row]:
    """A row for each event, without a last line that the same program's next event draws over."""
    draws_over: dict[tuple[object, object], bool] = {}
    for event in newest_first:
        program, text = (event.data.get("source"), event.data.get("member")), _text(event)
        lasting = _without_redrawn_line(text) if draws_over.get(program) else text
        draws_over[program] = not text.startswith(("\n", "\r\n"))
        yield Row(event, as_on_a_terminal(lasting).split("\n") if lasting else [])


def _shown(newest_first: Iterable[Event]) -> list[Row]:
    return [row for row in _rows(newest_first) if row.lines][::-1]


def _matches(row: Row, pattern: re.Pattern[str]) -> Iterator[Row]:
    if pattern.search("\n".join(row.lines)):  # Most rows have no match, and one search finds that out.
        for place, line in enumerate(row.lines, 1):
            if pattern.search(line):
                yield Row(row.event, [line], place)


def _text(event: Event) -> str:
    return _UP_AND_DOWN.sub("\r", event.data["text"])


def _without_redrawn_line(text: str) -> str:
    last_line = text.rpartition("\n")[2]
    return text.removesuffix(last_line) if "\r" in last_line else text


def _line_count(event: Event) -> int:
    lasting = _without_redrawn_line(_text(event))
    return lasting.removesuffix("\n").count("\n") + 1 if lasting else 0


def _count_lines(events: Iterator[Event]) -> int:
    count = 0
    for event in _within(_SEARCH_READS // 10, events):
        if (count := count + _line_count(event)) >= MOST_COUNTED_LINES:
            return MOST_COUNTED_LINES
    return count
