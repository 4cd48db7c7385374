"""What each page shows, gathered from the service. No page reads much more than it shows."""

from collections import Counter
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any

from podlease.jobs.views import Job, Pod
from podlease.server.dashboard.billing import Billing
from podlease.server.dashboard.hardware import Comparison, compare
from podlease.server.http.cache import AdaptiveCache
from podlease.service.access import Principal
from podlease.service.job_log import MOST_COUNTED_LINES, JobLog, LogPage, Row, unshown_error
from podlease.service.jobs import JobService
from podlease.service.reports import Costs, Reports, Stretch, UnreleasedPod, by_phase
from podlease.shared.reasons import SWAP_REASONS

JOBS_A_PAGE = 25
ARTIFACTS_A_PAGE = 50
SPEND_DAYS = 14
FILTERS = {
    "all": (),
    "active": ("queued", "provisioning", "starting", "running", "collecting"),
    "completed": ("completed",),
    "failed": ("failed",),
    "cancelled": ("cancelled",),
}
_KEPT_ERRORS = 256


@dataclass(frozen=True)
class LogChoice:
    """Which part of a job's log a page is asked to show. With nothing chosen, it shows the tail."""

    before: int | None = None
    start: int | None = None
    # This line of the event `start` is marked, and the page begins a little before it.
    line: int | None = None
    find: str = ""

    @property
    def is_tail(self) -> bool:
        return not (self.before or self.start or self.find)

    def read(self, log: JobLog) -> LogPage:
        if self.find:
            return log.search(self.find, self.before)
        if self.start:
            return log.page_from(self.start, with_lead=self.line is not None)
        return log.page_before(self.before)


@dataclass(frozen=True)
class PodDetails:
    """What a job's page shows of one of its pods."""

    pod: Pod
    unreleased: UnreleasedPod | None
    swapped: bool
    stretches: list[Stretch]
    phases: dict[str, tuple[float, float]]
    hardware: list[Comparison]


class Pages:
    """Gathers the values for each page's template."""

    def __init__(self) -> None:
        self._spend: dict[Principal, AdaptiveCache[Costs]] = {}
        # To find an error may take seconds, an open page asks again and again, and an ended job's log stays.
        self._errors: dict[int, Row | None] = {}

    def overview(self, service: JobService, show: str, name: str, before: int | None) -> dict[str, Any]:
        jobs = service.jobs(statuses=FILTERS[show], name=name, before=before, limit=JOBS_A_PAGE + 1)
        if service.principal not in self._spend:
            self._spend[service.principal] = AdaptiveCache(lambda: _recent_spend(service.reports))
        spend = self._spend[service.principal]()
        by_day = {date.fromisoformat(str(row.key)): row for row in spend.rows}
        days = [spend.since + timedelta(days=ahead) for ahead in range(SPEND_DAYS)]
        return {
            "billing": _billing(service.reports),
            "jobs": jobs[:JOBS_A_PAGE],
            "older": jobs[JOBS_A_PAGE - 1].id if len(jobs) > JOBS_A_PAGE else None,
            "show": show,
            "name": name,
            "filters": FILTERS,
            "before": before,
            "spend": spend,
            "days": [(day, by_day.get(day)) for day in days],
            "dearest_day": max((row.total_usd for row in spend.rows), default=0),
        }

    def job(self, service: JobService, job_id: int, choice: LogChoice, artifacts_from: int) -> dict[str, Any]:
        reports = service.reports
        job, billing, log = reports.job_summary(job_id), _billing(reports), JobLog(reports, job_id)
        if (
            job.engine == "endpoint" or job.status == "running"
        ):  # Only the service knows its address and its end.
            job = service.job(job_id)
        unreleased = {each.lease.id: each for each in billing.unreleased}
        timelines = reports.pod_timelines(job_id)
        pods = [
            PodDetails(
                pod=pod,
                unreleased=unreleased.get(pod.lease_id),
                swapped=number < len(timelines) and pod.end_reason in SWAP_REASONS,
                stretches=stretches,
                phases=by_phase(stretches),
                hardware=compare(pod),
            )
            for number, (pod, stretches) in enumerate(timelines, 1)
        ]
        stretches = [stretch for details in pods for stretch in details.stretches]
        artifacts, artifact_count = reports.artifact_page(job_id, artifacts_from, ARTIFACTS_A_PAGE)
        missing, missing_count = reports.first_missing(job_id, ARTIFACTS_A_PAGE)
        return {
            "billing": billing,
            "job": job,
            "cancelling": reports.is_cancelling(job_id),
            "work_is_over": reports.work_is_over(job_id),
            "estimate": reports.estimate(job),
            "member_counts": Counter(member.status for member in job.roster),
            "error": self._error(reports, job),
            "pods": pods,
            "began": min((each.start for each in stretches), default=0),
            "ended": max((each.end for each in stretches), default=0),
            "log": choice.read(log),
            "choice": choice,
            "most_counted_lines": MOST_COUNTED_LINES,
            "artifacts": artifacts,
            "missing": missing,
            "missing_count": missing_count,
            "artifact_count": artifact_count,
            "artifacts_from": artifacts_from,
            "artifacts_a_page": ARTIFACTS_A_PAGE,
        }

    def _error(self, reports: Reports, job: Job) -> Row | None:
        if job.reason is None:
            return None
        errors = self._errors  # Other threads use it too, so it is replaced and never emptied.
        if job.id not in errors:
            errors[job.id] = unshown_error(reports, job)
            self._errors = errors if len(errors) < _KEPT_ERRORS else {}
        return errors[job.id]


def _billing(reports: Reports) -> Billing:
    return Billing(reports.unreleased_pods(), reports.now())


def _recent_spend(reports: Reports) -> Costs:
    today = reports.today()
    return reports.costs("day", today - timedelta(days=SPEND_DAYS - 1), today)
