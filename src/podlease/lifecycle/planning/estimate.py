"""Makes a job's forecast from its input, its model and this database's earlier jobs, and ranks by it."""

import contextlib
from collections.abc import Iterable

from podlease.context import Context
from podlease.db.reports.jobs import job_view
from podlease.db.reports.speeds import PastJob, past_jobs
from podlease.engines.registry import ENGINES
from podlease.engines.workload import InputSample, Workload
from podlease.errors import InputError, NetworkError
from podlease.estimate.forecast import Forecast
from podlease.estimate.measuring import measurements
from podlease.estimate.network import read_network
from podlease.estimate.speed import Load
from podlease.jobs.inputs.pack import Inputs
from podlease.jobs.resolved import SimParams
from podlease.market.demand import Demand, JobTime
from podlease.market.gpus.table import GPU_TYPES
from podlease.market.offer import Offer
from podlease.models.sizing.fit import ModelFacts
from podlease.models.tokens import BYTES_PER_TOKEN, TOKENIZER_FILE, TokenCounter, token_counter, tokenizer_url
from podlease.parsing.locations import is_model_folder
from podlease.providers import GPUProvider
from podlease.shared.vllm_flags import flag_values, whole_number

# A chat template adds about this many tokens to each message, and as many to start the answer.
_TOKENS_A_MESSAGE = 5
# An answer's mean length may be this many times more or less than it was said to be, or guessed.
_KNOWN_SPREAD, _GUESS_SPREAD = 1.2, 4
# Each of these flags, or one that starts like it, has a say in compilation.
_COMPILATION_FLAGS = (
    *("--no-enforce-eager", "--compilation-config", "-cc", "-O", "--optimization-level", "--config"),
    *("--cudagraph", "--cuda-graph", "--max-cudagraph", "--performance-mode"),
)


async def forecast_for(
    context: Context,
    provider: GPUProvider,
    params: SimParams,
    inputs: Inputs,
    facts: ModelFacts | None,
    *,
    token: str | None,
    resume: int | None,
) -> Forecast | None:
    """The job's forecast, or None where its work is unknown. `facts` are None for a model that was not sized."""
    flags, sample = flag_values(params.vllm_args), inputs.sample
    if params.model is None or sample is None:
        return None
    longest = whole_number(flags.get("--max-model-len", ""))
    workload = ENGINES[params.engine].workload(params.engine_config, sample, longest)
    if workload is None:
        return None
    try:
        network = read_network(
            facts or ModelFacts(params.model, None, None, {}), params.vllm_args, params.gpu.count
        )
    except InputError:  # Only a model that vLLM will not serve gets this far with arguments that it refuses.
        network = read_network(ModelFacts(params.model, None, None, {}), [], 1)
    counter = await _counter(context, provider, params, facts, token)
    prompt_tokens = _prompt_tokens(workload, sample, counter)
    past = past_jobs(context.db, params.model)
    # Any job shows how fast a GPU is, but what it asked is its owner's business.
    visible = [job for job in past if context.only_owner in (None, job.owner_id)]
    answer, spread, source = _answer_tokens(workload, _same_question(visible, params, prompt_tokens))
    limit = float("inf") if workload.answer_limit is None else workload.answer_limit
    load = Load(workload.requests, prompt_tokens, min(answer, limit), workload.cached_share, workload.at_once)
    left = 1.0 if resume is None else _share_left(context, resume, workload)
    counted = "with the model's tokenizer" if counter.exact else f"as {BYTES_PER_TOKEN:g} bytes a token"
    answers = f"An answer is taken to be {load.answer_tokens:,.0f} tokens: {source}."
    if not limit:
        answers = "The model only reads them, and writes no answer."
    return Forecast(
        units=round(workload.units * left),
        unit=workload.unit,
        file_units=sample.file_rows,
        load=load.times(left),
        answer_range=(load.answer_tokens / spread, min(answer * spread, limit)),
        grounds=f"Prompts are counted {counted}. {answers}",
        network=network,
        rented=provider.capabilities.runs_image,
        upload_bytes=inputs.size,
        # Only a model that was sized is known to be served by vLLM, and well enough to skip anything.
        eager=_eager_by_flags(flags) if facts and network.known else "--enforce-eager" in flags,
        measured=measurements(each.observed for each in past),
    )


def ranked_by_cost(demand: Demand, forecast: Forecast, offers: Iterable[Offer], timeout: float) -> Demand:
    """The demand of `gpu: auto`. It holds the job's time on every type, so that a swap ranks in the same way."""
    times = []
    for gpu_type in sorted({*GPU_TYPES, *(offer.gpu_type or "" for offer in offers)}):
        run = forecast.run_range(gpu_type or None)[1]
        seconds = run + forecast.startup_seconds(gpu_type or None)
        times.append(JobTime(gpu_type=gpu_type, seconds=round(seconds, 2), in_time=run <= timeout))
    return demand.model_copy(update={"types": (), "job_times": tuple(times)})


async def _counter(
    context: Context, provider: GPUProvider, params: SimParams, facts: ModelFacts | None, token: str | None
) -> TokenCounter:
    # Without facts, either the Hub is down or the model is small and runs on this machine.
    listed = TOKENIZER_FILE in facts.files if facts else provider.capabilities.is_this_machine
    if not listed or params.model is None or is_model_folder(params.model):
        return TokenCounter()
    if context.bucket is not None:
        from podlease.models.mirror import MirrorGapError, locate

        with contextlib.suppress(MirrorGapError, NetworkError):
            for file in (await locate(context.bucket, params.model, params.revision, seconds=60)).files:
                if file.path == TOKENIZER_FILE:
                    return await token_counter(
                        provider.http, file.url, token=None, cache=context.settings.cache
                    )
            return TokenCounter()  # A mirrored model is planned without the Hub.
    version = (facts and facts.commit) or params.revision
    url = tokenizer_url(context.settings.hf_endpoint, params.model, version)
    return await token_counter(provider.http, url, token=token, cache=context.settings.cache)


def _prompt_tokens(workload: Workload, sample: InputSample, counter: TokenCounter) -> float:
    size = sum(len(text.encode(errors="replace")) for text in sample.texts)
    tokens_a_byte = sum(counter.count(sample.texts)) / size if size and counter.exact else 1 / BYTES_PER_TOKEN
    template = _TOKENS_A_MESSAGE * (workload.messages + 1) if workload.messages else 0
    return workload.prompt_bytes * tokens_a_byte + template


def _answer_tokens(workload: Workload, earlier: PastJob | None) -> tuple[float, float, str]:
    """An answer's mean length, how many times off that may be, and where it comes from."""
    if workload.expected_tokens is not None:
        return workload.expected_tokens, _KNOWN_SPREAD, f"`{workload.expected_key}` says so"
    if earlier is not None:
        return earlier.observed.load.answer_tokens, _KNOWN_SPREAD, f"the mean in job {earlier.id}"
    advice = (
        f", which `{workload.expected_key}` or a trial with --limit replaces" if workload.expected_key else ""
    )
    return workload.answer_guess, _GUESS_SPREAD, f"a guess{advice}"


def _same_question(past: Iterable[PastJob], params: SimParams, prompt_tokens: float) -> PastJob | None:
    """The latest job that asked in the same way, about texts of a similar length."""
    for job in past:
        before, load = job.definition.params, job.observed.forecast.load
        if (
            before.engine == params.engine
            and not ENGINES[params.engine].resume_conflicts(before.engine_config, params.engine_config)
            and prompt_tokens / 2 <= load.prompt_tokens <= prompt_tokens * 2
        ):
            return job
    return None


def _share_left(context: Context, resumed: int, workload: Workload) -> float:
    if context.db.jobs.get(resumed).snapshot_prefix is None:
        return 1.0
    return max(0.0, 1 - (job_view(context.db, resumed).progress.done or 0) / workload.units)


def _eager_by_flags(flags: dict[str, str]) -> bool | None:
    """What `vllm_args` decide about compilation, or None if they leave it open."""
    if "--enforce-eager" in flags:
        return True
    return False if any(name.startswith(_COMPILATION_FLAGS) for name in flags) else None
