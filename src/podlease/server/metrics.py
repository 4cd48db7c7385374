"""`/metrics`, for Prometheus. All is read from the database, so every server gives the same figures."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from podlease.server.auth import CHALLENGE, authenticate
from podlease.server.http.cache import AdaptiveCache
from podlease.server.state import ServerState
from podlease.service.access import ADMINISTRATOR, require_administrator
from podlease.service.reports import Reports, by_phase

_RECENT_PODS = 200
_STATISTICS = {"median": 0.5, "p90": 0.9, "max": 1.0}


@dataclass(frozen=True)
class _Scrape:
    """Metrics that are already read, in the shape of the registry that `generate_latest` takes."""

    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


def mount(app: FastAPI, state: ServerState) -> None:
    reports = state.service_for(ADMINISTRATOR).reports
    phases = AdaptiveCache(lambda: _phase_durations(reports))

    async def from_an_administrator(request: Request) -> None:
        if (principal := await authenticate(request, state.credentials)) is None:
            detail = "/metrics needs the header `Authorization: Bearer TOKEN`, with an administrator's token."
            raise HTTPException(401, detail, CHALLENGE)
        require_administrator(principal, "read /metrics")

    @app.get("/metrics", include_in_schema=False, dependencies=[Depends(from_an_administrator)])
    def metrics() -> Response:
        text = generate_latest(_Scrape([*_present(reports), phases()]))
        return Response(text, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4, "Cache-Control": "no-store"})


def _present(reports: Reports) -> Iterator[Metric]:
    """The gauges of this moment, and the counters."""
    unreleased, now = reports.unreleased_pods(), reports.now()
    live = [each for each in unreleased if each.pod.state == "live"]
    gauges = {
        "pods_live": ("Pods on an open lease.", len(live)),
        "pods_unconfirmed": ("Pods whose deletion is not confirmed yet.", len(unreleased) - len(live)),
        "pods_overdue": (
            "Pods not confirmed gone whose deadline has passed, or whose job has ended.",
            sum(each.job_ended or each.lease.deadline < now for each in unreleased),
        ),
        "usd_per_hour": (
            "What live and unconfirmed pods bill together.",
            round(sum(each.pod.price_per_hour for each in unreleased), 6),
        ),
    }
    for name, (meaning, value) in gauges.items():
        yield GaugeMetricFamily(f"podlease_{name}", meaning, value)
    jobs = GaugeMetricFamily("podlease_jobs", "Jobs in each state.", labels=["status"])
    yield _filled(jobs, reports.jobs_by_status())
    swaps = CounterMetricFamily("podlease_swaps", "Pods replaced for a fault.", labels=["reason"])
    yield _filled(swaps, reports.swaps_by_reason())
    yield CounterMetricFamily("podlease_orphans_reaped", "Pods the reaper deleted.", reports.reaped_count())


def _phase_durations(reports: Reports) -> Metric:
    durations = defaultdict(list)
    for stretches in reports.latest_timelines(_RECENT_PODS):
        for phase, (seconds, _) in by_phase(stretches).items():
            durations[phase].append(seconds)
    phases = GaugeMetricFamily(
        "podlease_phase_duration_seconds",
        f"How long each phase took, on those of the latest {_RECENT_PODS} pods that are gone.",
        labels=["phase", "statistic"],
    )
    for phase, times in durations.items():
        for name, share in _STATISTICS.items():
            phases.add_metric([phase, name], round(sorted(times)[math.ceil(share * len(times)) - 1], 3))
    return phases


def _filled(family: GaugeMetricFamily | CounterMetricFamily, counts: Mapping[str, int]) -> Metric:
    for label, count in counts.items():
        family.add_metric([label], count)
    return family
