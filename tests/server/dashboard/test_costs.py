import csv
import io
import json
import time
from datetime import date

import pytest
import typer
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import delete
from support.server import TOKEN
from support.stored_jobs import HOUR, MIDNIGHT, add_events, add_job, add_pod, phase, set_columns
from typer.testing import CliRunner

from podlease.cli.commands.costs import costs as costs_command
from podlease.db import schema
from podlease.db.database import Database
from podlease.db.reports.costs import costs
from podlease.db.reports.jobs import job_view
from podlease.db.reports.timeline import by_phase, timelines
from podlease.errors import InputError


@pytest.fixture
def db(tmp_path, clock):
    opened = Database.open(f"sqlite:///{tmp_path / 'podlease.db'}", clock)
    yield opened
    opened.close()


def split(spend):
    return spend.work_usd, spend.startup_usd, spend.lost_usd, spend.total_usd


def test_a_bill_is_split_into_work_start_up_and_bad_pods(db):
    job = add_job(db, status="completed", ended_at=MIDNIGHT + 3 * HOUR)
    add_pod(db, job, MIDNIGHT, MIDNIGHT + HOUR / 2, price=2, end_reason="bad_host")
    add_pod(db, job, MIDNIGHT + HOUR, MIDNIGHT + 3 * HOUR, price=3, run_at=MIDNIGHT + 1.25 * HOUR)

    report = costs(db, "job")

    assert split(report.total) == split(report.rows[0]) == (5.25, 0.75, 1, 7)
    assert (report.rows[0].key, report.rows[0].pods, report.rows[0].billed_seconds) == (job, 2, 2.5 * HOUR)


def test_a_lost_pods_work_counts_up_to_its_own_last_progress(db):
    job = add_job(db)
    lost = add_pod(db, job, MIDNIGHT, MIDNIGHT + 5 * HOUR, run_at=MIDNIGHT + HOUR, end_reason="stuck")
    add_events(db, job, lost, *((MIDNIGHT + n * HOUR, "progress", {"round": n}) for n in (2, 3)))
    silent = {"run_at": MIDNIGHT + 5.5 * HOUR, "end_reason": "pod_lost"}
    add_pod(db, job, MIDNIGHT + 5 * HOUR, MIDNIGHT + 6 * HOUR, **silent)
    last = add_pod(db, job, MIDNIGHT + 6 * HOUR, MIDNIGHT + 7 * HOUR, run_at=MIDNIGHT + 6 * HOUR)
    add_events(db, job, last, (MIDNIGHT + 7 * HOUR, "progress", {"round": 4}))

    assert split(costs(db).total) == (2 + 1, 0, 3 + 1, 7)


def test_a_pod_that_outlives_its_job_is_lost_money_and_still_counts(db, clock):
    job = add_job(db, status="completed", ended_at=MIDNIGHT + 10 * HOUR)
    add_pod(
        db,
        job,
        MIDNIGHT + 9 * HOUR,
        run_at=MIDNIGHT + 9 * HOUR,
        state="releasing",
        deadline=MIDNIGHT + 13 * HOUR,
    )
    assert split(costs(db).total) == (1, 0, 2, 3)
    clock.now += HOUR
    assert split(costs(db).total) == (1, 0, 3, 4)
    clock.now += HOUR  # By its deadline it must have ended itself.
    assert split(costs(db).total) == (1, 0, 3, 4)


def test_a_request_that_never_made_a_pod_costs_nothing(db):
    add_pod(db, add_job(db), MIDNIGHT, pod_id=None)
    assert costs(db).rows == []


def test_a_pod_over_midnight_is_split_between_its_days_and_cut_at_the_spans_ends(db):
    add_pod(db, add_job(db), MIDNIGHT - 25 * HOUR, MIDNIGHT + 2 * HOUR, run_at=MIDNIGHT - 23 * HOUR)

    report = costs(db)
    assert {row.key: split(row) for row in report.rows} == {
        "2026-03-08": (0, 1, 0, 1),
        "2026-03-09": (23, 1, 0, 24),
        "2026-03-10": (2, 0, 0, 2),
    }
    assert (report.total.pods, report.since, report.until) == (1, date(2026, 2, 9), date(2026, 3, 10))
    assert costs(db, "job", date(2026, 3, 9), date(2026, 3, 9)).total.total_usd == 24
    assert costs(db, "job", date.min, date.max).total.total_usd == 27
    assert costs(db, "job", None, date.min).rows == []


def test_tiers_and_gpu_types_are_listed_dearest_first(db):
    add_pod(db, add_job(db), MIDNIGHT, MIDNIGHT + HOUR)
    add_pod(db, add_job(db), MIDNIGHT, MIDNIGHT + HOUR, price=0, gpu_type="NVIDIA A40")
    add_pod(db, add_job(db, tier="large"), MIDNIGHT, MIDNIGHT + HOUR, price=0.5, gpu_type="NVIDIA A40")

    assert [(row.key, row.pods) for row in costs(db, "tier").rows] == [("small", 2), ("large", 1)]
    by_gpu = [(row.key, row.total_usd) for row in costs(db, "gpu").rows]
    assert by_gpu == [("NVIDIA L40S", 1), ("NVIDIA A40", 0.5)]


def test_however_a_bill_is_cut_the_pieces_add_up_to_it(db):
    moments = st.floats(MIDNIGHT - 50 * HOUR, MIDNIGHT + 12 * HOUR)
    job = add_job(db)

    def micros(amount):
        return round(amount * 1e6)

    @settings(max_examples=60, deadline=None, derandomize=True, database=None)
    @given(
        st.lists(moments, min_size=6, max_size=6), st.floats(0, 40), st.sampled_from(["stuck", "completed"])
    )
    def check(times, price, reason):
        asked_at, ended_at, run_at, progress_at, job_ended_at, model_at = times
        with db.connections.write() as connection:
            connection.execute(delete(schema.leases))
        set_columns(db, schema.jobs, job, ended_at=job_ended_at)
        lease = add_pod(db, job, asked_at, ended_at, price=price, run_at=run_at, end_reason=reason)
        marks = [phase(model_at, "model"), phase(run_at, "run"), (progress_at, "progress", {"round": 1})]
        add_events(db, job, lease, *marks)

        bill = micros(job_view(db, job).cost_usd)
        for by in ("day", "job"):
            report = costs(db, by)
            assert sum(micros(row.total_usd) for row in report.rows) == micros(report.total.total_usd) == bill
            for *parts, whole in map(split, [*report.rows, report.total]):
                assert sum(map(micros, parts)) == micros(whole) and min(parts) >= 0
        (stretches,) = timelines(db, db.leases.of_job(job), db.now())
        assert sum(micros(stretch.cost_usd) for stretch in stretches) == bill

    check()


def test_each_moment_of_a_pod_belongs_to_one_phase(db):
    job = add_job(db, ended_at=MIDNIGHT + 1000)
    lease = add_pod(db, job, MIDNIGHT, MIDNIGHT + 1030, price=3.6)
    marks = [
        *((60, "weights", "start"), (61, "setup", "start"), (160, "weights", "end"), (160, "model", "start")),
        *((200, "model", "end"), (220, "setup", "end"), (225, "run", "start"), (500, "restart", "start")),
        *((510, "run", "start"), (990, "collect", "start")),
    ]
    add_events(db, job, lease, *(phase(MIDNIGHT + at, name, state) for at, name, state in marks))

    (stretches,) = timelines(db, db.leases.of_job(job), db.now())

    seconds = {"boot": 70, "weights": 100, "model": 40, "setup": 25, "run": 755, "collect": 10, "overdue": 30}
    assert by_phase(stretches) == {name: (n, pytest.approx(n / 1000)) for name, n in seconds.items()}


def test_the_waits_of_debug_are_a_phase_of_their_own(db):
    job = add_job(db, ended_at=MIDNIGHT + 1000)
    lease = add_pod(db, job, MIDNIGHT, MIDNIGHT + 1000, price=3.6)

    def wait(at):
        return MIDNIGHT + at, "waiting", {"seconds_left": 900}

    def span(name, start, end):
        return phase(MIDNIGHT + start, name), phase(MIDNIGHT + end, name, "end")

    attempts = [*span("setup", 10, 20), wait(20), *span("setup", 120, 130), *span("run", 135, 190), wait(190)]
    add_events(db, job, lease, *attempts, phase(MIDNIGHT + 990, "collect"))

    (stretches,) = timelines(db, db.leases.of_job(job), db.now())

    seconds = {name: spent for name, (spent, _) in by_phase(stretches).items()}
    assert seconds == {"boot": 10, "setup": 25, "run": 55, "debug": 900, "collect": 10}


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PODLEASE_HOME", str(tmp_path))
    app = typer.Typer()
    app.command()(costs_command)
    return lambda *words: CliRunner().invoke(app, words, catch_exceptions=False)


def test_the_csv_keeps_names_as_text_and_its_columns_add_up(db, command):
    for name in ("=1+2", 'Zürich, "west"'):
        add_pod(db, add_job(db, name), MIDNIGHT, MIDNIGHT + 100, price=0.86, run_at=MIDNIGHT + 33)

    printed = command("--by", "JOB", "--csv", "--until", "2026-03-10").stdout_bytes

    assert printed.startswith(b"\xef\xbb\xbf")
    figures = ["1", "100.0", "0.016006", "0.007883", "0.000000", "0.023889"]
    assert list(csv.reader(io.StringIO(printed.decode("utf-8-sig")))) == [
        ["job", "name", "pods", "billed_seconds", "work_usd", "startup_usd", "lost_usd", "total_usd"],
        ["1", "'=1+2", *figures],
        ["2", 'Zürich, "west"', *figures],
    ]
    assert command("--csv").stdout_bytes.startswith(b"day,pods,")


def test_the_table_has_a_total_and_says_that_days_are_utc(db, command):
    assert "No pod ran" in command().stdout
    add_pod(db, add_job(db, "[red]x\x1b[2J"), time.time() - 2 * HOUR, time.time() - HOUR, price=2)

    lines = command("--by", "job").stdout.splitlines()

    assert lines[1].split() == ["1", "[red]x", "1", "1h00m", "$0.00", "$2.00", "$0.00", "$2.00"]
    assert lines[2].split()[0] == "Total" and "(UTC)" in lines[3]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (("--since", "3/4/2026"), "--since takes a day written as YYYY-MM-DD"),
        (("--until", "2026-02-30"), "--until takes a day"),
        (("--since", "2026-03-02", "--until", "2026-03-01"), "is after the last"),
        (("--csv", "--json"), "not both"),
    ],
)
def test_bad_options_are_named(command, words, said):
    with pytest.raises(InputError, match=said):
        command(*words)


def test_with_a_server_set_the_costs_are_the_servers(front, command, monkeypatch):
    add_pod(front.db, add_job(front.db), MIDNIGHT - HOUR, price=2, deadline=MIDNIGHT + 24 * HOUR)
    monkeypatch.setenv("PODLEASE_URL", front.url)
    with pytest.raises(InputError, match="Set PODLEASE_TOKEN"):
        command()
    monkeypatch.setenv("PODLEASE_TOKEN", "another")
    with pytest.raises(InputError, match="refused the token"):
        command()
    monkeypatch.setenv("PODLEASE_TOKEN", TOKEN)

    report = json.loads(command("--json", "--by", "gpu", "--since", "2026-03-10").stdout)

    assert [(row["key"], row["total_usd"]) for row in report["rows"]] == [("NVIDIA L40S", 24)]
    with pytest.raises(InputError, match="is after the last"):
        command("--since", "2999-01-01")
