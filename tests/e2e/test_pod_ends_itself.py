"""What a pod does when its controller has been killed."""

import signal

import pytest
from support.cli import until
from support.engines import ALL_ROUNDS, paths


def test_an_idle_local_pod_ends_with_its_lease_and_takes_its_daemons_along(cli):
    script = "echo a > $PODLEASE_OUTPUT_DIR/a; setsid sleep 600 & echo round=1; sleep 600"
    run = cli.start("run", cli.job(run=script, watchdogs={"lease": 8}))
    until(lambda: cli.has_snapshot("output/a"))
    run.kill()
    assert cli.local_processes()
    until(lambda: not cli.local_processes() and not list((cli.home / "pods").iterdir()))
    job = cli("status", 1, "--json").json
    assert (job["status"], job["reason"], paths(job)) == ("failed", "lease_expired", ["a"])


def test_a_working_pod_outlives_its_lease_and_attach_picks_it_up(cli, counter, runpod):
    run = cli.start("run", counter.job(pause_at=1, watchdogs={"lease": 8}))
    run.says("round=1")
    run.kill()
    (pod,) = runpod.pods
    events = cli.folder.parent / "pods" / pod.id / "disk" / "events.jsonl"
    waited = events.read_text().count("waiting")
    until(lambda: events.read_text().count("waiting") > waited + 50)  # 10 s of them
    counter.open_gate()
    job = cli("attach", 1, "--json").json
    assert (paths(job), counter.starts, len(runpod.history)) == (ALL_ROUNDS, [0], 1)
    assert cli("logs", 1).out.count("round=") == 3


def test_a_finished_pod_deletes_itself_after_its_hold_and_is_not_rented_again(cli, counter, runpod):
    run = cli.start("run", counter.job(pause_at=1, hold=1))
    until(lambda: cli.has_snapshot("round-1"))
    run.kill()
    counter.open_gate()
    until(lambda: not runpod.pods)
    job = cli("attach", 1, "--json", code=1).json
    assert (job["reason"], paths(job)) == ("lease_expired", ALL_ROUNDS[:1])
    assert [pod.deleted_by for pod in runpod.history] == ["pod"]


def test_a_busy_pod_deletes_itself_within_its_budget(cli, counter, runpod):
    budget = 0.008  # about half a minute
    run = cli.start("run", counter.job(pause_at=1, budget=budget))
    run.says("round=1")
    run.kill()
    until(lambda: not runpod.pods)
    assert runpod.history[0].deleted_by == "pod" and sum(runpod.bill().values()) <= budget


def test_a_pod_whose_key_cannot_delete_it_stops_itself_and_the_reaper_deletes_it(cli, runpod):
    runpod.faults.fail("delete", 403, caller="pod")
    run = cli.start("run", cli.job(run="echo up; sleep 600", watchdogs={"lease": 8}))
    run.says("\nup\n")
    run.kill()
    until(lambda: not runpod.pods[0].billing)
    assert cli("reap", "--json").json["closed_jobs"] == [1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_collects_releases_and_exits_130(cli, counter, number):
    run = cli.start("run", counter.job(pause_at=2), "--out", "out")
    run.says("round=2")
    run.signal(number)
    assert "Job 1 cancelled" in run.result(130).out
    assert sorted(path.name for path in (cli.folder / "out").iterdir()) == ALL_ROUNDS[:2]
    assert cli.local_processes() == []


def test_a_second_interrupt_skips_the_collecting_but_not_the_release(cli):
    script = "trap 'echo asked' TERM; echo up; while :; do sleep 0.1; done"
    run = cli.start("run", cli.job(run=script), "--json")
    run.says("\nup\n")
    run.signal(signal.SIGINT)
    run.says("asked")
    run.signal(signal.SIGINT)
    job = run.result(130).json
    assert (job["status"], job["pods"][0]["state"]) == ("cancelled", "gone")
    assert not list(cli.home.glob("jobs/*/*/manifest.json")) and cli.local_processes() == []
