"""Stores a planned job, with its inputs and its members. Nothing is rented yet."""

from dataclasses import replace
from pathlib import Path

from podlease.context import Context
from podlease.db.groups import Groups, NewMember
from podlease.db.records import Runner, Submission
from podlease.db.user_budget import OverBudgetError
from podlease.jobs.inputs.pack import Inputs
from podlease.lifecycle.groups.members import new_member
from podlease.lifecycle.planning.plan import Plan
from podlease.lifecycle.planning.resume import store_digests
from podlease.lifecycle.planning.reuse import store_answers
from podlease.shared.messages import Result
from podlease.storage.job_files import job_prefix
from podlease.storage.objects import ObjectStore


async def submit(
    context: Context,
    plan: Plan,
    packed: Path | None,
    *,
    runner: Runner,
    result: Result | None = None,
    idempotency_key: str | None = None,
    request_digest: str | None = None,
    sealed_secrets: str | None = None,
) -> int:
    """Store the job with its inputs, which `packed` holds. Nothing is rented yet. See `Submission`."""
    plan.require_offer()
    key, files = context.world.token(), context.files
    offer = plan.ranking.first_choice if plan.definition.needs_pod else None
    provider = plan.provider.partition(",")[0] if offer is None else offer.provider
    # Only workers on other machines need the inputs in the bucket.
    storage = files.folder if runner == "direct" or files.bucket is None else files.bucket
    if plan.reused_files:
        plan = _starting_from(plan, await store_answers(storage, key, plan.reused_files))
    members = await _stored_members(storage, key, plan.members)
    if not members:
        await _store_inputs(storage, key, plan.inputs, packed)
    submission = Submission(
        key=key,
        provider=provider,
        account=context.provider(provider).account,
        runner=runner,
        resumed_from=plan.resumed_from,
        result=result if plan.definition.needs_pod else Result(),
        idempotency_key=idempotency_key,
        request_digest=request_digest,
        sealed_secrets=sealed_secrets,
        reserved_price=None if runner == "direct" or offer is None else offer.price_per_hour,
        owner=plan.owner.name,
        owner_id=plan.owner.id,
    )
    definition = plan.definition
    if definition.params.is_endpoint:
        definition = definition.model_copy(update={"endpoint_key": f"ple_{context.world.token(24)}"})
    try:
        if members:
            return Groups(context.db).add(definition, submission, members)
        return context.db.jobs.add(definition, submission)
    except OverBudgetError:  # No job would ever own these files, and so no `rm` would free them.
        await storage.delete(list(await storage.sizes(job_prefix(key))))
        raise


def _starting_from(plan: Plan, prefix: str) -> Plan:
    """The plan, with each pod of it starting from the snapshot under this prefix."""
    if plan.members:
        return replace(plan, members=[_starting_from(member, prefix) for member in plan.members])
    return replace(plan, definition=plan.definition.model_copy(update={"resume": prefix}))


async def _store_inputs(storage: ObjectStore, key: str, inputs: Inputs, packed: Path | None) -> None:
    if inputs.sha256 is not None:
        assert packed is not None
        await storage.take({f"{job_prefix(key)}inputs.tar": packed})
        await store_digests(storage, key, inputs)


async def _stored_members(storage: ObjectStore, parent_key: str, plans: list[Plan]) -> list[NewMember]:
    """Store each distinct archive of the members once, among the parent's files, and give the members."""
    members, stored = [], set[str]()
    for number, plan in enumerate(plans, 1):
        # A sharded batch's parent has the same inputs, and builds its results from them.
        key = parent_key if plan.definition.share else f"{parent_key}/{plan.inputs.sha256}"
        if key not in stored:
            stored.add(key)
            await _store_inputs(storage, key, plan.inputs, plan.packed)
        definition = plan.definition.model_copy(update={"inputs_key": key})
        offer = (
            plan.first_paid_choice
        )  # The free machines may be taken, so its share of the budget is for this.
        members.append(
            new_member(definition, number, offer, resumed_from=plan.resumed_from, is_done=plan.is_done)
        )
    return members
