"""Turns a demand into a few small searches, since Vast counts the rows that an account is given in a day."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from podlease.market.constraints.syntax import comparisons
from podlease.market.demand import Demand
from podlease.market.eligibility import check_eligibility
from podlease.market.gpus.names import find_types
from podlease.market.gpus.table import GPU_TYPES, same_class
from podlease.market.offer import LABEL_TOLERANCE, Offer, catalog_offer
from podlease.market.properties import describes_gpu, major_minor
from podlease.providers.vast.gpu_names import VAST_NAME_OF
from podlease.providers.vast.offers import LEAST_DISK_GB

# The searches of one demand share this many rows.
MAX_ROWS = 64
LEAST_RELIABILITY = 0.95
LEAST_DOWNLOAD_MBPS = 128
# A job can move more than was foreseen, so hosts that charge more than this for a GB are left out.
MOST_USD_PER_GB = 0.02
# Vast stops an instance when its host's offer ends, so the offer must outlast the job's timeout by this much.
_SPARE_SECONDS = 24 * 3600


def table_offer(gpu_type: str, demand: Demand, provider: str) -> Offer:
    """An offer of the type that is sold out, with all that the GPU table knows, at the job's highest price."""
    return catalog_offer(
        provider=provider,
        gpu_type=gpu_type,
        cloud=None if demand.cloud == "ALL" else demand.cloud,
        count=demand.count,
        price_per_hour=demand.max_price or 0.0,
        stock="NONE",
        memory_gb=None,
    )


def type_groups(demand: Demand) -> list[list[str]]:
    """The GPU types to search for, the preferred first. Each group is one search.

    A search gives the cheapest rows, so in a single one the small cards would crowd out all the others.
    """
    named = [gpu_type for name in demand.types for gpu_type in find_types(name)]
    # The table knows the cards, and nothing of what is asked of their hosts.
    of_cards = [
        each
        for each in demand.requirements
        if all(describes_gpu(test.name) for test in comparisons(each.node))
    ]
    of_card = demand.model_copy(update={"requirements": tuple(of_cards)})
    groups = defaultdict[int, list[str]](list)
    for gpu_type in VAST_NAME_OF:
        if gpu_type in named:  # It is searched for even if it can't do, so that the plan can say why.
            groups[0].append(gpu_type)
            continue
        number = _group_of(gpu_type, named, demand)
        if number is not None and not check_eligibility(table_offer(gpu_type, demand, ""), of_card).reasons:
            groups[number].append(gpu_type)
    return [groups[number] for number in sorted(groups)]


def _group_of(gpu_type: str, named: list[str], demand: Demand) -> int | None:
    """The group of a type that the demand does not name, or None if the ranking would refuse the type."""
    if not demand.types:
        memory = GPU_TYPES[gpu_type].memory_gb
        return 1 if memory <= 32 else 2 if memory <= 48 else 3
    if not demand.fallback:
        return None
    if any(same_class(gpu_type, each) for each in named):
        return 1
    return 2 if demand.types_from == "tier" else None


def searches(demand: Demand, countries: Sequence[str], groups: list[list[str]]) -> list[dict[str, Any]]:
    """The bodies of the searches, those for on-demand offers first."""
    common = _host_filters(demand, countries)
    bodies = [common | _type_filters(group) for group in groups]
    if demand.cloud_binding and demand.cloud != "ALL":
        bodies = [body | {"datacenter": {"eq": demand.cloud == "SECURE"}} for body in bodies]
    elif demand.cloud == "SECURE":  # The data centers are few and dear, so the cheapest rows may have none.
        bodies += [body | {"datacenter": {"eq": True}} for body in bodies[:1]]
    kinds = ("on-demand", "bid") if demand.spot else ("on-demand",)
    limit = MAX_ROWS // max(1, len(bodies) * len(kinds))
    return [body | {"type": kind, "limit": limit} for kind in kinds for body in bodies]


def _type_filters(gpu_types: list[str]) -> dict[str, Any]:
    least_gb = min(GPU_TYPES[gpu_type].memory_gb for gpu_type in gpu_types)
    return {
        "gpu_name": {"in": [VAST_NAME_OF[gpu_type] for gpu_type in gpu_types]},
        "gpu_ram": {"gte": math.floor(least_gb * (1 - LABEL_TOLERANCE) * 1024)},
    }


def _host_filters(demand: Demand, countries: Sequence[str]) -> dict[str, Any]:
    disk_gb = max(demand.disk_gb, LEAST_DISK_GB)
    filters: dict[str, Any] = {
        "rentable": {"eq": True},
        "rented": {"eq": False},
        "external": {"eq": False},
        "gpu_arch": {"eq": "nvidia"},
        "cpu_arch": {"eq": "amd64"},
        "num_gpus": {"eq": demand.count},
        "direct_port_count": {"gte": 1},
        "reliability": {"gte": LEAST_RELIABILITY},
        "duration": {"gte": math.ceil(demand.timeout) + _SPARE_SECONDS},
        "disk_space": {"gte": disk_gb},
        "inet_down": {"gte": demand.network_mbps or LEAST_DOWNLOAD_MBPS},
        "inet_down_cost": {"lte": MOST_USD_PER_GB},
        "inet_up_cost": {"lte": MOST_USD_PER_GB},
        "allocated_storage": disk_gb,
        "order": [["dph_total", "asc"]],
    }
    if not demand.unverified_hosts:
        filters["verified"] = {"eq": True}
    if countries:
        filters["geolocation"] = {"in": sorted({code.upper() for code in countries})}
    if floor := major_minor(demand.min_cuda):
        # As a float, 12.10 would be below 12.9. The ranking compares the versions properly.
        filters["cuda_max_good"] = {"gte": floor[0] + min(floor[1], 9) / 10}
    return filters
