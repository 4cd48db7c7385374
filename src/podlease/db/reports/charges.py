"""One pod's bill, and what each stretch of it paid for.

Amounts are whole millionths of a dollar, and a stretch costs the difference of two running totals.
So however a pod's life is cut up, by purpose, phase or day, the pieces add up to its bill.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import Row

from podlease.leasing.lease import Lease, pod_cost

MICRO = 1_000_000
# The columns of a lease that `Charge.of` reads.
CHARGE_COLUMNS = (
    "price_per_hour",
    "traffic_usd",
    "charged_usd",
    "asked_at",
    "ended_at",
    "deadline",
    "heard_at",
)

Purpose = Literal["work", "startup", "lost"]


def counted_until(ended_at: float | None, deadline: float, heard_at: float | None, now: float) -> float:
    """Until when a pod's cost counts. One that is not known to be gone must have ended itself by its deadline."""
    return min(now, max(deadline, heard_at or 0)) if ended_at is None else ended_at


def billed_seconds(lease: Lease, now: float) -> float:
    return lease.billed_seconds(counted_until(lease.ended_at, lease.deadline, lease.heard_at, now))


@dataclass(frozen=True, slots=True)
class Charge:
    """The span for which a pod billed, and its price."""

    price_per_hour: float
    start: float
    end: float

    @classmethod
    def of(cls, pod: Lease | Row[*tuple[Any, ...]], now: float) -> "Charge":
        """The charge of a lease that has a pod. What is not billed by the hour is spread over the pod's life."""
        end = max(pod.asked_at, counted_until(pod.ended_at, pod.deadline, pod.heard_at, now))
        price, seconds = pod.price_per_hour, end - pod.asked_at
        if seconds and (pod.traffic_usd or pod.charged_usd is not None):
            price = pod_cost(seconds, price, pod.traffic_usd, pod.charged_usd) * 3600 / seconds
        return cls(price, pod.asked_at, end)

    def between(self, start: float, end: float) -> int:
        return self._until(end) - self._until(start)

    def within(self, at: float) -> float:
        return max(self.start, min(at, self.end))

    def purposes(
        self, *, given_up: bool, run_at: float | None, progress_at: float | None, job_ended_at: float | None
    ) -> Iterator[tuple[Purpose, float, float]]:
        """The pod's life as consecutive stretches, some of them empty."""
        over = self.within(self.end if job_ended_at is None else job_ended_at)
        began = over if run_at is None else min(self.within(run_at), over)
        if given_up:
            # A snapshot is taken at each progress line, so the next pod starts from the last of them.
            over = began if progress_at is None else max(began, min(progress_at, over))
        yield "lost" if given_up else "startup", self.start, began
        yield "work", began, over
        yield "lost", over, self.end

    def _until(self, at: float) -> int:
        # Rounded as a job's `cost_usd` is.
        return round(round((self.within(at) - self.start) * self.price_per_hour / 3600, 6) * MICRO)
