"""Plans a job: settles, or refuses, all that can be known before anything is rented."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from podlease.context import Context
from podlease.db.records import JobDefinition
from podlease.errors import InputError, MissingRoutingError
from podlease.jobs.env_names import holds_key
from podlease.jobs.file.load import JobFile
from podlease.jobs.inputs.pack import Inputs
from podlease.jobs.resolved import SimParams, resolve, tier_of
from podlease.leasing.failed_hosts import failed_last
from podlease.leasing.market_search import most_hopeful, search_market
from podlease.lifecycle import orders
from podlease.lifecycle.planning import own_machines
from podlease.lifecycle.planning.estimate import forecast_for, ranked_by_cost
from podlease.lifecycle.planning.estimate_advice import limit_warnings, suggestions
from podlease.lifecycle.planning.model_needs import KnownModels, model_needs, with_sequences_that_fit
from podlease.lifecycle.planning.overflow import overflow_notes
from podlease.lifecycle.planning.plan import Plan
from podlease.lifecycle.planning.resume import check_resume
from podlease.lifecycle.planning.reuse import Reuse, find_answers
from podlease.market.demand import DemandError, check_names, demand_for
from podlease.market.ranking import rank
from podlease.providers.registry import provider_keys
from podlease.shared.formatting import duration
from podlease.shared.input_folder import MODEL_FOLDER

_SPARE_DISK_GB = 40


async def plan_job(
    context: Context,
    job_file: JobFile,
    inputs: Inputs,
    secrets: Mapping[str, str],
    *,
    provider_name: str | None = None,
    resume: int | None = None,
    changed: bool = False,
    reuse: int | None = None,
    packed: Path | None = None,
    on_server: bool = False,
    known_models: KnownModels | None = None,
) -> Plan:
    named, notes = context.providers_named(provider_name), list[str]()
    refuse_provider_keys(context, job_file, secrets)
    try:
        routing = context.db.tiers.get(tier_of(job_file.spec))
    except MissingRoutingError as error:
        raise MissingRoutingError.at(job_file.where("tier"), ("tier",), str(error)) from None
    params = resolve(job_file.spec, routing, cap_timeout=on_server)
    _check_engine(job_file, params, notes)
    providers = own_machines.able_providers(named, params, notes, names_image=job_file.spec.image is not None)
    provider = own_machines.leading(providers)
    runs_image = provider.capabilities.runs_image
    if params.timeout < (job_file.spec.timeout or 0):
        notes.append(
            f"This server lowers `timeout` to {duration(params.timeout)}, the most for tier {params.tier}."
        )
    if changed and resume is None:
        raise InputError("--changed goes with --resume ID, and no job to resume is named.")
    if resume is not None and reuse is not None:
        raise InputError("--resume and --reuse both name a job to go on from. Keep one.")
    if context.bucket is not None:
        await context.bucket.check(rented=own_machines.needs_public_bucket(providers))
        notes += own_machines.bucket_notes(providers, context.settings.minio_endpoint or "")
    try:
        own_token = None if on_server else context.settings.hf_token
        needs, facts = await model_needs(
            context,
            provider,
            params,
            secrets.get("HF_TOKEN"),
            own_token,
            notes,
            {} if known_models is None else known_models,
            inputs.model,
        )
    except InputError as error:
        keys = error.keys or ("model",)
        raise InputError.at(job_file.where(*keys), keys, str(error)) from None
    notes += await overflow_notes(
        inputs.request_sizes,
        params,
        needs.context if needs else None,
        http=provider.http,
        settings=context.settings,
        token=secrets.get("HF_TOKEN"),
    )
    needs_bytes = 2 * inputs.size + (needs.disk_bytes if needs and runs_image else 0)
    # A model that was sized is counted already.
    counted = (f"{MODEL_FOLDER}/",) if needs and runs_image else ()
    needs_bytes += sum(file.size for file in inputs.pinned if not file.name.startswith(counted))
    # A model that could not be sized is given room for a large one.
    unsized = 100 if params.model and needs is None else 0
    disk_gb = math.ceil((params.disk_bytes or needs_bytes + (_SPARE_DISK_GB + unsized) * 1e9) / 1e9)
    # The results are taken to be twice the size of the inputs, as a batch's are.
    traffic = {"download_gb": (needs_bytes - inputs.size) / 1e9, "upload_gb": 2 * inputs.size / 1e9}
    uses = {"serves_model": params.model is not None, "no_gpu": params.gpu.none}
    try:
        demand = demand_for(params, needs, rented=runs_image)
        demand = demand.model_copy(update={"disk_gb": disk_gb, **traffic, **uses})
        demand = own_machines.with_own_machines(demand, providers, params, needs)
        market = await search_market(
            providers.values(), demand, params.countries, wait_seconds=params.wait_for_stock
        )
        offers = market.offers
        check_names(demand, offers)
        if runs_image and params.disk_bytes is not None and params.disk_bytes < needs_bytes:
            raise DemandError(
                f"the model and files need {needs_bytes / 1e9:.1f} GB of disk. Raise it.", "disk"
            )
    except DemandError as error:
        raise InputError.at(job_file.where(*error.keys), error.keys, str(error)) from None
    token, sized = secrets.get("HF_TOKEN") or own_token, facts if needs else None
    reused = Reuse()
    if reuse is not None:
        reused = await find_answers(context, reuse, params, facts.commit if facts else None, inputs, packed)
    to_ask = replace(inputs, sample=reused.rest) if reused.rows else inputs
    forecast = await forecast_for(context, provider, params, to_ask, sized, token=token, resume=resume)
    if params.gpu.auto and forecast is not None:
        demand = ranked_by_cost(demand, forecast, offers, params.timeout)
    elif params.gpu.auto and not reused.is_whole:
        notes.append("The job's work is unknown, so `gpu: auto` goes by the price of an hour.")
    if forecast and any(each.traffic_usd for each in offers) and (likely := rank(offers, demand).accepted):
        gpu_type = likely[0].gpu_type
        seconds = forecast.startup_seconds(gpu_type) + min(forecast.run_range(gpu_type)[1], params.timeout)
        demand = demand.model_copy(update={"expected_seconds": max(seconds, 1)})
    definition = JobDefinition(
        params=params,
        demand=demand,
        disk_gb=disk_gb,
        needs_bytes=needs_bytes,
        inputs_sha256=inputs.sha256,
        inputs_size=inputs.size,
        model_needs_inputs=_names_an_input(
            params.vllm_args, [*inputs.paths, *(file.name for file in inputs.pinned)]
        ),
        pinned=inputs.pinned,
        model_commit=facts.commit if facts else None,
        forecast=forecast,
        reused_from=reuse,
        reused_rows=reused.rows,
        needs_pod=not reused.is_whole,
        parameters=job_file.parameters,
    )
    notes += [*market.notes, *demand.notes, *reused.notes]
    if resume is not None:
        resumption = await check_resume(context, resume, definition, inputs, changed=changed)
        definition = resumption.applied_to(definition)
        notes += resumption.notes
    ranking = rank(offers if definition.needs_pod else [], demand)
    config = orders.provider_config(0, definition, [], orders.recent_failures(context.db))
    ranking = replace(ranking, accepted=failed_last(ranking.accepted, config))
    if market.left_out and definition.needs_pod and not ranking.accepted:
        raise most_hopeful(market.left_out.values())  # The job may well fit an offer that could not be seen.
    kept = own_machines.kept_providers(providers, ranking)
    definition = definition.model_copy(update={"providers": kept})
    if needs and runs_image and ranking.accepted:
        definition = with_sequences_that_fit(definition, needs, ranking.accepted[0], notes)
    plan = Plan(
        kept,
        definition,
        ranking,
        inputs,
        notes,
        resume,
        changed=changed,
        reused_files=reused.files,
    )
    if forecast is None or not ranking.accepted:
        return plan
    first = ranking.first_choice
    skips = forecast.eager is None and forecast.starts_eagerly(first.gpu_type)
    return replace(
        plan,
        definition=definition.model_copy(update={"skips_compilation": skips}),
        warnings=list(limit_warnings(definition, first, on_server=on_server)),
        suggestions=list(suggestions(definition, to_ask.sample, first, offers)),
    )


def refuse_provider_keys(context: Context, job_file: JobFile, secrets: Mapping[str, str]) -> None:
    """No job may send a pod the key that a provider declares, under whatever name."""
    for variable, key in provider_keys(context.settings).items():
        for section, values in (("env", job_file.spec.env), ("secrets", secrets)):
            for name, value in values.items():
                if key is not None and holds_key(value, key):
                    raise InputError(
                        f"{job_file.where(section)}: {name} holds the value of {variable}, one of podlease's "
                        "own keys, which never go to a pod. Use another key."
                    )


def _check_engine(job_file: JobFile, params: SimParams, notes: list[str]) -> None:
    """Raises the engine's first fatal objection to the job, and adds the others to the notes."""
    spec = job_file.spec
    for objection in spec.engine_kind.check(spec.engine_section, params.model, params.vllm_args):
        error = InputError.at(job_file.where(*objection.keys), objection.keys, objection.message)
        if objection.fatal:
            raise error
        notes.append(str(error))


def _names_an_input(vllm_args: list[str], paths: list[str]) -> bool:
    """Whether the model server must wait for the upload. A false alarm only costs a few seconds."""
    tops = {path.split("/")[0] for path in paths}
    return any(top in word for word in vllm_args for top in tops)
