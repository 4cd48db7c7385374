"""What a provider has for rent, described with GAP-35's properties."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from podlease.market import properties as names
from podlease.market.gpus.table import lookup, real_memory_gib
from podlease.shared.messages import GPU_COUNT

# A GPU may show this much less memory than its label.
LABEL_TOLERANCE = 0.10


@dataclass(frozen=True)
class Offer:
    """One kind of pod that a provider rents, with its price and properties."""

    provider: str
    gpu_type: str | None
    cloud: str | None
    count: int
    price_per_hour: float  # This is in USD, for the whole pod.
    stock: str | None
    memory_gb: float | None  # This is the label of each GPU.
    properties: dict[str, Any] = field(hash=False)
    constraints: str = "()"
    data_centers: tuple[str, ...] = ()
    # These are the driver versions among this type's hosts, lowest first. The properties hold the highest.
    cuda_versions: tuple[str, ...] = ()
    # The properties are one machine's own, so a pod will tell nothing more.
    measured: bool = False
    # The provider's create takes this to rent just this offer. By default it is the GPU type and the cloud.
    id: str = ""
    # These are set where the offer is one machine that the provider has named, or whose link it has measured.
    machine_id: str | None = None
    download_mbps: float | None = None
    # The USD that the job's expected traffic costs on this host, beside `price_per_hour`, and the part of
    # that which is the image's pull.
    traffic_usd: float = 0.0
    pull_usd: float = 0.0
    # The price is a bid, so the pod can be taken away.
    spot: bool = False
    # Why this machine can't take the job, whatever its hardware, and what to do about it.
    unusable: str | None = None

    def __post_init__(self) -> None:
        if not self.id:
            object.__setattr__(
                self, "id", "/".join(filter(None, (self.gpu_type, self.cloud))) or self.provider
            )

    @property
    def in_stock(self) -> bool:
        """Whether the provider says that it has one. That is a hint, not a reservation."""
        return self.stock != "NONE"


def is_over(price: float, limit: float) -> bool:
    """Whether a price is over a limit, allowing for rounding: 3 x 0.1 is not over 0.3."""
    return price > limit + 1e-6


def catalog_offer(
    *,
    provider: str,
    gpu_type: str,
    cloud: str | None,
    count: int,
    price_per_hour: float,
    stock: str | None,
    memory_gb: float | None,
    cuda_versions: Sequence[str] = (),
    data_centers: Sequence[str] = (),
    manufacturer: str | None = None,
    offer_id: str = "",
) -> Offer:
    """A row of a provider's catalog, with what it lacks filled in from the GPU table."""
    gpu = lookup(gpu_type)
    label = memory_gb or (gpu.memory_gb if gpu else None)
    vendor = _vendor(gpu_type, manufacturer)
    pairs = sorted({pair for version in cuda_versions if (pair := names.major_minor(version))})
    versions = () if vendor == "AMD" else tuple(f"{major}.{minor}" for major, minor in pairs)
    properties = {
        names.MODEL: gpu_type,
        names.CUDA_ENABLED: False if vendor == "AMD" else None,
        names.CUDA_CORES: gpu and gpu.cuda_cores,
        names.CUDA_VERSION: versions[-1] if versions else None,
        names.CAPABILITY: gpu and gpu.compute_capability,
        names.BANDWIDTH: gpu and gpu.bandwidth_gb_s and names.gib_per_second(gpu.bandwidth_gb_s),
        names.MEMORY: label and round(label),
        names.REAL_MEMORY: label and real_memory_gib(gpu_type, label),
        names.VENDOR: vendor,
        GPU_COUNT: count,
    }
    return Offer(
        provider,
        gpu_type,
        cloud,
        count,
        price_per_hour,
        stock,
        label,
        names.read_properties(properties),
        data_centers=tuple(data_centers),
        cuda_versions=versions,
        id=offer_id,
    )


def measured_offer(provider: str, properties: Mapping[str, Any]) -> Offer:
    """The free offer of a machine that has been probed. Without a GPU its count is 0."""
    flat = names.read_properties(properties)
    if any(name in flat for name in names.GAP_35):
        flat.setdefault(GPU_COUNT, 1)
    model = flat.get(names.MODEL)
    gpu, memory = lookup(model), names.number(flat.get(names.MEMORY))
    if gpu and memory and 1 - LABEL_TOLERANCE <= memory / gpu.memory_gb <= 1:
        memory = gpu.memory_gb
    return Offer(provider, model, None, int(flat.get(GPU_COUNT, 0)), 0.0, None, memory, flat, measured=True)


def _vendor(gpu_type: str, manufacturer: str | None) -> str | None:
    said = [(manufacturer or "").upper(), *gpu_type.upper().replace("TESLA", "NVIDIA").split()]
    return next((word for word in said if word in ("NVIDIA", "AMD")), None)
