"""What jobs can be given: the tiers' rows and the provider's offers."""

from typing import Annotated

from fastapi import APIRouter, Path, Query
from pydantic import BeforeValidator, field_validator

from podlease.errors import MissingRoutingError, NotFoundError
from podlease.jobs.tiers import TIERS, ModelRouting
from podlease.parsing import fields
from podlease.parsing.countries import country_code
from podlease.parsing.units import quoted
from podlease.server.api.job_request import chosen_providers
from podlease.server.http.middleware import MAX_BODY_BYTES
from podlease.server.http.problems import BodyError, documented
from podlease.server.state import Jobs, State
from podlease.service.schemas import Offers, ServerFacts
from podlease.shared.messages import VERSION

Tier = Annotated[str, Path(json_schema_extra={"enum": list(TIERS)})]
Country = Annotated[str, BeforeValidator(country_code)]

router = APIRouter()


class TierRow(ModelRouting):
    """A routing row, whose `tier` may be left to the path."""

    tier: fields.Tier | None = None  # type: ignore[assignment]

    @field_validator("vllm_args", mode="before")
    @classmethod
    def _can_be_stored(cls, value: object) -> str | None:
        return None if value is None else fields.exact_text(value)


@router.get("/server")
async def describe_the_server(state: State) -> ServerFacts:
    """The server's version, the providers that it offers, and its size limits."""
    return ServerFacts(
        version=VERSION,
        provider=state.context.settings.provider,
        max_body_bytes=MAX_BODY_BYTES,
        max_upload_bytes=state.max_upload_bytes,
        estimates=True,
    )


@router.get("/tiers", responses=documented(403))
def list_tiers(service: Jobs) -> list[ModelRouting]:
    return service.routings()


@router.get("/tiers/{tier}", responses=documented(403, 404))
def get_a_tier(tier: Tier, service: Jobs) -> ModelRouting:
    try:
        return service.routing(_known(tier))
    except MissingRoutingError as error:
        raise NotFoundError(str(error)) from None


@router.put("/tiers/{tier}", responses=documented(400, 403, 404, 413, 422))
def set_a_tier(tier: Tier, row: TierRow, service: Jobs) -> ModelRouting:
    """Replaces the row, or adds it. Jobs that exist keep what they were given."""
    if row.tier not in (_known(tier), None):
        raise BodyError([(("tier",), f"tier: the path says {tier}, and the body {row.tier}. Leave it out.")])
    routing = ModelRouting.model_validate({**row.model_dump(), "tier": tier})
    service.set_routing(routing)
    return routing


@router.delete("/tiers/{tier}", status_code=204, responses=documented(403, 404))
def delete_a_tier(tier: Tier, service: Jobs) -> None:
    """Removes the row. Jobs of that tier are then refused, with a 500."""
    service.delete_routing(_known(tier))


@router.get("/offers", responses=documented(403, 422))
async def list_offers(
    state: State,
    service: Jobs,
    where: Annotated[str | None, Query(description="In Golem's constraint language")] = None,
    count: Annotated[int, Query(ge=1, le=64, description="GPUs in the pod")] = 1,
    country: Annotated[tuple[Country, ...], Query(description="Two-letter ISO codes")] = (),
    provider: Annotated[str | None, Query(description="Some of the server's providers, with commas")] = None,
) -> Offers:
    """What the server's providers have for rent, by price."""
    chosen = chosen_providers(provider, state.context.settings)
    return Offers.of(await service.offers(chosen, where, count, country))


def _known(tier: str) -> str:
    if tier not in TIERS:
        raise NotFoundError(f"There is no tier {quoted(tier)}. The tiers are {', '.join(TIERS)}.")
    return tier
