"""The log on a job's page: what it shows of a terminal's tricks, its search, and the error that it finds."""

import html
import re

import pytest
from sqlalchemy import event
from support.stored_jobs import MIDNIGHT, add_events, add_job, add_pod, log

from podlease.service import job_log as log_module
from podlease.service.access import ADMINISTRATOR
from podlease.service.job_log import JobLog
from podlease.service.reports import Reports

TRACEBACK = [
    "Traceback (most recent call last):",
    '  File "train.py", line 3, in <module>',
    "    load()",
    "KeyError: 'learning_rate'",
]
CHATTER = [f"cleaning up {n}, 0 errors\n" for n in range(2000)]


@pytest.fixture
def logged(db):
    """Stores a job with these texts or events as its log, and gives the log's reader."""

    def store(*texts, **columns):
        job = add_job(db, **columns)
        events = [log(MIDNIGHT, text) if isinstance(text, str) else text for text in texts]
        add_events(db, job, add_pod(db, job, MIDNIGHT, MIDNIGHT + 1), *events)
        return JobLog(Reports(db, ADMINISTRATOR), job)

    return store


def lines(page):
    return [line for row in page.rows for line in row.lines]


@pytest.mark.parametrize("redraw", ["{}%\r", "\r{}%", "{}%\x1b[A\n\r"])
def test_a_progress_bar_that_is_redrawn_takes_one_line(logged, redraw):
    bar = [redraw.format(n) for n in range(1000)]
    shown = lines(
        logged("before\n", *bar[:500], log(MIDNIGHT, "up\n", "model"), *bar[500:]).page_before(None)
    )
    assert shown == ["before", "up", "999%"]


def test_a_line_whose_ending_is_split_between_events_is_kept(logged):
    assert [line for line in lines(logged("one\r", "\ntwo\r\n").page_before(None)) if line] == ["one", "two"]


def test_reading_forwards_reaches_every_line_once_and_counts_the_rest(logged):
    reader = logged("x" * 40_000 + "\n", *CHATTER)
    page = reader.page_from(1)
    assert (page.earlier, len(lines(page)) + page.later_lines) == (None, 2001)
    read = lines(page)
    while page.later:
        read += lines(page := reader.page_from(page.later))
    assert read[1:] == [text.strip() for text in CHATTER]


@pytest.mark.parametrize("mark", ["", "[rank0]: "])
@pytest.mark.parametrize("joined", [False, True])
def test_a_traceback_is_found_behind_thousands_of_lines(logged, mark, joined):
    wanted = [mark + line for line in TRACEBACK]
    texts = ["starting\n", *(f"{line}\n" for line in wanted), "ERROR: giving up\n", *CHATTER]
    other = log(MIDNIGHT, "Traceback (most recent call last):\nOSError: the model server's\n", "model")
    assert logged(*(["".join(texts)] if joined else texts), other).last_error("engine").lines == wanted


def test_without_a_traceback_the_last_error_line_is_found_or_else_nothing(logged):
    reader = logged("error: first\n", "bash: line 1: pyton: command not found\n", *CHATTER[:50])
    assert reader.last_error("engine").lines == ["bash: line 1: pyton: command not found"]
    assert logged(*CHATTER[:50]).last_error("engine") is None


def test_a_failed_jobs_page_shows_the_error_and_leads_to_its_place(logged, front, words):
    failed = {"status": "failed", "reason": "engine_failed"}
    logged("".join(CHATTER[:40]), "early\n" + "\n".join(TRACEBACK) + "\n", *CHATTER, **failed)
    logged("\n".join(TRACEBACK), message="It exited.\n  " + "\n  ".join(TRACEBACK), **failed)

    assert "KeyError: 'learning_rate'" in words("/jobs/1") and "last error" not in words("/jobs/2")
    link = html.unescape(re.search(r'href="([^"]*)">Show it', front.http.get("/jobs/1").text)[1])
    assert f'early\n<mark id="line">{TRACEBACK[0]}</mark>' in front.http.get(link).text
    assert "cleaning up 39" in words(link)


def test_a_search_finds_each_line_once_in_any_case_and_takes_the_text_literally(logged, words):
    reader = logged("\x1b[31mÉtape\x1b[0m 1.*\nother\n<b>étape 1.*\n", "étape 12\n", *CHATTER)
    assert "2 lines with “ éTAPE 1.* ”" in (page := words("/jobs/1?find=éTAPE+1.*")) and "<b>étape" in page
    assert "No line with" in words("/jobs/1?find=%00")

    found = lines(page := reader.search("UP 1", None))
    while page.earlier:
        found = lines(page := reader.search("UP 1", page.earlier)) + found
    assert found == [text.strip() for text in CHATTER if "up 1" in text]


def test_a_search_of_a_vast_log_stops_and_says_how_far_it_got(logged, words, monkeypatch):
    monkeypatch.setattr(log_module, "_SEARCH_READS", 600_000)
    reader = logged("needle\n", *CHATTER)
    assert "since 2026-03-10 00:00:00. Earlier searches further back." in words("/jobs/1?find=needle")
    assert lines(reader.search("needle", reader.search("needle", None).earlier)) == ["needle"]


def test_the_work_for_a_logs_tail_does_not_grow_with_the_log(logged, db):
    def steps(count):
        reader, counted = logged(*["x\n"] * count, *[(MIDNIGHT, "snapshot", {})] * count), []

        def watch(connection, *_):
            connection.set_progress_handler(lambda: counted.append(1), 100)

        event.listen(db.connections.engine, "checkout", watch)
        assert len(reader.page_before(None).rows) == 300
        event.remove(db.connections.engine, "checkout", watch)
        return len(counted)

    assert 0 < steps(4000) <= 1.1 * steps(400)
