"""Moves rows between the members of a sharded batch, so that all end at about the same time.

The database says whose each unit is, and each member's driver passes its share on to its pod. A unit that moves
just as its pod begins it is answered twice, and the merge keeps one answer. A unit is done only once an ended
member's stored checkpoint says so, and until then it is in some member's share.
"""

import math
from dataclasses import dataclass, replace

from podlease.db.groups import Groups, Member, NewMember
from podlease.lifecycle.groups.group import Group
from podlease.lifecycle.groups.sharded.checkpoints import finished_units
from podlease.shared.messages import Result
from podlease.shared.reasons import SWAP_REASONS, Reason
from podlease.shared.shares import Share

# A pod's report takes about this long to come back to it as a new share.
_LAG_SECONDS = 2.0
# A speed counts once it was measured for this long. A member that is starting keeps this much work.
_SETTLING_SECONDS = 10.0
# A pod is late once it has taken this many times the quickest start-up.
_LATE_FACTOR = 3
# Rows that are left for one of these reasons are worth another pod, if no member is there to take them.
_WORTH_A_POD = (*SWAP_REASONS, Reason.NO_CAPACITY, Reason.PROVIDER_UNREACHABLE, Reason.RESULTS_INCOMPLETE)


@dataclass
class _Standing:
    """Where one member stands at a poll."""

    member: Member
    # These are the units of its share that it has not begun, and the units that it begins in a second.
    left: int
    speed: float
    is_starting: bool = False


class Balancer:
    """Balances one group. What it keeps in memory is only a copy, which a later driver reads again."""

    def __init__(self, group: Group) -> None:
        self._group, self._db = group, group.context.db
        self._shares: dict[int, Share] = {}
        self._settled: set[int] = set()
        self._dismissed: set[int] = set()
        self._run_at: dict[int, float] = {}
        self._startup_seconds = math.inf

    async def balance(self) -> None:
        for member in self._group.members:
            if member.ended and member.id not in self._settled:
                await self._drop_finished_units(member)
        standings = [self._standing(member) for member in self._group.members]
        working = [each for each in standings if each.speed]
        for taker in working:
            if taker.left <= taker.speed * _LAG_SECONDS:
                self._top_up(taker, standings)
        if working:
            self._dismiss_needless(standings, sum(each.speed for each in working))
        elif all(member.ended for member in self._group.members):
            self._rent_for_the_rest()

    def has_rows(self, member: Member) -> bool:
        return bool(self.share(member).units)

    def share(self, member: Member) -> Share:
        if member.number not in self._shares:
            share = self._db.shares.of_member(member.id) or self._db.jobs.definition(member.id).share
            assert share is not None
            self._shares[member.number] = share
        return self._shares[member.number]

    async def _drop_finished_units(self, member: Member) -> None:
        share = self.share(member)
        finished = await finished_units(self._group.context, member.id, share.total_units)
        if finished.intersection(share.units):
            self._change({member.number: [unit for unit in share.units if unit not in finished]})
        self._settled.add(member.id)

    def _standing(self, member: Member) -> _Standing:
        units, now = len(self.share(member).units), self._db.now()
        if member.ended:
            return _Standing(member, units, 0)
        begun = member.progress.get("units_begun", 0)
        left = max(units - begun, 0)
        if member.status == "running" and "units_begun" in member.progress and member.result is None:
            return _Standing(member, left, max(begun, 1) / max(now - self._began_at(member), _LAG_SECONDS))
        if not self._run_at:
            is_starting = True
        elif member.has_pod:
            waited = now - self._db.leases.of_job(member.id)[-1].asked_at
            is_starting = waited < _LATE_FACTOR * (self._startup_seconds + _SETTLING_SECONDS)
        else:
            is_starting = now - min(self._run_at.values()) < _SETTLING_SECONDS
        return _Standing(member, left, 0, is_starting)

    def _began_at(self, member: Member) -> float:
        if member.id not in self._run_at:
            leases = self._db.leases.of_job(member.id)
            started = [
                (each.run_at, each.run_at - each.asked_at) for each in leases if each.run_at is not None
            ]
            if not started:
                return self._db.now()
            self._run_at[member.id], startup_seconds = started[0]
            self._startup_seconds = min(self._startup_seconds, startup_seconds)
        return self._run_at[member.id]

    def _top_up(self, taker: _Standing, standings: list[_Standing]) -> None:
        """Give a pod that is about to run dry a part of the share that would take longest, or tell it to end."""

        def speed(giver: _Standing) -> float:
            return taker.speed if giver.is_starting else giver.speed

        def spare(giver: _Standing) -> int:
            """What it can give up so that both end together, less what it will begin before it hears of that."""
            kept = int(speed(giver) * (_SETTLING_SECONDS if giver.is_starting else _LAG_SECONDS))
            fair = round((giver.left + taker.left) * taker.speed / (taker.speed + speed(giver))) - taker.left
            return min(fair, giver.left - kept)

        own, number = self.share(taker.member), taker.member.number
        givers = [each for each in standings if each.left and each is not taker and spare(each) > 0]
        if (
            own.is_last
        ):  # Its engine may have ended by now, so it is tried only with rows that nobody else asks.
            givers = [each for each in givers if not speed(each)]
        if not givers:
            if not own.is_last:
                self._change({number: own.units}, is_last=True)
            return
        giver = max(
            givers, key=lambda each: (each.left / speed(each) if speed(each) else math.inf, each.left)
        )
        count, units = spare(giver), self.share(giver.member).units
        self._change({giver.member.number: units[:-count], number: own.units + units[-count:]})
        giver.left -= count
        taker.left += count

    def _dismiss_needless(self, standings: list[_Standing], speed: float) -> None:
        """End the members whose pods would come too late to be of use."""
        left = sum(each.left for each in standings)
        for each in standings:
            member = each.member
            if member.ended or member.result is not None or each.is_starting:
                continue
            is_too_late = member.has_pod and not member.has_run and not left
            would_be_too_late = not member.has_pod and left / speed < self._startup_seconds
            if (is_too_late or would_be_too_late) and member.id not in self._dismissed:
                self._dismissed.add(member.id)
                self._group.ledger.note(
                    f"[{member.number}] Not needed: the others end before it would start."
                )
                self._group.dismiss(member, Result(exit_code=0))

    def _rent_for_the_rest(self) -> None:
        """Replace one member that has left rows behind, if another has shown that the job can be done."""
        group = self._group
        jobs = sorted(Groups(self._db).family(group.id))[1:]
        first_jobs, is_capped = jobs[: group.terms.members], len(jobs) >= 2 * group.terms.members
        if is_capped or not any(member.has_run and member.reason is None for member in group.members):
            return
        for member in group.members:
            # One that was dismissed between two pods leaves the rows that its first had not saved.
            has_not_failed = member.reason is None or member.id in self._dismissed
            may_follow = has_not_failed or (member.reason in _WORTH_A_POD and member.id in first_jobs)
            if may_follow and self.share(member).units:
                definition = self._db.jobs.definition(member.id)
                resume = self._db.jobs.get(member.id).snapshot_prefix or definition.resume
                terms = (member.price_per_hour, member.weight, member.least_usd, member.start_ups)
                self._change({member.number: self.share(member).units})
                definition = definition.model_copy(update={"resume": resume})
                job_id = group.add(NewMember(definition, member.number, *terms, resumed_from=member.id))
                group.ledger.note(
                    f"[{member.number}] No pod is left to take its rows, so job {job_id} asks them."
                )
                return

    def _change(self, units: dict[int, list[int]], *, is_last: bool = False) -> None:
        changed = {
            number: replace(before, units=units[number], version=before.version + 1, is_last=is_last)
            for number, before in ((number, self._shares.pop(number)) for number in units)
        }
        # If the write fails, it may have been made all the same, so these shares are then read again.
        self._db.shares.change(self._group.id, self._group.ledger.fence, changed)
        self._shares.update(changed)
