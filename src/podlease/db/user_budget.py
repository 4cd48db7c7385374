"""A user's monthly budget, against which each job's cap is set aside in the transaction that stores the job.

A job's pods are held to its cap with no controller alive, so the budget holds too. Once the job has ended and
its pods are confirmed gone, only what they cost stays taken. Months are calendar months in UTC.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime

from sqlalchemy import Connection, func, or_, select

from podlease.db.records import UNDER_WAY
from podlease.db.reports.charges import CHARGE_COLUMNS, MICRO, Charge
from podlease.db.schema import jobs, leases, users
from podlease.errors import InputError
from podlease.shared.formatting import dollars

# A member's pods count for its parent, whose cap covers the whole group.
_PAYER = func.coalesce(jobs.c.parent, jobs.c.id)


class OverBudgetError(InputError):
    """The job's cap is more than is left of its owner's monthly budget."""


@dataclass(frozen=True)
class Month:
    """What a user's pods have cost this month, and how much more the jobs under way may cost, in USD."""

    budget: float | None
    spent: float
    held: float

    @property
    def left(self) -> float | None:
        """The largest cap that a new job may have. It is None without a budget."""
        return None if self.budget is None else max(round(self.budget - self.spent - self.held, 6), 0.0)

    def objection_to(self, cap: float) -> str | None:
        """Why a job with this cap can't be admitted, and what to do about it. None if it can."""
        if self.budget is None or self.left is None or round(cap, 6) <= self.left:
            return None
        fitting = math.floor(round(self.left * 100, 6)) / 100
        fixes = [f"give the job `budget: {fitting:.2f}` or less"] if fitting else []
        fixes += ["wait for a job to end, which frees what it did not spend"] if self.held else []
        fixes += ["ask an administrator to raise the monthly budget"]
        return (
            f"The job could cost up to {dollars(cap)}, and {dollars(fitting)} is left of your monthly budget of "
            f"{dollars(self.budget)}: {dollars(self.spent)} is spent, and {dollars(self.held)} is set aside for "
            f"jobs under way. To run it, {', or '.join(fixes)}."
        )


def require_room(connection: Connection, owner_id: int, cap: float | None, now: float) -> None:
    """Raise `OverBudgetError` unless the cap fits. The user's other submissions wait for this transaction."""
    budget = connection.scalar(select(users.c.monthly_budget).filter_by(id=owner_id).with_for_update())
    if budget is not None:
        month = month_of(connection, owner_id, budget, now)
        if objection := month.objection_to(math.inf if cap is None else cap):
            raise OverBudgetError(f"{objection} Nothing was rented.")


def month_of(connection: Connection, owner_id: int, budget: float | None, now: float) -> Month:
    # The caps are read first. A job that ends between the two queries then counts too much, and never too little.
    caps = _open_caps(connection, owner_id)
    first_day = datetime.fromtimestamp(now, UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    began = first_day.timestamp()
    counts = or_(leases.c.ended_at >= began, leases.c.ended_at.is_(None), _PAYER.in_(list(caps)))
    pods = (
        select(_PAYER.label("payer"), *leases.c[CHARGE_COLUMNS])
        .join_from(leases, jobs)
        .where(jobs.c.owner_id == owner_id, leases.c.pod_id.is_not(None), counts)
    )
    this_month, by_job = 0, defaultdict[int, int](int)
    for pod in connection.execute(pods):
        charge = Charge.of(pod, now)
        this_month += charge.between(began, charge.end)
        by_job[pod.payer] += charge.between(charge.start, charge.end)
    held = sum(max(cap - by_job[job_id] / MICRO, 0.0) for job_id, cap in caps.items())
    return Month(budget, this_month / MICRO, round(held, 6))


def _open_caps(connection: Connection, owner_id: int) -> dict[int, float]:
    """The cap of each job that may still spend: it is under way, or has a pod that is not confirmed gone."""
    with_pod = select(_PAYER).join_from(leases, jobs).where(leases.c.state.in_(("open", "releasing")))
    limits = (jobs.c.definition["params", name].as_float() for name in ("budget", "worst_case_usd"))
    query = select(jobs.c.id, *limits).where(
        jobs.c.owner_id == owner_id,
        jobs.c.parent.is_(None),
        jobs.c.status.in_(UNDER_WAY) | jobs.c.id.in_(with_pod.correlate(None)),
    )
    return {
        job_id: min((usd for usd in amounts if usd is not None), default=0.0)
        for job_id, *amounts in connection.execute(query)
    }
