"""The ledger of a job: its leases in the database."""

import contextlib
import logging
from collections.abc import Sequence

from podlease.db.database import Database
from podlease.db.leases import Transition
from podlease.db.records import NewEvent
from podlease.errors import NetworkError, SupersededError
from podlease.jobs.resolved import SimParams
from podlease.leasing import deadlines
from podlease.leasing.lease import Lease

log = logging.getLogger(__name__)


class SqlLedger:
    """Records a job's leases in the database. A write that decides something checks the driver's epoch.

    The reaper has no epoch. It needs none, because it only releases leases that are over.
    """

    def __init__(self, db: Database, job_id: int, epoch: int = 0, params: SimParams | None = None) -> None:
        self._db, self._job_id, self._params = db, job_id, params
        self.epoch = epoch
        # Set by a driver that must leave the job to the next one, with its pod as it is.
        self.walking_away = False
        # The leases whose pods this driver has recorded as given work. A standby may not have read that yet.
        self.given_work: dict[str, Lease] = {}
        # Set while no database can say that this driver is still the job's, so that it drops no stored file.
        self.unverified = False
        # The leases that this ledger has opened, so that their pods can be deleted while the database is out.
        self.opened: list[Lease] = []

    @property
    def fence(self) -> int:
        """The epoch to write under. Raises `SupersededError` once the driver is walking away."""
        if self.walking_away:
            raise SupersededError(f"This controller has left job {self._job_id}.")
        return self.epoch

    def check_driver(self) -> None:
        job = self._db.jobs.get(self._job_id)
        if job.epoch != self.fence or job.ended:
            raise SupersededError(f"Another controller has taken job {self._job_id}.")

    def current(self) -> Lease | None:
        return next((each for each in self._db.leases.of_job(self._job_id) if each.state == "open"), None)

    def open(self, lease: Lease) -> None:
        lease.job_id = self._job_id
        self._db.leases.add(self._job_id, self.fence, lease)
        self.opened.append(lease)

    def record(self, lease: Lease, transition: Transition, events: Sequence[NewEvent] = ()) -> None:
        """Apply a transition that only the job's driver may make to the stored lease."""
        changed = self._db.leases.change(self._job_id, self.fence, lease.id, transition, events)
        if changed is not None and changed.work_sent:
            self.given_work[lease.id] = changed

    def update(self, lease: Lease) -> None:
        """Record what has become known of the pod. That is true whoever learns it, so no epoch is checked."""
        pod_is_new = False

        def learn(stored: Lease) -> None:
            nonlocal pod_is_new
            pod_is_new = stored.pod_id is None and lease.pod_id is not None
            # A controller that was suspended may only now have sent its request.
            doubt_is_new = stored.pod_id is None and lease.unclear_at not in (None, stored.unclear_at)
            stored.learn_from(lease)
            if pod_is_new or doubt_is_new:
                stored.reopen()

        self._db.leases.change(self._job_id, None, lease.id, learn)
        if pod_is_new:
            self._tell(
                lease,
                "rented",
                gpu_type=lease.gpu_type,
                cloud=lease.cloud,
                price_per_hour=lease.price_per_hour,
            )

    def discard(self, lease: Lease) -> None:
        self.opened = [each for each in self.opened if each is not lease]
        self._db.leases.remove(lease.id)

    def releasing(
        self, lease: Lease, reason: str, message: str | None = None, *, gpu_type_at_fault: bool = False
    ) -> None:
        def give_up(stored: Lease) -> None:
            stored.learn_from(lease)
            stored.give_up(reason, message, gpu_type_at_fault=gpu_type_at_fault, at=self._db.now())

        self._db.leases.change(self._job_id, self.fence or None, lease.id, give_up)

    def close(self, lease: Lease) -> None:
        reason = None

        def close_if_current(stored: Lease) -> None:
            nonlocal reason
            # Another controller may have learnt of a pod, or of a later create, that this one did not look for.
            has_news = stored.pod_id is not None or (stored.unclear_at or 0) > (lease.unclear_at or 0)
            if stored.state == "closed" or (lease.pod_id is None and has_news):
                return
            reason = stored.end_reason
            stored.learn_from(lease)
            stored.close(self._db.now() if lease.ended_at is None else lease.ended_at)

        self._db.leases.change(self._job_id, None, lease.id, close_if_current)
        if reason is not None and lease.pod_id is not None:
            self._tell(lease, "gone", reason=reason)

    def budget_left(self) -> float | None:
        if self._params is None:
            return None
        leases = self._db.leases.of_job(self._job_id)
        working = next((lease for lease in leases if lease.state == "open"), None)
        share = (
            self._db.leases.next_share(self._job_id, self._db.now()) if working is None else working.share_usd
        )
        own = deadlines.budget_left(self._params, leases, self._db.now())
        return min((usd for usd in (own, share) if usd is not None), default=None)

    def note(self, text: str) -> None:
        try:
            self._db.events.add(self._job_id, "notice", text=text)
        except NetworkError:
            log.warning("%s", text)

    def _tell(self, lease: Lease, state: str, **facts: object) -> None:
        with contextlib.suppress(NetworkError):
            self._db.events.add(self._job_id, "pod", lease.id, id=lease.pod_id, state=state, **facts)
