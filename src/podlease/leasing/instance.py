"""What is asked of a provider, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from podlease.errors import NetworkError, PodleaseError
from podlease.jobs.tiers import DEFAULT_IMAGE
from podlease.market.demand import Demand

LEASE_VARIABLE = "PODLEASE_LEASE_ID"


@dataclass(frozen=True)
class FailedHost:
    """Where a pod failed, as exactly as its provider tells: a machine, a data center, or only a pool."""

    provider: str
    gpu_type: str | None
    cloud: str | None
    data_center: str | None = None
    machine_id: str | None = None


@dataclass
class GPUProviderConfig:
    """One pod, as asked for. The pod deletes itself `timeout_seconds` after it is created, at the latest."""

    gpu_type: str
    docker_image: str = DEFAULT_IMAGE
    max_cost_per_hour_usd: float = 3.5
    timeout_seconds: float = 2700
    env_vars: dict[str, str] | None = None
    job_id: int | str | None = None
    cloud_type: str = "ALL"

    gpu_count: int = 1
    disk_gb: int = 50
    registry: str | None = None
    countries: tuple[str, ...] = ()
    wait_for_stock_seconds: float = 0
    boot_seconds: float = 600
    # An idle pod deletes itself after this long.
    lease_seconds: float = 600
    # And one that holds the only copy of a finished job's results, after this long.
    hold_seconds: float = 1800
    # Takes the place of `gpu_type`, `gpu_count` and `cloud_type` in choosing offers.
    demand: Demand | None = None
    avoid_gpu_types: tuple[str, ...] = ()
    exclude_gpu_types: tuple[str, ...] = ()
    avoid_data_centers: tuple[str, ...] = ()
    # Offers that could land on these go last.
    failed_hosts: tuple[FailedHost, ...] = ()
    # Offers of these pools go after those of the others.
    avoid_clouds: tuple[str, ...] = ()
    # The image has started on another host, so a container that keeps restarting is not its fault.
    image_has_started: bool = False


@dataclass
class GPUInstance:
    """A pod. `status` is `provisioning`, `running`, `stopped`, `error` or `terminated`.

    It is `unresponsive` while the provider has lost touch with a pod that may come back.
    """

    instance_id: str
    provider: str
    gpu_type: str
    ip_address: str | None = None
    ssh_port: int | None = None
    status: str = "provisioning"

    name: str = ""
    # From the pod's own environment. None for a pod that podlease did not make.
    lease_id: str | None = None
    # Where the agent answers.
    url: str = ""
    cloud: str | None = None
    price_per_hour: float = 0.0
    data_center: str | None = None

    @property
    def is_ready(self) -> bool:
        return self.status == "running" and self.ip_address is not None


@dataclass(frozen=True)
class PodRequest:
    """All that a provider must send to create a pod."""

    name: str
    lease_id: str
    image: str
    entrypoint: list[str]
    cmd: list[str]
    env: dict[str, str] = field(repr=False)
    disk_gb: int
    registry: str | None
    min_cuda: str | None
    # Preferred. Empty leaves the choice to the provider.
    data_centers: tuple[str, ...]
    # The lease's token, from which a provider may derive the pod's keys. It must not be sent to the provider.
    token: str = field(default="", repr=False)


@dataclass(frozen=True)
class StartReport:
    """What a provider can tell of a pod whose container does not answer yet."""

    # The last lines of the host's log, for the user.
    lines: Sequence[str] = ()
    # Each stands for a point that the image pull has reached, so a mark that is new shows headway.
    pull_marks: frozenset[str] = frozenset()
    # How often the host has run the image's command, or found that the image can't run it.
    starts: int = 0


class ThrottledError(NetworkError):
    """The provider has asked for a pause of `seconds` before the next call."""

    def __init__(self, message: str, seconds: float = 1.0) -> None:
        super().__init__(message)
        self.seconds = seconds


class CreateRefusedError(PodleaseError):
    """No pod was made. Another offer may do."""


class CreateUnclearError(PodleaseError):
    """A pod may or may not have been made."""
