"""A job's forecast, which holds all that its estimates are worked out from, and the estimate for one offer."""

from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from podlease.estimate.hardware import hardware_of
from podlease.estimate.network import Network
from podlease.estimate.speed import Load, run_seconds
from podlease.market.offer import Offer

# These parts of a start-up are assumed, until a job has measured it on that type of GPU.
_BOOT_SECONDS, _IMPORT_SECONDS, COMPILE_SECONDS = 90, 40, 100
_DOWNLOAD_RATE, _LOAD_RATE, _UPLOAD_RATE = 200e6, 1e9, 5e6
# The run may take this many times more or less: by the model, where that rests on a guess, and once measured.
_MODEL_SPREAD, _GUESS_SPREAD, _MEASURED_SPREAD = 1.5, 3.0, 1.2
_STARTUP_SPREAD = 2.0
# Up to this much of a measured run is the engine's own start and end, which more rows do not lengthen.
_FIXED_SECONDS = 1.5


class Estimate(BaseModel):
    """How long a job takes on one offer, and what it costs. Tokens and dollars are for all of its pods."""

    model_config = ConfigDict(frozen=True)

    prompt_tokens: int
    completion_tokens: int
    run_seconds: float
    startup_seconds: float
    pods: int
    usd: float
    usd_low: float
    usd_high: float
    basis: Literal["model", "measured"]
    fits: bool = Field(description="Whether it ends within `timeout` and `budget`")


class Measurement(BaseModel):
    """What earlier jobs of a model took on one type of GPU, beside what the speed model says of their work."""

    model_config = ConfigDict(frozen=True)

    run_seconds: float
    modelled_seconds: float
    # The latest one's start-up, and whether it skipped compilation.
    startup_seconds: float
    eager: bool


class Forecast(BaseModel):
    """A job's work and its model, in the terms of the speed model. It is stored with the job."""

    model_config = ConfigDict(frozen=True)

    # The work as its user counts it, such as 200 rows. A trial also knows how many the whole file has.
    units: int
    unit: str
    file_units: int | None = None
    load: Load
    # The fewest and the most tokens that a typical answer may turn out to have.
    answer_range: tuple[float, float]
    # This sentence says where the counts of tokens come from.
    grounds: str = ""
    network: Network
    # Whether a pod must boot and download, as a machine that is already there need not.
    rented: bool = True
    upload_bytes: int = 0
    # Whether vLLM skips compilation. None leaves that to what pays on each GPU.
    eager: bool | None = None
    # By GPU type, with "" for none.
    measured: dict[str, Measurement] = {}

    def modelled_seconds(self, gpu_type: str | None, load: Load, *, eager: bool) -> float:
        return run_seconds(self.network, hardware_of(gpu_type), load, eager=eager)

    def starts_eagerly(self, gpu_type: str | None, pods: int = 1) -> bool:
        """Whether compilation is skipped. It is kept if it would pay back with the longest answers expected."""
        if self.eager is not None:
            return self.eager
        load = replace(self.load.times(1 / pods), answer_tokens=self.answer_range[1])
        slow, fast = (self.modelled_seconds(gpu_type, load, eager=eager) for eager in (True, False))
        return (slow - fast) * self._correction(gpu_type, fast)[0] < COMPILE_SECONDS

    def startup_seconds(self, gpu_type: str | None, pods: int = 1) -> float:
        """The time from asking for a pod until its engine starts."""
        compiling = 0 if self.starts_eagerly(gpu_type, pods) else COMPILE_SECONDS
        if (before := self.measured.get(gpu_type or "")) is not None:
            return before.startup_seconds + (compiling if before.eager else 0)
        loading = self.network.weight_bytes / _LOAD_RATE
        if not self.rented:
            return loading + (0 if gpu_type is None else _IMPORT_SECONDS + compiling)
        arriving = max(self.network.download_bytes / _DOWNLOAD_RATE, self.upload_bytes / _UPLOAD_RATE)
        return _BOOT_SECONDS + max(arriving, _IMPORT_SECONDS) + loading + compiling

    def run_range(self, gpu_type: str | None, pods: int = 1) -> tuple[float, float, float]:
        """The least, the likely and the most seconds that each pod takes over its share."""
        load, eager = self.load.times(1 / pods), self.starts_eagerly(gpu_type, pods)
        low, likely, high = (
            self.modelled_seconds(gpu_type, replace(load, answer_tokens=tokens), eager=eager)
            for tokens in (self.answer_range[0], load.answer_tokens, self.answer_range[1])
        )
        factor, spread = self._correction(gpu_type, likely)
        return low * factor / spread, likely * factor, high * factor * spread

    def estimate(self, offer: Offer, timeout: float, budget: float | None, pods: int = 1) -> Estimate:
        """The estimate for this many pods of an offer, which share the work equally."""
        low, run, high = self.run_range(offer.gpu_type, pods)
        startup = self.startup_seconds(offer.gpu_type, pods)

        def usd(seconds: float) -> float:
            return round(pods * (offer.price_per_hour * seconds / 3600 + offer.traffic_usd), 6)

        return Estimate(
            prompt_tokens=round(self.load.requests * self.load.prompt_tokens),
            completion_tokens=round(self.load.requests * self.load.answer_tokens),
            run_seconds=round(run, 2),
            startup_seconds=round(startup, 2),
            pods=pods,
            usd=usd(startup + run),
            usd_low=usd(startup / _STARTUP_SPREAD + low),
            usd_high=usd(startup * _STARTUP_SPREAD + high),
            basis="measured" if (offer.gpu_type or "") in self.measured else "model",
            fits=run <= timeout and (budget is None or usd(startup + run) <= budget),
        )

    def _correction(self, gpu_type: str | None, modelled: float) -> tuple[float, float]:
        """What earlier jobs multiply a modelled time by, and how many times off the result may be."""
        spread = _MODEL_SPREAD if self.network.known and hardware_of(gpu_type).known else _GUESS_SPREAD
        if (before := self.measured.get(gpu_type or "")) is None:
            return 1.0, spread
        fixed = min(_FIXED_SECONDS, max(0.0, before.run_seconds - before.modelled_seconds))
        factor = (before.run_seconds - fixed) / before.modelled_seconds + fixed / max(modelled, 1e-3)
        # A run of a few seconds says little about a much longer one.
        doubt = (
            min(1.0, 10 * _FIXED_SECONDS / before.run_seconds)
            if modelled > 2 * before.modelled_seconds
            else 0
        )
        return factor, _MEASURED_SPREAD + (spread - _MEASURED_SPREAD) * doubt
