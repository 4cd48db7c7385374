"""A pod's life as consecutive phases, each with what it cost."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from sqlalchemy import Connection, bindparam, select

from podlease.db.database import Database
from podlease.db.reports.charges import MICRO, Charge
from podlease.db.schema import events, jobs
from podlease.leasing.lease import Lease

# `overdue` is the time from the job's end until the pod is confirmed gone.
PHASES = ("boot", "weights", "model", "setup", "run", "debug", "collect", "overdue")
# Set-up runs beside the model's start. A moment belongs to the first of these that is under way.
_PRECEDENCE = ("collect", "run", "weights", "model", "debug")
_MAX_EVENTS = 200

_JOB_END = select(jobs.c.ended_at).where(jobs.c.id == bindparam("job"))
_MARKS = (
    select(events.c.number, events.c.at, events.c.data)
    .where(events.c.job_id == bindparam("job"), events.c.kind == "phase")
    .where(events.c.lease_id == bindparam("lease"))
    .order_by(events.c.number)
    .limit(_MAX_EVENTS)
)
_A_WAIT = select(events.c.number).where(events.c.kind == "waiting").limit(1)


@dataclass(frozen=True)
class Stretch:
    """A span of a pod's life in one phase, and what it cost."""

    phase: str
    start: float
    end: float
    cost_usd: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


def timelines(db: Database, records: Sequence[Lease], now: float) -> list[list[Stretch]]:
    """For each lease, stretches that cover its pod's billed time exactly once."""
    found = []
    with db.connections.read() as connection:
        for lease in records:
            charge = Charge.of(lease, now) if lease.pod_id else Charge(0, lease.asked_at, lease.asked_at)
            marks = list(_marks(connection, lease))
            ended_at = connection.scalar(_JOB_END, {"job": lease.job_id})
            over = charge.end if ended_at is None else charge.within(ended_at)
            turns = [*_turns(marks, charge.start, over), (over, "overdue"), (charge.end, "")]
            found.append(
                [
                    Stretch(phase, start, end, charge.between(start, end) / MICRO)
                    for (start, phase), (end, _) in pairwise(turns)
                    if start < end
                ]
            )
    return found


def by_phase(stretches: Iterable[Stretch]) -> dict[str, tuple[float, float]]:
    """Seconds and USD for each phase that took place, in the order of `PHASES`."""
    totals: dict[str, tuple[float, float]] = {}
    for stretch in sorted(stretches, key=lambda each: PHASES.index(each.phase)):
        seconds, cost = totals.get(stretch.phase, (0, 0))
        totals[stretch.phase] = (seconds + stretch.seconds, cost + stretch.cost_usd)
    return totals


def _marks(connection: Connection, lease: Lease) -> Iterator[tuple[float, str, str]]:
    """The pod's phase events, and the start of `debug` wherever it waited after `setup` or the run."""
    rows = connection.execute(_MARKS, {"job": lease.job_id, "lease": lease.id}).all()
    for place, (number, at, data) in enumerate(rows, 1):
        yield at, data["name"], data["state"]
        if data["name"] in ("setup", "run") and data["state"] == "end":
            wait = _A_WAIT.where(
                events.c.job_id == lease.job_id, events.c.lease_id == lease.id, events.c.number > number
            )
            if place < len(rows):
                wait = wait.where(events.c.number < rows[place].number)
            if connection.scalar(wait) is not None:
                yield at, "debug", "start"


def _turns(marks: Iterable[tuple[float, str, str]], start: float, end: float) -> Iterator[tuple[float, str]]:
    """When each phase took over. The times come from the pod, and so are kept in order and in bounds."""
    under_way, current, last = set[str](), "boot", start
    yield start, current
    for at, name, state in marks:
        if name == "restart":
            under_way.clear()
        elif state == "start":
            under_way.add(name)
            if name in ("setup", "run"):
                under_way.discard("debug")
        else:
            under_way.discard(name)
        phase = next((each for each in _PRECEDENCE if each in under_way), "setup")
        phase = "boot" if name == "restart" else phase
        if phase != current:
            current, last = phase, max(last, min(at, end))
            yield last, current
