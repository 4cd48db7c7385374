"""Paid work comes home in each scenario, and fails to once the fix that the scenario needs is removed."""

import pytest
from support.simulation.pods import Engine
from support.simulation.scenario import Incident, Scenario, play

from podlease.lifecycle import collect, results
from podlease.lifecycle.pod_link import pace, transfer
from podlease.lifecycle.results import Results
from podlease.pod.journal import EventIndex

A_MINUTE = {"budget": 0.8 / 60}
TOO_BIG = {"output/answer": 3000, "output/model": 900_000}
LAST_SECONDS = Engine(1, 0.5, sizes={"output/a": 60_000}, log_events=150)
ALONE = [Incident(("events", 1, 0), "kill")]


def slow(engine, **more):
    return Scenario(A_MINUTE, engine, speed=12_000, **more)


def all_or_nothing(monkeypatch):
    async def no_listing(self):
        return None

    monkeypatch.setattr(Results, "_last_listing", no_listing)


def largest_first(monkeypatch):
    monkeypatch.setattr(transfer, "most_needed_first", lambda files: sorted(files, key=lambda f: -f.size))


def by_size_alone(monkeypatch):
    monkeypatch.setattr(transfer, "most_needed_first", lambda files: sorted(files, key=lambda f: f.size))


def log_in_line(monkeypatch):
    add = EventIndex.add
    monkeypatch.setattr(EventIndex, "add", lambda index, *event, is_log: add(index, *event, is_log=False))


def large_first_piece(monkeypatch):
    monkeypatch.setattr(pace, "_FIRST_PIECE_BYTES", 128 * 2**10)


def waiting_for_the_bucket(monkeypatch):
    monkeypatch.setattr(collect, "_LISTING_SECONDS", 1000)
    monkeypatch.setattr(results, "_LAST_TRY_SECONDS", 1000)


@pytest.mark.parametrize(
    ("scenario", "remove_the_fix"),
    [
        (slow(Engine(1, 1, sizes=TOO_BIG)), all_or_nothing),
        (slow(Engine(1, 1, sizes=TOO_BIG), bucket=True, incidents=ALONE), all_or_nothing),
        (slow(Engine(1, 1, sizes=TOO_BIG)), largest_first),
        (slow(Engine(1, 1, sizes={"output/a": 350_000, "checkpoint/b": 340_000})), by_size_alone),
        (slow(Engine(1, 1, log_events=150)), log_in_line),
        (Scenario({"budget": 0.0031}, LAST_SECONDS, speed=12_000), large_first_piece),
        (
            slow(Engine(1, 3), bucket=True, incidents=[Incident(("events", 1, 0), "bucket_hangs", (200,))]),
            waiting_for_the_bucket,
        ),
    ],
)
def test_paid_work_comes_home_only_with_the_fix(monkeypatch, scenario, remove_the_fix):
    assert play(scenario).violations == []
    remove_the_fix(monkeypatch)
    assert "paid work comes home" in play(scenario).broken


def test_an_engine_that_succeeded_is_not_run_again_for_a_pod_that_is_lost(monkeypatch):
    scenario = Scenario(
        engine=Engine(1, 1, sizes=TOO_BIG), incidents=[Incident(20, "pod", ("delete",))], speed=12_000
    )
    outcome = play(scenario)
    assert (outcome.job.reason, outcome.violations) == ("results_incomplete", [])
    all_or_nothing(monkeypatch)
    monkeypatch.setattr(Results, "heard_verdict", lambda self: None)
    assert "finished work is not run again" in play(scenario).broken
