"""What can be asked about jobs, wherever they run."""

from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from podlease.jobs.file.load import JobFile
from podlease.jobs.tiers import ModelRouting
from podlease.jobs.views import Artifact, Event, Job
from podlease.market.ranking import Ranking
from podlease.parsing.locations import Location
from podlease.shared.messages import CommandOutput
from podlease.shared.streams import Relay
from podlease.storage.export import Exported

if TYPE_CHECKING:
    from podlease.lifecycle.planning.plan import Plan
    from podlease.service.reports import By, Costs
    from podlease.service.schemas import Cleanup, ReapReport, Stranger


class Reaper(Protocol):
    """What `podlease reap` calls."""

    async def reap(self, provider: str | None, *, dry_run: bool) -> "ReapReport":
        """Delete the pods whose lease is over, and list those that only match by name."""

    async def delete_stranger(self, pod: "Stranger") -> None:
        """Raises `ReleaseUnconfirmedError` unless the pod is seen gone."""


class Backend(Reaper, Protocol):
    """What the command line and the Python API call: the service in this process, or a server's."""

    # This is PODLEASE_HOME on this machine.
    home: Path

    async def plan(
        self,
        job_file: JobFile,
        *,
        provider: str | None = None,
        resume: int | None = None,
        changed: bool = False,
        reuse: int | None = None,
        out: Path | None = None,
        detach: bool = False,
    ) -> "Plan":
        """Check and pack a job, renting nothing. `out` is where its artifacts will go, and is not packed."""

    async def submit(self, job_file: JobFile, plan: "Plan") -> int:
        """Store the planned job with the inputs that the plan carries, and give its id."""

    async def drive(self, job_id: int, *, detach: bool = False) -> None:
        """See the job to its end. Cancelling this cancels the job, and still waits for its release."""

    async def job(self, job_id: int) -> Job: ...

    async def refresh(self, job_id: int) -> str | None:
        """If nobody drives the job, record what has become of it. If it goes on unseen, give a note on that."""

    async def jobs(
        self, *, statuses: Sequence[str] = (), name: str = "", before: int | None = None, limit: int = 50
    ) -> list[Job]: ...

    async def events(
        self, job_id: int, after: int = 0, *, kinds: Collection[str] | None = None
    ) -> list[Event]:
        """The next page of events, which is empty when there are no more for now."""

    async def log_error(self, job_id: int) -> list[str]:
        """The lines of the error in a failed job's log. There are none if the job's message shows them."""

    async def cancel(self, job_id: int) -> None:
        """Cancel the job, and return once it has ended."""

    def exec(self, job_id: int, command: str | list[str]) -> AsyncIterator[CommandOutput]: ...

    def pod_link(self, job_id: int) -> AbstractAsyncContextManager[Relay]:
        """The way to the job's pod, over which `streams.over_stream` opens streams."""

    async def rebuild_results(self, job_id: int) -> Job:
        """Build an ended job's results from its checkpoint if that is still owed, and give the job."""

    async def checkpoint(self, job_id: int) -> list[Artifact]:
        """The files of an ended job's checkpoint folder."""

    def read(
        self, job_id: int, artifact: Artifact, offset: int, *, checkpoint: bool = False
    ) -> AsyncIterator[bytes]: ...

    async def publish(self, job_id: int, folder: Location, *, replace: bool, checkpoint: bool) -> Exported:
        """Write an ended job's artifacts, or else its checkpoint, to a folder in a bucket."""

    async def remove(self, job_ids: Sequence[int], *, dry_run: bool) -> "Cleanup":
        """Delete the stored files of ended jobs. If one is unknown or has not ended, none is removed."""

    async def prune(self, older_than: float, *, dry_run: bool) -> "Cleanup":
        """Remove the jobs that ended at least that many seconds ago."""

    def out_dir(self, job: Job, chosen: Path | None) -> Path:
        """Where the job's artifacts go: the folder chosen, or else one for that job."""

    def default_dir(self, job_id: int) -> Path:
        """The folder for a job's artifacts under PODLEASE_HOME."""

    async def offers(
        self, provider: str | None, where: str | None, count: int, countries: Sequence[str]
    ) -> Ranking: ...

    async def costs(self, by: "By", since: date | None, until: date | None) -> "Costs":
        """What pods cost from one UTC day to another, both included."""

    async def routings(self) -> list[ModelRouting]: ...

    async def set_routing(self, routing: ModelRouting) -> None: ...

    async def delete_routing(self, tier: str) -> None: ...
