"""Works out the job that runs a batch, from the batch's request and the model that its lines name."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from podlease.context import Context
from podlease.engines.openai_input import EMBEDDINGS
from podlease.errors import InputError, NotFoundError
from podlease.jobs.file.errors import problems
from podlease.jobs.file.load import with_values
from podlease.jobs.spec import JobSpec
from podlease.jobs.tiers import TIERS
from podlease.parsing import units
from podlease.parsing.locations import is_local_model, is_location
from podlease.service.batches.objects import BatchRequest, Model, ParameterError

INPUT_NAME = "input.jsonl"
# Of the tiers that rent from any cloud, this one allows the longest run, and so needs the fewest pods.
_USUAL_TIER = "medium"
# `metadata` sets these fields of the job, and any key under `gpu` or `watchdogs`. Its other keys are only labels,
# so that a label such as `model`, `env` or `image` in code that was written for OpenAI changes nothing.
_JOB_FIELDS = (
    *("budget", "max_price", "timeout", "wait_for_stock", "pods", "gpu", "spot"),
    *("cloud", "countries", "network", "disk", "vllm_args"),
    *("batch.max_tokens", "batch.temperature", "batch.expected_tokens", "batch.max_failed"),
    "batch.concurrency",
)


def models(tier_models: Mapping[str, str]) -> list[Model]:
    """The tiers' names, and then their models'."""
    owners = dict.fromkeys(tier_models, "podlease")
    owners |= {model: model.partition("/")[0] for model in tier_models.values()}
    return [Model(id=name, owned_by=owner) for name, owner in owners.items()]


def tier_and_model(name: str, tier_models: Mapping[str, str]) -> tuple[str, str]:
    """The tier and the model that the `model` of a request means. A tier's model comes with its `vllm_args`."""
    if name in tier_models:
        return name, tier_models[name]
    tiers = [tier for tier, model in tier_models.items() if model.lower() == name.lower()]
    if tiers and _USUAL_TIER not in tiers:
        return tiers[0], name
    # A name such as gpt-4o could be a Hub id, but the Hub's error would not say what to do.
    if tiers or is_location(name) or ("/" in name and not is_local_model(name)):
        return _USUAL_TIER, name
    raise NotFoundError(
        f"There is no model {units.quoted(name)} here. Name a tier ({', '.join(tier_models)}), "
        "or a model on the Hugging Face Hub, such as Qwen/Qwen3-14B."
    )


def job_spec(
    context: Context, batch_id: str, request: BatchRequest, tier: str | None, model: str | None
) -> JobSpec:
    """The batch's job. Raises `ParameterError` if `metadata` gives one of its fields a bad value."""
    metadata, window = request.metadata or {}, units.seconds(request.completion_window)
    abilities = [provider.capabilities for provider in context.providers_named().values()]
    job: dict[str, Any] = {
        "name": " ".join(metadata.get("name", "").split()) or batch_id,
        "tier": metadata["tier"] if metadata.get("tier") in TIERS else tier,
        "model": model,
        # `auto` would refuse one's own machine if it has no GPU, and more pods on one machine are no faster.
        "gpu": "auto" if any(each.runs_image for each in abilities) else None,
        "pods": None if all(each.is_this_machine for each in abilities) else "auto",
        "timeout": window,
        "wait_for_stock": window,
        "batch": {
            "input": INPUT_NAME,
            "task": "embed" if request.endpoint == EMBEDDINGS else "chat",
            "temperature": 1,  # This is OpenAI's default. The engine's is 0.
        },
    }
    try:
        return JobSpec.model_validate(with_values(job, job_fields(metadata)))
    except ValidationError as error:
        found = problems(error)
        message = " ".join(text for _, text in found)
        if found[0][0] == ("model",):
            raise ParameterError("model", message) from None
    except InputError as error:
        message = str(error)
    raise ParameterError("metadata", f"metadata: {message}")


def job_fields(metadata: Mapping[str, str]) -> dict[str, str]:
    """The entries of `metadata` that set fields of the job, each section before its keys."""
    return {
        key: value
        for key, value in sorted(metadata.items())
        if key in _JOB_FIELDS or key.startswith(("gpu.", "watchdogs."))
    }
