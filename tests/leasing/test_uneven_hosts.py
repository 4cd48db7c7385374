"""Slow pulls, restart loops, failed hosts, throttled catalogs and dear hosts, in virtual time."""

import asyncio
import io
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support.emulator import FEW_TYPES, in_virtual_time, virtual_runpod
from support.simulation.pods import Engine, Quirks
from support.simulation.rig import Rig

from podlease.errors import InputError, NetworkError
from podlease.jobs.file.load import JobFile
from podlease.jobs.inputs.pack import pack_inputs
from podlease.leasing.failed_hosts import failed_last, good_data_centers
from podlease.leasing.instance import FailedHost, GPUProviderConfig
from podlease.leasing.market_search import search_market
from podlease.lifecycle.planning.planner import plan_job
from podlease.lifecycle.planning.submit import submit
from podlease.market.demand import Demand
from podlease.market.offer import Offer
from podlease.market.ranking import rank
from podlease.pod import boot
from podlease.providers.runpod.system_log import read_system_log
from podlease.testing import Host
from podlease.world import monotonic

SHORT_BOOT = {"boot": 60}


async def plan_and_submit(rig, folder, **job):
    async def work(context):
        job_file = JobFile.of({"run": "engine", "gpu": "L40S", **job}, folder)
        plan = await plan_job(context, job_file, pack_inputs(job_file, folder / "inputs.tar"), {})
        await submit(context, plan, folder / "inputs.tar", runner="direct")
        return plan

    return await rig.start("command", work).task


def lifetimes(rig):
    return [pod.billed_seconds(rig.now()) for pod in rig.emulator.history]


@in_virtual_time
async def test_a_pull_that_advances_is_waited_for():
    async with Rig(quirks=[Quirks(Host(pull_seconds=280))]) as rig:
        job = await rig.run(watchdogs=SHORT_BOOT)
        assert (job.status, len(job.pods)) == ("completed", 1)
        assert "The host is pulling the image. While that advances, it has up to 5m00s." in rig.notices()


@pytest.mark.parametrize(
    ("host", "lives", "says"),
    [
        (Host(pull_seconds=9000), (300, 320), "took over 300 s to pull"),
        (Host(pull_seconds=50, boot_delay=9000), (110, 145), "60 s after the image pull last advanced"),
    ],
    ids=["endless", "stalled"],
)
@in_virtual_time
async def test_a_pull_that_fails_on_community_is_followed_by_secure(host, lives, says):
    async with Rig(quirks=[Quirks(host)]) as rig:
        job = await rig.run(watchdogs=SHORT_BOOT)
        first, second = rig.emulator.history
        assert (job.status, first.cloud, second.cloud) == ("completed", "COMMUNITY", "SECURE")
        assert first.gpu == second.gpu
        assert lives[0] <= lifetimes(rig)[0] <= lives[1]
        assert says in rig.db.leases.of_job(1)[0].end_message


@in_virtual_time
async def test_a_pull_ends_with_the_budget():
    async with Rig(quirks=[Quirks(Host(pull_seconds=280))]) as rig:
        job = await rig.run(watchdogs=SHORT_BOOT, budget=0.04)
        assert job.reason == "budget"
        assert sum(rig.emulator.bill().values()) <= 0.04


@pytest.mark.parametrize(("pull_seconds", "spared"), [(290, True), (30, False)])
@in_virtual_time
async def test_the_reaper_spares_a_pull_only_while_it_advances(pull_seconds, spared):
    async with Rig(quirks=[Quirks(Host(pull_seconds=pull_seconds, boot_delay=9000))]) as rig:
        driver = rig.drive(await rig.submit(watchdogs=SHORT_BOOT))
        await asyncio.sleep(10)
        driver.kill()
        await asyncio.sleep(240)
        await rig.sweep().task
        assert bool(rig.emulator.pods) == spared


@in_virtual_time
async def test_a_restart_loop_is_paid_for_once():
    async with Rig(quirks=[Quirks(Host(restart_delay=17), crashes_after=0)] * 3) as rig:
        job = await rig.run(image="acme/bare:1")
        assert (job.reason, rig.emulator.pods) == ("image_failed", [])
        assert "acme/bare:1" in job.message and "container exited" in job.message
        assert lifetimes(rig) == [pytest.approx(60, abs=10)]


@pytest.mark.parametrize(("version", "reason", "pods"), [((3, 10), "image_failed", 1), (None, "bad_host", 3)])
@in_virtual_time
async def test_an_image_with_an_old_python_is_paid_for_once(monkeypatch, tmp_path, version, reason, pods):
    variables = {"POD_DIR": tmp_path, "DEADLINE": 0, "POD_LEASE_SECONDS": 0}
    for name, value in variables.items():
        monkeypatch.setenv(f"PODLEASE_{name}", str(value))
    monkeypatch.setattr(boot, "authorized", lambda header: True)
    pod = boot.Boot()
    pod.error = "installing the agent failed"
    if version is not None:
        monkeypatch.setattr(boot, "sys", SimpleNamespace(version_info=version, version="3.10.12"))
        with pytest.raises(OSError, match=r"needs 3\.11") as failure:
            pod.supervise(None)
        pod.error = str(failure.value)

    def answer_as_boot(route, status, body):
        return pod.route(route, {}, io.BytesIO()) if route == "GET /health" else (status, body)

    async with Rig(quirks=[Quirks(tamper=answer_as_boot)] * 3) as rig:
        job = await rig.run(image="acme/old:1")
        assert (job.reason, len(job.pods), rig.emulator.pods) == (reason, pods, [])
        assert pod.error in job.message


@in_virtual_time
async def test_community_is_refused_with_countries_as_its_pods_have_no_known_place(tmp_path):
    async with Rig() as rig:
        with pytest.raises(InputError, match="COMMUNITY pods have no known place"):
            await plan_and_submit(rig, tmp_path, cloud="COMMUNITY", countries=["US"])


@in_virtual_time
async def test_a_restart_loop_is_the_hosts_fault_once_the_image_has_started_elsewhere():
    async with Rig(quirks=[Quirks(free_disk=10), Quirks(Host(restart_delay=17), crashes_after=0)]) as rig:
        job = await rig.run()
        assert [pod.end_reason for pod in job.pods] == ["bad_host", "bad_host", "completed"]


@pytest.mark.parametrize(
    ("error", "starts"),
    [('exec: "python3": executable file not found in $PATH', 3), ("nvidia-container-cli: driver error", 0)],
)
def test_failed_starts_count_against_the_image_only_if_it_is_their_cause(error, starts):
    lines = ["start container for acme/bare:1: begin", f"error starting container: {error}"] * 3
    assert read_system_log(lines).starts == starts


def test_only_a_layer_that_gets_further_is_headway():
    def marks(*lines):
        return read_system_log(lines).pull_marks

    step = "0123456789ab Downloading [=>   ] 1.5GB/9GB"
    assert marks(f"2026-01-01T10:00:00Z {step}") == marks(f"2026-01-01T10:09:00Z {step}") != frozenset()
    assert marks(step.replace("1.5", "1.6")) - marks(step)
    assert not marks("pending image pull acme/bare:1", "0123456789ab Retrying in 5 seconds")


@in_virtual_time
async def test_the_next_job_avoids_a_failed_host_for_an_hour(tmp_path):
    async with Rig(quirks=[Quirks(free_disk=10)]) as rig:
        await rig.run(gpu="L40S")
        plan = await plan_and_submit(rig, tmp_path)
        await rig.drive(2).task
        await asyncio.sleep(3600)
        await rig.run(gpu="L40S")
        assert plan.ranking.first_choice.cloud == "SECURE"
        assert [pod.cloud for pod in rig.emulator.history] == ["COMMUNITY", "SECURE", "SECURE", "COMMUNITY"]


def machine(name, **facts):
    return Offer("market", "H100", None, 1, 2.0, None, 80, {}, id=name, machine_id=name, **facts)


def test_a_failed_machine_goes_last_and_its_neighbours_do_not():
    offers = [machine(name, data_centers=("SE",)) for name in "abc"]
    failed = (FailedHost("market", "H100", None, "SE", "a"), FailedHost("other", "H100", None, "SE", "b"))
    config = GPUProviderConfig("H100", failed_hosts=failed)
    assert [offer.id for offer in failed_last(offers, config)] == ["b", "c", "a"]
    assert good_data_centers(offers[1], config) == ("SE",)


def test_an_offer_known_to_be_slower_than_the_jobs_network_is_refused():
    offers = [machine("slow", download_mbps=90), machine("fast", download_mbps=900), machine("unknown")]
    ranking = rank(offers, Demand(network_mbps=500))
    assert [offer.id for offer in ranking.accepted] == ["fast", "unknown"]
    assert ranking.refused[0].reasons == ["downloads at 90 Mbps; the job asks for 500"]


@in_virtual_time
async def test_a_job_with_countries_is_not_sent_where_its_place_is_unknown():
    async with Rig() as rig:
        anywhere, in_germany = await rig.run(), await rig.run(countries=["DE"])
        assert [(pod.cloud, pod.data_center) for pod in anywhere.pods] == [("COMMUNITY", None)]
        assert [(pod.cloud, pod.data_center) for pod in in_germany.pods] == [("SECURE", "EU-DE-1")]


@pytest.mark.parametrize(
    ("retry_after", "seconds", "wait_seconds"), [(2, 15, 0), (50, 90, 0), (300, 400, 900)]
)
@in_virtual_time
async def test_a_throttled_catalog_is_waited_out_as_told(retry_after, seconds, wait_seconds):
    async with virtual_runpod(gpu_types=FEW_TYPES) as (emulator, provider):
        emulator.faults.retry_after = retry_after
        throttle = emulator.faults.fail("catalog", 429, seconds=seconds)
        assert (await search_market([provider], Demand(), (), wait_seconds=wait_seconds)).offers
        assert throttle.hits <= seconds / retry_after + 1


@in_virtual_time
async def test_a_catalog_that_stays_throttled_is_given_up():
    async with virtual_runpod(gpu_types=FEW_TYPES) as (emulator, provider):
        emulator.faults.fail("catalog", 429)
        began = monotonic()
        with pytest.raises(NetworkError, match="429"):
            await search_market([provider], Demand(), ())
        assert 110 < monotonic() - began < 135


@pytest.mark.parametrize("status", [401, 403])
@in_virtual_time
async def test_a_pod_whose_key_is_refused_is_flagged(status):
    async with Rig() as rig:
        rig.faults.fail("get", status, caller="pod")
        assert (await rig.run()).status == "completed"
        assert any(f"refused the pod's own key ({status})" in text for text in rig.notices())


@pytest.mark.parametrize(
    ("refusals", "paths", "status"),
    [
        (1, ["/v2/pods/ID", "/graphql"], "TERMINATED"),
        (2, ["/v2/pods/ID", "/graphql", "/v2/pods/ID/action"], "EXITED"),
    ],
)
@in_virtual_time
async def test_a_pod_that_may_not_delete_itself_tries_graphql_and_then_stops(refusals, paths, status):
    async with Rig(quirks=[Quirks(stalls=1)]) as rig:
        rig.faults.fail("delete", 403, times=refusals, caller="pod")
        driver = rig.drive(await rig.submit())
        await asyncio.sleep(6)
        driver.kill()
        await asyncio.sleep(700)
        [pod] = rig.emulator.history
        urls = [call.request.url for call in rig.emulator.calls if call.own_pod and call.call != "get"]
        assert [url.path.replace(pod.id, "ID") for url in urls] == paths
        assert {url.host for url in urls} == {"runpod.invalid"}
        assert pod.status == status


@pytest.mark.parametrize("cause", ["dear host", "risen price", "unanswered create"])
@in_virtual_time
async def test_a_job_never_costs_more_than_was_shown(tmp_path, cause):
    host = Host(cost_factor=1 if cause == "risen price" else 4)
    async with Rig(Engine(100, 60), [Quirks(host), Quirks(host)]) as rig:
        plan = await plan_and_submit(rig, tmp_path, timeout=1500, watchdogs={"boot": 30, "swaps": 0})
        if cause == "risen price":
            types = rig.emulator.of["runpod"]._fleet.gpu_types
            types.update({name: replace(gpu, secure=3.4, community=3.4) for name, gpu in types.items()})
        elif cause == "unanswered create":
            rig.faults.fail("create", times=1, takes_effect=True, late=60)
        await rig.drive().task
        assert (rig.job().reason, rig.emulator.pods) == ("budget", [])
        assert 0.5 * plan.worst_case_usd < sum(rig.emulator.bill().values()) <= plan.worst_case_usd
