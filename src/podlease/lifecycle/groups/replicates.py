"""A study whose `replicates` are spread over pods: one member for each."""

import weakref
from dataclasses import replace
from pathlib import Path

from podlease.db.groups import Groups, Member
from podlease.db.reports.jobs import job_view
from podlease.engines.registry import ENGINES
from podlease.engines.replicator import MemberRun, Replicator
from podlease.errors import InputError
from podlease.jobs.spec import JobSpec
from podlease.jobs.views import Job
from podlease.lifecycle.groups.group import Group
from podlease.lifecycle.groups.kind import GroupKind, Merged
from podlease.lifecycle.groups.planner import Planner
from podlease.lifecycle.groups.sweep import borrow, fewest_pods, has_done, read_output, read_summary
from podlease.lifecycle.planning.plan import Plan
from podlease.shared.messages import CHECKPOINT
from podlease.shared.reasons import Reason
from podlease.storage.job_files import SavedSnapshot, job_prefix, lease_prefix


class Replicates(GroupKind):
    """Its members differ only in their seeds.

    A model server may answer one request in different ways, so two pods would not invent the same panel. Only
    one member is therefore at work until its checkpoint has what all have in common, and the rest start from that.
    """

    name = "replicates"

    def __init__(self) -> None:
        self._free_to_spread = weakref.WeakSet[Group]()

    def applies_to(self, spec: JobSpec) -> bool:
        kind = spec.engine_kind
        has_several = isinstance(kind, Replicator) and kind.replicates(spec.engine_section) > 1
        return has_several and spec.pods not in (None, 1)

    async def plan(self, planner: Planner) -> Plan:
        job_file, spec = planner.job_file, planner.job_file.spec
        count = _engine(spec.engine).replicates(spec.engine_section)
        resumed = None if planner.resume is None else job_view(planner.context.db, planner.resume)
        if spec.pods == "auto" and not (resumed and resumed.members):
            whole = await planner.whole()
            if whole.estimate is None or whole.estimate.run_seconds <= whole.definition.params.timeout:
                return replace(whole, notes=[*whole.notes, f"One pod runs all {count:,} replicates."])
        section = spec.engine_section.model_copy(update={"replicates": None})
        one = spec.model_copy(update={spec.engine: section, "pods": None})
        earlier, members = _earlier_jobs(planner, resumed, count), list[Plan]()
        for number in range(1, count + 1):
            own = replace(job_file, spec=one, parameters={**job_file.parameters, "replicate": number})
            before = earlier.get(number)
            plan = await planner.member(
                own, planner.inputs, planner.packed, resume=before.id if before else None
            )
            plan.require_offer()
            params = plan.definition.params
            params = params.model_copy(update={"engine_config": params.engine_config | {"replicate": number}})
            plan = replace(plan, definition=plan.definition.model_copy(update={"params": params}))
            members.append(replace(plan, is_done=has_done(planner.context, before, plan)))
        to_run = [member for member in members if not member.is_done]
        pods = fewest_pods(to_run) if spec.pods == "auto" else spec.pods or 1
        notes = [f"Each of the {count:,} replicates gets a pod, {min(pods, count):,} at once."]
        if len(to_run) < count:
            notes.append(
                f"Job {planner.resume} completed {count - len(to_run):,} of them, which don't run again."
            )
        return planner.parent(self.name, members, pods, notes)

    def stops_group(self, member: Member) -> bool:
        # An engine that can't finish one round would fail in the same way under any seed.
        return member.reason == Reason.ENGINE_FAILED and not member.progress.get("round")

    async def attend(self, group: Group) -> None:
        if group in self._free_to_spread:
            return
        params = group.definition.params
        name = _engine(params.engine).common_checkpoint(params.engine_config)
        if name is None or await _hand_out(group, f"{CHECKPOINT}/{name}"):
            self._free_to_spread.add(group)
            group.changes += 1

    def most_at_once(self, group: Group) -> int:
        return group.terms.pods if group in self._free_to_spread else 1

    async def merge(self, group: Group, folder: Path) -> Merged:
        merged, db, runs = Merged(), group.context.db, list[MemberRun]()
        engine, common, most_done = _engine(group.definition.params.engine), None, -1
        for member in group.members:
            job = job_view(db, member.id)
            borrow(merged, member.number, job)
            runs.append(MemberRun(member.number, job.parameters, await read_summary(group, job)))
            if (job.progress.done or 0) > most_done and (
                found := await read_output(group, job, engine.common_output)
            ):
                common, most_done = found, job.progress.done or 0
        if common is not None:
            (folder / engine.common_output).write_bytes(common)
        engine.write_replicates(runs, folder)
        return merged


def _engine(name: str) -> Replicator:
    kind = ENGINES[name]
    assert isinstance(kind, Replicator)
    return kind


def _earlier_jobs(planner: Planner, resumed: Job | None, count: int) -> dict[int, Job]:
    """The job that each replicate goes on from. A job of one pod has the checkpoints of them all."""
    if resumed is None:
        return {}
    if not resumed.members:
        return dict.fromkeys(range(1, count + 1), resumed)
    if not resumed.ended:
        raise InputError(
            f"Job {resumed.id} has not ended. Follow it with `podlease attach {resumed.id}`, or cancel it."
        )
    db = planner.context.db
    if db.jobs.get(resumed.id).group_kind != Replicates.name:
        raise InputError(
            f"Job {resumed.id} can't be resumed, as its members are no replicates. "
            "Run the job afresh, without --resume."
        )
    return {member.number: job_view(db, member.id) for member in resumed.roster}


async def _hand_out(group: Group, path: str) -> bool:
    """Has the waiting members that lack this file start from a copy of it. Says whether any member has it."""
    found = {member.id: await _saved_file(group, member, path) for member in group.members}
    source = next(filter(None, found.values()), None)
    lacking = [member.id for member in group.members if member.is_waiting and found[member.id] is None]
    if source is not None and lacking:
        files, prefix = group.context.files, f"{job_prefix(group.key)}common/"
        await files.adopt(source, prefix)
        if group.context.db.jobs.get(group.id).runner != "direct":  # A member may run on another worker.
            await files.forward(prefix, is_latest=True)
        Groups(group.context.db).start_from(group.id, group.ledger.fence, lacking, prefix)
    return source is not None


async def _saved_file(group: Group, member: Member, path: str) -> SavedSnapshot | None:
    """A snapshot of just this file, from the member's own checkpoint or the one that it starts from."""
    db = group.context.db
    job = db.jobs.get(member.id)
    prefixes = [job.snapshot_prefix, db.jobs.definition(member.id).resume]
    if member.is_at_work:
        prefixes += [lease_prefix(job.key, lease.id) for lease in db.leases.of_job(member.id)]
    for prefix in dict.fromkeys(filter(None, prefixes)):
        saved = await group.context.files.saved_snapshot(prefix)
        if saved is not None and (files := [file for file in saved.files if file.path == path]):
            return SavedSnapshot(prefix, files)
    return None
