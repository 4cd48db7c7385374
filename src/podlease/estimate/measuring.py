"""What a job that has run says about speed, for later estimates."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from podlease.estimate.forecast import Forecast, Measurement
from podlease.estimate.speed import Load
from podlease.jobs.views import Usage


@dataclass(frozen=True)
class Observed:
    """What one pod did for a job, with the forecast that the job was given."""

    forecast: Forecast
    eager: bool
    gpu_type: str | None
    price_per_hour: float
    usage: Usage
    startup_seconds: float
    run_seconds: float
    traffic_usd: float = 0.0

    @property
    def load(self) -> Load:
        """The forecast's load, with the requests and tokens that the meter counted."""
        answered = max(1, self.usage.calls - self.usage.failures)
        return replace(
            self.forecast.load,
            requests=answered,
            prompt_tokens=self.usage.prompt_tokens / answered,
            answer_tokens=self.usage.completion_tokens / answered,
        )

    @property
    def modelled_seconds(self) -> float:
        return self.forecast.modelled_seconds(self.gpu_type, self.load, eager=self.eager)


def measurements(newest_first: Iterable[Observed]) -> dict[str, Measurement]:
    """The jobs' times added up by GPU type, so that a long job counts for more than a short one."""
    by_type: dict[str, list[Observed]] = {}
    for observed in newest_first:
        by_type.setdefault(observed.gpu_type or "", []).append(observed)
    return {
        gpu_type: Measurement(
            run_seconds=sum(each.run_seconds for each in found),
            modelled_seconds=sum(each.modelled_seconds for each in found),
            startup_seconds=found[0].startup_seconds,
            eager=found[0].eager,
        )
        for gpu_type, found in by_type.items()
    }
