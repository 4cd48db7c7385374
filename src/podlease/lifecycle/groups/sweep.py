"""A sweep: one member for each combination of the job's `sweep`."""

import csv
import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from podlease.context import Context
from podlease.db.records import JobRecord
from podlease.db.reports.jobs import job_view
from podlease.engines.registry import ENGINES
from podlease.engines.replicator import MemberRun, Replicator
from podlease.errors import InputError, NotFoundError
from podlease.estimate.totals import total_estimate
from podlease.jobs.file.sweep import about_member, member_files
from podlease.jobs.spec import JobSpec
from podlease.jobs.views import SWEEP_TABLE, Job
from podlease.lifecycle.groups.group import Group
from podlease.lifecycle.groups.kind import GroupKind, Merged
from podlease.lifecycle.groups.planner import Planner
from podlease.lifecycle.planning.plan import Plan
from podlease.lifecycle.rebuilding import drop_inputs, owes_table, rebuild_if_owed
from podlease.shared.spreadsheet import cell
from podlease.storage.job_files import blob_key

# A pod wrote the outputs that are read here, so they may be of any size.
_MAX_OUTPUT_BYTES = 8 * 2**20
_MAX_NUMBERS = 200


class Sweep(GroupKind):
    """Its members have nothing to do with each other, so one's failure leaves the others be."""

    name = "sweep"

    def applies_to(self, spec: JobSpec) -> bool:
        return bool(spec.sweep)

    async def plan(self, planner: Planner) -> Plan:
        spec, earlier, members = planner.job_file.spec, _earlier_members(planner), list[Plan]()
        for number, job_file in enumerate(member_files(planner.job_file), 1):
            inputs, packed = planner.inputs.of_member(number, planner.packed)
            before = earlier.pop(_combination(job_file.parameters, spec), None)
            with about_member(planner.job_file, number, job_file.parameters):
                plan = await planner.member(job_file, inputs, packed, resume=before.id if before else None)
                plan.require_offer()
            if plan.definition.params.is_endpoint:
                problem = (
                    "sweep: an `endpoint` waits for its callers, so it can't be swept. Start each by itself."
                )
                raise InputError.at(job_file.where("sweep"), ("sweep",), problem)
            members.append(replace(plan, is_done=has_done(planner.context, before, plan)))
        to_run = [member for member in members if not member.is_done]
        pods = fewest_pods(to_run) if spec.pods == "auto" else spec.pods or 1
        at_once = "one at a time" if min(pods, len(to_run)) <= 1 else f"{min(pods, len(to_run)):,} at once"
        hint = " `pods: N` runs N at once." if spec.pods is None and len(to_run) > 1 else ""
        notes = [f"The sweep has {len(members):,} members, which run {at_once}.{hint}"]
        if planner.resume is not None:
            if not any(member.resumed_from for member in members):
                raise InputError(
                    f"Job {planner.resume} can't be resumed, as it ran none of this sweep's combinations. "
                    "Run the job afresh, without --resume."
                )
            notes.append(
                f"Job {planner.resume} completed {len(members) - len(to_run):,} of them, which don't run again."
            )
        return planner.parent(self.name, members, pods, notes)

    async def merge(self, group: Group, folder: Path) -> Merged:
        merged, db = Merged(), group.context.db
        rows: list[dict[str, object]] = []
        numbers: list[dict[str, float]] = []
        kind, runs = ENGINES[group.definition.params.engine], list[MemberRun]()
        for member in job_view(db, group.id).roster:
            job = job_view(db, member.id)
            borrow(merged, member.number, job)
            ending = {"status": member.status, "reason": member.reason, "cost_usd": member.cost_usd}
            rows.append({"member": member.number, "job": member.id, **member.parameters, **ending})
            summary = await read_summary(group, job)
            numbers.append(_numbers(summary))
            if isinstance(kind, Replicator):
                runs.append(MemberRun(member.number, member.parameters, summary))
        if isinstance(kind, Replicator):
            kind.write_scenarios(runs, folder)
        own = list(rows[0])
        names = list(dict.fromkeys(name for found in numbers for name in found))[:_MAX_NUMBERS]
        with (folder / SWEEP_TABLE).open("w", newline="", encoding="utf-8", errors="replace") as file:
            table = csv.writer(file)
            table.writerow(map(cell, [*own, *(f"summary.{name}" if name in own else name for name in names)]))
            for row, found in zip(rows, numbers, strict=True):
                table.writerow(map(cell, [*map(row.get, own), *map(found.get, names)]))
        return merged


async def rebuild_members(context: Context, parent: JobRecord) -> None:
    """Build the results that members of an ended sweep still owe, and list them among the parent's."""
    db, merged = context.db, Merged()
    view = job_view(db, parent.id)
    if parent.group_kind != Sweep.name or not view.missing or parent.removed_at is not None:
        return
    failures: list[InputError] = []
    for member in view.roster:
        try:
            await rebuild_if_owed(context, db.jobs.get(member.id))
        except InputError as error:
            failures.append(error)
        borrow(merged, member.number, job_view(db, member.id))
    own = [each for each in view.artifacts if "/" not in each.path]
    db.jobs.set_outputs(parent.id, own + merged.borrowed, merged.missing)
    if failures:
        raise failures[0]
    if not merged.is_owed:
        for key in filter(None, {db.jobs.definition(member.id).inputs_key for member in view.roster}):
            await drop_inputs(context.files, key)


def borrow(merged: Merged, number: int, job: Job) -> None:
    """Add a member's outputs to its parent's."""
    merged.borrowed += [each.model_copy(update={"path": f"{number}/{each.path}"}) for each in job.artifacts]
    merged.missing += [each.model_copy(update={"path": f"{number}/{each.path}"}) for each in job.missing]
    merged.is_owed = merged.is_owed or owes_table(job)


def _combination(parameters: dict[str, Any], spec: JobSpec) -> str:
    """What makes a member the same as one of an earlier sweep, wherever it comes in the order."""
    return json.dumps([parameters.get(key) for key in sorted(spec.sweep)], sort_keys=True)


def _earlier_members(planner: Planner) -> dict[str, Job]:
    if planner.resume is None:
        return {}
    db, spec = planner.context.db, planner.job_file.spec
    parent = job_view(db, planner.resume)
    if not parent.ended:
        raise InputError(
            f"Job {parent.id} has not ended. Follow it with `podlease attach {parent.id}`, or cancel it."
        )
    # A member that was given other values beside these is another experiment.
    keys = {*spec.sweep, *planner.job_file.parameters, *parent.parameters}
    members = [job_view(db, member_id) for member_id in parent.members]
    return {_combination(each.parameters, spec): each for each in members if each.parameters.keys() <= keys}


def fewest_pods(members: list[Plan]) -> int:
    """The fewest at once with which the whole sweep ends within `timeout`. Unknown work may take all of it."""
    estimates = [member.estimate for member in members]
    timeout = max((member.definition.params.timeout for member in members), default=0)
    for pods in range(1, len(members)):
        if (total := total_estimate(estimates, pods, None)) is None:
            break
        if total.startup_seconds + total.run_seconds <= timeout:
            return pods
    return len(members)


def has_done(context: Context, before: Job | None, plan: Plan) -> bool:
    """Whether an earlier job did all of this member's work. With more rounds or rows to do, it did not."""
    if before is None or before.status != "completed":
        return False
    return context.db.jobs.definition(before.id).params.engine_config == plan.definition.params.engine_config


async def read_output(group: Group, job: Job, path: str) -> bytes | None:
    """The content of a small output of a member, if it left one."""
    output = next((each for each in job.artifacts if each.path == path), None)
    prefix = group.context.db.jobs.get(job.id).snapshot_prefix
    if output is None or prefix is None or output.size > _MAX_OUTPUT_BYTES:
        return None
    try:
        return b"".join(
            [piece async for piece in group.context.files.stream(blob_key(prefix, output.sha256))]
        )
    except NotFoundError:
        return None


async def read_summary(group: Group, job: Job) -> dict[str, Any]:
    """The member's `summary.json`, or nothing if it left no sound one."""
    try:
        content = json.loads(await read_output(group, job, "summary.json") or "{}")
    except (ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def _numbers(summary: dict[str, Any]) -> dict[str, float]:
    return {
        name[:200]: value
        for name, value in summary.items()
        if type(value) is int or (type(value) is float and math.isfinite(value))
    }
