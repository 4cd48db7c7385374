"""What pods cost over a span of days, by day, job, tier, GPU type, user or provider. Days are UTC."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import date, timedelta
from typing import Literal

from pydantic import BaseModel
from sqlalchemy import case, func, or_, select

from podlease.db.database import Database
from podlease.db.reports.charges import CHARGE_COLUMNS, MICRO, Charge, Purpose
from podlease.db.schema import events, jobs, leases
from podlease.errors import InputError
from podlease.shared.reasons import LOST_REASONS

By = Literal["day", "job", "tier", "gpu", "user", "provider"]

DEFAULT_DAYS = 30
_DAY = 86400
_FIRST_DAY = date(1970, 1, 1)

_GROUPED_BY = {"job": "job_id", "tier": "tier", "gpu": "gpu_type", "user": "owner", "provider": "provider"}

_GIVEN_UP = leases.c.end_reason.in_(LOST_REASONS)
_LAST_PROGRESS = (
    select(events.c.at)
    .where(events.c.job_id == leases.c.job_id, events.c.kind == "progress", events.c.lease_id == leases.c.id)
    .order_by(events.c.number.desc())
    .limit(1)
    .correlate(leases)
    .scalar_subquery()
)
_PODS = (
    select(
        *leases.c["job_id", "gpu_type", "run_at", "end_reason"],
        *leases.c[CHARGE_COLUMNS],
        case((_GIVEN_UP, _LAST_PROGRESS)).label("progress_at"),
        *jobs.c["name", "tier", "owner"],
        func.coalesce(leases.c.provider, jobs.c.provider).label("provider"),
        jobs.c.ended_at.label("job_ended_at"),
    )
    .join_from(leases, jobs)
    .where(leases.c.pod_id.is_not(None))
)


class Spend(BaseModel):
    """What some pods cost, split by what the money paid for."""

    pods: int
    billed_seconds: float
    work_usd: float
    startup_usd: float
    lost_usd: float
    total_usd: float


class CostRow(Spend):
    """The spend of one day, job, tier, GPU type, user or provider."""

    # The day, the job's id, the tier, the GPU type, or the name of the user or provider.
    key: int | str
    # The job's name, in a report by job.
    name: str | None = None


class Costs(BaseModel):
    """A cost report over a span of days."""

    by: By
    since: date
    until: date
    rows: list[CostRow]
    total: Spend


@dataclass(slots=True)
class _Tally:
    name: str | None = None
    pods: int = 0
    last_pod: int = -1
    seconds: float = 0
    micros: dict[Purpose, int] = field(default_factory=lambda: {"work": 0, "startup": 0, "lost": 0})

    def add(self, pod: int, purpose: Purpose, seconds: float, micros: int) -> None:
        self.pods += pod != self.last_pod
        self.last_pod = pod
        self.seconds += seconds
        self.micros[purpose] += micros

    def figures(self) -> dict[str, float]:
        return {
            "pods": self.pods,
            "billed_seconds": round(self.seconds, 2),
            **{f"{purpose}_usd": micros / MICRO for purpose, micros in self.micros.items()},
            "total_usd": sum(self.micros.values()) / MICRO,
        }


def day_of(at: float) -> date:
    return _FIRST_DAY + timedelta(days=at // _DAY)


def costs(
    db: Database,
    by: By = "day",
    since: date | None = None,
    until: date | None = None,
    owner_id: int | None = None,
) -> Costs:
    """Both days are included. Pods that still bill count up to this moment, or to their deadline."""
    now = db.now()
    until = until or day_of(now)
    since = since or date.fromordinal(max(1, until.toordinal() - DEFAULT_DAYS + 1))
    if since > until:
        raise InputError(f"The first day, {since}, is after the last, {until}. Days are UTC.")
    opens, closes = (since - _FIRST_DAY).days * _DAY, ((until - _FIRST_DAY).days + 1) * _DAY
    tallies, total = defaultdict[int | str, _Tally](_Tally), _Tally()
    # The sum keeps the planner off the index of `asked_at`, where it would walk all that came before.
    query = _PODS.where(
        or_(leases.c.ended_at >= opens, leases.c.ended_at.is_(None)), leases.c.asked_at + 0 < closes
    )
    if owner_id is not None:
        query = query.where(jobs.c.owner_id == owner_id)
    with db.connections.read() as connection:
        for number, pod in enumerate(connection.execute(query.execution_options(yield_per=1000))):
            charge = Charge.of(pod, now)
            group = None if by == "day" else getattr(pod, _GROUPED_BY[by]) or "none"
            for purpose, start, end in charge.purposes(
                given_up=pod.end_reason in LOST_REASONS,
                run_at=pod.run_at,
                progress_at=pod.progress_at,
                job_ended_at=pod.job_ended_at,
            ):
                start, end = max(start, opens), min(end, closes)
                while start < end:
                    cut = min(end, (start // _DAY + 1) * _DAY)
                    tally = tallies[day_of(start).isoformat() if group is None else group]
                    tally.name = pod.name if by == "job" else None
                    piece = (number, purpose, cut - start, charge.between(start, cut))
                    tally.add(*piece)
                    total.add(*piece)
                    start = cut
    rows = [
        CostRow.model_validate({"key": key, "name": tally.name, **tally.figures()})
        for key, tally in sorted(tallies.items())
    ]
    if by not in ("day", "job"):
        rows.sort(key=lambda row: -row.total_usd)
    return Costs(by=by, since=since, until=until, rows=rows, total=Spend.model_validate(total.figures()))
