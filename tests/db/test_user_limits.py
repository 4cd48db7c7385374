"""A user's monthly budget and pod limit, and the queue's fairness between users."""

from concurrent.futures import ThreadPoolExecutor, wait
from datetime import UTC, datetime

import pytest
from support.stored_jobs import HOUR, MIDNIGHT, add_job, add_pod, set_columns

from podlease.db import schema
from podlease.db.admission import Limits, OverLimitError
from podlease.db.database import Database
from podlease.db.user_budget import OverBudgetError
from podlease.shared.messages import Result

FIRST_OF_THE_MONTH = datetime(2026, 3, 1, tzinfo=UTC).timestamp()


def user(db, name, **limits):
    return db.users.add(name, f"digest of {name}", admin=False, **limits)


def waiting(db, owner, count):
    return [add_job(db, owner_id=owner.id, reserved_price=1.0) for _ in range(count)]


def gets_room(db, job_id):
    try:
        db.admission.reserve(job_id, 0)
    except OverLimitError:
        return False
    return True


@pytest.fixture
def workers(db, url):
    """Eight processes' connections to the one database."""
    opened = [Database.open(url, db.now) for _ in range(8)]
    yield opened
    for each in opened:
        each.close()


def test_racing_servers_keep_to_a_users_budget(db, workers, at_once):
    ada = user(db, "ada", monthly_budget=10.0)
    outcomes = at_once(8, lambda number: add_job(workers[number], owner_id=ada.id, budget=3.0))
    assert sorted(type(each).__name__ for each in outcomes) == ["OverBudgetError"] * 5 + ["int"] * 3
    assert db.users.month(ada).left == 1


def test_a_job_that_joins_the_queue_during_an_admission_keeps_to_the_pod_limit(db, workers):
    """An older job can join late, as a sweep's member does. It is ahead of the one that is being admitted."""
    ada = user(db, "ada", max_pods=1)
    older, (newer,) = add_job(db, owner_id=ada.id), waiting(db, ada, 1)

    def join_and_ask():
        set_columns(workers[1], schema.jobs, older, reserved_price=1.0)
        return gets_room(workers[1], older)

    with ThreadPoolExecutor(1) as thread:
        with workers[0].connections.write() as connection:
            workers[0].admission.reserve_in(connection, newer)
            asked = thread.submit(join_and_ask)
            wait([asked], timeout=0.5)  # Without the lock, it would be answered by then.
        assert not asked.result()


def test_a_cap_is_set_aside_until_the_job_has_ended_and_its_pod_is_gone(db):
    ada = user(db, "ada", monthly_budget=10.0)

    def month():
        found = db.users.month(ada)
        return found.spent, found.held, found.left

    add_pod(db, add_job(db, budget=50.0), MIDNIGHT - HOUR)  # This is somebody else's.
    job_id = add_job(db, owner_id=ada.id, budget=8.0)
    lease_id = add_pod(db, job_id, MIDNIGHT - 2 * HOUR)
    assert month() == (2, 6, 2)
    db.jobs.end(job_id, 0, Result())
    set_columns(db, schema.leases, lease_id, state="releasing")
    assert month() == (2, 6, 2)
    set_columns(db, schema.leases, lease_id, state="closed", ended_at=MIDNIGHT - HOUR)
    assert month() == (1, 0, 9)
    with pytest.raises(OverBudgetError, match=r"up to \$9\.01, and \$9\.00 is left"):
        add_job(db, owner_id=ada.id, budget=9.01)
    add_job(db, owner_id=ada.id, budget=9.0)


def test_a_groups_pods_come_out_of_its_one_cap_and_last_months_cost_stays_there(db):
    ada = user(db, "ada", monthly_budget=10.0)
    parent = add_job(db, owner_id=ada.id, budget=8.0)
    member = add_job(db, owner_id=ada.id, budget=8.0, parent=parent)
    for start, end in ((-5, -4), (-2, 1)):
        lease_id = add_pod(
            db, add_job(db), FIRST_OF_THE_MONTH + start * HOUR, FIRST_OF_THE_MONTH + end * HOUR
        )
        set_columns(db, schema.leases, lease_id, job_id=member)
    month = db.users.month(ada)
    assert (month.spent, month.held, month.left) == (1, 4, 5)


def test_a_user_at_their_limit_holds_nobody_up(db):
    db.installation.set_limits(Limits(pods=3))
    adas, bobs = waiting(db, user(db, "ada", max_pods=1), 5), waiting(db, user(db, "bob"), 3)
    assert [job_id for job_id in adas + bobs if gets_room(db, job_id)] == [adas[0], *bobs[:2]]
    with pytest.raises(OverLimitError, match="Your limit on pods at once, which is 1,"):
        db.admission.reserve(adas[1], 0)


@pytest.mark.parametrize("pods", [1, 2])
def test_users_take_turns_however_long_ones_sweep_is(db, pods):
    db.installation.set_limits(Limits(pods=pods))
    owners = dict.fromkeys(waiting(db, user(db, "ada"), 6), "a")
    running = [job_id for job_id in owners if gets_room(db, job_id)]
    owners |= dict.fromkeys(waiting(db, user(db, "bob"), 2), "b") | dict.fromkeys(
        waiting(db, user(db, "cy"), 1), "c"
    )
    for oldest in range(len(owners) - pods):
        db.jobs.end(running[oldest], 0, Result())
        running += [job_id for job_id in owners if job_id not in running and gets_room(db, job_id)]
        assert len(running) == oldest + 1 + pods
    assert "".join(map(owners.get, running)) == {1: "abcabaaaa", 2: "aabcabaaa"}[pods]
