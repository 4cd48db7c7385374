"""`podlease doctor --live` on the emulator, whose pods are real processes."""

import os
import pty
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.cli import until

from podlease.db.connections import Connections, DatabaseError
from podlease.doctor import proofs, trial
from podlease.testing import Host, serve_vast

LIVE = ("doctor", "--live", "--yes", "--json")


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(proofs, "LAST_SECONDS", 1)
    monkeypatch.setattr("podlease.leasing.release.PATIENCE_SECONDS", 1)


@pytest.fixture
def pulling(runpod):
    """Pods that bill, and never get as far as running anything."""
    runpod.faults.host = Host(boot_delay=3600)


def steps(ran):
    return [ran.statuses[name] for name in trial.STEPS]


def deleters(runpod):
    return [pod.deleted_by for pod in runpod.history]


def test_the_cheapest_pod_passes_deletes_itself_and_is_counted(podlease, runpod, closed_bucket):
    cheapest = podlease("offers", "--provider", "runpod", "--json").json["offers"][0]
    ran = podlease(*LIVE, env=closed_bucket, code=2)
    (pod,) = runpod.history
    assert steps(ran) == ["ok"] * 6 and ran.statuses["bucket"] == "failed"
    assert (pod.deleted_by, pod.cost) == ("pod", cheapest["price_per_hour"])
    assert pod.request["image"].startswith("vllm/vllm-openai") and runpod.api_key not in str(pod.request)
    assert all(
        call.at > pod.deleted_at for call in runpod.calls if (call.call, call.caller) == ("delete", "account")
    )
    assert pod.gpu.id in ran.of("hardware") and ran.json["job"]["status"] == "completed"
    most = float(ran.err.partition("The most it can cost is $")[2].partition(",")[0])
    # Even a pod that nobody ever reaches has a deadline within that.
    assert (float(pod.env["PODLEASE_DEADLINE"]) - pod.created_at) * pod.cost / 3600 <= most < 0.2
    assert runpod.bill()[pod.id] <= podlease("costs", "--json").json["total"]["total_usd"] + 1e-6 < most


def test_each_named_provider_has_a_trial_and_one_that_fails_stops_no_other(
    cli, podlease, runpod, ssh, tmp_path
):
    box = ssh.add_host()
    runpod.faults.no_balance = True
    with serve_vast(folder=tmp_path / "vast") as vast:
        ran = podlease(*LIVE, env=ssh.env | vast.env | {"PODLEASE_PROVIDER": "runpod,ssh,vast"}, code=1)
        assert deleters(vast) == ["pod"]
    assert ran.statuses["runpod/rent"] == "failed"
    assert [ran.statuses[f"vast/{name}"] for name in trial.STEPS] == ["ok"] * 6
    assert {ran.statuses[f"ssh/{name}"] for name in trial.STEPS if name != "hardware"} == {"ok"}
    assert [job["provider"] for job in ran.json["jobs"]] == ["runpod", "ssh", "vast"]
    until(box.is_clean)


@pytest.fixture
def closed_bucket(hub):
    """Settings whose bucket is no S3 service, which the trial must not need."""
    return {"MINIO_ENDPOINT": hub.url, "MINIO_ACCESS_KEY": "a", "MINIO_SECRET_KEY": "s", "MINIO_BUCKET": "b"}


def test_nothing_is_rented_without_a_terminal_or_yes_or_with_a_bad_key(cli, podlease, runpod):
    ran = podlease("doctor", "--live", code=2)
    assert "Add --yes" in ran.out and "The most it can cost is $" in ran.err
    assert "First mend: runpod" in podlease(*LIVE, env={"RUNPOD_API_KEY": "mistyped"}, code=2).of("rent")
    assert "set RUNPOD_API_KEY" in podlease(*LIVE, env={"RUNPOD_API_KEY": ""}, code=2).of("rent")
    assert runpod.history == [] and cli.query("SELECT * FROM jobs") == []


@pytest.mark.parametrize(("answer", "code", "creates"), [("\n", 130, 0), ("y\n", 1, 1)])
def test_on_a_terminal_it_states_the_cost_and_asks(podlease, runpod, monkeypatch, answer, code, creates):
    runpod.faults.no_balance = True
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "r+b", buffering=0) as terminal, os.fdopen(theirs) as stdin:
        with os.fdopen(os.dup(theirs), "w") as stderr, monkeypatch.context() as patch:
            patch.setattr(sys, "stdin", stdin)
            patch.setattr(sys, "stderr", stderr)
            terminal.write(answer.encode())
            podlease("doctor", "--live", code=code)
        shown = b""
        while b"Rent it? [y/N]" not in shown:
            shown += terminal.read(4096)
    assert b"The most it can cost is $" in shown.partition(b"Rent it?")[0]
    assert sum(call.call == "create" for call in runpod.calls) == creates


def test_a_wrong_gpu_fails_and_a_pod_that_can_only_stop_itself_is_deleted_for_it(podlease, runpod):
    runpod.faults.host = Host(gpu="NVIDIA L4")
    runpod.faults.fail("delete", 403, caller="pod")
    ran = podlease(*LIVE, code=1)
    assert steps(ran) == ["ok", "ok", "ok", "failed", "failed", "ok"] and deleters(runpod) == ["account"]
    assert "GPU is NVIDIA L4" in ran.of("hardware") and "stopped instead" in ran.of("self-deletion")
    assert (ran.json["job"]["status"], ran.json["job"]["reason"]) == ("failed", "trial_failed")


def test_a_pod_whose_own_key_is_refused_is_deleted_for_it(podlease, runpod, monkeypatch):
    monkeypatch.setattr(proofs, "VANISH_SECONDS", 2)
    runpod.faults.fail("any", 401, caller="pod")
    said = podlease(*LIVE, code=1).of("self-deletion")
    assert "DID NOT delete or stop itself" in said and "refuses the pod's own key (401)" in said
    assert deleters(runpod) == ["account"]


def test_a_delete_that_cannot_be_confirmed_exits_3_with_the_pod_and_its_price(podlease, runpod, monkeypatch):
    monkeypatch.setitem(trial._WATCHDOGS, "boot", 1)
    runpod.faults.host = Host(never_starts="manifest unknown")
    failure = runpod.faults.fail("delete", 500)
    ran = podlease(*LIVE, code=3)
    (pod,) = runpod.pods
    assert steps(ran) == ["ok", "failed", "not_checked", "not_checked", "not_checked", "failed"]
    assert "manifest unknown" in ran.of("boot")
    assert f"pod {pod.id} ({pod.gpu.id}, ${pod.cost:.2f} an hour)" in ran.err
    assert pod.id in podlease("doctor", code=3).out
    failure.end()
    assert f"Deleted pod {pod.id}" in podlease("reap").out
    podlease("doctor")


def test_with_no_stock_nothing_is_rented(podlease, runpod):
    runpod.faults.no_stock |= {"SECURE", "COMMUNITY"}
    ran = podlease(*LIVE, code=1)
    assert "try again later" in ran.of("rent") and ran.of("clean-up") == "ok: Nothing was rented."
    assert runpod.history == []


def test_the_pod_is_deleted_though_the_database_goes_out_as_it_is_made(
    podlease, runpod, pulling, monkeypatch
):
    read = Connections.read

    def failing(database):
        if runpod.history:
            raise DatabaseError("The database failed.")
        return read(database)

    with monkeypatch.context() as patch:
        patch.setattr(Connections, "read", failing)
        assert "could not be recorded" in podlease(*LIVE, code=1).of("clean-up")
    assert deleters(runpod) == ["account"]


def during(podlease, moment, act, *, code):
    """Run the trial, and act from another thread once `moment` is true."""
    with ThreadPoolExecutor(1) as thread:
        acted = thread.submit(lambda: until(moment) and act())
        ran = podlease(*LIVE, code=code)
        acted.result()
    return ran


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)


def test_an_interrupt_while_the_create_is_unanswered_finds_the_pod_and_deletes_it(podlease, runpod, pulling):
    runpod.faults.fail("create", "hang", takes_effect=True)
    ran = during(podlease, lambda: runpod.pods, interrupt, code=130)
    assert ran.json["job"]["status"] == "cancelled" and deleters(runpod) == ["account"]


def test_an_interrupt_while_the_pod_is_watched_proves_nothing_and_deletes_it(podlease, runpod):
    refusal = runpod.faults.fail("delete", 500, caller="pod")
    ran = during(podlease, lambda: refusal.hits, interrupt, code=130)
    assert steps(ran) == ["ok", "ok", "ok", "ok", "not_checked", "ok"] and deleters(runpod) == ["account"]


def test_a_pod_that_is_lost_before_its_deadline_is_no_proof(podlease, runpod, monkeypatch):
    prove = proofs.prove_hardware

    def then_lost(report, link):
        runpod.delete(link.lease.pod_id)
        return prove(report, link)

    monkeypatch.setattr(proofs, "prove_hardware", then_lost)
    monkeypatch.setattr(proofs, "VANISH_SECONDS", 1)
    assert podlease(*LIVE, code=1).of("self-deletion").startswith("failed: Not proved")


def test_interrupts_during_the_release_do_not_stop_it(podlease, runpod, pulling, monkeypatch):
    monkeypatch.setattr("podlease.leasing.release.PATIENCE_SECONDS", 90)
    failure = runpod.faults.fail("delete", 500)

    def insist():
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGINT):
            tried = failure.hits
            os.kill(os.getpid(), number)
            until(lambda tried=tried: failure.hits > tried)
        failure.end()

    ran = during(podlease, lambda: runpod.pods, insist, code=130)
    assert "can't be skipped" in ran.err and ran.json["job"]["pods"][0]["state"] == "gone"


def test_reap_leaves_a_running_trial_alone_and_deletes_a_killed_ones_pod(cli, podlease, runpod, pulling):
    runpod.faults.fail("create", "hang", takes_effect=True)  # so only the lease can lead to the pod
    run = cli.start(*LIVE)
    (pod,) = until(lambda: runpod.pods)
    podlease("reap")
    assert runpod.pods == [pod]
    run.kill()
    podlease("reap")
    assert deleters(runpod) == ["account"]
    assert podlease("status", 1, "--json").json["status"] == "cancelled"
    assert podlease("costs", "--json").json["total"]["pods"] == 1


def test_a_cancel_from_elsewhere_ends_the_trial(cli, podlease, runpod, pulling):
    def cancel():
        database = Connections(f"sqlite:///{cli.home / 'podlease.db'}")
        with database.write() as connection:  # all that the dashboard's button does
            connection.exec_driver_sql("UPDATE jobs SET cancel_asked_at = 1")
        database.close()

    ran = during(podlease, lambda: runpod.pods, cancel, code=130)
    assert ran.json["job"]["status"] == "cancelled" and deleters(runpod) == ["account"]
