"""The lease: the record of one attempt to rent a pod, and every change that it can go through.

    (written) --> open --give_up--> releasing --close--> closed
                   |                    ^                  |
          (create refused: erased)      +------reopen------+

A lease is written before the provider is asked for a pod, and closed only once the provider has confirmed
that nothing of it is left. Times are Unix seconds.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from podlease.leasing.instance import GPUInstance
from podlease.shared.messages import HostReport

DeadlineLimit = Literal["timeout", "budget"]


def pod_cost(seconds: float, price_per_hour: float, traffic_usd: float, charged_usd: float | None) -> float:
    """The USD that a pod has cost."""
    return seconds * price_per_hour / 3600 + traffic_usd if charged_usd is None else charged_usd


@dataclass
class Lease:
    """One attempt to rent a pod. A controller works on a copy, and a `Ledger` keeps the one that counts."""

    id: str
    # The bearer token of the pod's agent.
    token: str = field(repr=False)
    provider: str
    account: str
    gpu_type: str | None
    cloud: str | None
    price_per_hour: float
    agreement: dict[str, Any]
    asked_at: float
    deadline: float
    deadline_limit: DeadlineLimit = "timeout"
    # The USD of its group's budget that are reserved for the pod. The database sets it, for a member alone.
    share_usd: float | None = None
    # The database sets these two. `number` puts all leases in the order in which they were written.
    job_id: int = 0
    number: int = 0
    state: Literal["open", "releasing", "closed"] = "open"

    # When the create's answer turned out unclear, or came late. The search for its pod counts from here.
    unclear_at: float | None = None
    pod_id: str | None = None
    # The agent's address. Some providers give it only once the pod runs.
    url: str | None = None
    data_center: str | None = None
    # The provider's API has shown the pod, so from now on its absence means that it is gone.
    listed: bool = False
    # When the agent first answered.
    ready_at: float | None = None

    measured: dict[str, Any] | None = None
    checked: bool = False
    # Names the pod's disk. A new name means that the container restarted without the old disk.
    disk_id: str | None = None
    # The first is set before the work order is sent, and the second once the pod holds all that it needs.
    work_sent: bool = False
    inputs_sent: bool = False
    # The number of the last event that was stored, and the pod's clock at that time.
    cursor: int = 0
    pod_now: float | None = None
    # The number of the last log event that was stored, while the log lags behind the other events.
    log_cursor: int | None = None
    heard_at: float | None = None
    # When the engine started on this pod, and how long it has run there.
    run_at: float | None = None
    run_seconds: float = 0.0

    # When the pod was given up. Release 0.1.0 did not record it.
    given_up_at: float | None = None
    # The latest time until which the pod can have billed.
    ended_at: float | None = None
    end_reason: str | None = None
    end_message: str | None = None
    gpu_type_at_fault: bool = False

    # The USD that the pod's traffic is expected to cost, beside its price by the hour.
    traffic_usd: float = 0.0
    # All that the provider has charged for the pod. Once it is known, it replaces what was worked out.
    charged_usd: float | None = None

    @property
    def machine_id(self) -> str | None:
        """The machine that was rented, where its offer named one."""
        return self.agreement.get("machine_id")

    def is_outbid(self, pod: GPUInstance) -> bool:
        """Whether the lease is a bid, and its pod has been stopped. No provider says who stopped it."""
        return bool(self.agreement.get("spot")) and pod.status == "stopped"

    def billed_seconds(self, now: float) -> float:
        """The time from the request for the pod to its deletion: what the provider bills, or a little more."""
        if self.pod_id is None:
            return 0.0
        return max(0.0, (now if self.ended_at is None else self.ended_at) - self.asked_at)

    def cost(self, now: float) -> float:
        if self.pod_id is None:
            return 0.0
        return pod_cost(self.billed_seconds(now), self.price_per_hour, self.traffic_usd, self.charged_usd)

    def describe(self) -> str:
        if self.pod_id is None:
            return f"any pod left by the unanswered request for {self.gpu_type} (lease {self.id})"
        return f"pod {self.pod_id}"

    # What becomes known of the pod.

    def bind(self, pod: GPUInstance) -> None:
        """The provider has shown the lease's pod, in the answer to a create or in a listing."""
        self.pod_id, self.data_center = pod.instance_id, pod.data_center
        self.url = pod.url or self.url
        self.cloud = pod.cloud or self.cloud
        self.price_per_hour = pod.price_per_hour or self.price_per_hour

    def shorten(self, deadline: float, limit: DeadlineLimit) -> None:
        """Bring the deadline forward. A deadline never moves back."""
        if deadline < self.deadline:
            self.deadline, self.deadline_limit = deadline, limit

    def pay_for_traffic(self, usd: float, deadline: float) -> None:
        """The pod's traffic has come to `usd`, which leaves the budget enough until `deadline`."""
        self.traffic_usd = max(self.traffic_usd, usd)
        self.shorten(deadline, "budget")

    def learn_from(self, copy: "Lease") -> None:
        """Take in what a controller's copy knows of the pod. Nothing that was known is forgotten."""
        self.listed = self.listed or copy.listed
        self.shorten(copy.deadline, copy.deadline_limit)
        self.unclear_at = copy.unclear_at or self.unclear_at
        self.ready_at = copy.ready_at or self.ready_at
        if copy.pod_id is not None:
            self.pod_id, self.price_per_hour = copy.pod_id, copy.price_per_hour
            self.url = copy.url or self.url
            self.cloud = copy.cloud or self.cloud
            self.data_center = copy.data_center or self.data_center

    # How far the job's work has come on the pod.

    def record_host_check(self, report: HostReport, *, passed: bool) -> None:
        """Keep what the pod measured of itself. A pod may say anything, so its size is bounded."""
        short = [(name, value) for name, value in report.properties.items() if len(f"{name}{value}") < 300]
        self.measured, self.checked = dict(short[:100]), passed
        # If the provider's API has answered for the pod, the pod is not too new to be listed.
        self.listed = self.listed or report.api_status == 200

    def start_on_disk(self, disk_id: str) -> None:
        """The pod has an empty disk, so it needs its inputs, and numbers its events from the start."""
        self.disk_id, self.inputs_sent, self.cursor, self.pod_now = disk_id, False, 0, None
        self.log_cursor = None

    def mark_work_sent(self) -> None:
        self.work_sent = True

    def mark_inputs_sent(self, now: float) -> None:
        self.inputs_sent, self.heard_at = True, now

    def advance_to(self, copy: "Lease") -> None:
        """Take in how far the driver's copy has read the pod's events."""
        self.cursor, self.pod_now, self.heard_at = copy.cursor, copy.pod_now, copy.heard_at
        self.run_at, self.run_seconds = copy.run_at, copy.run_seconds
        self.log_cursor = copy.log_cursor

    # The changes of state.

    def give_up(
        self,
        reason: str,
        message: str | None = None,
        *,
        gpu_type_at_fault: bool = False,
        at: float | None = None,
    ) -> None:
        """From `open` to `releasing`: the pod gets no more work. The first reason that is given stands."""
        if self.state == "open":
            self.state, self.end_reason, self.given_up_at = "releasing", reason, at
            if not self.work_sent:  # It has downloaded its image at most.
                self.traffic_usd = self.agreement.get("pull_usd", 0.0)
        if message and self.end_message is None and self.end_reason in (None, reason):
            self.end_message, self.gpu_type_at_fault = message, gpu_type_at_fault

    def close(self, ended_at: float) -> None:
        """To `closed`: the provider has confirmed that nothing of the lease is left."""
        self.state, self.ended_at = "closed", ended_at

    def end_by_deadline(self) -> None:
        """The pod was found stopped, so its GPUs did not bill past its deadline, however late it was deleted."""
        if self.ended_at is not None:
            self.ended_at = min(self.ended_at, self.deadline)

    def record_charge(self, usd: float) -> None:
        if self.state == "closed":
            self.charged_usd = usd

    def reopen(self) -> None:
        """From `closed` back to `releasing`: a pod has turned up after all, or still may."""
        if self.state == "closed":
            self.state, self.ended_at, self.charged_usd = "releasing", None, None
