"""A group's one budget, of which each lease reserves a share in the transaction that writes it.

A pod's deadline is set by its share, and the shares never add up to more than the budget. So the budget holds
with no controller alive. Once a pod is confirmed gone, only what it cost stays taken.
"""

from sqlalchemy import Connection, case, exists, func, select

from podlease.db.records import UNDER_WAY, JobDefinition
from podlease.db.schema import jobs, leases, members
from podlease.errors import JobError
from podlease.jobs.resolved import SimParams
from podlease.jobs.views import ENDED
from podlease.leasing import deadlines
from podlease.leasing.lease import Lease
from podlease.shared.reasons import Reason

_IS_OPEN = leases.c.state == "open"
_HOLDS_POD = exists().where(leases.c.job_id == members.c.job_id, _IS_OPEN)


def reserve_share(connection: Connection, parent: int, lease: Lease) -> None:
    """Hold a member's new lease to its share. Raises `JobError` if the group is ending, or has nothing left."""
    ending = select(jobs.c.status, jobs.c.result, jobs.c.cancel_asked_at).filter_by(id=parent)
    status, result, cancel_asked_at = connection.execute(ending.with_for_update()).one()
    if status in ENDED or result is not None or cancel_asked_at is not None:
        raise JobError(Reason.CANCELLED, f"Its group, job {parent}, was stopped.")
    share = next_share(connection, parent, lease.job_id, lease.asked_at)
    deadlines.hold_to_budget(lease, share)
    if lease.deadline_limit == "budget" and lease.deadline < lease.asked_at + 1:
        raise JobError(Reason.BUDGET, "What is left of the group's budget can't pay for another pod.")
    seconds = lease.deadline - lease.asked_at + deadlines.RELEASE_SECONDS
    lease.share_usd = min(share, seconds * lease.price_per_hour / 3600 + lease.traffic_usd)


def next_share(connection: Connection, parent: int, member_id: int, now: float) -> float:
    """The USD that the member's next pod may cost: its part of what is free, among those about to rent."""
    definition = _definition(connection, parent)
    assert definition.group is not None
    free = _free(connection, parent, definition.params, now)
    of_group = members.c.parent == parent
    others = (
        select(members.c.weight)
        .join_from(members, jobs)
        .where(of_group, jobs.c.id != member_id, jobs.c.status.in_(UNDER_WAY), jobs.c.result.is_(None))
    )
    holding = connection.scalar(select(func.count()).select_from(others.where(_HOLDS_POD).subquery())) or 0
    about_to_rent = (
        others.where(~_HOLDS_POD)
        .order_by(members.c.turn.is_(None), members.c.number)
        .limit(max(definition.group.pods - holding - 1, 0))
        .subquery()
    )
    rest: float = connection.scalar(select(func.sum(about_to_rent.c.weight))) or 0.0
    own = select(members.c.weight, members.c.least_usd).filter_by(job_id=member_id)
    weight, least = connection.execute(own).one()
    part: float = free * weight / (weight + rest) if rest else free
    return max(part, min(free, float(least)))


def free_budget(connection: Connection, parent: int, now: float) -> float:
    """The USD that no pod of the group has spent or may still spend."""
    return _free(connection, parent, _definition(connection, parent).params, now)


def _definition(connection: Connection, parent: int) -> JobDefinition:
    return JobDefinition.model_validate(connection.scalar(select(jobs.c.definition).filter_by(id=parent)))


def _free(connection: Connection, parent: int, params: SimParams, now: float) -> float:
    by_time = (func.coalesce(leases.c.ended_at, now) - leases.c.asked_at) * leases.c.price_per_hour / 3600
    billed = func.coalesce(leases.c.charged_usd, by_time + leases.c.traffic_usd)
    is_reserved = (leases.c.state != "closed") & (leases.c.share_usd > billed)
    of_group = leases.c.job_id.in_(select(members.c.job_id).filter_by(parent=parent))
    was_seen = leases.c.pod_id.is_not(None) | _IS_OPEN
    total = select(func.sum(case((is_reserved, leases.c.share_usd), else_=billed))).where(of_group, was_seen)
    taken: float = connection.scalar(total) or 0.0
    for row in connection.execute(select(leases).where(of_group, ~was_seen)):
        lease = Lease(**dict(zip(leases.c.keys(), row, strict=True)))
        # Until its lease is closed, the pod of an unanswered create may bill for as long as it can live.
        taken += deadlines.unseen_cost(params, lease, lease.deadline)
    return max((params.spending_limit or 0.0) - taken, 0.0)
