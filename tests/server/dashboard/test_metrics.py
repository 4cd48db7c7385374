import math

from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import event
from support.stored_jobs import HOUR, MIDNIGHT, add_events, add_job, add_pod, phase

from podlease.db import counters
from podlease.server import metrics
from podlease.server.http import cache


def scrape(front):
    families = text_string_to_metric_families(front.http.get("/metrics").raise_for_status().text)
    return {
        " ".join([sample.name.removeprefix("podlease_"), *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


def test_series_exist_before_anything_has_happened(front):
    figures = scrape(front)
    assert {"jobs failed", "swaps_total stuck", "orphans_reaped_total", "usd_per_hour"} <= set(figures)
    assert set(figures.values()) == {0}


def test_the_figures_are_those_of_the_database(front, db, clock):
    running = add_job(db, status="running")
    add_pod(db, running, MIDNIGHT, MIDNIGHT + 30, end_reason="bad_host")
    add_pod(db, running, clock.now - HOUR, price=0.86)
    failed = add_job(db, status="failed", ended_at=MIDNIGHT + HOUR)
    last = add_pod(db, failed, MIDNIGHT, MIDNIGHT + 600, end_reason="stuck")
    add_events(db, failed, last, phase(MIDNIGHT + 100, "weights"), phase(MIDNIGHT + 140, "run"))
    db.events.add(failed, "reaped", last, why="its deadline has passed")
    add_pod(db, add_job(db, status="completed"), clock.now, price=2, state="releasing")

    expected = {
        "jobs running": 1,
        "jobs failed": 1,
        "jobs queued": 0,
        "pods_live": 1,
        "pods_unconfirmed": 1,
        "pods_overdue": 1,
        "usd_per_hour": 2.86,
        # A job's last pod was not replaced.
        "swaps_total bad_host": 1,
        "swaps_total stuck": 0,
        "orphans_reaped_total": 1,
        "phase_duration_seconds boot median": 30,
        "phase_duration_seconds boot max": 100,
        "phase_duration_seconds weights p90": 40,
        "phase_duration_seconds run median": 460,
    }
    figures = scrape(front)
    assert {name: figures[name] for name in expected} == expected


def add_past_jobs(db, count):
    for _ in range(count):
        job_id = add_job(db, status="completed", ended_at=MIDNIGHT + 600)
        add_pod(db, job_id, MIDNIGHT, MIDNIGHT + 30, end_reason="bad_host")
        last = add_pod(db, job_id, MIDNIGHT + 30, MIDNIGHT + 600)
        db.events.add(job_id, "reaped", last, why="the job has ended")
    counters.count_settled(db.connections)


def test_a_scrape_does_no_more_work_on_a_store_ten_times_the_size(front, db, monkeypatch):
    """The work is the number of instructions that SQLite runs, with the server's own counting included."""
    monkeypatch.setattr(metrics, "_RECENT_PODS", 4)
    monkeypatch.setattr(cache, "_QUICK_SECONDS", math.inf)
    steps, work = [], []

    @event.listens_for(db.connections.engine, "checkout")
    def count_steps(connection, *_):
        connection.set_progress_handler(lambda: steps.append(None), 1)

    for more, in_all in ((5, 5), (45, 50)):
        add_past_jobs(db, more)
        scrape(front)  # This prepares the statements.
        steps.clear()
        figures = scrape(front)
        counters.count_settled(db.connections)
        work.append(len(steps))
        names = ("jobs completed", "swaps_total bad_host", "orphans_reaped_total")
        assert [figures[name] for name in names] == [in_all] * 3
    assert 0 < work[1] <= work[0] * 1.02
