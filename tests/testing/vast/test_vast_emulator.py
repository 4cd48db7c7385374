"""The traps of Vast's API that podlease's own provider never steps into, and so never shows."""

import asyncio

import httpx
import pytest
from support.emulator import account_client, in_virtual_time
from support.vast import virtual_vast

from podlease.testing import Host
from podlease.testing.vast import Traps

BODY = {"image": "i", "disk": 72, "env": {"A": "1", "B": "x\ny"}, "runtype": "args", "onstart": "python3"}


async def create(client, ask=1081, **changes):
    return await client.put(f"/api/v0/asks/{ask}/", json=BODY | changes)


@in_virtual_time
async def test_the_apis_traps():
    async with virtual_vast(traps=Traps(least_gaps={})) as (emulator, _), account_client(emulator) as client:
        made = (await create(client, runtype="ssh")).json()
        (pod,), path = emulator.pods, f"/api/v0/instances/{made['new_contract']}"
        assert (pod.env, pod.command[0]) == ({"A": "1"}, "sleep")
        assert (await client.delete(path)).status_code == 308 and emulator.pods == [pod]
        assert (await client.get("/api/v0/instances/")).json()["error"] == "deprecated_endpoint"
        assert (await client.get(f"{path}/")).json()["instances"]["ports"] is None
        assert (await client.get("/api/v0/instances/5/")).json() == {"instances": None}
        assert "GPU conflict" in (await create(client)).json()["msg"]
        assert (await create(client, 1091, env="-e A=1")).json()["error"] == "invalid_args"
        assert (await client.post("/api/v0/bundles/", json={"num_gpus": 1})).status_code == 400

        low = (await create(client, 1091, price=0.01)).json()
        assert (low["success"], emulator.pods[1].billing) == (False, False)
        own_key = {"Authorization": f"Bearer {low['instance_api_key']}"}
        assert (await client.delete(f"{path}/", headers=own_key)).status_code == 403
        async with httpx.AsyncClient(transport=emulator.world.transport) as anyone:
            assert (await anyone.post(f"{emulator.api_url}/api/v0/bundles/", json={})).json()["offers"]


@in_virtual_time
async def test_an_outbid_instance_bills_for_its_disk_and_starts_again_by_itself():
    async with virtual_vast() as (emulator, _), account_client(emulator) as client:
        emulator.faults.host = Host(pull_seconds=3600)
        await create(client, price=0.3)
        (pod,), disk, pull = emulator.pods, 0.02, 21 * 0.002
        await asyncio.sleep(7200)
        emulator.outbid(pod.id, 3600)
        assert (pod.document()["actual_status"], pod.document()["next_state"]) == ("running", "stopped")
        await asyncio.sleep(3599)
        assert pod.document()["actual_status"] == "exited"
        assert emulator.bill()[pod.id] == pytest.approx(0.3 + 3 * disk + pull, abs=1e-3)
        await asyncio.sleep(10)
        assert (pod.status, pod.starts) == ("RUNNING", 2)
