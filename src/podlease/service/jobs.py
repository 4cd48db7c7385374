"""`JobService`: everything that a principal can ask of podlease."""

import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from podlease.context import Context
from podlease.db.connections import DatabaseError
from podlease.db.groups import Groups
from podlease.db.jobs import MAX_JOB_ID
from podlease.db.records import JobRecord
from podlease.db.reports.jobs import job_view, job_views
from podlease.db.standby import StandbyDatabase
from podlease.errors import InputError, NotFoundError
from podlease.jobs.file.load import JobFile
from podlease.jobs.inputs.pack import Inputs
from podlease.jobs.inputs.pinned import FetchedInput
from podlease.jobs.tiers import ModelRouting
from podlease.jobs.views import Artifact, Event, Job
from podlease.leasing.market_search import search_market
from podlease.lifecycle.groups.kinds import kind_for
from podlease.lifecycle.groups.lookup import artifact_prefix, member_at_work
from podlease.lifecycle.groups.planner import Planner
from podlease.lifecycle.groups.sweep import rebuild_members
from podlease.lifecycle.planning.plan import Plan
from podlease.lifecycle.planning.planner import plan_job
from podlease.lifecycle.planning.resume import stored_digests
from podlease.lifecycle.rebuilding import rebuild_if_owed
from podlease.locations import publishing
from podlease.locations.gathering import fetch_input, pin_files
from podlease.locations.sources import Sources
from podlease.market.demand import open_demand
from podlease.market.ranking import Ranking, rank
from podlease.parsing.locations import Location
from podlease.runners.direct import standby_for
from podlease.service import direct, housekeeping, pod_access, reaping
from podlease.service.access import (
    Principal,
    check_registry,
    context_for,
    own_name,
    providers_for,
    require_administrator,
    visible_job,
)
from podlease.service.endpoints import Endpoints
from podlease.service.job_log import unshown_error
from podlease.service.reports import Reports
from podlease.service.runner import Idempotency, JobRunner
from podlease.service.schemas import Cleanup, ReapReport
from podlease.service.team import Team
from podlease.shared.formatting import duration
from podlease.shared.messages import CHECKPOINT, CommandOutput
from podlease.shared.streams import Relay
from podlease.storage.export import Exported
from podlease.storage.job_files import blob_key

__all__ = ["MAX_JOB_ID", "JobService"]

log = logging.getLogger(__name__)


class JobService:
    """The one way in for the routes, the dashboard and the command line. It is made for one principal.

    A method that is not `async` blocks on the database, so a server calls it in a thread.
    """

    def __init__(self, context: Context, principal: Principal, runner: JobRunner) -> None:
        self._context, self._db, self._runner = context_for(context, principal), context.db, runner
        self.principal = principal
        # A job's row grows with its artifacts, so to read it for each of them would take quadratic time.
        self._ended: dict[int, JobRecord] = {}
        self.endpoints = Endpoints(context)
        self.reports = Reports(context.db, principal)

    async def plan(
        self,
        job_file: JobFile,
        inputs: Inputs,
        packed: Path | None,
        secrets: Mapping[str, str],
        *,
        provider: str | None = None,
        resume: int | None = None,
        changed: bool = False,
        reuse: int | None = None,
    ) -> Plan:
        """Check a job whose inputs are in the archive `packed`, and rank the offers. Nothing is rented."""
        for earlier in (resume, reuse):
            if earlier is not None:
                self._with_files(earlier)
        context, on_server = self._context, self._runner.on_server
        provider = providers_for(context, self.principal, provider)
        # The pod downloads the files, so they must open with the token that it gets.
        async with self._sources(secrets.get("HF_TOKEN")) as sources:
            if (kind := kind_for(job_file)) is not None:
                plan = await kind.plan(
                    Planner(
                        context,
                        sources,
                        job_file,
                        inputs,
                        packed,
                        secrets,
                        provider,
                        resume,
                        changed,
                        on_server,
                        reuse,
                    )
                )
            else:
                plan = await plan_job(
                    context,
                    job_file,
                    await pin_files(sources, job_file, inputs),
                    secrets,
                    provider_name=provider,
                    resume=resume,
                    changed=changed,
                    reuse=reuse,
                    packed=packed,
                    on_server=on_server,
                )
        check_registry(context, self.principal, plan)
        plan.notes.extend(dict.fromkeys(sources.notes))
        at_risk = self._context.files.bucket is None and not plan.definition.params.is_endpoint
        if plan.dearest_price and at_risk and not self._runner.on_server:
            plan.notes.append(
                f"If this machine sleeps, the results wait on the pod only for `hold` "
                f"({duration(plan.definition.params.hold)}): set MINIO_ENDPOINT or PODLEASE_URL, or a longer `hold`."
            )
        plan.notes.extend(self._limit_notes(plan))
        return replace(plan, packed=packed)

    async def fetch_input(
        self, job_file: JobFile, secrets: Mapping[str, str], folder: Path, *, limit: int
    ) -> FetchedInput:
        """Copy what the engine's `input` names at locations into `folder`, to be packed."""
        own_token = None if self._runner.on_server else self._context.settings.hf_token
        async with self._sources(secrets.get("HF_TOKEN") or own_token) as sources:
            fetched = await fetch_input(sources, job_file, folder, limit=limit)
        return replace(fetched, notes=sources.notes)

    async def check_destination(self, folder: Location) -> None:
        """Raise `InputError` unless artifacts could be written to this folder in a bucket."""
        await publishing.check_writable(self._context, folder, on_server=self._runner.on_server)

    async def publish(self, job_id: int, folder: Location, *, replace: bool, checkpoint: bool) -> Exported:
        """Write an ended job's artifacts, or else its checkpoint, to a folder in a bucket."""
        if not self._with_files(job_id).ended:
            raise InputError(f"Job {job_id} has no artifacts until it ends.")
        files = await self.checkpoint(job_id) if checkpoint else self.job(job_id).artifacts
        read, on_server = functools.partial(self.read_artifact, job_id), self._runner.on_server
        return await publishing.publish(
            self._context, files, read, folder, replace=replace, on_server=on_server
        )

    def replayed(self, idempotency: Idempotency) -> int | None:
        """The job that an earlier request with this key made."""
        return self._runner.replayed(self._own(idempotency))

    async def submit(
        self, plan: Plan, secrets: Mapping[str, str], idempotency: Idempotency | None = None
    ) -> int:
        plan.require_offer()
        if plan.resumed_from is not None:  # It may have been removed while the user read the plan.
            self._with_files(plan.resumed_from)
        pinned = [file for each in (plan, *plan.members) for file in each.definition.pinned]
        for source in {file.location.root for file in pinned if file.prefix}:
            self._with_files(int(source))
        return await self._runner.submit(
            replace(plan, owner=self.principal.owner), secrets, idempotency and self._own(idempotency)
        )

    async def drive(self, job_id: int, *, detach: bool = False) -> None:
        """Drive a job of the direct runner in this process."""
        job = self._visible(job_id)
        relays = not (detach or job.ended) and job.runner == "direct"
        relays = relays and self._db.jobs.definition(job_id).params.is_endpoint
        async with self.endpoints.on_loopback(job_id) if relays else contextlib.nullcontext():
            await direct.drive_here(self._context, self._use_standby(job_id), job, detach=detach)

    async def refresh(self, job_id: int) -> str | None:
        """Record what has become of a job that nobody drives. If it goes on unseen, give a note on that."""
        return await direct.refresh(self._context, self._visible(job_id))

    async def cancel(self, job_id: int) -> None:
        """Ask the job to end. The direct runner also waits until it has."""
        job = self._visible(job_id)
        try:
            await self._runner.cancel(job)
        except DatabaseError as error:
            if self._runner.on_server or job.runner != "direct":
                raise
            log.warning("Cancelling without the database. %s", error)
            await direct.cancel_unrecorded(self._context, self._use_standby(job_id), job_id)

    async def refresh_overdue(self) -> None:
        await direct.refresh_overdue(self._context)

    def has_ended(self, job_id: int) -> bool:
        return self._visible(job_id).ended

    def require_job(self, job_id: int) -> None:
        """Raise `NotFoundError` before a stream about the job begins, while a status can still be sent."""
        self._visible(job_id)

    def job(self, job_id: int) -> Job:
        job = self.endpoints.describe(self._db, job_view(self._db, self._visible(job_id).id))
        return pod_access.with_end_of_wait(self._db, job)

    def jobs(
        self,
        *,
        statuses: Sequence[str] = (),
        tier: str | None = None,
        name: str = "",
        before: int | None = None,
        limit: int,
    ) -> list[Job]:
        """The jobs, newest first and without their artifacts. `before` is the previous page's last id.

        With `name`, they are those whose names hold that text, in any letter case.
        """
        found = job_views(
            self._db,
            statuses=statuses,
            tier=tier,
            name=name.strip(),
            before=before,
            limit=limit,
            owner_id=self.principal.only_owner,
        )
        return [self.endpoints.describe(self._db, job) for job in found]

    def events(
        self, job_id: int, after: int, *, kinds: Collection[str] | None = None, limit: int = 200
    ) -> list[Event]:
        return self._db.events.after(self._visible(job_id).id, after, kinds=kinds, limit=limit)

    def log_error(self, job_id: int) -> list[str]:
        """The lines of the error in a failed job's log. There are none if the job's message shows them."""
        error = unshown_error(self.reports, self.reports.job_summary(job_id))
        return [] if error is None else error.lines

    def set_out_dir(self, job_id: int, folder: Path) -> None:
        """Remember where on this machine the job's artifacts go."""
        self._db.jobs.set_out_dir(self._visible(job_id).id, folder)

    async def run_on_pod(self, job_id: int, command: str | list[str]) -> AsyncIterator[CommandOutput]:
        lease = pod_access.ready_lease(self._context, self._with_pod(job_id))
        async with pod_access.agent_of(self._context, lease) as agent:
            async for output in agent.run(self._context.world.token(), command):
                yield output

    def pod_link(self, job_id: int) -> contextlib.AbstractAsyncContextManager[Relay]:
        """The way to the job's pod for the streams of `exec`, `shell`, `cp`, `forward` and `rerun`."""
        return pod_access.relay_to(self._context, self._with_pod(job_id))

    async def rebuild_results(self, job_id: int) -> None:
        """Build an ended job's results from its checkpoint, if that could not be done when it ended."""
        job = self._visible(job_id)
        await rebuild_if_owed(self._context, job)
        await rebuild_members(self._context, job)

    async def input_names(self, job_id: int) -> list[str]:
        """The names on the pod of the files that were sent with the job, or with any of its members."""
        family = Groups(self._db).family(self._visible(job_id).id)
        keys = {self._db.jobs.definition(each).inputs_key or self._db.jobs.get(each).key for each in family}
        return sorted({name for key in keys for name in await stored_digests(self._context, key) or ()})

    async def checkpoint(self, job_id: int) -> list[Artifact]:
        """The files of the job's checkpoint folder, for `read_artifact`. There are none until it has ended."""
        prefix, top = self._visible(job_id).snapshot_prefix, f"{CHECKPOINT}/"
        if prefix is None:
            return []
        saved = await self._context.files.saved_snapshot(prefix)
        if saved is None and (members := Groups(self._db).members(job_id)):
            return [
                file.model_copy(update={"path": f"{member.number}/{file.path}"})
                for member in members
                for file in await self.checkpoint(member.id)
            ]
        if saved is None:
            raise NotFoundError(
                f"The stored checkpoint of job {job_id} is not there. "
                "If the job used a bucket, set the same MINIO_* settings."
            )
        return [
            Artifact(path=file.path.removeprefix(top), size=file.size, sha256=file.sha256)
            for file in saved.files
            if file.path.startswith(top)
        ]

    async def read_artifact(self, job_id: int, artifact: Artifact, offset: int = 0) -> AsyncIterator[bytes]:
        if job_id not in self._ended or not self._ended[job_id].ended:
            self._ended[job_id] = self._visible(job_id)
        prefix, files = artifact_prefix(self._db, self._ended[job_id], artifact.path), self._context.files
        try:
            async for piece in files.stream(blob_key(prefix, artifact.sha256), offset):
                yield piece
        except NotFoundError as error:
            hint = "" if files.bucket else " If the job used a bucket, set the same MINIO_* settings."
            raise NotFoundError(f"The stored copy of {artifact.path} is not there ({error}){hint}") from None

    async def remove(self, job_ids: Sequence[int], *, dry_run: bool) -> Cleanup:
        """Delete the stored files of ended jobs, and keep their records."""
        jobs = [self._visible(job_id) for job_id in job_ids]
        return await housekeeping.remove_jobs(self._context, jobs, dry_run=dry_run)

    async def prune(self, older_than: float, *, dry_run: bool) -> Cleanup:
        """Remove the principal's jobs that ended at least that many seconds ago."""
        jobs = []
        for job_id in self._db.removals.due(self._db.now() - older_than):
            with contextlib.suppress(NotFoundError):
                jobs.append(self._visible(job_id))
        idle = [job for job in jobs if housekeeping.why_in_use(self._context, job) is None]
        return await housekeeping.remove_jobs(self._context, idle, dry_run=dry_run)

    async def offers(
        self, provider: str | None, where: str | None, count: int, countries: Sequence[str]
    ) -> Ranking:
        """What the providers have for rent, by price, with no job in mind."""
        demand = open_demand(where, count)
        providers = self._context.providers_named(
            providers_for(self._context, self.principal, provider)
        ).values()
        market = await search_market(providers, demand, countries)
        return replace(rank(market.offers, demand), notes=market.notes)

    def tier_models(self) -> dict[str, str]:
        """Each tier's model, which any user may know, since their own jobs show it."""
        return {routing.tier: routing.model_id for routing in self._db.tiers.all()}

    def routings(self) -> list[ModelRouting]:
        require_administrator(self.principal, "read the tiers")
        return self._db.tiers.all()

    def routing(self, tier: str) -> ModelRouting:
        require_administrator(self.principal, "read the tiers")
        return self._db.tiers.get(tier)

    def set_routing(self, routing: ModelRouting) -> None:
        require_administrator(self.principal, "change the tiers")
        self._db.tiers.put(routing)

    def delete_routing(self, tier: str) -> None:
        require_administrator(self.principal, "change the tiers")
        self._db.tiers.delete(tier)

    async def reap(self, provider: str | None, *, dry_run: bool) -> ReapReport:
        require_administrator(self.principal, "reap pods, which the server also does by itself")
        return await reaping.reap(self._context, provider, dry_run=dry_run)

    async def delete_stranger(self, provider: str, pod_id: str) -> None:
        require_administrator(self.principal, "delete a pod that no job has")
        await reaping.delete_stranger(self._context, provider, pod_id)

    def team(self) -> Team:
        """The users. Raises `ForbiddenError` unless the principal is an administrator."""
        return Team(self._db, self.principal)

    def check_database(self) -> None:
        self._db.tiers.all()

    async def check_runner(self) -> None:
        await self._runner.check()

    def _use_standby(self, job_id: int) -> StandbyDatabase:
        """Read through the job's standby from here on, so that the job can be shown if the database fails."""
        self._db = standby = standby_for(self._context, job_id)
        return standby

    def _with_pod(self, job_id: int) -> JobRecord:
        """The job itself or, for a group, its member that is at work."""
        job = self._visible(job_id)
        return job if job.group_kind is None else self._db.jobs.get(member_at_work(self._db, job_id))

    def _sources(self, hub_token: str | None) -> contextlib.AbstractAsyncContextManager[Sources]:
        def find_job(written: str) -> JobRecord:
            if written != "last":
                return self._with_files(int(written))
            if not (newest := self.jobs(limit=1)):
                raise NotFoundError("There is no job yet, so `last` stands for none.")
            return self._with_files(newest[0].id)

        on_server, prefix_of = self._runner.on_server, functools.partial(artifact_prefix, self._db)
        return contextlib.aclosing(
            Sources(self._context, find_job, prefix_of, on_server=on_server, hub_token=hub_token)
        )

    def _limit_notes(self, plan: Plan) -> Iterator[str]:
        """What the principal's own limits would do to the job."""
        if (user := self._db.users.with_id(self.principal.id)) is None:
            return
        if objection := self._db.users.month(user).objection_to(plan.worst_case_usd):
            yield objection
        group = plan.definition.group
        if group is not None and user.max_pods is not None and group.pods > user.max_pods:
            yield (
                f"The job asks for {group.pods:,} pods at once, and your limit is {user.max_pods:,}. "
                "Its members take turns, so it will end later than estimated."
            )

    def _own(self, idempotency: Idempotency) -> Idempotency:
        return replace(idempotency, key=own_name(self.principal, idempotency.key))

    def _with_files(self, job_id: int) -> JobRecord:
        job = self._visible(job_id)
        if job.removed_at is not None:
            raise NotFoundError(f"Job {job_id} was removed, so its artifacts and its checkpoint are gone.")
        return job

    def _visible(self, job_id: int) -> JobRecord:
        return visible_job(self._db, self.principal, job_id)
