"""What a whole file would take, from a trial on its first rows."""

from podlease.estimate.hardware import hardware_of
from podlease.estimate.measuring import Observed
from podlease.jobs.views import Projection


def project(trial: Observed) -> Projection | None:
    """What the whole file would take on the trial's GPU, or None for a job that was no trial."""
    forecast = trial.forecast
    if forecast.file_units is None:
        return None
    scale = forecast.file_units / forecast.units
    at_its_pace = seconds = trial.run_seconds * scale
    if hardware_of(trial.gpu_type).known:
        # A few rows leave a GPU partly idle. The model knows by how much, and the trial how far off the model is.
        whole = forecast.modelled_seconds(trial.gpu_type, trial.load.times(scale), eager=False)
        seconds = min(at_its_pace, whole * trial.run_seconds / trial.modelled_seconds)

    def usd(run_seconds: float) -> float:
        return round(
            (trial.startup_seconds + run_seconds) * trial.price_per_hour / 3600 + trial.traffic_usd, 6
        )

    return Projection(
        rows=forecast.file_units,
        run_seconds=round(seconds, 2),
        usd=usd(seconds),
        run_seconds_high=round(at_its_pace, 2),
        usd_high=usd(at_its_pace),
    )
