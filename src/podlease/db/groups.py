"""The `members` table: which jobs make up a group, and whose turn it is.

A transaction that locks both a member's row and its parent's takes the member's first, so none can deadlock.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from sqlalchemy import Connection, exists, func, insert, select, update

from podlease.db.connections import UPDATE_JOB, check_driver
from podlease.db.database import Database
from podlease.db.events import append_events
from podlease.db.records import JobDefinition, NewEvent, Submission
from podlease.db.schema import jobs, leases, members
from podlease.jobs.views import ENDED
from podlease.shared.messages import Result


@dataclass(frozen=True)
class NewMember:
    """A member that is not stored yet. `schema.members` explains the fields."""

    definition: JobDefinition
    number: int
    price_per_hour: float
    weight: float
    least_usd: float
    start_ups: dict[str, str]
    # It stands with this job's checkpoint and outputs until it has its own.
    resumed_from: int | None = None
    # Whether that job has done all of the work, so that this one is stored as completed.
    is_done: bool = False


@dataclass(frozen=True)
class Member:
    """A member as its group's driver sees it. `schema.members` explains the fields that are its own."""

    id: int
    number: int
    turn: int | None
    price_per_hour: float
    weight: float
    least_usd: float
    start_ups: dict[str, str]
    relayed: int
    status: str
    # How the job ends, from the moment that this is decided.
    result: Result | None
    progress: dict[str, Any]
    last_event: int
    # Whether a pod is rented for it, whether that pod can go on alone, and whether its engine has ever started.
    has_pod: bool
    has_work: bool
    has_run: bool

    @property
    def ended(self) -> bool:
        return self.status in ENDED

    @property
    def is_waiting(self) -> bool:
        """Whether it waits for its turn."""
        return self.turn is None and not self.ended

    @property
    def is_at_work(self) -> bool:
        return self.turn is not None and not self.ended

    @property
    def reason(self) -> str | None:
        return None if self.result is None else self.result.reason


_ITS_LEASES = exists().where(leases.c.job_id == jobs.c.id)
_OWN = ("number", "turn", "price_per_hour", "weight", "least_usd", "start_ups", "relayed")
_MEMBERS = (
    select(
        jobs.c.id,
        *(members.c[name] for name in _OWN),
        *(jobs.c[name].label(name) for name in ("status", "result", "progress", "last_event")),
        *(jobs.c[name] for name in ("reason", "message", "exit_code")),
        _ITS_LEASES.where(leases.c.state == "open").label("has_pod"),
        _ITS_LEASES.where(leases.c.state == "open", leases.c.inputs_sent).label("has_work"),
        _ITS_LEASES.where(leases.c.run_at.is_not(None)).label("has_run"),
    )
    .join_from(members, jobs)
    .where(~members.c.replaced)
    .order_by(members.c.number)
)
_SUBMISSION = select(*(jobs.c[each.name].label(each.name) for each in fields(Submission)))


class Groups:
    """Reads and writes the members of groups. A write that takes an `epoch` holds only for the parent's driver."""

    def __init__(self, db: Database) -> None:
        self._connections, self._jobs, self._now = db.connections, db.jobs, db.now

    def add(self, definition: JobDefinition, submission: Submission, new: Sequence[NewMember]) -> int:
        """Store a parent together with its members, and give its id."""
        with self._connections.write() as connection:
            parent = self._jobs.add_in(connection, definition, replace(submission, reserved_price=None))
            for member in new:
                self._add_member(connection, parent, submission, member)
        return parent

    def add_member(self, parent: int, epoch: int, member: NewMember) -> int:
        """Store a further member. It takes the place of the one that has its number, which must have ended."""
        with self._connections.write_as_driver(parent, epoch) as connection:
            submission = Submission(
                **connection.execute(_SUBMISSION.where(jobs.c.id == parent)).one()._asdict()
            )
            same_place = update(members).filter_by(parent=parent, number=member.number)
            connection.execute(same_place.values(replaced=True))
            return self._add_member(connection, parent, submission, member)

    def members(self, parent: int, only: Collection[int] | None = None) -> list[Member]:
        """The group's members by number, or those with these ids. One that was replaced is left out."""
        wanted = members.c.parent == parent if only is None else members.c.job_id.in_(only)
        with self._connections.read() as connection:
            return [_member(row._asdict()) for row in connection.execute(_MEMBERS.where(wanted))]

    def family(self, job_id: int) -> list[int]:
        """The job, and every job that is or was a member of it."""
        with self._connections.read() as connection:
            return [job_id, *connection.scalars(select(members.c.job_id).filter_by(parent=job_id))]

    def has_turn(self, member_id: int) -> bool:
        with self._connections.read() as connection:
            return connection.scalar(select(members.c.turn).filter_by(job_id=member_id)) is not None

    def snapshot_prefix(self, parent: int, number: int) -> str | None:
        """Where the files of the member with that number are stored."""
        query = select(jobs.c.snapshot_prefix).join_from(members, jobs).where(~members.c.replaced)
        with self._connections.read() as connection:
            found: str | None = connection.scalar(
                query.where(members.c.parent == parent, members.c.number == number)
            )
        return found

    def give_turns(self, parent: int, epoch: int, chosen: Sequence[Member]) -> None:
        """Let members start. On a server they join the queue under its limits only from here."""
        with self._connections.write() as connection:
            queues = connection.scalar(select(jobs.c.runner).filter_by(id=parent)) == "temporal"
            for member in chosen:
                price = member.price_per_hour if queues else None
                values = {"job": member.id, "driver_seen_at": self._now(), "reserved_price": price}
                connection.execute(UPDATE_JOB, values)
            check_driver(connection, parent, epoch)
            last = connection.scalar(select(func.max(members.c.turn)).filter_by(parent=parent)) or 0
            for turn, member in enumerate(chosen, last + 1):
                connection.execute(update(members).filter_by(job_id=member.id, turn=None).values(turn=turn))

    def start_from(self, parent: int, epoch: int, waiting: Collection[int], prefix: str) -> None:
        """Have members that wait for their turn start from the snapshot under this prefix."""
        with self._connections.write() as connection:
            query = select(jobs.c.id, jobs.c.definition).where(jobs.c.id.in_(waiting))
            for job_id, definition in connection.execute(query).all():
                connection.execute(
                    UPDATE_JOB, {"job": job_id, "definition": {**definition, "resume": prefix}}
                )
            check_driver(connection, parent, epoch)

    def relay(self, parent: int, epoch: int, new: Sequence[NewEvent], cursors: Mapping[int, int]) -> None:
        """Add events to the parent's, and record up to which number each member's have been passed on."""
        with self._connections.write_as_driver(parent, epoch) as connection:
            append_events(connection, parent, new)
            for member_id, number in cursors.items():
                connection.execute(update(members).filter_by(job_id=member_id).values(relayed=number))

    def others_had_pods(self, parent: int, member_id: int, since: float) -> bool:
        """Whether another member has a pod, is asking for one, or has had one since that moment."""
        query = (
            select(leases.c.id)
            .join_from(members, leases, leases.c.job_id == members.c.job_id)
            .where(members.c.parent == parent, members.c.job_id != member_id)
            .where((leases.c.state == "open") | (leases.c.pod_id.is_not(None) & (leases.c.ended_at >= since)))
        )
        with self._connections.read() as connection:
            return connection.scalar(query.limit(1)) is not None

    def _add_member(self, connection: Connection, parent: int, given: Submission, new: NewMember) -> int:
        earlier = connection.scalar(
            select(func.count()).filter(members.c.parent == parent, members.c.number == new.number)
        )
        submission = replace(
            given,
            key=f"{given.key}-{new.number}-{earlier}",
            parent=parent,
            resumed_from=new.resumed_from,
            result=None,
            idempotency_key=None,
            request_digest=None,
            reserved_price=None,
        )
        job_id = self._jobs.add_in(connection, new.definition, submission)
        own = {name: getattr(new, name) for name in _OWN if name not in ("turn", "relayed")}
        row = {"job_id": job_id, "parent": parent, "relayed": 0, "replaced": False, **own}
        connection.execute(insert(members), row)
        if new.resumed_from is not None:
            kept = (jobs.c[name].label(name) for name in ("snapshot_prefix", "artifacts", "progress"))
            values = connection.execute(select(*kept).where(jobs.c.id == new.resumed_from)).one()._asdict()
            connection.execute(UPDATE_JOB, {"job": job_id, **values})
        if new.is_done:
            self._jobs.end_in(connection, job_id, Result(exit_code=0), {})
        return job_id


def _member(values: dict[str, Any]) -> Member:
    ending = Result(values.pop("reason"), values.pop("message"), values.pop("exit_code"))
    decided = values.pop("result")
    if values["status"] in ENDED:
        return Member(**values, result=ending)
    return Member(**values, result=None if decided is None else Result(**decided))
