"""Carries a member on whose share of the budget ran out, with what the other members have left.

A running pod's deadline never moves back. So the member ends as any job does at its budget, and a new job takes
its place and resumes it.
"""

from podlease.db.groups import Member, NewMember
from podlease.lifecycle.groups.group import Group
from podlease.lifecycle.groups.kind import GroupKind
from podlease.shared.messages import CHECKPOINT
from podlease.shared.reasons import Reason

# Work without a checkpoint starts again, which is worth it only with this many times what the last try spent.
_RESTART_FACTOR = 1.5


async def carry_on(group: Group, free_usd: float, kind: GroupKind) -> bool:
    """Replace the first such member for which `free_usd` is enough. Says whether there was one."""
    for member in group.members:
        if member.ended and member.reason == Reason.BUDGET and free_usd >= member.least_usd > 0:
            successor = await _successor(group, member) if kind.has_work_left(group, member) else None
            if successor is not None and free_usd >= successor.least_usd:
                job_id = group.add(successor)
                group.ledger.note(
                    f"[{member.number}] Its share of the budget ran out. "
                    f"Job {job_id} carries it on with what the others have left."
                )
                return True
    return False


async def _successor(group: Group, member: Member) -> NewMember | None:
    db = group.context.db
    definition, leases = db.jobs.definition(member.id), db.leases.of_job(member.id)
    prefix = db.jobs.get(member.id).snapshot_prefix
    saved = None if prefix is None else await group.context.files.saved_snapshot(prefix)
    has_checkpoint = saved is not None and any(file.path.startswith(f"{CHECKPOINT}/") for file in saved.files)
    timeout, spent = definition.params.timeout, sum(lease.cost(db.now()) for lease in leases)
    if has_checkpoint and member.has_run:
        timeout -= sum(lease.run_seconds for lease in leases)
        last = leases[-1]
        needed = 2 * ((last.run_at or last.asked_at) - last.asked_at) * last.price_per_hour / 3600
        needed += last.traffic_usd
    else:
        # A member that could rent nothing spent nothing. Doubling its need keeps it from trying for ever.
        needed = _RESTART_FACTOR * spent if spent else 2 * member.least_usd
    if timeout <= 0:
        return None
    params = definition.params.model_copy(update={"timeout": timeout})
    return NewMember(
        definition.model_copy(update={"params": params, "resume": prefix or definition.resume}),
        member.number,
        member.price_per_hour,
        member.weight,
        max(member.least_usd, needed),
        member.start_ups,
        resumed_from=member.id,
    )
