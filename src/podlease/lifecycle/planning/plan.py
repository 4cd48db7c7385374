"""The plan of a job: what it would run on, and what it would cost."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

from podlease.db.records import NO_USER, JobDefinition, Owner
from podlease.errors import InputError
from podlease.estimate.forecast import Estimate
from podlease.estimate.totals import total_estimate
from podlease.jobs.inputs.pack import Inputs
from podlease.leasing import deadlines
from podlease.market.eligibility import check_eligibility
from podlease.market.offer import Offer
from podlease.market.properties import VENDOR
from podlease.market.ranking import Ranking, Refusal
from podlease.providers import LocalProvider
from podlease.shared.messages import FileEntry

_NO_WORK = Estimate(
    prompt_tokens=0,
    completion_tokens=0,
    run_seconds=0,
    startup_seconds=0,
    pods=0,
    usd=0,
    usd_low=0,
    usd_high=0,
    basis="measured",
    fits=True,
)


@dataclass(frozen=True)
class Plan:
    """A job that is ready to be submitted, with the offers that fit it."""

    # The providers that the job may rent from, with commas.
    provider: str
    definition: JobDefinition
    ranking: Ranking
    inputs: Inputs
    notes: list[str] = field(default_factory=list)
    resumed_from: int | None = None
    # This is the archive of the inputs on this machine. A plan that is only shown needs none.
    packed: Path | None = field(default=None, compare=False)
    # Whether the user lets the job differ from the one that it resumes.
    changed: bool = False
    # These tell of limits that the job is expected to hit, and of changes that would make it much cheaper.
    warnings: list[str] = field(default_factory=list)
    suggestions: list[str] = field(default_factory=list)
    # These files hold the reused answers, on the machine that planned the job.
    reused_files: dict[FileEntry, Path] = field(default_factory=dict, compare=False, repr=False)
    # A group's plan has its members', in their order, on the machine that made it.
    members: list["Plan"] = field(default_factory=list)
    # Whether this member has nothing to do, since the job that it resumes has completed.
    is_done: bool = False
    # The job is stored as this user's, and so are its members.
    owner: Owner = NO_USER

    @property
    def estimate(self) -> Estimate | None:
        """The estimate for the first choice. It is None where the work is unknown, or no offer fits."""
        if self.definition.group is not None:
            return self.definition.group.estimate
        if not self.definition.needs_pod:
            return _NO_WORK
        return self.estimate_for(self.ranking.first_choice) if self.ranking.accepted else None

    def estimate_for(self, offer: Offer) -> Estimate | None:
        if (group := self.definition.group) is not None:
            if offer == self.ranking.first_choice:
                return group.estimate
            each = [member.estimate_for(offer) for member in self.members if not member.is_done]
            return total_estimate(each, group.pods, self.definition.params.budget)
        forecast, params = self.definition.forecast, self.definition.params
        return None if forecast is None else forecast.estimate(offer, params.timeout, params.budget)

    def __post_init__(self) -> None:
        # Prices can rise and dearer offers can appear, so the figure that is shown is enforced as a budget is.
        params = self.definition.params.model_copy(update={"worst_case_usd": self.worst_case_usd})
        object.__setattr__(self, "definition", self.definition.model_copy(update={"params": params}))

    @property
    def first_paid_choice(self) -> Offer:
        """The offer that the job rents if no free machine is left, or the first choice if all of them are free."""
        paid = [offer for offer in self.ranking.accepted if offer.price_per_hour]
        return replace(self.ranking, accepted=paid or self.ranking.accepted).first_choice

    @property
    def dearest_price(self) -> float:
        return max((offer.price_per_hour for offer in self.ranking.accepted), default=0.0)

    @property
    def worst_case_usd(self) -> float:
        params, group = self.definition.params, self.definition.group
        if group is not None:
            return min(group.worst_case_usd, params.budget or math.inf)
        traffic_usd = max((offer.traffic_usd for offer in self.ranking.accepted), default=0.0)
        return deadlines.worst_case(params, self.dearest_price, traffic_usd)

    @property
    def hold_usd(self) -> float:
        """The part of the worst case that a pod spends holding results that nobody comes for."""
        pods = 1 if self.definition.group is None else self.definition.group.members
        return min(pods * self.dearest_price * self.definition.params.hold / 3600, self.worst_case_usd)

    def require_offer(self) -> None:
        """Stock may come back. An offer that fits will not appear by waiting."""
        if self.definition.needs_pod and not self.ranking.accepted:
            raise InputError(
                f"{self.why_no_offer()}\n`podlease plan` shows every offer and why it was refused."
            )

    def why_no_offer(self) -> str:
        demand, refused, countries = (
            self.definition.demand,
            self.ranking.refused,
            self.definition.params.countries,
        )
        lines = [f"No offer of {self.provider} fits the job, so nothing was rented."]
        lines += dict.fromkeys(f"  {each.offer.unusable}" for each in refused if each.offer.unusable)
        refused = [each for each in refused if not each.offer.unusable]
        if self.ranking.refused and not refused:
            return "\n".join(lines)
        is_community = demand.cloud_binding and demand.cloud == "COMMUNITY"
        if countries and is_community and all(each.offer.cloud == "SECURE" for each in refused):
            return (
                f"{lines[0]} COMMUNITY pods have no known place, so they can't be held to `countries`. "
                "Set `cloud: SECURE`, or remove `countries`."
            )
        if not refused:
            where = f" in {', '.join(countries)}" if countries else ""
            return f"{lines[0]} It lists no {demand.count}-GPU pod{where}."

        def why(refusal: Refusal) -> str:
            name = refusal.offer.gpu_type or refusal.offer.machine_id or "this machine"
            return f"{name}: {'; '.join(refusal.reasons)}"

        # The job's own type comes first.
        lines.append(f"  {why(refused[0])}")
        able = [
            each
            for each in refused
            if not check_eligibility(each.offer, demand.at(each.offer.provider)).reasons
        ]
        if able:
            best = min(able, key=lambda refusal: refusal.offer.price_per_hour)
            lines.append(f"The cheapest that could run it, at ${best.offer.price_per_hour:.2f} an hour:")
            lines.append(f"  {why(best)}")
        elif self.definition.params.model and self.provider != LocalProvider.name:
            maker = refused[0].offer.properties.get(VENDOR)
            alike = [each for each in refused if each.offer.properties.get(VENDOR) == maker]
            largest = max(alike, key=lambda each: (each.offer.memory_gb or 0, -each.offer.price_per_hour))
            lines += ["The largest:", f"  {why(largest)}"]
            lines.append(
                "If the model is too large, raise `gpu.count`, lower --max-model-len in `vllm_args`, "
                "or name a smaller or quantised one."
            )
        return "\n".join(lines)
