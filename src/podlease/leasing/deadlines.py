"""How long a job's pods may live, and so the most that it can cost. Times are in seconds."""

from collections.abc import Sequence

from podlease.jobs.resolved import SimParams
from podlease.leasing.lease import Lease

# For weights, `setup` and the model's start. What they take beyond it comes out of the run's time.
START_UP_SECONDS = 1800
# How long a driver looks for the pod of an unanswered create before it asks for another.
SEARCH_SECONDS = 20.0
# How long a pod may be missing from listings after its create, and still turn up.
LATE_POD_SECONDS = 120.0
# This much of a budget is kept back for the time that a deletion takes.
RELEASE_SECONDS = 10.0
# A job that has been outbid this often rents on demand from then on.
MAX_OUTBIDS = 2
_PULL_WINDOWS = 5
_LEAST_PATIENCE_SECONDS = 0.25


def pull_ceiling(boot_seconds: float) -> float:
    """How long after the request for a pod its image pull may go on, as long as it advances."""
    return _PULL_WINDOWS * boot_seconds


def hold_to_budget(lease: Lease, budget_left: float | None) -> None:
    """Bring the lease's deadline forward to when the budget runs out."""
    if budget_left is not None and lease.price_per_hour > 0:
        seconds = (budget_left - lease.traffic_usd) / lease.price_per_hour * 3600
        lease.shorten(lease.asked_at + seconds - min(RELEASE_SECONDS, seconds / 8), "budget")


def patience(lease: Lease, now: float, usual: float) -> float:
    """How long a pod's deletion may wait for some other answer, so that it comes on time at the deadline.

    Long after the deadline there is no hurry left, and the answer says how the pod ended.
    """
    left = lease.deadline - now
    return usual if left < -RELEASE_SECONDS else min(usual, max(left, _LEAST_PATIENCE_SECONDS))


def run_left(params: SimParams, leases: Sequence[Lease]) -> float:
    """What the job's earlier pods have left of its timeout."""
    return params.timeout - sum(lease.run_seconds for lease in leases)


def grace(params: SimParams) -> float:
    """How long a pod that nobody attends outlives its run: the time to copy its results, and the whole `hold`."""
    return min(max(params.timeout / 10, 30), 300) + params.hold


def pod_seconds(params: SimParams, run_seconds: float) -> float:
    """The ceiling on one pod's life."""
    start = pull_ceiling(params.watchdogs.boot) + START_UP_SECONDS
    return start + run_seconds + (params.debug or 0) + grace(params)


def worst_case(params: SimParams, price_per_hour: float, traffic_usd: float = 0.0) -> float:
    """The job's cost in USD if every pod that it may have lives to its deadline."""
    pods = params.watchdogs.swaps + 1 + (MAX_OUTBIDS if params.spot else 0)
    seconds = params.timeout + pods * (pod_seconds(params, 0) + RELEASE_SECONDS)
    cost = seconds * price_per_hour / 3600 + pods * traffic_usd
    return cost if params.budget is None else min(cost, params.budget)


def budget_left(params: SimParams, leases: Sequence[Lease], now: float) -> float | None:
    """The USD left for the working pod once all other pods are paid for, including any that were never seen."""
    if params.spending_limit is None:
        return None
    return params.spending_limit - sum(
        lease.cost(now) + unseen_cost(params, lease, now) for lease in leases if lease.state != "open"
    )


def unseen_cost(params: SimParams, lease: Lease, now: float) -> float:
    """The USD that a pod can have cost if an unanswered create made it and no listing has shown it."""
    seconds = _unseen_seconds(params, lease, now)
    return seconds * lease.price_per_hour / 3600 + lease.traffic_usd if seconds else 0.0


def _unseen_seconds(params: SimParams, lease: Lease, now: float) -> float:
    if lease.pod_id is not None:
        return 0.0
    unclear_at = lease.unclear_at or lease.asked_at
    searched_until = unclear_at + LATE_POD_SECONDS + RELEASE_SECONDS
    until, limits = lease.ended_at or max(now, searched_until), params.watchdogs
    # A pod can come, and end itself, before anybody has looked.
    short_lived = min(lease.deadline, lease.asked_at + limits.lease) <= unclear_at + SEARCH_SECONDS
    if lease.state == "closed" and until <= searched_until and not short_lived:
        return 0.0  # somebody was looking, and there was none
    return min(min(until, lease.deadline) - lease.asked_at, LATE_POD_SECONDS + limits.boot + limits.lease)


def may_have_ended_itself(params: SimParams, lease: Lease, now: float, *, in_touch: bool) -> bool:
    """Whether a pod that is gone had cause to delete itself. If not, its host lost it.

    `in_touch` is for a driver that was polling the pod, whose last word may be one poll old.
    """
    silence = now - (lease.heard_at or lease.ready_at or lease.asked_at)
    unattended = silence - (15 if in_touch else 0)
    return (
        now >= lease.deadline
        or silence >= params.watchdogs.lease
        or (lease.work_sent and unattended >= params.hold)
    )
