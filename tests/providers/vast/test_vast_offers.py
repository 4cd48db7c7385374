"""Vast's offers for a demand, and the daily quota of search results."""

import asyncio
import json

import httpx
import pytest
from support.emulator import in_virtual_time
from support.vast import answering, calls_of, demand, pod_request, rent, virtual_vast

from podlease.leasing.instance import ThrottledError
from podlease.market import properties as names
from podlease.market.demand import open_demand
from podlease.market.gpus.table import GPU_TYPES
from podlease.market.ranking import rank
from podlease.providers import CreateRefusedError
from podlease.providers.vast.gpu_names import GPU_TYPE_OF
from podlease.testing.vast import MACHINES, Machine, Traps
from podlease.testing.vast.machines import search


async def machines_for(provider, wanted, countries=()):
    return [
        int(each.machine_id) for each in rank(await provider.offers_for(wanted, countries), wanted).accepted
    ]


def test_each_name_stands_for_a_card_of_the_table():
    assert set(GPU_TYPE_OF.values()) <= set(GPU_TYPES)


@pytest.mark.parametrize(
    ("gpu_type", "changes", "countries", "found"),
    [
        ("L40S", {}, (), [108, 110, 109, 111]),  # 112's offer ends too soon, and 113's driver is too old.
        ("L40S", {"network_mbps": 1000}, (), [109]),
        ("L40S", {}, ("de", "FR"), [110, 109]),
        ("L40S", {"cloud": "SECURE", "cloud_binding": True}, (), [109, 111]),
        ("L40S", {"cloud": "COMMUNITY", "cloud_binding": True}, (), [108, 110]),
        ("L40S", {"count": 4}, (), [109]),
        ("4090", {}, (), [102, 106]),  # 103 is unverified, 104 has no port, and 105's traffic is too dear.
        ("4090", {"unverified_hosts": True}, (), [103, 102, 106]),
        ("A100", {}, (), [115]),  # 114 has the card of 40 GB.
        ("H100", {}, (), [116]),  # 117 is unreliable.
    ],
)
@in_virtual_time
async def test_the_server_filters_by_the_demand(gpu_type, changes, countries, found):
    async with virtual_vast() as (emulator, provider):
        assert await machines_for(provider, demand(gpu_type, **changes), countries) == found
        sent = [row["machine_id"] for call in emulator.calls for row in call.response.json()["offers"]]
        assert sorted(sent) == sorted(found)
        assert emulator.rows_today <= 64


@in_virtual_time
async def test_an_offer_has_gap_35_properties_and_its_hosts_own():
    async with virtual_vast() as (_, provider):
        usual, rebuilt = await provider.offers_for(demand("4090"), ())
        assert (usual.memory_gb, rebuilt.memory_gb, rebuilt.properties[names.REAL_MEMORY]) == (24, 48, 47.99)
        assert [usual.properties[name] for name in (names.MODEL, names.CAPABILITY, names.CUDA_VERSION)] == [
            "NVIDIA GeForce RTX 4090",
            "8.9",
            "13.0",
        ]
        assert await machines_for(provider, open_demand("(podlease.host.download.mbps>=6000)")) == [116]


@in_virtual_time
async def test_cheap_small_cards_crowd_out_neither_large_ones_nor_data_centers():
    crowd = [Machine(number, "RTX 3090", 0.1) for number in range(200, 300)]
    async with virtual_vast(machines=[*crowd, *MACHINES]) as (_, provider):
        assert 116 in await machines_for(provider, open_demand(None))
    crowd = [Machine(number, "L40S", 0.1) for number in range(200, 300)]
    async with virtual_vast(machines=[*crowd, *MACHINES]) as (_, provider):
        assert (await machines_for(provider, demand(cloud="SECURE")))[0] == 109


@pytest.mark.parametrize(
    ("use", "order"),
    [
        ({}, [1, 2, 3]),
        ({"disk_gb": 500}, [2, 3, 1]),
        ({"download_gb": 200}, [1, 3, 2]),
        ({"download_gb": 200, "expected_seconds": 36_000}, [1, 2, 3]),
    ],
)
@in_virtual_time
async def test_disk_and_traffic_decide_between_offers(use, order):
    machines = [
        Machine(1, "L40S", 0.40, storage_cost=0.9, traffic_cost=0),
        Machine(2, "L40S", 0.45, storage_cost=0.1, traffic_cost=0.001),
        Machine(3, "L40S", 0.60, storage_cost=0.1, traffic_cost=0),
    ]
    async with virtual_vast(machines=machines) as (_, provider):
        assert await machines_for(provider, demand(**use)) == order


@in_virtual_time
async def test_a_row_that_cannot_be_priced_is_left_out_and_hides_no_other():
    (good,) = search([MACHINES[9]], {})
    rows = [
        None,
        {},
        good | {"dph_base": None},
        good | {"inet_down_cost": -1},
        good | {"gpu_name": "New"},
        good,
    ]
    async with answering(lambda _: httpx.Response(200, json={"offers": rows})) as provider:
        assert [offer.machine_id for offer in await provider.offers()] == ["110"]


@in_virtual_time
async def test_a_bid_is_sent_with_its_price_and_only_where_it_saves_money():
    async with virtual_vast() as (emulator, provider):
        offers = await provider.offers_for(demand(spot=True), ())
        assert {offer.machine_id for offer in offers if offer.spot} == {"108", "109", "111"}
        await rent(provider, spot=True)
        assert json.loads(calls_of(emulator, "create")[0].request.content)["price"] == pytest.approx(
            0.3162, 1e-3
        )
        (pod,) = await provider.list_instances()
        assert pod.price_per_hour == pytest.approx(min(offer.price_per_hour for offer in offers), abs=1e-5)


@in_virtual_time
async def test_a_job_that_waits_for_stock_searches_every_ten_minutes_in_the_end():
    async with virtual_vast() as (emulator, provider):
        emulator.faults.no_stock.add("NVIDIA L40S")
        wanted = demand(fallback=False)
        for _ in range(0, 6 * 3600, 30):
            (sold_out,) = await provider.offers_for(wanted, ())
            await asyncio.sleep(30)
        assert not sold_out.in_stock
        assert 30 < len(emulator.calls) <= 42
        with pytest.raises(CreateRefusedError, match="no free machine"):
            await provider.create(sold_out, pod_request())


@in_virtual_time
async def test_past_the_quota_old_offers_serve_and_no_search_is_sent_until_midnight():
    async with virtual_vast(traps=Traps(daily_rows=64)) as (emulator, provider):
        await asyncio.sleep(86_400 - emulator.world.now() % 86_400 + 1)
        first = await provider.offers_for(demand(), ())
        await asyncio.sleep(3600)
        assert await provider.offers_for(demand(), ()) == first
        with pytest.raises(ThrottledError, match="daily quota") as refusal:
            await provider.offers_for(demand("H100"), ())
        assert [call.status for call in emulator.calls].count(429) == 1
        await asyncio.sleep(refusal.value.seconds)
        assert await machines_for(provider, demand("H100", fallback=False)) == [116]


@in_virtual_time
async def test_two_jobs_of_one_process_do_not_ask_for_the_same_machine():
    async with virtual_vast() as (emulator, provider):
        offer = (await provider.offers_for(demand(), ()))[0]
        await provider.create(offer, pod_request(1))
        with pytest.raises(CreateRefusedError):
            await provider.create(offer, pod_request(2))
        assert offer not in await provider.offers_for(demand(), ())
        assert len(calls_of(emulator, "create")) == 1
