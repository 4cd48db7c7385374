"""Decides whether a host downloads the weights so slowly that it should be left."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from podlease.jobs.resolved import SimParams
from podlease.leasing.lease import Lease
from podlease.lifecycle.monitor.watchdogs import DownloadSample, PodActivity
from podlease.shared.formatting import dollars, duration, size
from podlease.shared.messages import Result
from podlease.shared.reasons import Reason

# These two are guesses at another host: its speed, and the least time in which it is ready.
USUAL_MBPS = 500.0
LEAST_START_SECONDS = 120.0
# As they are guesses, staying must cost this many times as much, and this many USD more.
_MARGIN = 1.5
_LEAST_SAVING_USD = 0.02
# A speed is measured for at least this long, and a download that has less to go is left to end.
_WINDOW_SECONDS = 30.0
# A longer pause is the source's doing, such as a rate limit, or else the boot watchdog's business.
_PAUSE_SECONDS = 20.0
_BYTES_IN_A_MEGABIT = 125_000


@dataclass(frozen=True)
class DownloadTerms:
    """What a download is judged by: the pod's price, what another start takes, and the job's `network`."""

    price_per_hour: float
    start_seconds: float
    floor_mbps: float | None = None
    traffic_usd: float = 0.0

    @classmethod
    def of(cls, lease: Lease, params: SimParams) -> Self:
        """Another pod is taken to cost what this one does, and to take as long to start."""
        took = (lease.ready_at or lease.asked_at) - lease.asked_at
        return cls(
            lease.price_per_hour, max(took, LEAST_START_SECONDS), params.network_mbps, lease.traffic_usd
        )


def slow_download(activity: PodActivity, terms: DownloadTerms) -> Result | None:
    if "weights" not in activity.phases or (speed := _bytes_a_second(activity.downloads)) is None:
        return None
    last, mbps = activity.downloads[-1], speed / _BYTES_IN_A_MEGABIT
    staying = (last.total - last.received) / speed
    if staying <= _WINDOW_SECONDS:
        return None
    what = f"The weights come down at {mbps:.0f} Mbps"
    if terms.floor_mbps is not None and mbps < terms.floor_mbps:
        return Result(
            Reason.SLOW_POD, f"{what}, under the job's `network` of {terms.floor_mbps:g}.", owner="host"
        )
    other_speed = max(USUAL_MBPS, terms.floor_mbps or 0) * _BYTES_IN_A_MEGABIT
    leaving = terms.start_seconds + last.total / other_speed
    usd_staying, usd_leaving = (seconds * terms.price_per_hour / 3600 for seconds in (staying, leaving))
    usd_leaving += terms.traffic_usd
    if usd_staying < max(usd_leaving * _MARGIN, usd_leaving + _LEAST_SAVING_USD):
        return None
    message = (
        f"{what}, so the other {size(last.total - last.received)} would take {duration(staying)} and cost "
        f"{dollars(usd_staying)}. Another pod should have them all for about {dollars(usd_leaving)}."
    )
    return Result(Reason.SLOW_POD, message, owner="host")


def _bytes_a_second(samples: Sequence[DownloadSample]) -> float | None:
    """The mean speed without the pauses, or None if it is too early to tell."""
    seconds, received = 0.0, 0
    for before, after in itertools.pairwise(samples):
        if after.received > before.received and 0 < after.at - before.at <= _PAUSE_SECONDS:
            seconds += after.at - before.at
            received += after.received - before.received
    return received / seconds if seconds >= _WINDOW_SECONDS else None
