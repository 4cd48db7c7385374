import copy

import pytest
from support.simulation.crowd import run_crowd
from support.simulation.pods import Engine, Quirks
from support.simulation.scenario import Incident, Scenario, from_seed, play

from podlease.testing import Host


@pytest.mark.parametrize(
    ("providers", "first", "count"),
    [
        ("runpod", 0, 50),
        ("vast", 0, 25),
        ("ssh", 0, 15),
        ("ssh,runpod,vast", 0, 10),
    ],
)
def test_no_seed_breaks_an_invariant(providers, first, count):
    failures = [
        f"python benchmarks/fault_simulation.py --provider {providers} --replay {seed}  # {outcome.violations[0]}"
        for seed in range(first, first + count)
        if (outcome := play(from_seed(seed, providers))).violations
    ]
    assert not failures, "\n".join(failures)


UNEVEN_HOSTS = [
    Quirks(Host(pull_seconds=40)),
    Quirks(Host(pull_seconds=500)),
    Quirks(crashes_after=0),
    Quirks(download_mbps=50),
]


@pytest.mark.parametrize("seed", range(32))
def test_no_seed_breaks_an_invariant_when_its_first_host_is_slow_or_in_a_loop(seed):
    scenario, quirks = from_seed(seed), copy.deepcopy(UNEVEN_HOSTS[seed % len(UNEVEN_HOSTS)])
    scenario.quirks.insert(0, quirks)
    if quirks.download_mbps:
        scenario.engine.start_up["weights"] = 40
    assert play(scenario).violations == []


def test_a_seed_replays_exactly():
    for seed in range(3):
        first, second = play(from_seed(seed)), play(from_seed(seed))
        assert len(first.trace) > 10
        assert (first.trace, first.job) == (second.trace, second.job)


def test_a_sweep_leaves_a_driver_time_to_find_the_pod_of_a_create_that_hung():
    hang = ("create", "hang", {"times": 1, "takes_effect": True, "late": 40})
    outcome = play(Scenario(incidents=[Incident(0, "api_fails", hang), Incident(40.01, "sweep")]))
    assert (outcome.job.status, outcome.violations) == ("completed", [])


def test_a_release_takes_in_what_a_woken_controller_learns_of_its_create():
    asleep = Incident(("create", 1, 3), "suspend", (50, 5.0, False))
    outcome = play(Scenario(incidents=[asleep, Incident(0.71, "pod", ("delete",))]))
    assert (outcome.job.status, outcome.violations) == ("completed", [])


def test_a_pod_that_keeps_losing_its_terms_is_held_to_the_budget_while_the_bucket_hangs():
    quirks = [Quirks(Host(keeps_disk=False), skew=-400, crashes_after=2)]
    hang = [Incident(("terms", 3, 0), "bucket_hangs", (100,))]
    outcome = play(Scenario({"budget": 0.0133}, Engine(3, 1.5), quirks, hang, bucket=True))
    assert (outcome.job.reason, outcome.violations, outcome.exceptions) == ("budget", [], set())
    assert 0 < outcome.bill <= 0.0133


def test_a_silent_pod_that_may_be_unable_to_delete_itself_is_given_up_when_its_lease_ends():
    quirks, silence = (
        [Quirks(Host(reaches_api=False))],
        [Incident(("host", 1, 0), "partition", ("silent", 200))],
    )
    outcome = play(Scenario(quirks=quirks, incidents=silence))
    assert (outcome.job.status, outcome.violations, outcome.exceptions) == ("completed", [], set())
    assert [pod.end_reason for pod in outcome.job.pods] == ["pod_unreachable", "completed"]


def test_a_release_that_failed_is_tried_again_after_the_job_was_slow_to_close():
    refusals = Incident(0, "api_fails", ("delete", 500, {"seconds": 150}))
    hang = Incident(("delete", 1, 0), "bucket_hangs", (170,))
    outcome = play(Scenario(incidents=[refusals, hang], bucket=True))
    assert outcome.violations == []
    assert not any("reaper" in text for _, text in outcome.trace)


def test_a_pod_that_is_asked_for_after_a_long_sleep_is_not_taken_for_gone_while_it_is_too_new_to_be_listed():
    asleep = [Incident(("write", 3, 0), "suspend", (400, None, False))]
    outcome = play(
        Scenario({"budget": 0.08}, quirks=[Quirks(Host(unseen_for=20), skew=-400)], incidents=asleep)
    )
    assert (outcome.job.reason, outcome.violations, len(outcome.machines)) == ("budget", [], 1)


def test_no_pod_is_rented_for_the_last_seconds_of_a_budget():
    outcome = play(Scenario({"budget": 0.0007}))
    assert (outcome.job.reason, outcome.machines) == ("budget", [])


@pytest.mark.parametrize(
    ("moment", "advice"), [(("events", 1, 0), "from its start"), (("blobs", 2, 0), "--resume 1")]
)
def test_a_pod_that_ended_itself_is_said_to_have_left_a_snapshot_only_if_it_did(moment, advice):
    job = play(Scenario(incidents=[Incident(moment, "kill")])).job
    assert job.reason == "lease_expired" and advice in job.message


def test_a_new_driver_deletes_a_pod_that_was_given_up_before_it_waits_for_the_bucket():
    faults = [Incident(("delete", 1, 0), "kill", (5,)), Incident(("delete", 1, 0), "bucket_hangs", (200,))]
    outcome = play(Scenario(quirks=[Quirks(Host(reaches_api=False))], incidents=faults, bucket=True))
    assert (outcome.job.status, outcome.violations, outcome.exceptions) == ("completed", [], set())
    assert outcome.job.pods[0].billed_seconds < 20


@pytest.mark.parametrize("trouble", ["bucket_hangs", "bucket_out"])
def test_a_pod_that_was_not_recorded_as_loaded_is_collected_from_without_the_bucket(trouble):
    faults = [
        Incident(("order", 1, 0), trouble, (200,)),
        Incident(("uploads", 2, 0), "write_fails", ("refused",)),
    ]
    outcome = play(Scenario(engine=Engine(2, 0.5, start_up={"weights": 3}), incidents=faults, bucket=True))
    assert (outcome.job.status, outcome.violations) == ("completed", [])
    assert outcome.job.pods[0].billed_seconds < 40


def test_a_pod_that_has_begun_to_delete_itself_is_given_no_work():
    quirks = [Quirks(Host(unseen_for=3), skew=400)]
    outcome = play(Scenario({"budget": 0.0178}, Engine(2, 1.5), quirks))
    assert (outcome.job.status, outcome.violations) == ("completed", [])
    assert [pod.end_reason for pod in outcome.job.pods] == ["bad_host", "completed"]


def test_a_dear_pod_that_lost_its_terms_is_held_to_the_budget_while_the_bucket_is_out():
    quirks = [Quirks(Host(cost_factor=1.5, keeps_disk=False), crashes_after=5)]
    outage = [Incident(5.4, "bucket_out", (400,))]
    outcome = play(Scenario({"budget": 0.008}, Engine(2, 8), quirks, outage, bucket=True))
    assert (outcome.violations, outcome.exceptions) == ([], set())
    assert 0 < outcome.bill <= 0.008


def test_a_pod_that_restarts_as_it_is_collected_keeps_its_last_snapshot():
    engine = Engine(1, 1, sizes={"output/a": 200_000}, hash_seconds=6)
    restart = [Incident(11, "pod", ("restart", {"keep_disk": True}))]
    outcome = play(Scenario(engine=engine, incidents=restart, speed=12_000))
    assert (outcome.job.status, outcome.violations) == ("completed", [])


def test_a_killed_controller_runs_no_finally():
    outcome = play(Scenario(incidents=[Incident(("events", 2, 0), "kill")]))
    assert [machine.pod.deleted_by for machine in outcome.machines] == ["pod"]
    assert (outcome.job.reason, outcome.violations) == ("lease_expired", [])


@pytest.fixture(scope="module")
def crowd():
    """Three minutes' worth of calls. benchmarks/many_jobs.py runs 200 longer jobs."""
    return run_crowd(60, job_seconds=1)


def test_a_crowd_of_jobs_stays_under_60_calls_a_minute(crowd):
    assert crowd.endings == {"completed": 60}
    assert (crowd.throttled, crowd.leaked, crowd.violations) == (0, 0, [])
    assert crowd.calls_a_job <= 4


def test_a_job_that_waits_for_the_rate_limit_is_told_why_once(crowd):
    told = [sum("limit on API calls" in text for text in notices) for notices in crowd.notices]
    assert (min(told), max(told)) == (0, 1)
    assert sum(told) > 40
