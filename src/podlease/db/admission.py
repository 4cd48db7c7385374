"""Admission control: the limits on pods at once and on USD an hour, and the queue of jobs that wait under them.

Every lease that is not closed counts, whoever made it. So does the capacity reserved for a job that is about to
rent, or is between two pods. A job is admitted only if enough is left for all that wait ahead of it.

The queue is fair between users. The next pod goes to the user who has the fewest, and among those to the one
who was served longest ago. Each user's own jobs go oldest first, and within that user's own limit on pods.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import Connection, delete, insert, select, update

from podlease.db.connections import UPDATE_JOB, Connections
from podlease.db.records import UNDER_WAY
from podlease.db.schema import installation, jobs, leases, owner_turns, users
from podlease.errors import JobError, PodleaseError
from podlease.market.offer import is_over
from podlease.shared.reasons import Reason


@dataclass(frozen=True)
class Limits:
    """The most pods at once, and the most USD an hour for all of them. None is no limit."""

    pods: int | None = None
    usd_per_hour: float | None = None

    def allow(self, pods: int, usd_per_hour: float) -> bool:
        return (self.pods is None or pods <= self.pods) and (
            self.usd_per_hour is None or not is_over(usd_per_hour, self.usd_per_hour)
        )


class OverLimitError(PodleaseError):
    """A pod at `price` would go over a limit for now. `ahead` jobs wait in front of this one."""

    def __init__(self, price: float, ahead: int, own_limit: int | None = None) -> None:
        if own_limit is None:
            super().__init__(f"The server's limits leave no room for a pod at ${price:.2f} an hour.")
        else:
            super().__init__(
                f"Your limit on pods at once, which is {own_limit:,}, leaves no room for another."
            )
        self.price = price
        self.ahead = ahead
        self.is_own_limit = own_limit is not None


class _Waiting(NamedTuple):
    """A job that asks for a pod at this price."""

    id: int
    owner_id: int
    price: float


class Admission:
    """Reserves capacity for jobs under the limits. Only a server's jobs queue for it."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        # This process's own limits. Those that the server recorded hold as well.
        self.limits = Limits()

    def reserve(self, job_id: int, epoch: int) -> None:
        """Reserve capacity for the job's next pod, or raise `OverLimitError`."""
        with self._connections.write_as_driver(job_id, epoch) as connection:
            self.reserve_in(connection, job_id)

    def requeue(self, job_id: int, epoch: int, price: float) -> None:
        """Give the job's reservation back, and let it wait for a pod at this price."""
        with self._connections.write_as_driver(job_id, epoch) as connection:
            connection.execute(
                UPDATE_JOB, {"job": job_id, "reserved_price": price, "capacity_reserved": False}
            )

    def reserve_in(self, connection: Connection, job_id: int, price: float | None = None) -> None:
        """Reserve in the caller's transaction: at `price`, or else at the price that the job waits for."""
        this = jobs.c.id == job_id
        wanted, held, owner_id = connection.execute(
            select(jobs.c.reserved_price, jobs.c.capacity_reserved, jobs.c.owner_id).where(this)
        ).one()
        if wanted is None or (held and price is None):  # only a server's jobs wait for a price
            return
        price = wanted if price is None else price
        limits = _in_force(connection, self.limits)
        if not limits.allow(1, price):
            raise JobError(
                Reason.NO_CAPACITY,
                f"The job's pod costs ${price:.2f} an hour, which is more than PODLEASE_MAX_USD_PER_HOUR now "
                f"allows for all pods together (${limits.usd_per_hour:.2f}).",
            )
        if (
            limits != Limits()
            or connection.scalar(select(users.c.max_pods).filter_by(id=owner_id)) is not None
        ):
            queues = not held or is_over(price, wanted)
            _take_turn(connection, _Waiting(job_id, owner_id, price), limits, queues=queues)
        connection.execute(
            update(jobs).where(this).values(reserved_price=max(price, wanted), capacity_reserved=True)
        )


def _in_force(connection: Connection, own: Limits) -> Limits:
    pods, usd = connection.execute(select(installation.c.max_pods, installation.c.max_usd_per_hour)).one()
    return Limits(
        min(filter(None, (pods, own.pods)), default=None),
        min(filter(None, (usd, own.usd_per_hour)), default=None),
    )


def _take_turn(connection: Connection, job: _Waiting, limits: Limits, *, queues: bool) -> None:
    """Raise `OverLimitError` unless the job's pod fits beside those that are taken, and those that wait ahead."""
    connection.execute(select(installation.c.id).with_for_update())
    pods, others = _pods_and_waiting(connection, job.id)
    own_limits = {row.id: row.max_pods for row in connection.execute(select(users.c.id, users.c.max_pods))}
    turns = {row.owner_id: row.turn for row in connection.execute(select(owner_turns))}
    ranks = _ranks([*others, job] if queues else [job], pods)

    def is_allowed(each: _Waiting) -> bool:
        return Limits(pods=own_limits.get(each.owner_id)).allow(ranks[each] + 1, 0)

    def place(each: _Waiting) -> tuple[int, int, int]:
        return ranks[each], turns.get(each.owner_id, 0), each.id

    if not is_allowed(job):
        raise OverLimitError(job.price, ranks[job] - len(pods[job.owner_id]), own_limits[job.owner_id])
    # A job that waits for its owner's own limit holds nobody up.
    ahead = [each.price for each in ranks if is_allowed(each) and place(each) < place(job)]
    wanted = [*itertools.chain(*pods.values()), *ahead, job.price]
    if not limits.allow(len(wanted), sum(wanted)):
        raise OverLimitError(job.price, len(ahead))
    if queues:
        connection.execute(delete(owner_turns).filter_by(owner_id=job.owner_id))
        latest = {"owner_id": job.owner_id, "turn": max(turns.values(), default=0) + 1}
        connection.execute(insert(owner_turns), latest)


def _ranks(waiting: list[_Waiting], pods: Mapping[int, list[float]]) -> dict[_Waiting, int]:
    """For each job, how many pods its owner would have before it: those taken, and one for each earlier job."""
    ranks, counts = {}, Counter({owner_id: len(prices) for owner_id, prices in pods.items()})
    for job in sorted(waiting):
        ranks[job] = counts[job.owner_id]
        counts[job.owner_id] += 1
    return ranks


def _pods_and_waiting(
    connection: Connection, job_id: int
) -> tuple[defaultdict[int, list[float]], list[_Waiting]]:
    """By owner, the price of each pod that exists or is set aside for another job. And the others that wait."""
    unclosed = select(jobs.c.owner_id, *leases.c["job_id", "state", "pod_id", "price_per_hour"])
    unclosed = unclosed.join_from(leases, jobs).where(leases.c.state.in_(("open", "releasing")))
    by_job, served = defaultdict[tuple[int, int], list[float]](list), set[int]()
    for owner_id, other, state, pod_id, price in connection.execute(unclosed):
        by_job[owner_id, other].append(price)
        if state == "open" and pod_id is not None:
            served.add(other)
    renting = select(*jobs.c["id", "owner_id", "reserved_price", "capacity_reserved"]).where(
        jobs.c.status.in_(UNDER_WAY),
        jobs.c.reserved_price.is_not(None),
        jobs.c.result.is_(None),
        jobs.c.id != job_id,
    )
    waiting = []
    for other, owner_id, price, held in connection.execute(renting):
        if not held:
            waiting.append(_Waiting(other, owner_id, price))
        elif (
            other not in served
        ):  # Its reservation is for one pod: the one being asked for, or being replaced.
            prices = by_job[owner_id, other]
            prices[:1] = [max([price, *prices[:1]])]
    pods = defaultdict[int, list[float]](list)
    for (owner_id, _), prices in by_job.items():
        pods[owner_id] += prices
    return pods, waiting
