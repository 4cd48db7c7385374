"""What a job asks of its provider, and what it tells its pod."""

from collections.abc import Mapping, Sequence

from podlease.context import Context
from podlease.db.database import Database
from podlease.db.records import JobDefinition
from podlease.engines.registry import ENGINES
from podlease.errors import InputError, JobError, NetworkError
from podlease.leasing import deadlines
from podlease.leasing.instance import FailedHost
from podlease.leasing.lease import Lease
from podlease.locations.links import links_for
from podlease.parsing.locations import is_model_folder
from podlease.providers import GPUProviderConfig
from podlease.shared.inference import key_digest
from podlease.shared.messages import DebugTerms, ModelOrder, Order, UploadGrant
from podlease.shared.reasons import SWAP_REASONS, Reason

# A presigned request outlasts its pod by this much, for clocks that disagree.
GRANT_SLACK_SECONDS = 3600
# How long other jobs remember a failure. A data center or a pool has many machines, so it is forgiven sooner.
MACHINE_MEMORY_SECONDS = 24 * 3600
PLACE_MEMORY_SECONDS = 3600
# A stuck engine or failing model calls may be the job's doing, so they are not held against the host by others.
_HOST_FAULTS = (Reason.BAD_HOST, Reason.POD_LOST, Reason.POD_UNREACHABLE, Reason.SLOW_POD)


def recent_failures(db: Database) -> list[Lease]:
    """The leases of any job whose hosts have failed of late."""
    now = db.now()
    return [
        lease
        for lease in db.leases.ended_since(now - MACHINE_MEMORY_SECONDS, _HOST_FAULTS)
        if not lease.gpu_type_at_fault
        and (lease.machine_id is not None or (lease.ended_at or now) > now - PLACE_MEMORY_SECONDS)
    ]


def has_stopped_bidding(leases: Sequence[Lease]) -> bool:
    """Whether the job with these leases has been outbid so often that it rents on demand."""
    return sum(lease.end_reason == Reason.OUTBID for lease in leases) >= deadlines.MAX_OUTBIDS


def provider_config(
    job_id: int, definition: JobDefinition, leases: Sequence[Lease], recent: Sequence[Lease] = ()
) -> GPUProviderConfig:
    """What the job's next pod must be. `leases` are the job's own, and `recent` are the `recent_failures`."""
    params = definition.params
    duds = [lease for lease in leases if lease.end_reason in SWAP_REASONS]
    demand, outbid = definition.demand, [lease for lease in leases if lease.end_reason == Reason.OUTBID]
    if has_stopped_bidding(leases):  # A pod that is rented on demand can't be outbid, on any machine.
        demand, outbid = demand.model_copy(update={"spot": False}), []
    failed = [*duds, *outbid, *(lease for lease in recent if lease.job_id != job_id)]
    community_failed_to_boot = any(dud.cloud == "COMMUNITY" and not dud.checked for dud in duds)
    return GPUProviderConfig(
        gpu_type=params.tier_gpu_type,
        docker_image=params.image,
        max_cost_per_hour_usd=params.max_price,
        timeout_seconds=deadlines.pod_seconds(params, deadlines.run_left(params, leases)),
        job_id=job_id,
        cloud_type=params.cloud,
        disk_gb=definition.disk_gb,
        registry=params.registry,
        countries=tuple(params.countries),
        wait_for_stock_seconds=params.wait_for_stock,
        boot_seconds=params.watchdogs.boot,
        lease_seconds=params.watchdogs.lease,
        hold_seconds=params.hold,
        demand=demand,
        exclude_gpu_types=tuple(dud.gpu_type for dud in duds if dud.gpu_type and dud.gpu_type_at_fault),
        failed_hosts=tuple(
            FailedHost(each.provider, each.gpu_type, each.cloud, each.data_center, each.machine_id)
            for each in failed
        ),
        avoid_clouds=("COMMUNITY",) if community_failed_to_boot else (),
        image_has_started=any(lease.ready_at is not None for lease in leases),
    )


async def order_for(
    context: Context,
    definition: JobDefinition,
    secrets: Mapping[str, str],
    *,
    run_seconds: float,
    restore: str | None,
    bucket: UploadGrant | None,
    valid_for: float,
    lease: Lease,
) -> Order:
    params, limits = definition.params, definition.params.watchdogs
    if unset := [name for name in params.secrets if name not in secrets]:
        raise JobError(
            Reason.SECRET_MISSING, f"A pod needs {', '.join(unset)}, which this controller was not given."
        )
    key = {} if definition.endpoint_key is None else {"key_sha256": key_digest(definition.endpoint_key)}
    downloads, uploads = await links_for(context, definition.pinned, valid_for)
    return Order(
        engine=params.engine,
        command=params.command,
        engine_config=params.engine_config | key,
        setup=params.setup,
        env={**params.env, "CUDA_VISIBLE_DEVICES": ""} if params.gpu.none else params.env,
        secrets={name: secrets[name] for name in params.secrets},
        model=await _model_order(context, definition, valid_for),
        inputs=definition.inputs_sha256,
        restore=restore,
        model_needs_inputs=definition.model_needs_inputs,
        run_seconds=run_seconds,
        grace_seconds=deadlines.grace(params),
        pulse_seconds=max(0.1, min(5, min(limits.stuck, limits.lease, limits.boot, limits.llm_window) / 6)),
        bucket=bucket,
        debug=DebugTerms(params.debug, lease.job_id, lease.price_per_hour) if params.debug else None,
        downloads=downloads,
        uploads=uploads,
    )


async def _model_order(context: Context, definition: JobDefinition, valid_for: float) -> ModelOrder | None:
    params = definition.params
    if params.model is None:
        return None
    eager = ["--enforce-eager"] if definition.skips_compilation else []
    engines_own = ENGINES[params.engine].server_args(params.engine_config)
    asked = (params.model, params.revision, [*engines_own, *params.vllm_args, *eager])
    if is_model_folder(params.model):
        return ModelOrder(*asked, commit=definition.model_commit, in_files=True)
    if context.bucket is None:
        return ModelOrder(*asked, mirror_note="no bucket is set (MINIO_ENDPOINT), so there is no mirror")
    from podlease.models.mirror import MirrorGapError, locate

    try:
        mirrored = await locate(context.bucket, params.model, params.revision, seconds=valid_for)
    except (MirrorGapError, NetworkError, InputError) as gap:
        return ModelOrder(*asked, mirror_note=str(gap))
    return ModelOrder(*asked, commit=mirrored.commit, mirror=mirrored.files)
