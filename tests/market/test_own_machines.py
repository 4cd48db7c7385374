"""The ranking of the user's own machines beside rented pods."""

from dataclasses import replace

import pytest
from support.market import H100, L40S, catalog, demand, offer, params

from podlease.cli.output.describe import show
from podlease.cli.output.offer_table import best_offers
from podlease.market import properties as names
from podlease.market.demand import JobTime, own_machine_requirements
from podlease.market.offer import measured_offer
from podlease.market.ranking import rank
from podlease.models.sizing.fit import ModelNeeds
from podlease.providers.registry import provider_names

RTX_4090 = "NVIDIA GeForce RTX 4090"


def machine(host, model=None, gib=None):
    card = {names.MODEL: model, names.MEMORY: gib, names.CUDA_VERSION: "12.1", names.CAPABILITY: "8.9"}
    return replace(measured_offer("ssh", card if model else {}), machine_id=host)


MACHINES = [machine("no-gpu"), machine("small", RTX_4090, 23.9), machine("large", L40S, 45)]


def mixed(needs=None, **job):
    own = own_machine_requirements(params(**job), needs)
    return demand(needs, **job).model_copy(update={"own_providers": ("ssh",), "own_requirements": own})


def needing(gib):
    return ModelNeeds(gib, 0, "8.0")


@pytest.mark.parametrize(
    ("needs", "job", "hosts"),
    [
        (None, {}, ["small", "large"]),
        (None, {"tier": "large", "cloud": "SECURE", "max_price": 5}, ["small", "large"]),
        (30, {"model": "some/model"}, ["large"]),
        (None, {"gpu": "24GB"}, ["small", "large"]),
        (None, {"gpu": "L40S"}, ["large"]),
        (None, {"gpu": "H100"}, []),
    ],
)
def test_machines_that_fit_come_first_and_change_nothing_among_the_rented(needs, job, hosts):
    needs, rented = needs and needing(needs), catalog("SECURE", "COMMUNITY")
    accepted = rank([*rented, *MACHINES], mixed(needs, **job)).accepted
    assert [each.machine_id for each in accepted[: len(hosts)]] == hosts
    assert accepted[len(hosts) :] == rank(rented, demand(needs, **job)).accepted != []


def test_a_free_machine_that_would_not_end_in_time_gives_way_under_gpu_auto():
    times = [JobTime(gpu_type=name, seconds=1, in_time=name != RTX_4090) for name in (RTX_4090, H100)]
    timed = mixed(gpu="auto").model_copy(update={"types": (), "job_times": tuple(times)})
    assert rank([MACHINES[1], offer(H100, 0.5)], timed).accepted == [offer(H100, 0.5)]


def test_providers_are_ranked_together_by_price_within_each_step():
    prices = [("runpod", L40S, 0.86), ("vast", L40S, 0.6), ("vast", L40S, 0.9), ("vast", "NVIDIA L40", 0.3)]
    offers = [replace(offer(gpu, price), provider=name) for name, gpu, price in prices]
    assert [each.price_per_hour for each in rank(offers, demand()).accepted] == [0.6, 0.86, 0.9, 0.3]


def test_the_table_says_whose_each_offer_is_and_what_its_traffic_adds(capsys):
    vast = replace(offer(L40S, 0.8), provider="vast", traffic_usd=0.25)
    show(best_offers(rank([vast, offer(L40S), MACHINES[2]], mixed())))
    assert [line.split()[-5:] for line in capsys.readouterr().out.splitlines()] == [
        ["Provider", "Cloud", "USD/h", "Traffic", "Stock"],
        ["GB", "ssh", "large", "0.00", "-"],
        ["GB", "runpod", "SECURE", "0.86", "HIGH"],
        ["vast", "SECURE", "0.80", "+0.25", "HIGH"],
    ]


def test_a_stray_comma_names_no_further_provider():
    assert provider_names("ssh, ,RunPod,") == ["ssh", "runpod"]
