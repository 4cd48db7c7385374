"""Jobs that this process runs itself, with the database and storage of its settings."""

import contextlib
from collections.abc import AsyncIterator, Collection, Sequence
from datetime import date
from pathlib import Path

from podlease.backends.destination import BucketFolder, destination
from podlease.backends.packing import pack_in_home, scratch_in_home
from podlease.backends.rerun import remember_origin
from podlease.context import Context, open_context
from podlease.errors import InputError
from podlease.jobs.file.load import JobFile, read_secrets
from podlease.jobs.inputs.model_folder import with_local_model
from podlease.jobs.inputs.pack import MAX_INPUT_BYTES
from podlease.jobs.inputs.pinned import reads_locations
from podlease.jobs.tiers import ModelRouting
from podlease.jobs.views import Artifact, Event, Job
from podlease.lifecycle.planning.plan import Plan
from podlease.market.ranking import Ranking
from podlease.parsing.locations import Location
from podlease.service.access import ADMINISTRATOR
from podlease.service.direct import DirectRunner
from podlease.service.jobs import JobService
from podlease.service.reports import By, Costs
from podlease.service.schemas import Cleanup, ReapReport, Stranger
from podlease.settings import Settings, environment
from podlease.shared.messages import CommandOutput
from podlease.shared.streams import Relay
from podlease.storage.export import Exported


@contextlib.asynccontextmanager
async def open_in_process(settings: Settings) -> AsyncIterator["InProcessBackend"]:
    async with open_context(settings) as context:
        with contextlib.ExitStack() as stack:
            yield InProcessBackend(context, stack)


class InProcessBackend:
    """The `Backend` without a server: it calls the service directly, as the administrator."""

    def __init__(self, context: Context, stack: contextlib.ExitStack) -> None:
        self.context, self._stack, self.home = context, stack, context.settings.home
        self.service = JobService(context, ADMINISTRATOR, DirectRunner(context))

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
    ) -> Plan:
        secrets = read_secrets(job_file, environment())
        needs_hold = detach and self.context.files.bucket is None and job_file.spec.endpoint is None
        if needs_hold and job_file.spec.hold is None:
            raise InputError(
                "A detached job needs somewhere to leave its results. Set the MINIO_* settings or PODLEASE_URL, "
                "or give the job a `hold`, for which its pod waits, and bills, until `podlease attach`."
            )
        sent = await self.service.input_names(earlier) if (earlier := resume or reuse) else []
        # Release 0.1.0 kept no names of inputs and no record of deliveries, only the folder that it wrote to.
        old_out = self.service.job(earlier).out_dir if earlier and not sent else None
        outs = [out, Path(old_out) if old_out else None]
        if out is not None and isinstance(folder := destination(out), BucketFolder):
            await self.service.check_destination(folder.location)
        job_file, home, fetched = with_local_model(job_file), self.context.settings.home, None
        with contextlib.ExitStack() as copies:
            if reads_locations(job_file):
                scratch = scratch_in_home(home, copies)
                fetched = await self.service.fetch_input(job_file, secrets, scratch, limit=MAX_INPUT_BYTES)
            inputs, packed = pack_in_home(job_file, home, self._stack, outs, sent, fetched)
        return await self.service.plan(
            job_file, inputs, packed, secrets, provider=provider, resume=resume, changed=changed, reuse=reuse
        )

    async def submit(self, job_file: JobFile, plan: Plan) -> int:
        job_id = await self.service.submit(plan, secrets={})
        remember_origin(self.context.settings.home, self.default_dir(job_id), job_file)
        return job_id

    async def drive(self, job_id: int, *, detach: bool = False) -> None:
        await self.service.drive(job_id, detach=detach)

    async def job(self, job_id: int) -> Job:
        return self.service.job(job_id)

    async def refresh(self, job_id: int) -> str | None:
        return await self.service.refresh(job_id)

    async def jobs(
        self, *, statuses: Sequence[str] = (), name: str = "", before: int | None = None, limit: int = 50
    ) -> list[Job]:
        await self.service.refresh_overdue()
        return self.service.jobs(statuses=statuses, name=name, before=before, limit=limit)

    async def events(
        self, job_id: int, after: int = 0, *, kinds: Collection[str] | None = None
    ) -> list[Event]:
        return self.service.events(job_id, after, kinds=kinds)

    async def log_error(self, job_id: int) -> list[str]:
        return self.service.log_error(job_id)

    async def cancel(self, job_id: int) -> None:
        await self.service.cancel(job_id)

    def exec(self, job_id: int, command: str | list[str]) -> AsyncIterator[CommandOutput]:
        return self.service.run_on_pod(job_id, command)

    def pod_link(self, job_id: int) -> contextlib.AbstractAsyncContextManager[Relay]:
        return self.service.pod_link(job_id)

    async def rebuild_results(self, job_id: int) -> Job:
        await self.service.rebuild_results(job_id)
        return self.service.job(job_id)

    async def checkpoint(self, job_id: int) -> list[Artifact]:
        return await self.service.checkpoint(job_id)

    def read(
        self, job_id: int, artifact: Artifact, offset: int, *, checkpoint: bool = False
    ) -> AsyncIterator[bytes]:
        return self.service.read_artifact(job_id, artifact, offset)

    async def publish(self, job_id: int, folder: Location, *, replace: bool, checkpoint: bool) -> Exported:
        return await self.service.publish(job_id, folder, replace=replace, checkpoint=checkpoint)

    async def remove(self, job_ids: Sequence[int], *, dry_run: bool) -> Cleanup:
        return await self.service.remove(job_ids, dry_run=dry_run)

    async def prune(self, older_than: float, *, dry_run: bool) -> Cleanup:
        return await self.service.prune(older_than, dry_run=dry_run)

    def out_dir(self, job: Job, chosen: Path | None) -> Path:
        if chosen is None and job.out_dir is not None:
            return destination(Path(job.out_dir))
        folder = destination(chosen or self.default_dir(job.id))
        self.service.set_out_dir(job.id, folder)
        return folder

    def default_dir(self, job_id: int) -> Path:
        return self.context.settings.home / "artifacts" / str(job_id)

    async def offers(
        self, provider: str | None, where: str | None, count: int, countries: Sequence[str]
    ) -> Ranking:
        return await self.service.offers(provider, where, count, countries)

    async def costs(self, by: By, since: date | None, until: date | None) -> Costs:
        await self.service.refresh_overdue()
        return self.service.reports.costs(by, since, until)

    async def reap(self, provider: str | None, *, dry_run: bool) -> ReapReport:
        return await self.service.reap(provider, dry_run=dry_run)

    async def delete_stranger(self, pod: Stranger) -> None:
        await self.service.delete_stranger(pod.provider, pod.pod_id)

    async def routings(self) -> list[ModelRouting]:
        return self.service.routings()

    async def set_routing(self, routing: ModelRouting) -> None:
        self.service.set_routing(routing)

    async def delete_routing(self, tier: str) -> None:
        self.service.delete_routing(tier)
