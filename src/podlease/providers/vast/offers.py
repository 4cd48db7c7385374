"""Reads the rows of Vast's search as offers, priced for one job's disk and traffic."""

from dataclasses import replace
from typing import Any

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, PositiveInt, ValidationError

from podlease.market import properties as names
from podlease.market.demand import Demand
from podlease.market.gpus.table import GPU_TYPES
from podlease.market.offer import LABEL_TOLERANCE, Offer, catalog_offer
from podlease.providers.vast.answers import printable
from podlease.providers.vast.gpu_names import GPU_TYPE_OF

# The size of the default image. Its pull is taken to be billed as traffic, which Vast does not say.
IMAGE_GB = 21
LEAST_DISK_GB = 8
# A bid is this much above the lowest that would win now, since the lowest loses to the next bidder.
BID_MARGIN = 1.15
_HOURS_A_MONTH = 720


class _Row(BaseModel):
    """One offer of Vast's: some GPUs of one machine."""

    model_config = ConfigDict(allow_inf_nan=False, str_strip_whitespace=True)

    id: PositiveInt
    machine_id: int
    gpu_name: str
    num_gpus: PositiveInt
    gpu_ram: NonNegativeFloat  # MiB for each GPU
    dph_base: NonNegativeFloat
    storage_cost: NonNegativeFloat
    inet_down_cost: NonNegativeFloat
    inet_up_cost: NonNegativeFloat
    min_bid: NonNegativeFloat | None = None
    cuda_max_good: float | None = None
    inet_down: float | None = None
    inet_up: float | None = None
    reliability: float | None = None
    cpu_ram: float | None = None
    cpu_cores_effective: float | None = None
    verification: str | None = None
    hosting_type: int | None = None
    geolocation: str | None = None


def read_offer(found: Any, demand: Demand, provider: str, *, as_bid: bool) -> Offer | None:
    """The row's offer, or None if the row can't be read or priced, or is not the card that its name says."""
    try:
        row = _Row.model_validate(found)
    except ValidationError:
        return None
    gpu, gib = GPU_TYPES.get(GPU_TYPE_OF.get(row.gpu_name, "")), row.gpu_ram / 1024
    # One name can cover two cards: `A100 SXM4` has 40 or 80 GB, and some RTX 4090s are rebuilt with 48.
    if gpu is None or gib < gpu.memory_gb * (1 - LABEL_TOLERANCE) or (as_bid and not row.min_bid):
        return None
    bid = round((row.min_bid or 0) * BID_MARGIN, 4)
    disk = row.storage_cost * max(demand.disk_gb, LEAST_DISK_GB) / _HOURS_A_MONTH
    place = printable(row.geolocation or "").lstrip(", ")
    offer = catalog_offer(
        provider=provider,
        gpu_type=gpu.id,
        cloud="SECURE" if row.hosting_type == 1 else "COMMUNITY",
        count=row.num_gpus,
        price_per_hour=round((bid if as_bid else row.dph_base) + disk, 6),
        stock=None,
        memory_gb=max(gpu.memory_gb, round(gib)),
        cuda_versions=[str(row.cuda_max_good)],
        data_centers=[place] if place else [],
        offer_id=f"{row.id}@{bid}" if as_bid else str(row.id),
    )
    of_machine = {
        names.REAL_MEMORY: round(gib, 2),
        "golem.inf.cpu.threads": row.cpu_cores_effective,
        "golem.inf.mem.gib": row.cpu_ram and round(row.cpu_ram / 1024, 1),
        "podlease.host.reliability": row.reliability,
        "podlease.host.verified": row.verification == "verified",
        "podlease.host.download.mbps": row.inet_down,
        "podlease.host.upload.mbps": row.inet_up,
        "podlease.host.download.usd-per-gb": row.inet_down_cost,
        "podlease.host.upload.usd-per-gb": row.inet_up_cost,
    }
    traffic = (IMAGE_GB + demand.download_gb) * row.inet_down_cost + demand.upload_gb * row.inet_up_cost
    return replace(
        offer,
        properties=offer.properties | names.read_properties(of_machine),
        machine_id=str(row.machine_id),
        download_mbps=row.inet_down,
        traffic_usd=round(traffic, 6),
        pull_usd=round(IMAGE_GB * row.inet_down_cost, 6),
        spot=as_bid,
    )


def ask_and_bid(offer: Offer) -> tuple[str, float | None]:
    """Vast's id of an offer, and the bid in USD an hour without the disk, if it is one."""
    ask, _, bid = offer.id.partition("@")
    return ask, float(bid) if bid else None
