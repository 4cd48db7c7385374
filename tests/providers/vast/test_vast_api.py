"""What the provider makes of Vast's answers. None may hide a pod that bills."""

import asyncio
from dataclasses import replace

import httpx
import pytest
from support.emulator import in_virtual_time
from support.vast import answering, calls_of, demand, pod_request, provider_for, rent, virtual_vast

from podlease.errors import InputError, JobError, NetworkError
from podlease.market.offer import Offer
from podlease.providers import CreateRefusedError, CreateUnclearError
from podlease.testing import Host
from podlease.testing.vast import Machine, Traps

OFFER = Offer("vast", "NVIDIA L40S", "COMMUNITY", 1, 0.5, None, 48, {}, id="1081")
MANY = [Machine(number, "L40S", 0.5) for number in range(1, 9)]


def always(status, body):
    return lambda _: httpx.Response(status, **{"text" if isinstance(body, str) else "json": body})


@pytest.mark.parametrize(
    ("status", "body", "raised", "says"),
    [
        (200, {"success": False}, CreateUnclearError, "200"),
        (200, {"success": False, "error": "no_such_ask"}, CreateUnclearError, "no_such_ask"),
        (200, {"success": True, "new_contract": None}, CreateUnclearError, "200"),
        (200, "<html>", CreateUnclearError, "no reason given"),
        (502, "bad gateway", CreateUnclearError, "bad gateway"),
        (410, {"error": "no_such_ask"}, CreateRefusedError, "no_such_ask"),
        (400, {"error": "invalid_args", "msg": "no_such_ask: gone"}, CreateRefusedError, "gone"),
        (400, {"msg": "GPU conflict"}, CreateRefusedError, "GPU conflict"),
        (403, {"error": "spend_rate_limit"}, CreateRefusedError, "spend_rate_limit"),
        (400, {"error": "insufficient_credit"}, JobError, "Add credit"),
        (400, {"error": "invalid_args", "msg": "too long"}, JobError, "no other offer would do"),
        (404, {"error": "auth_error"}, JobError, "Check VAST_API_KEY"),
        (429, "slow down", NetworkError, "slow down"),
    ],
)
@in_virtual_time
async def test_a_creates_answer_is_sorted_by_its_body(status, body, raised, says):
    async with answering(always(status, body)) as provider:
        with pytest.raises(raised, match=says):
            await provider.create(OFFER, pod_request())


@in_virtual_time
async def test_a_refusal_that_names_an_instance_gives_that_instance():
    async with virtual_vast(traps=Traps(stopped_creates=1)) as (emulator, provider):
        made = await rent(provider)
        (listed,) = await provider.list_instances()
        assert calls_of(emulator, "create")[0].response.json()["success"] is False
        assert (listed.instance_id, listed.status) == (made.instance_id, "stopped")


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (404, {"success": False, "error": "auth_error", "msg": "not_found"}),
        (404, "Not Found"),
        (401, {"msg": "Two Factor Authentication"}),
        (200, {"success": False}),
        (200, {}),
        (200, "<html>"),
        (308, ""),
        (410, {"error": "deprecated_endpoint"}),
        (429, {"detail": "too frequent"}),
    ],
)
@in_virtual_time
async def test_no_doubtful_answer_means_gone_or_empty(status, body):
    async with answering(always(status, body)) as provider:
        for call in (lambda: provider.delete("7"), provider.list_instances):
            with pytest.raises((InputError, NetworkError)):
                await call()


@in_virtual_time
async def test_a_wrong_key_is_named_and_its_404_is_not_a_deletion():
    async with virtual_vast() as (emulator, provider):
        made = await rent(provider)
        async with provider_for(emulator, "a-mistyped-key", emulator.world) as stranger:
            with pytest.raises(InputError, match=r"404.*Check VAST_API_KEY"):
                await stranger.delete(made.instance_id)
        assert [await provider.delete(made.instance_id) for _ in range(2)] == [True, False]


@in_virtual_time
async def test_a_key_that_two_factor_login_locks_out_is_found_before_a_create():
    async with virtual_vast(traps=Traps(two_factor=True)) as (_, provider):
        assert await provider.offers()
        with pytest.raises(InputError, match="vastai tfa login"):
            await provider.room_to_create()


@in_virtual_time
async def test_a_key_that_is_locked_out_later_in_a_servers_life_rents_nothing_more():
    async with virtual_vast() as (emulator, provider):
        await provider.room_to_create()
        await asyncio.sleep(86_400)
        emulator.traps.two_factor = True
        with pytest.raises(InputError, match="vastai tfa login"):
            await provider.room_to_create()


@in_virtual_time
async def test_many_pods_are_made_listed_and_destroyed_within_the_least_gaps():
    async with virtual_vast(machines=MANY, traps=Traps(page_size=3)) as (emulator, provider):
        offers = await provider.offers_for(demand(), ())
        made = await asyncio.gather(*(provider.create(each, pod_request(n)) for n, each in enumerate(offers)))
        listed = await provider.list_instances()
        assert [pod.lease_id for pod in listed] == [pod.lease_id for pod in made] and len(made) == 8
        await asyncio.gather(*(provider.delete(pod.instance_id) for pod in listed))
        assert (emulator.pods, {call.status for call in emulator.calls}) == ([], {200})


@in_virtual_time
async def test_jobs_that_start_together_do_their_waiting_before_they_are_given_room():
    async with virtual_vast(machines=MANY) as (emulator, provider):

        async def seconds_of_create(number, offer):
            await provider.room_to_create()
            began = emulator.world.now()
            await asyncio.create_task(provider.create(offer, pod_request(number)))
            return emulator.world.now() - began

        offers = await provider.offers_for(demand(), ())
        assert max(await asyncio.gather(*(seconds_of_create(*each) for each in enumerate(offers)))) < 1


@in_virtual_time
async def test_a_destroy_that_meets_another_processs_429_is_sent_again():
    async with virtual_vast() as (emulator, provider):
        first, second = await rent(provider, 1), await rent(provider, 2)
        async with provider_for(emulator, world=emulator.world) as other:
            await asyncio.gather(provider.delete(first.instance_id), other.delete(second.instance_id))
        assert [call.status for call in calls_of(emulator, "delete")] == [200, 429, 200]


@in_virtual_time
async def test_a_pod_has_an_address_only_once_it_runs_and_its_log_is_read_without_the_key():
    async with virtual_vast() as (emulator, provider):
        emulator.faults.host = Host(pull_seconds=60)
        made = await rent(provider)
        await asyncio.sleep(30)
        (pulling,) = await provider.list_instances()
        assert (made.url, pulling.url, pulling.status) == ("", "", "provisioning")
        assert len((await provider.start_report(made.instance_id)).pull_marks) > 5
        await asyncio.sleep(40)
        (running,) = await provider.list_instances()
        assert (running.url, running.is_ready) == ("https://vast.invalid:20001", True)


@pytest.mark.parametrize(
    ("row", "status"),
    [
        ({}, "provisioning"),
        ({"actual_status": "loading", "intended_status": "stopped", "next_state": "stopped"}, "stopped"),
        ({"actual_status": "running", "intended_status": "stopped", "next_state": "stopped"}, "stopped"),
        ({"actual_status": "exited"}, "stopped"),
        ({"actual_status": "exited", "intended_status": "running"}, "unresponsive"),
        ({"actual_status": "offline"}, "unresponsive"),
        ({"actual_status": "created", "status_msg": "Error: failed to inject CDI devices"}, "error"),
        ({"actual_status": "running ", "status_msg": "OCI runtime create failed"}, "running"),
        (
            {"actual_status": 3, "extra_env": 7, "ports": [5000], "dph_total": "x", "gpu_name": []},
            "provisioning",
        ),
    ],
)
@in_virtual_time
async def test_a_rows_states_make_one_status_and_its_label_gives_the_lease(row, status):
    rows = [{"id": 1, "label": f"p-j1 {'a' * 32}", **row}]
    async with answering(always(200, {"instances": rows})) as provider:
        (pod,) = await provider.list_instances()
        assert (pod.status, pod.name, pod.lease_id) == (status, "p-j1", "a" * 32)


@pytest.mark.parametrize(
    ("env", "says"),
    [
        ({"A": "two\nlines"}, "one line"),
        ({"CONTAINER_API_KEY": "x"}, "delete itself"),
        ({"A": "key=vast-emulator-account-key"}, "must stay off pods"),
        ({"A": "x" * 33_000}, "takes 32,000"),
    ],
)
@in_virtual_time
async def test_variables_that_vast_would_lose_or_that_must_stay_home_are_refused(env, says):
    async with virtual_vast() as (emulator, provider):
        with pytest.raises(InputError, match=says):
            await provider.create(OFFER, pod_request(**env))
        with pytest.raises(CreateRefusedError, match="registry"):
            await provider.create(OFFER, replace(pod_request(), registry="my-login"))
        assert emulator.calls == []
