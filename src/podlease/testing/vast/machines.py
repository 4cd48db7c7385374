"""The machines that the Vast.ai emulator rents out, and its search over them. Prices and places are made up."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from podlease.testing.machines.catalog import GPU_TYPES, GpuType

_MOST_ROWS = 512
_HOURS_A_MONTH = 720
_TYPE_OF = {
    "RTX 3090": "NVIDIA GeForce RTX 3090",
    "RTX 4090": "NVIDIA GeForce RTX 4090",
    "A40": "NVIDIA A40",
    "L40S": "NVIDIA L40S",
    "A100 SXM4": "NVIDIA A100-SXM4-80GB",
    "H100 SXM": "NVIDIA H100 80GB HBM3",
    "Tesla V100": "Tesla V100-SXM2-16GB",
}
_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "eq": operator.eq,
    "neq": operator.ne,
    "gt": operator.gt,
    "gte": operator.ge,
    "lt": operator.lt,
    "lte": operator.le,
    "in": lambda value, choices: value in choices,
    "notin": lambda value, choices: value not in choices,
}


@dataclass(frozen=True)
class Machine:
    """One host's computer. It is offered with 1, 2, 4 and 8 of its GPUs, and has one tenant at a time."""

    id: int
    gpu_name: str
    price: float  # USD an hour for one GPU
    geolocation: str | None = "Texas, US"
    gpus: int = 1
    datacenter: bool = False
    verified: bool = True
    gpu_ram: int | None = None  # in MiB, where that is not the card's usual memory
    min_bid_share: float = 0.5
    storage_cost: float = 0.2  # USD for a GB and a month
    traffic_cost: float = 0.002  # USD for a GB, either way
    download_mbps: float = 900
    cuda: float = 13.0
    reliability: float = 0.99
    ports: int = 100
    offered_for: float = 30 * 24 * 3600

    @property
    def gpu(self) -> GpuType:
        return next(gpu for gpu in GPU_TYPES if gpu.id == _TYPE_OF[self.gpu_name])

    @property
    def cloud(self) -> str:
        return "SECURE" if self.datacenter else "COMMUNITY"

    @property
    def asks(self) -> dict[int, int]:
        """The number of GPUs in each of its offers, by the offer's id."""
        return {self.id * 10 + count: count for count in (1, 2, 4, 8) if count <= self.gpus}

    def disk_price(self, gb: float) -> float:
        """The USD an hour for a disk of that size."""
        return self.storage_cost * gb / _HOURS_A_MONTH

    def min_bid(self, count: int) -> float:
        return round(self.price * count * self.min_bid_share, 4)


MACHINES = (
    Machine(101, "RTX 3090", 0.14, "Quebec, CA", gpus=2),
    Machine(102, "RTX 4090", 0.29, ", JP", gpus=4),
    Machine(103, "RTX 4090", 0.21, verified=False),
    Machine(104, "RTX 4090", 0.22, ports=0),
    Machine(105, "RTX 4090", 0.24, traffic_cost=0.039),
    Machine(106, "RTX 4090", 0.52, None, gpu_ram=49140),
    Machine(107, "A40", 0.31, "Sweden, SE", datacenter=True, gpus=4),
    Machine(108, "L40S", 0.55, gpus=2, download_mbps=300),
    Machine(109, "L40S", 0.62, "Hesse, DE", gpus=8, datacenter=True, download_mbps=5000),
    Machine(110, "L40S", 0.58, "France, FR", min_bid_share=1),
    Machine(111, "L40S", 0.66, "Oregon, US", datacenter=True),
    Machine(112, "L40S", 0.41, offered_for=1200),
    Machine(113, "L40S", 0.43, cuda=12.2),
    Machine(114, "A100 SXM4", 0.48, gpu_ram=40960),
    Machine(115, "A100 SXM4", 0.94, gpus=8),
    Machine(116, "H100 SXM", 1.62, gpus=8, datacenter=True, download_mbps=8000),
    Machine(117, "H100 SXM", 1.48, "Norway, NO", reliability=0.81),
    Machine(118, "Tesla V100", 0.09, cuda=12.4),
)


def search(machines: list[Machine], body: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows that a search finds among free machines. Raises `ValueError` or `TypeError` for a bad body."""
    filters = dict(body)
    is_bid = filters.pop("type", "on-demand") == "bid"
    order, disk_gb = filters.pop("order", []), filters.pop("allocated_storage", 8)
    limit = min(filters.pop("limit", 64), _MOST_ROWS)
    if bare := [name for name, test in filters.items() if not isinstance(test, dict)]:
        raise ValueError(f"the filter on {bare[0]} needs an operator")
    rows = []
    for machine in machines:
        for ask, count in machine.asks.items():
            row = _row(machine, ask, count, disk_gb, is_bid=is_bid)
            # These filters go by other names or values than the row shows.
            country = (machine.geolocation or "").rpartition(", ")[2]
            seen = row | {
                "verified": machine.verified,
                "datacenter": machine.datacenter,
                "geolocation": country,
            }
            if all(_passes(seen, name, test) for name, test in filters.items()):
                rows.append(row)
    for name, direction in reversed(order):
        rows.sort(key=operator.itemgetter(name), reverse=direction == "desc")
    return rows[:limit]


def _passes(row: dict[str, Any], name: str, test: dict[str, Any]) -> bool:
    if name not in row or not test.keys() <= _OPERATORS.keys():
        raise ValueError(f"there is no filter {name} with {', '.join(test)}")
    return all(_OPERATORS[word](row[name], value) for word, value in test.items())


def _row(machine: Machine, ask: int, count: int, disk_gb: float, *, is_bid: bool) -> dict[str, Any]:
    price = machine.min_bid(count) if is_bid else machine.price * count
    return {
        "id": ask,
        "machine_id": machine.id,
        "host_id": 5000 + machine.id,
        "gpu_name": machine.gpu_name,
        "gpu_ram": machine.gpu_ram or machine.gpu.memory_mib,
        "compute_cap": round(float(machine.gpu.capability or 0) * 100),
        "cuda_max_good": machine.cuda,
        "num_gpus": count,
        "gpu_arch": "nvidia",
        "cpu_arch": "amd64",
        "cpu_ram": 64_000 * count,
        "cpu_cores": None,
        "cpu_cores_effective": 16.0 * count,
        "disk_space": 800.0,
        "inet_down": machine.download_mbps,
        "inet_up": machine.download_mbps / 2,
        "reliability": machine.reliability,
        "reliability2": machine.reliability,
        "verification": "verified" if machine.verified else "unverified",
        "hosting_type": int(machine.datacenter),
        "geolocation": machine.geolocation,
        "dph_base": price,
        "storage_cost": machine.storage_cost,
        "dph_total": price + machine.disk_price(disk_gb),
        "inet_down_cost": machine.traffic_cost,
        "inet_up_cost": machine.traffic_cost,
        "min_bid": machine.min_bid(count),
        "duration": machine.offered_for,
        "direct_port_count": machine.ports,
        "rentable": True,
        "rented": False,
        "external": False,
    }
