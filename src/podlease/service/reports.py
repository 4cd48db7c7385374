"""The read-only part of the service: what the dashboard, the metrics and `podlease costs` show."""

from collections.abc import Iterator, Sequence
from datetime import date

from podlease.db.database import Database
from podlease.db.reports import costs, pages, timeline, totals
from podlease.db.reports.costs import By, Costs, Spend, day_of
from podlease.db.reports.jobs import job_summary, pod_view
from podlease.db.reports.timeline import Stretch, by_phase
from podlease.db.reports.totals import UnreleasedPod
from podlease.estimate.forecast import Estimate
from podlease.jobs.views import Artifact, Event, Job, MissingOutput, Pod
from podlease.market.offer import Offer
from podlease.service.access import Principal, require_administrator, visible_job

# The callers of the service take the reports' types from here, and import nothing of the database.
__all__ = ["By", "Costs", "Reports", "Spend", "Stretch", "UnreleasedPod", "by_phase"]


class Reports:
    """Reports on the jobs that one principal may see. Every method blocks on the database."""

    def __init__(self, db: Database, principal: Principal) -> None:
        self._db, self._principal = db, principal

    def now(self) -> float:
        return self._db.now()

    def today(self) -> date:
        return day_of(self._db.now())

    def costs(self, by: By, since: date | None, until: date | None) -> Costs:
        return costs.costs(self._db, by, since, until, self._principal.only_owner)

    def job_summary(self, job_id: int) -> Job:
        """The job without its artifacts."""
        return job_summary(self._db, self._visible(job_id))

    def first_missing(self, job_id: int, limit: int) -> tuple[list[MissingOutput], int]:
        return pages.first_missing(self._db, self._visible(job_id), limit)

    def is_cancelling(self, job_id: int) -> bool:
        job = visible_job(self._db, self._principal, job_id)
        return not job.ended and job.cancel_asked_at is not None

    def work_is_over(self, job_id: int) -> bool:
        """Whether the job's result is decided. It still has to release its pods before it ends."""
        return visible_job(self._db, self._principal, job_id).result is not None

    def estimate(self, job: Job) -> Estimate | None:
        """What the job's forecast gave for its first pod, or for its group. None where its work is unknown."""
        definition = self._db.jobs.definition(self._visible(job.id))
        if definition.group is not None:
            return definition.group.estimate
        if definition.forecast is None or not job.pods:
            return None
        pod, params = job.pods[0], definition.params
        offer = Offer(
            job.provider, pod.gpu_type, pod.cloud, params.gpu.count, pod.price_per_hour, None, None, {}
        )
        return definition.forecast.estimate(offer, params.timeout, params.budget)

    def pod_timelines(self, job_id: int) -> Sequence[tuple[Pod, list[Stretch]]]:
        """Each of the job's pods, oldest first, with the phases of its life."""
        leases, now = self._db.leases.of_job(self._visible(job_id)), self._db.now()
        leases = [each for each in leases if each.pod_id is not None or each.state != "closed"]
        pods = [pod_view(lease, now) for lease in leases]
        return list(zip(pods, timeline.timelines(self._db, leases, now), strict=True))

    def log_events(self, job_id: int, beyond: int | None, *, backwards: bool) -> Iterator[Event]:
        """The log's events after that number, or backwards those before it. They are read as they are taken."""
        return pages.log_events(self._db, self._visible(job_id), beyond, backwards=backwards)

    def artifact_page(self, job_id: int, offset: int, limit: int) -> tuple[list[Artifact], int]:
        """Some of the job's artifacts, and how many it has."""
        return pages.artifact_page(self._db, self._visible(job_id), offset, limit)

    def unreleased_pods(self) -> list[UnreleasedPod]:
        return totals.unreleased_pods(self._db, self._principal.only_owner)

    def jobs_by_status(self) -> dict[str, int]:
        return totals.jobs_by_status(self._whole_db())

    def swaps_by_reason(self) -> dict[str, int]:
        return totals.swaps_by_reason(self._whole_db())

    def reaped_count(self) -> int:
        return totals.reaped_count(self._whole_db())

    def latest_timelines(self, limit: int) -> list[list[Stretch]]:
        """The phases of the pods that are gone, among the latest `limit` pods."""
        return timeline.timelines(
            self._db, totals.latest_closed_leases(self._whole_db(), limit), self._db.now()
        )

    def _whole_db(self) -> Database:
        """The database, for a figure that covers everybody's jobs."""
        require_administrator(self._principal, "see figures about all users' jobs")
        return self._db

    def _visible(self, job_id: int) -> int:
        return visible_job(self._db, self._principal, job_id).id
