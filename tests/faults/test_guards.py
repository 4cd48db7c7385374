"""The simulation can fail: each scenario holds with its guard, and breaks an invariant without it."""

from dataclasses import replace

import pytest
from support.simulation.pods import Engine, Quirks
from support.simulation.scenario import Incident, Scenario, play

from podlease.db.connections import Connections
from podlease.leasing import release
from podlease.leasing.lease import Lease
from podlease.leasing.listing import Listing
from podlease.lifecycle import driver, reaper, story
from podlease.lifecycle.pod_link.session import PodSession
from podlease.lifecycle.results import Results
from podlease.lifecycle.sql_ledger import SqlLedger
from podlease.lifecycle.steps import JobSteps
from podlease.pod import boot
from podlease.providers import Capabilities, VastProvider
from podlease.shared.messages import Result
from podlease.storage.job_files import JobFiles
from podlease.testing.machines.faults import Host

NEVER = 1e12


def holds_only_with_its_guard(scenario, invariant, remove_the_guard):
    guarded = play(scenario)
    assert guarded.violations == []
    remove_the_guard()
    assert invariant in play(scenario).broken
    return guarded


def test_write_before_renting(monkeypatch):
    write, update, written = SqlLedger.open, SqlLedger.update, set()

    def write_afterwards(ledger, lease):
        update(ledger, lease) if lease.id in written else write(ledger, lease)
        written.add(lease.id)

    def remove():
        monkeypatch.setattr(SqlLedger, "open", lambda ledger, lease: None)
        monkeypatch.setattr(SqlLedger, "update", write_afterwards)

    unanswered = Incident(0, "api_fails", ("create", "hang", {"times": 1, "takes_effect": True}))
    scenario = Scenario(
        quirks=[Quirks(Host(never_starts="no image"))], incidents=[unanswered, Incident(5, "kill")]
    )
    holds_only_with_its_guard(scenario, "no leak", remove)


def test_one_404_proves_nothing(monkeypatch):
    scenario = Scenario(
        quirks=[Quirks(Host(never_starts="no image", unseen_for=20))], incidents=[Incident(2, "interrupt")]
    )
    holds_only_with_its_guard(
        scenario,
        "never recorded as gone",
        lambda: monkeypatch.setattr(release, "absence_proves", lambda *_: True),
    )


@pytest.mark.parametrize(
    ("rule", "scenario", "invariant"),
    [
        ("deadline", Scenario({"budget": 0.005}, Engine(1, 100)), "within budget"),
        ("lease_seconds", Scenario(quirks=[Quirks(stalls=2)]), "bounded life"),
        ("hold_seconds", Scenario(), "bounded life"),
        ("saved_at", Scenario(bucket=True), "bounded life"),
    ],
)
def test_the_pod_ends_itself(monkeypatch, rule, scenario, invariant):
    ends_at = boot.ends_at

    def without(standing):
        return ends_at(replace(standing, **{rule: None if rule == "saved_at" else NEVER}))

    scenario = replace(scenario, incidents=[Incident(("events", 1, 0), "kill")])
    guarded = holds_only_with_its_guard(
        scenario, invariant, lambda: monkeypatch.setattr(boot, "ends_at", without)
    )
    assert guarded.machines[0].pod.deleted_by == "pod"


def test_the_reaper(monkeypatch):
    async def deletes_nothing(*_):
        return False

    def remove():
        monkeypatch.setattr(reaper, "_delete", deletes_nothing)

    scenario = Scenario(
        quirks=[Quirks(Host(never_starts="no image"))], incidents=[Incident(2, "kill")], sweeps=(30,)
    )
    holds_only_with_its_guard(scenario, "no leak", remove)


def test_a_pod_is_known_by_its_lease_and_not_its_name(monkeypatch):
    def by_name(listing, lease_id):
        return [pod for pod in listing.pods if pod.name == "fishcloud-sim-j1"]

    holds_only_with_its_guard(
        Scenario(), "others' pods are untouched", lambda: monkeypatch.setattr(Listing, "of_lease", by_name)
    )


def test_one_driver(monkeypatch):
    fenced = Connections.write_as_driver

    def remove():
        monkeypatch.setattr(
            Connections, "write_as_driver", lambda db, job_id, epoch: fenced(db, job_id, None)
        )
        monkeypatch.setattr(SqlLedger, "fence", property(lambda ledger: ledger.epoch))

    # It is suspended, another attaches, and it wakes to a Ctrl-C.
    incidents = [Incident(2, "suspend", (4, 1, True))]
    holds_only_with_its_guard(Scenario(incidents=incidents), "one driver", remove)


def test_the_manifest_decides(monkeypatch):
    async def unread(results):
        return None

    def remove():
        monkeypatch.setattr(Results, "finished", unread)
        monkeypatch.setattr(Results, "verdict", unread)

    scenario = Scenario(bucket=True, incidents=[Incident(("events", 1, 0), "kill", (50,))])
    guarded = holds_only_with_its_guard(scenario, "finished work is not run again", remove)
    assert guarded.job.status == "completed"


def test_a_swap_waits_until_the_old_pod_is_gone(monkeypatch):
    async def assumed(steps, records, reason):
        return True

    scenario = Scenario(engine=Engine(2, 50), incidents=[Incident(2, "partition", ("down", 200))])
    holds_only_with_its_guard(
        scenario, "one pod works", lambda: monkeypatch.setattr(JobSteps, "_release", assumed)
    )


def test_a_swap_restores_the_last_snapshot(monkeypatch):
    async def nothing(results):
        return None

    scenario = Scenario(incidents=[Incident(8, "pod", ("delete",))])
    holds_only_with_its_guard(
        scenario, "a pod resumes", lambda: monkeypatch.setattr(Results, "last_snapshot", nothing)
    )


def test_the_budget_goes_by_the_price_really_billed(monkeypatch):
    bind = Lease.bind

    def at_list_price(lease, pod):
        bind(lease, replace(pod, price_per_hour=0))

    scenario = Scenario({"budget": 0.02}, Engine(1, 100), [Quirks(Host(cost_factor=2))])
    holds_only_with_its_guard(
        scenario, "within budget", lambda: monkeypatch.setattr(Lease, "bind", at_list_price)
    )


def test_the_release_cannot_be_interrupted(monkeypatch):
    scenario = Scenario(incidents=[Incident(("delete", 1, 0), "interrupt")])
    holds_only_with_its_guard(
        scenario, "released", lambda: monkeypatch.setattr(story, "uninterrupted", lambda work: work)
    )


def test_only_the_driver_commits_a_snapshot(monkeypatch):
    scenario = Scenario(incidents=[Incident(("blobs", 1, 3), "suspend", (25, 0.1))])
    holds_only_with_its_guard(
        scenario, "all artifacts", lambda: monkeypatch.setattr(PodSession, "check_driver", lambda link: None)
    )


def test_tidying_spares_the_last_snapshot(monkeypatch):
    tidy = JobFiles.tidy
    holds_only_with_its_guard(
        Scenario(incidents=[Incident(6, "cancel")]),
        "the last snapshot is kept",
        lambda: monkeypatch.setattr(JobFiles, "tidy", lambda archive, key, kept: tidy(archive, key, None)),
    )


def test_the_reaper_ends_a_job_that_nobody_drives(monkeypatch):
    async def undecided(*_):
        return None

    holds_only_with_its_guard(
        Scenario(incidents=[Incident(2, "kill")]),
        "one end state",
        lambda: monkeypatch.setattr(reaper, "_outcome", undecided),
    )


def test_swaps_are_counted(monkeypatch):
    scenario = Scenario(quirks=[Quirks(ends_with=(1, Result("llm_errors", "vLLM died.", owner="host")))] * 3)
    holds_only_with_its_guard(
        scenario, "bounded swaps", lambda: monkeypatch.setattr(JobSteps, "_swaps", lambda steps, leases: [])
    )


def test_a_step_waits_out_the_database(monkeypatch):
    holds_only_with_its_guard(
        Scenario(engine=Engine(3, 8), incidents=[Incident(2, "database_out", (10,))]),
        "mild faults are survived",
        lambda: monkeypatch.setattr(driver, "PATIENCE_SECONDS", 0),
    )


def test_an_address_that_shows_in_a_later_listing_is_learnt(monkeypatch):
    bind = Lease.bind

    def only_until_listed(lease, pod):
        bind(lease, replace(pod, url="") if lease.id in listed else pod)
        if lease.listed:
            listed.add(lease.id)

    # The first listing shows the pod while its image is still being pulled, and so without an address.
    listed, slow = set(), Quirks(Host(boot_delay=1, proxy_lag=0))
    scenario = Scenario(quirks=[slow] * 3, providers="vast")
    monkeypatch.setattr(VastProvider, "capabilities", Capabilities(listing_seconds=0.5))
    holds_only_with_its_guard(
        scenario, "mild faults are survived", lambda: monkeypatch.setattr(Lease, "bind", only_until_listed)
    )
