"""Whether anything is billing, and whether that is cause for alarm."""

from dataclasses import dataclass

from podlease.service.reports import UnreleasedPod

# Every release leaves its pod unconfirmed for a moment. Only one that takes longer than this is late.
LATE_DELETION_SECONDS = 20


@dataclass(frozen=True)
class Billing:
    """The answer to "is anything billing right now?"."""

    unreleased: list[UnreleasedPod]
    now: float

    @property
    def paid(self) -> list[UnreleasedPod]:
        return [each for each in self.unreleased if each.pod.price_per_hour]

    @property
    def late(self) -> list[UnreleasedPod]:
        return [each for each in self.paid if self.is_late(each)]

    @property
    def per_hour(self) -> float:
        return sum(each.pod.price_per_hour for each in self.unreleased)

    @property
    def severity(self) -> str:
        if self.late:
            return "alarm"
        return "billing" if self.paid else "calm"

    def is_late(self, unreleased: UnreleasedPod) -> bool:
        """Whether the pod should be gone by now: its job has ended, or its deadline or its deletion is overdue."""
        lease = unreleased.lease
        if unreleased.job_ended:
            return True
        if lease.state == "open":
            return self.now > lease.deadline
        return lease.given_up_at is None or self.now > lease.given_up_at + LATE_DELETION_SECONDS
