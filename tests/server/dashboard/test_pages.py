import html
import re

import pytest
from support.stored_jobs import HOUR, MIDNIGHT, add_events, add_job, add_pod, log, phase, set_columns

from podlease.db import schema
from podlease.jobs.views import Artifact
from podlease.lifecycle.sql_ledger import SqlLedger
from podlease.market import properties
from podlease.server.http.cache import AdaptiveCache
from podlease.shared.messages import Result


def walk(front, path, relation):
    """Every page along the links of that relation."""
    while path:
        yield (page := front.http.get(path).raise_for_status().text)
        found = re.search(rf'rel="{relation}" href="([^"]*)"', page)
        path = found and html.unescape(found[1])


def test_the_first_line_says_whether_anything_is_billing(front, words, db, clock):
    job = add_job(db, status="running")
    add_pod(db, job, MIDNIGHT, MIDNIGHT + HOUR)
    add_pod(db, job, clock.now, price=0)
    assert words("/").startswith("Nothing is billing")

    add_pod(db, job, clock.now - HOUR, price=0.86, heard_at=clock.now - 4)
    add_pod(db, job, clock.now - 2 * HOUR, price=2)
    page = words("/")
    assert page.startswith("2 pods billing $2.86 an hour") and "2 pods billing" in words("/jobs/1")
    assert "Ends in 2h00m at the latest Heard 4s ago. Deletes itself if left idle for 10m00s." in page

    lease = add_pod(db, job, clock.now, price=1)
    SqlLedger(db, job).releasing(db.leases.named([lease])[0], "completed")
    for path in ("/", "/jobs/1"):
        assert "Being deleted" in words(path) and "alarm" not in front.http.get(path).text
    clock.now += 45
    page = words("/")
    assert "Deletion not confirmed for 45s" in page
    assert page.startswith("1 pod not confirmed deleted") and "Up to $3.86 an hour" in page
    assert "delete it in the provider’s console" in page

    add_pod(db, job, clock.now - 4 * HOUR)
    page = words("/")
    assert page.startswith("2 pods not confirmed deleted") and "1h00m past its deadline" in page


@pytest.mark.parametrize("lease", [{"state": "open"}, {"state": "releasing", "pod_id": None}])
def test_whatever_an_ended_job_still_holds_raises_the_alarm(words, db, lease):
    add_pod(db, add_job(db, status="failed", ended_at=MIDNIGHT + 9), MIDNIGHT, **lease)
    assert words("/").startswith("1 pod not confirmed deleted")
    assert "It may still be billing" in (page := words("/jobs/1")) and "Cost so far" in page


def test_a_job_that_only_waits_for_its_pods_deletion_lists_its_files_and_has_no_cancel(front, words, db):
    job = add_job(db, status="collecting")
    add_pod(db, job, MIDNIGHT, state="releasing")
    assert "Cancel job 1" in words("/jobs/1")

    db.jobs.decide(job, 0, Result())
    db.jobs.list_early(job, 0, [Artifact(path="a/out.txt", size=1, sha256="0" * 64)], "prefix/")

    page = words("/jobs/1")
    assert "Cancel" not in page and "The work is over" in page and "a/out.txt" in page
    assert "deleting its pod" in words("/")


def test_a_search_by_name_works_with_the_tabs_and_the_paging(front, words, db):
    for number in range(1, 121):
        add_job(
            db,
            f"Éval 5%_&{number}" if number % 2 else f"éval 50x&{number}",
            status="failed" if number % 4 == 1 else "running",
        )

    first = front.http.get("/", params={"q": " éVAL 5%_& "}).text
    failed = html.unescape(re.search(r'href="([^"]*)">Failed', first)[1])

    pages = [re.findall(r'href="/jobs/(\d+)"', page) for page in walk(front, failed, "next")]
    assert [int(job) for page in pages for job in page] == [*range(117, 0, -4)] and len(pages) == 2
    assert "No failed job has “ 50x ” in its name" in words("/?show=failed&q=50x")


def test_files_of_one_name_are_saved_apart_and_the_hint_names_this_server(front, words, db):
    front.complete(add_job(db), {"a/metrics.json": b"1", "b/c/metrics.json": b"2"})
    saved = [front.http.get(f"/jobs/1/artifacts/{n}").headers["Content-Disposition"] for n in (1, 2)]
    assert [each.split('"')[1] for each in saved] == ["a_metrics.json", "b_c_metrics.json"]
    assert f"PODLEASE_URL={front.url} podlease fetch 1" in words("/jobs/1")


def test_a_browser_gets_a_page_at_any_address_and_a_program_a_problem(front, words):
    assert "No jobs yet" in words("/jobs") and "logged in as administrator" in words("/logout")
    for path, kind in (("/nowhere", "text/html"), ("/jobs/1/cancel", "text/html"), ("/api/x", "application")):
        assert front.http.get(path, headers={"Accept": "text/html"}).headers["Content-Type"].startswith(kind)
    assert front.http.get("/nowhere").json()["status"] == 404


def test_a_jobs_page_names_the_outputs_that_did_not_come_home(words, db):
    job = add_job(db, status="failed", missing=[{"path": "<b>model", "why": "The pod was lost."}])
    assert "1 output did not come home. File Why <b>model The pod was lost." in words(f"/jobs/{job}")


def test_the_pages_show_a_jobs_owner_and_where_an_endpoint_serves(front, words, db, clock):
    job = add_job(db, "chat", owner="ada", engine="endpoint", status="running")
    definition = db.jobs.definition(job).model_copy(update={"endpoint_key": "its-key"})
    set_columns(db, schema.jobs, job, definition=definition.model_dump(mode="json", by_alias=True))
    lease = add_pod(db, job, clock.now, run_at=clock.now)
    add_events(db, job, lease, (clock.now, "waiting", {"seconds_left": 900}))

    assert "chat serving running ada" in words("/") and "its-key" not in words("/")
    page = words("/jobs/1")
    assert f"Base URL {front.url}/endpoints/1/v1 API key In podlease status 1 --json" in page
    assert "its-key" not in page
    assert "Ends 2026-03-10 12:15, if it is not called before" in page and "Owner ada" in page


def test_a_jobs_page_tells_each_pods_story(words, db):
    job = add_job(db, status="running", progress={"done": 1200, "total": 5000})
    fault = {
        "end_reason": "bad_host",
        "end_message": "Too little memory.",
        "measured": {properties.MEMORY: 22.5},
    }
    add_pod(db, job, MIDNIGHT, MIDNIGHT + 360, **fault)
    second = add_pod(db, job, MIDNIGHT + 11 * HOUR, run_at=MIDNIGHT + 11.25 * HOUR)
    add_events(db, job, second, phase(MIDNIGHT + 11.25 * HOUR, "run"))

    page = words("/jobs/1")

    assert "Cost so far $1.10" in page and "1,200/5,000" in page
    assert "Swapped bad_host Too little memory." in page
    assert re.search(r"Memory 4[45][.\d]* GiB 22.5 GiB", page)
    assert "Boot 15m00s $0.25 Run 45m00s $0.75" in page
    assert "Work $0.75 Start-up $0.25 Lost to bad pods $0.10" in words("/")


def test_the_log_reads_as_on_a_terminal_and_downloads_as_written(front, words, db):
    job = add_job(db)
    written = "\x1b[32mgreen\x1b[0m\r\n10%\r99%\n\0half \ud83d\n"
    add_events(db, job, add_pod(db, job, MIDNIGHT), log(MIDNIGHT, written), log(MIDNIGHT, "up\n", "model"))
    db.events.add(job, "notice", text="Note")

    assert "engine green 99% half \ufffd 00:00:00 model up 12:00:00 podlease Note" in words("/jobs/1")
    whole = front.http.get("/jobs/1/log")
    assert whole.text == written.replace("\ud83d", "\ufffd") + "[model] up\n[podlease] Note\n"
    assert whole.headers["Content-Disposition"].startswith("attachment")


def test_paging_reaches_every_job_line_and_artifact_once(front, db):
    for number in range(1, 52):
        add_job(db, status="failed" if number % 2 else "running")
    lines = [log(MIDNIGHT, f"line-{n} {'x' * (n % 100 == 0) * 20_000}\n") for n in range(700)]
    add_events(db, 2, add_pod(db, 2, MIDNIGHT, MIDNIGHT + 1), *lines)
    front.complete(2, {f"a/{n}.txt": b"%d" % n for n in range(1, 102)})

    def found(pattern, path, relation):
        return [[int(n) for n in re.findall(pattern, page)] for page in walk(front, path, relation)]

    assert found(r'href="/jobs/(\d+)"', "/?show=failed", "next") == [[*range(51, 1, -2)], [1]]
    pages = found(r"line-(\d+)", "/jobs/2", "prev")
    assert [n for page in reversed(pages) for n in page] == [*range(700)] and len(pages) > 3
    assert found(r"a/(\d+)\.txt", "/jobs/2", "next") == [[*range(1, 51)], [*range(51, 101)], [101]]
    assert front.http.get("/jobs/2/artifacts/101").text == "101"


@pytest.mark.parametrize(
    ("path", "status", "said"),
    [
        ("/jobs/9", 404, "There is no job 9"),
        (f"/jobs/{10**30}", 404, "There is no job"),
        ("/jobs/9/log", 404, "There is no job 9"),
        ("/jobs/x", 400, "bad job_id"),
        (f"/?before={10**30}", 400, "bad before"),
        ("/?show=<b>", 400, "bad show"),
        ("/jobs/1/artifacts/0", 404, "has no artifact 0"),
        (f"/jobs/1/artifacts/{10**30}", 404, "has no artifact"),
        ("/jobs/1?artifacts=999&log=1", 200, "Job 1 queued"),
    ],
)
def test_a_bad_address_gets_a_page_that_says_so(words, db, path, status, said):
    add_job(db)
    assert said in words(path, status)


def test_an_unreadable_database_is_not_taken_for_nothing_billing(words, db):
    with db.connections.write() as connection:
        connection.exec_driver_sql("DROP TABLE leases")
    page = words("/", 503)
    assert "database" in page and "Nothing is billing" not in page


def test_only_a_costly_answer_is_kept(clock):
    costs = iter([0.01, 1, 30, 0])

    def compute():
        clock.now += (cost := next(costs))
        return cost

    rationed, answers = AdaptiveCache(compute, clock), []
    for wait in (0, 0, 49, 2, 59, 2):
        clock.now += wait
        answers.append(rationed())
    assert answers == [0.01, 1, 1, 30, 30, 0]
