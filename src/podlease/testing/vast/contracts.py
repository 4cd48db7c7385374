"""An emulated Vast.ai instance: its row in the list of instances, and its bill."""

from dataclasses import dataclass
from typing import Any

from podlease.testing.machines.pods import Pod
from podlease.testing.vast.machines import Machine

IMAGE_GB = 21
# A stopped instance goes on showing its earlier status for this long.
STATUS_LAG_SECONDS = 60


@dataclass
class Contract:
    """What Vast knows of an instance beyond what any provider knows of a pod."""

    machine: Machine
    disk_gb: float = 8
    is_bid: bool = False
    has_port: bool = False
    offline: bool = False
    # The GB that it moves once it runs, beside its image.
    traffic_gb: float = 0.0

    def bill(self, pod: Pod, now: float) -> float:
        """The USD charged until then: for the GPUs while it ran, the disk while it existed, and its traffic."""
        until = now if pod.deleted_at is None else min(now, pod.deleted_at)
        usd = self.machine.disk_price(self.disk_gb) * max(0, until - pod.created_at) / 3600
        if pod.first_started_at is not None and pod.first_started_at <= now:
            usd += pod.cost * pod.billed_seconds(now, since=pod.first_started_at) / 3600
            usd += (IMAGE_GB + self.traffic_gb) * self.machine.traffic_cost
        return usd

    def row(self, pod: Pod, now: float, address: tuple[str, int]) -> dict[str, Any]:
        state, actual = "running" if pod.billing else "stopped", self._actual_status(pod, now)
        ports = {"5000/tcp": [{"HostIp": "0.0.0.0", "HostPort": str(address[1])}]}
        return {
            "id": int(pod.id),
            "label": pod.name,
            "image_uuid": pod.image,
            "image_args": pod.command[1:],
            "extra_env": [list(pair) for pair in pod.env.items()],
            "machine_id": self.machine.id,
            "gpu_name": self.machine.gpu_name,
            "num_gpus": pod.count,
            "dph_total": pod.cost + self.machine.disk_price(self.disk_gb),
            "is_bid": self.is_bid,
            "start_date": pod.created_at,
            "geolocation": pod.data_center or None,
            "public_ipaddr": f"{address[0]}\n",
            "ports": ports if actual == "running" and self.has_port else None,
            "status_msg": next((line.text for line in reversed(pod.log) if line.source == "system"), None),
            "actual_status": actual,
            **dict.fromkeys(("intended_status", "cur_state", "next_state"), state),
        }

    def _actual_status(self, pod: Pod, now: float) -> str:
        if self.offline:
            return "offline"
        if not pod.starts and not pod.foreign:
            return "created" if pod.status == "STARTING" else "loading"
        stopped_at = pod.billed[-1][1]
        return "exited" if stopped_at is not None and now >= stopped_at + STATUS_LAG_SECONDS else "running"
