"""The totals behind `/metrics` stay right while jobs move into the counters."""

from support.stored_jobs import MIDNIGHT, add_job, add_pod

from podlease.db import counters
from podlease.db.reports import totals
from podlease.shared.messages import Result


def figures(db):
    found = totals.jobs_by_status(db) | totals.swaps_by_reason(db) | {"reaped": totals.reaped_count(db)}
    return {name: count for name, count in found.items() if count}


def add_swapped(db, **columns):
    """A job whose first pod was replaced. Gives its id and its last lease's."""
    job_id = add_job(db, **columns)
    add_pod(db, job_id, MIDNIGHT, MIDNIGHT + 30, end_reason="bad_host")
    return job_id, add_pod(db, job_id, MIDNIGHT + 30, MIDNIGHT + 90, end_reason="stuck")


def test_a_job_is_counted_once_it_has_ended_and_its_pods_are_gone(db):
    failed, last = add_swapped(db, status="failed")
    running, _ = add_swapped(db, status="running")
    unconfirmed = add_job(db, status="completed")
    lease_id = add_pod(db, unconfirmed, MIDNIGHT, state="releasing")
    expected = {"failed": 1, "running": 1, "completed": 1, "bad_host": 2}
    assert figures(db) == expected
    assert [counters.count_settled(db.connections) for _ in range(2)] == [1, 0]
    assert figures(db) == expected

    db.jobs.end(running, 0, Result())
    db.leases.change(unconfirmed, None, lease_id, lambda lease: lease.close(MIDNIGHT + 5))
    db.events.add(failed, "reaped", last, why="the job has ended")
    expected = {"failed": 1, "completed": 2, "bad_host": 2, "reaped": 1}
    assert figures(db) == expected
    assert counters.count_settled(db.connections) == 2
    assert figures(db) == expected


def test_servers_that_count_at_once_count_no_job_twice(db, at_once, monkeypatch):
    monkeypatch.setattr(counters, "_BATCH", 2)
    for status in ("completed", "failed") * 8:
        add_swapped(db, status=status)

    def count(_):
        seen = [figures(db)]
        while counters.count_settled(db.connections):
            seen.append(figures(db))
        return seen

    for seen in at_once(4, count):
        assert seen == [{"completed": 8, "failed": 8, "bad_host": 16}] * len(seen)
    assert counters.count_settled(db.connections) == 0
