"""What the API's reference says of each field of a job: its meaning, its default and its unit.

Most defaults come from the job's tier, so the models that read a job do not know them.
"""

from collections.abc import Mapping
from typing import NamedTuple

from podlease.jobs import tiers


class About(NamedTuple):
    """What a field means, what holds if it is left out, and the unit of a number in it."""

    meaning: str
    default: str = "none"
    unit: str = ""


def _by_tier(values: Mapping[str, object]) -> str:
    return "by tier: " + ", ".join(f"{value} for `{tier}`" for tier, value in values.items())


_SECONDS = "seconds, or text such as `1h30m`"
_ENGINE = "none; a job has exactly one of `run`, `batch`, `simulate` and `endpoint`"

_JOB = {
    "run": About("A shell line to run on the pod, or a list of one command's words", _ENGINE),
    "batch": About("Asks the model once for each row of a file", _ENGINE),
    "simulate": About("Has agents debate a document", _ENGINE),
    "endpoint": About("Serves the model to OpenAI clients until it is idle", _ENGINE),
    "name": About("A label, by which the job can be searched for", "the engine's name"),
    "tier": About(
        "`small`, `medium` or `large`. It supplies the model, the GPU and the limits that the job leaves out",
        f"`{tiers.DEFAULT_TIER}`",
    ),
    "model": About(
        "The model that the pod serves: a Hugging Face id, `id@revision`, a folder of the upload, "
        "`s3://bucket/folder`, `job:ID/folder`, or `none`",
        "the tier's; none for a `run` job that names no `tier`",
    ),
    "vllm_args": About("Options of `vllm serve`, as a line or a list", "the tier's, for the tier's model"),
    "image": About("The pod's container image, which needs Python 3.11 or later", f"`{tiers.DEFAULT_IMAGE}`"),
    "registry": About("The id of a login that is stored at the provider, for a private image"),
    "disk": About(
        "The size of the pod's disk", "room for the model and the files", "GB, or text such as `1.5TB`"
    ),
    "gpu": About(
        "A type such as `L40S`, a list of types, a memory such as `24GB`, `H100:2`, `auto`, `cheapest`, "
        "`none`, or an object",
        "one of the tier's type",
    ),
    "cloud": About(
        "Which hosts may be rented: `SECURE`, `COMMUNITY` or `ALL`",
        f"`SECURE` for a job with `secrets`, and else {_by_tier(tiers.TIER_CLOUD_TYPE)}",
    ),
    "countries": About("Where the pod may be, as two-letter ISO codes", "anywhere"),
    "network": About("The least download speed of a host", "any", "Mbps, or text such as `1Gbps`"),
    "spot": About(
        "Whether to accept cheaper pods that can be taken away, where a provider has them", "`false`"
    ),
    "unverified_hosts": About("Whether to accept hosts that Vast.ai has not tested", "`false`"),
    "max_price": About(
        "The highest price of the whole pod",
        f"for each GPU, {_by_tier(tiers.TIER_MAX_PRICE_USD)}",
        "USD an hour",
    ),
    "budget": About(
        "The most that all of the job's pods may cost together", "the plan's `worst_case_usd`", "USD"
    ),
    "timeout": About(
        "The longest that the engine may run. A server lowers it to the tier's",
        _by_tier(tiers.TIER_TIMEOUTS),
        _SECONDS,
    ),
    "pods": About(
        "How many pods share a batch's rows, or how many of a group's members run at once. "
        "`auto` takes the fewest that end within `timeout`",
        "1",
        "pods",
    ),
    "sweep": About('Runs a job for each combination of values, such as `{"env.LR": [0.001, 0.01]}`'),
    "wait_for_stock": About(
        "How long to keep trying while no GPU is in stock", f"{tiers.WAIT_FOR_STOCK_S}", _SECONDS
    ),
    "hold": About(
        "How long a finished pod that has the only copy of the results waits to be collected",
        f"{tiers.HOLD_S}",
        _SECONDS,
    ),
    "debug": About(
        "After a failed `setup` or `run`, the pod waits for you until it has been idle this long",
        "no wait",
        _SECONDS,
    ),
    "watchdogs": About("When a pod counts as stuck, slow or lost, and is replaced", "each field's own"),
    "env": About("Environment variables for `setup`, the engine and vLLM, each name with its value"),
    "secrets": About(
        "Like `env`, but masked in the log and erased when the job ends. Or names alone, with `secret_values`"
    ),
    "secret_values": About("The value of each name in `secrets`"),
    "files": About(
        "Paths in the `upload`, and `s3://`, `hf://` or `job:ID/path` locations, to put on the pod"
    ),
    "setup": About("A shell line that runs before the engine, such as `pip install openai`"),
    "provider": About("Some of the providers that the server offers, with commas", "all of them"),
    "upload": About("The `id` that `POST /api/uploads` gave for a tar of the job's files"),
    "member_uploads": About("In place of `upload`, for a sweep: the upload of each combination, in order"),
    "resume": About("An ended job, from whose checkpoint this one continues", unit="a job's id"),
    "changed": About("With `resume`: go on although a `run` job's files or model differ", "`false`"),
    "job_file": About("With `resume`: the job file's own path in the upload, which may differ"),
    "reuse": About("An ended batch, whose answers to the same requests are taken", unit="a job's id"),
    "parameters": About("Values to show with the job, as `--set` gives them"),
}

_PLAN = {
    "inputs_size": About("In place of `upload`: the size of the archive that would be sent", unit="bytes"),
    "inputs_sha256": About("With `inputs_size`: the archive's SHA-256"),
    "inputs_sample": About("With `inputs_size`: a sample of the input, for the estimate"),
    "inputs_model": About("With `inputs_size`: the facts of a model that is a folder"),
    "inputs_digests": About(
        "With `inputs_size` and `resume`: each file's SHA-256, to name those that differ"
    ),
}

_GPU = {
    "type": About(
        "A name, a list of names in order of preference, `auto`, `cheapest` or `none`", "the tier's"
    ),
    "count": About("How many GPUs the pod has. The model is spread over them", "1", "GPUs"),
    "memory": About("The least memory of each GPU", "what the model needs", "GB, or text such as `48GB`"),
    "cuda": About(
        "The lowest CUDA version of the host's driver", "what the image needs", "a version: `12.8`"
    ),
    "compute_capability": About("The lowest compute capability", "what the model needs", "a version: `8.9`"),
    "bandwidth": About("The least memory bandwidth of each GPU", "any", "GB/s, or text such as `2TB/s`"),
    "constraints": About("An expression over GAP-35 properties that the GPU must satisfy"),
    "fallback": About(
        "Whether another type that fits may be rented when those named are out of stock", "`true`"
    ),
}

_WATCHDOGS = {
    "lease": About(
        "A pod with no heartbeat and no headway for this long deletes itself",
        f"{tiers.LEASE_S}, or `stuck` if that is longer",
        _SECONDS,
    ),
    "stuck": About("The longest time without progress", _by_tier(tiers.TIER_STUCK_THRESHOLD_S), _SECONDS),
    "unreachable": About("One wait for a pod that does not answer", f"{tiers.UNREACHABLE_S}", _SECONDS),
    "boot": About("The longest time without headway while the pod starts", f"{tiers.BOOT_S}", _SECONDS),
    "swaps": About("How often the pod may be replaced", f"{tiers.MAX_SWAPS}", "replacements"),
    "llm_window": About(
        "The span over which failed model calls are counted", f"{tiers.LLM_WINDOW_S}", _SECONDS
    ),
    "llm_min_calls": About(
        "The fewest calls in that span that are judged", f"{tiers.LLM_MIN_CALLS}", "calls"
    ),
    "llm_error_rate": About(
        "The share of failed calls above which the model server counts as broken",
        f"{tiers.LLM_ERROR_RATE}",
        "a share from 0 to 1, or text such as `70%`",
    ),
    "slow_window": About(
        "The span over which the pod's pace is measured", f"{tiers.SLOW_WINDOW_S}", _SECONDS
    ),
    "slow_min_rounds": About(
        "The fewest rounds by which a pace is judged", f"{tiers.SLOW_MIN_ROUNDS}", "rounds"
    ),
    "rounds_per_minute": About(
        "A pod below this pace is slow. 0 turns the check off",
        "the tier's for `simulate`, and else 0",
        "rounds a minute",
    ),
}

_BATCH = {
    "input": About(
        "The rows: a file, folder or pattern in the `upload`, a location, or a list of them", "required"
    ),
    "task": About("`chat` for an answer to each row, or `embed` for a vector", "`chat`"),
    "images": About("The columns that hold a picture's path, URL or bytes"),
    "prompt": About(
        "A template over the columns, such as `Classify: {text}`", "the `prompt` or `messages` column"
    ),
    "system": About("A system message. A row's own wins over it"),
    "max_tokens": About("The longest answer", "the rest of the model's context", "tokens"),
    "temperature": About("The sampling temperature", "0", "a number from 0 to 10"),
    "model": About("The name of an adapter that `vllm_args` loads", "the job's model"),
    "extra_body": About("More fields for each request to the model"),
    "schema": About("A JSON Schema that each answer keeps to"),
    "limit": About("Takes only the first rows, as a trial", "all", "rows"),
    "expected_tokens": About(
        "A typical answer's length, for the estimate alone", "an earlier job's, or a guess", "tokens"
    ),
    "max_failed": About("If more rows fail, so does the job", "no limit", "rows, or a share such as `1%`"),
    "concurrency": About("How many rows are in flight at once", "as many as keep the GPU busy", "rows"),
}

_SIMULATE = {
    "document": About("A text or Markdown file in the `upload`", "none; give it or `document_text`"),
    "document_text": About("The document itself", "none; give it or `document`"),
    "goal": About("The question that the agents debate", "required"),
    "rounds": About("How long the debate lasts", "the tier's `max_rounds`", "rounds"),
    "agents": About("How many take part", "the tier's `target_agents`, or all of `personas`", "agents"),
    "personas": About("A table of your own people, in the `upload`", "the model invents them"),
    "events": About("A list of news, each with a `text` that every agent reads from its `round` on"),
    "interview": About("Questions that each agent answers in private, after the last round"),
    "replicates": About("How many times the debate is run", "1", "debates"),
    "temperature": About("The sampling temperature of every model call", "0.8", "a number from 0 to 2"),
    "random_seed": About(
        "Fixes all that is drawn by chance", "drawn, and given in `summary.json`", "a whole number"
    ),
}

_ENDPOINT = {
    "idle": About("The job ends once it has had no call for this long", "900", _SECONDS),
}

# The fields of each schema, in the order in which the page shows them.
FIELDS = {
    "JobRequest": _JOB,
    "GpuSpec": _GPU,
    "BatchSpec": _BATCH,
    "SimulateSpec": _SIMULATE,
    "EndpointSpec": _ENDPOINT,
    "WatchdogSpec": _WATCHDOGS,
    "PlanRequest": _JOB | _PLAN,
}
