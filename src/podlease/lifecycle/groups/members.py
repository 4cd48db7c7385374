"""What a group records of each member, so that it can share the budget out and tell which faults are shared."""

import hashlib
import json

from podlease.db.groups import NewMember
from podlease.db.records import JobDefinition
from podlease.jobs.resolved import SimParams
from podlease.jobs.tiers import DEFAULT_IMAGE
from podlease.leasing import deadlines
from podlease.market.offer import Offer
from podlease.shared.reasons import Reason

# A share is too small to be worth a pod unless it pays for this long, and for twice the start-up.
LEAST_SECONDS = 120
# Variables with these beginnings can decide whether a model starts.
_MODEL_VARIABLES = ("VLLM_", "HF_", "CUDA_", "NCCL_", "PYTORCH_", "TORCH", "TRANSFORMERS_", "LD_")


def new_member(
    definition: JobDefinition,
    number: int,
    offer: Offer,
    *,
    resumed_from: int | None = None,
    is_done: bool = False,
) -> NewMember:
    """The member that runs `definition`, whose first choice is `offer`."""
    params, forecast, price = definition.params, definition.forecast, offer.price_per_hour
    estimate = None if forecast is None else forecast.estimate(offer, params.timeout, None)
    least_seconds = max(LEAST_SECONDS, 2 * estimate.startup_seconds if estimate else 0)
    return NewMember(
        definition,
        number,
        price_per_hour=price,
        weight=deadlines.worst_case(params.model_copy(update={"budget": None}), price, offer.traffic_usd),
        least_usd=least_seconds * price / 3600 + offer.traffic_usd,
        start_ups=_start_ups(params),
        resumed_from=resumed_from,
        is_done=is_done,
    )


def _start_ups(params: SimParams) -> dict[str, str]:
    """For each way in which the job can fail to start, a digest of all that decides whether it does."""
    causes: dict[str, list[object]] = {}
    if params.image != DEFAULT_IMAGE:
        causes[Reason.IMAGE_FAILED] = [params.image, params.registry]
    if params.model is not None:
        env = {name: value for name, value in params.env.items() if name.startswith(_MODEL_VARIABLES)}
        served = [params.model, params.revision, params.vllm_args]
        causes[Reason.MODEL_FAILED] = [params.image, served, params.gpu.model_dump(), params.tier, env]
    if params.setup is not None:
        env = {name: value for name, value in params.env.items() if name in params.setup}
        causes[Reason.SETUP_FAILED] = [params.image, params.setup, env]
    return {
        str(reason): hashlib.sha256(json.dumps([reason, cause], sort_keys=True).encode()).hexdigest()[:16]
        for reason, cause in causes.items()
    }
